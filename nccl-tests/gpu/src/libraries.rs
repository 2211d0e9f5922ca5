//! Finds the driver and NCCL before cudarc does, since cudarc panics when one is missing.

use std::ffi::{CStr, CString, OsStr};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError};

/// A driver that is present but broken is an error, not a reason to skip.
pub fn why_no_gpu() -> Result<Option<&'static str>> {
    // SAFETY: this only loads the driver's library, whose initialisers need nothing of the caller.
    if !unsafe { sys::is_culib_present() } {
        return Ok(Some("there is no CUDA driver"));
    }
    match CudaContext::device_count() {
        Ok(0) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(Some("CUDA sees no GPU")),
        Err(DriverError(CUresult::CUDA_ERROR_STUB_LIBRARY)) => Ok(Some("libcuda is the toolkit's stub")),
        outcome => outcome.map(|_| None).context("the CUDA driver does not start"),
    }
}

/// The file that the dynamic loader takes for this name or path of NCCL.
pub fn find(nccl: &Path) -> Result<PathBuf> {
    let name = CString::new(nccl.as_os_str().as_bytes())?;
    // SAFETY: the name ends in a null. The library is never closed.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY) };
    if library.is_null() {
        // SAFETY: after a failure, dlerror returns a string that lasts until this thread's next dl call.
        let reason = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
        bail!("{reason}; give NCCL's path with --nccl");
    }
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: the handle is open, and dladdr accepts any address, null included.
    let known = unsafe { libc::dladdr(libc::dlsym(library, c"ncclGetVersion".as_ptr()), found.as_mut_ptr()) };
    ensure!(known != 0, "{nccl:?} is not NCCL");
    // SAFETY: dladdr succeeded, so it stored the name of a library that stays loaded.
    let path = unsafe { CStr::from_ptr(found.assume_init().dli_fname) };
    Ok(Path::new(OsStr::from_bytes(path.to_bytes())).canonicalize()?)
}
