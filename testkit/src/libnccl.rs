//! NCCL's built-in Socket transport, taken out of NVIDIA's library so that it runs with no GPU.
//!
//! The transport is not exported, but the library in NVIDIA's wheels keeps its symbol table.

use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_void};
use std::fs::File;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::Library;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol, ReadCache};

use crate::library;
use crate::table::{self, Table};

const ADVICE: &str = "give --libnccl the libnccl.so.2 of NVIDIA's wheel, which PyTorch and \
                      `pip install nvidia-nccl-cu12` put in site-packages/nvidia/nccl/lib";

const GET_VERSION: &str = "ncclGetVersion";
const SOCKET: &str = "ncclNetSocket";
const GET_DEVICE: &str = "cudaGetDevice";
/// From 2.28 on, NCCL reads no variable until this has run.
const INIT_ENV: &str = "_Z11ncclInitEnvv";
/// The adapter of the first ABI that is too new to be driven from here.
const UNKNOWN_ABI: &str = "_Z14getNcclNet_v13Pv";

/// The first release whose own transports have each ABI.
const ABI_SINCE: [(c_int, u32); 7] =
    [(23000, 12), (22800, 11), (22600, 10), (22400, 9), (22000, 8), (21900, 7), (21300, 6)];

type GetLastError = unsafe extern "C" fn(*mut c_void) -> *const c_char;
static GET_LAST_ERROR: OnceLock<GetLastError> = OnceLock::new();

/// What libnccl last warned of, if it is loaded. Its transport ignores the logger it is given.
pub fn last_warning() -> Option<String> {
    let get = GET_LAST_ERROR.get()?;
    // SAFETY: the function ignores its communicator and returns a static buffer.
    Some(unsafe { table::string(get(std::ptr::null_mut())) }).filter(|text| !text.is_empty())
}

/// NCCL's own number for its release, such as 22105.
pub fn version(library: &Library) -> Result<c_int> {
    let mut version = 0;
    // SAFETY: this is the signature in NCCL's public header, and it writes one integer.
    unsafe {
        let get = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(GET_VERSION);
        get.context("--libnccl is not an NCCL library")?(&mut version);
    }
    Ok(version)
}

fn open(path: Option<&Path>) -> Result<&'static Library> {
    library::open(path.unwrap_or(Path::new("libnccl.so.2")))
        .with_context(|| format!("NCCL's Socket transport needs libnccl: {ADVICE}"))
}

/// Fails unless there is a libnccl for [`socket`]. It reads no variable, and so logs nothing.
pub fn find(path: Option<&Path>) -> Result<()> {
    version(open(path)?).map(drop)
}

/// Returns the Socket table and its ABI, from `path` or else the loader's `libnccl.so.2`.
pub fn socket(path: Option<&Path>) -> Result<(Table, u32)> {
    let library = open(path)?;
    let version = version(library)?;
    // SAFETY: the second has the signature in NCCL's public header, and of the first only the address is used.
    let (get_version, get_last_error) =
        unsafe { (*library.get::<*const c_void>(GET_VERSION)?, library.get("ncclGetLastError")) };
    let &(_, abi) =
        ABI_SINCE.iter().find(|(since, _)| version >= *since).context("this NCCL is older than 2.13")?;
    let get_last_error = *get_last_error?;
    GET_LAST_ERROR.get_or_init(|| get_last_error);

    let file = file_of(get_version)?;
    let symbols = symbols(&file).with_context(|| format!("cannot read {file}"))?;
    ensure!(!symbols.contains_key(UNKNOWN_ABI), "{file} has a net ABI above 12: use NCCL 2.30 or older");
    let offset = |name| symbols.get(name).with_context(|| format!("{file} is stripped of {name}: {ADVICE}"));
    let (socket, anchor) = (offset(SOCKET)?, offset(GET_VERSION)?);
    let base = (get_version as *mut u8).wrapping_sub(*anchor);

    // SAFETY: the offsets come from the file that is mapped at `base`, which is never unloaded, and
    // nothing runs in the library yet.
    unsafe {
        make_succeed(base.add(*offset(GET_DEVICE)?))?;
        if let Some(&init_env) = symbols.get(INIT_ENV) {
            let init_env: unsafe extern "C" fn() -> c_int = std::mem::transmute(base.add(init_env));
            ensure!(init_env() == 0, "libnccl could not read its environment");
        }
        Ok((Table::at(base.add(*socket).cast(), abi), abi))
    }
}

fn file_of(function: *const c_void) -> Result<String> {
    // SAFETY: `Dl_info` is plain pointers, which dladdr sets to strings that the loader keeps.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        ensure!(libc::dladdr(function, &mut info) != 0, "the loader does not know libnccl's file");
        Ok(table::string(info.dli_fname))
    }
}

fn symbols(path: &str) -> Result<HashMap<&'static str, usize>> {
    let cache = ReadCache::new(File::open(path)?);
    let elf = ElfFile64::<Endianness, _>::parse(&cache)?;
    let wanted = [GET_VERSION, SOCKET, GET_DEVICE, INIT_ENV, UNKNOWN_ABI];
    let found = elf.symbols().filter(ObjectSymbol::is_definition).filter_map(|symbol| {
        let name = symbol.name().ok()?;
        Some((wanted.into_iter().find(|wanted| *wanted == name)?, symbol.address() as usize))
    });
    Ok(found.collect())
}

/// Makes a function return 0, in this process's memory only. The transport asks CUDA for a device
/// number to name its threads with, and the runtime is linked statically, so it cannot be interposed.
///
/// # Safety
/// `function` is the start of a function that no thread is running.
unsafe fn make_succeed(function: *mut u8) -> Result<()> {
    /// `xor eax, eax; ret`
    const RETURN_ZERO: [u8; 3] = [0x31, 0xc0, 0xc3];
    const PAGE_BYTES: usize = 4096;
    if !cfg!(target_arch = "x86_64") {
        bail!("NCCL's Socket transport can run without a GPU on x86-64 only");
    }
    let lead = function.addr() % PAGE_BYTES;
    let access = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    // SAFETY: the pages are the library's private mapping, and stay executable.
    unsafe {
        if libc::mprotect(function.sub(lead).cast(), lead + RETURN_ZERO.len(), access) != 0 {
            return Err(std::io::Error::last_os_error()).context("cannot stand in for CUDA in libnccl");
        }
        function.copy_from_nonoverlapping(RETURN_ZERO.as_ptr(), RETURN_ZERO.len());
    }
    Ok(())
}
