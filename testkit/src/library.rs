//! Opens a shared library, and finds a plugin's table in it.

use std::ffi::c_void;
use std::path::Path;

use anyhow::{Context, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::table::{ABIS, Table};

/// Opens a library for the rest of the process, since its threads may outlive its objects.
pub fn open(path: &Path) -> Result<&'static Library> {
    // The loader would search its own folders for a bare name, even if the file is right here.
    let path = if path.is_file() { &std::path::absolute(path)? } else { path };
    // SAFETY: running the library's code is what the user asked for.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }?;
    Ok(Box::leak(Box::new(library)))
}

pub fn exported_table(path: &Path, wanted: Option<u32>) -> Result<(Table, u32)> {
    let library = open(path).context("cannot load the plugin")?;
    let found = wanted.map_or(ABIS, |abi| abi..=abi).rev().find_map(|abi| {
        // SAFETY: only the symbol's address is taken.
        let symbol = unsafe { library.get::<*const c_void>(format!("ncclNetPlugin_v{abi}")) };
        Some((*symbol.ok()?, abi))
    });
    let versions = wanted.map_or(format!("{} to v{}", ABIS.start(), ABIS.end()), |abi| abi.to_string());
    let (address, abi) =
        found.with_context(|| format!("{} exports no ncclNetPlugin_v{versions}", path.display()))?;
    // SAFETY: the symbol's name states its layout, and the library stays loaded.
    Ok((unsafe { Table::at(address, abi) }, abi))
}
