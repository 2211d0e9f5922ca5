//! A safe wrapper over the C table of any NCCL net plugin, called as NCCL's proxy calls it.
//!
//! [`Net::load`], then [`Net::listen`] on one side and [`Net::dial`] on the other. Poll both until
//! they yield a [`Receiver`] and a [`Sender`]. No call blocks, so one thread can drive both ends.

mod choice;
mod libnccl;
mod log;
mod pipe;
mod table;

use std::ffi::{c_int, c_void};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use braid_ffi::NET_HANDLE_BYTES;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

pub use choice::{Choice, SOCKET_THREADS, SOCKETS_PER_THREAD, Source};
pub use pipe::{Receiver, Sender, Window};
use table::{ABIS, Opaque, Table};

/// What a listener gives its peer to connect with. Plugins keep aligned structures in it.
pub type Handle = [u64; NET_HANDLE_BYTES / 8];

pub struct Device {
    pub name: String,
    pub speed_mbit: c_int,
}

/// An initialised transport.
pub struct Net {
    table: Table,
    context: Opaque,
    pub abi: u32,
    pub devices: Vec<Device>,
}

/// Opens a library for the rest of the process, since its threads may outlive its objects.
fn open(path: &Path) -> Result<&'static Library> {
    // The loader would search its own folders for a bare name, even if the file is right here.
    let path = if path.is_file() { &std::path::absolute(path)? } else { path };
    // SAFETY: running the library's code is what the user asked for.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }?;
    Ok(Box::leak(Box::new(library)))
}

fn exported_table(path: &Path, wanted: Option<u32>) -> Result<(Table, u32)> {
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
    Ok((unsafe { Table::at(address, abi) }?, abi))
}

impl Net {
    /// Loads and initialises a transport. `abi` applies to a library, `libnccl` to Socket.
    pub fn load(source: &Source, abi: Option<u32>, libnccl: Option<&Path>) -> Result<Self> {
        let (table, abi) = match source {
            Source::Braid => (Table::V12(&nccl_net_braid::abi::ncclNetPlugin_v12.0), 12),
            Source::Socket => libnccl::socket(libnccl)?,
            Source::Library(path) => exported_table(path, abi)?,
        };
        // SAFETY: init takes no object of the plugin's.
        let mut net = Self { table, context: unsafe { table.init() }?, abi, devices: Vec::new() };
        // SAFETY: the table is initialised, and the indices are below its count.
        net.devices =
            unsafe { (0..table.devices()?).map(|index| table.device(index)).collect::<Result<_>>() }?;
        ensure!(!net.devices.is_empty(), "{} found no interface: check NCCL_SOCKET_IFNAME", net.name());
        Ok(net)
    }

    /// The name that `NCCL_NET` selects the transport by.
    pub fn name(&self) -> String {
        self.table.name()
    }

    pub fn listen(&self, device: usize) -> Result<(Listener<'_>, Handle)> {
        let mut handle = Handle::default();
        // SAFETY: the context is live, and the device exists.
        let listener = unsafe { self.table.listen(self.context, self.index(device)?, &mut handle) }?;
        Ok((Listener { net: self, listener: Some(listener) }, handle))
    }

    /// `handle` must come from [`Net::listen`] of the same kind of transport.
    pub fn dial(&self, device: usize, handle: Handle) -> Result<Dialer<'_>> {
        Ok(Dialer { net: self, device: self.index(device)?, handle: Some(Box::new(handle)) })
    }

    fn index(&self, device: usize) -> Result<c_int> {
        let count = self.devices.len();
        ensure!(device < count, "there is no device {device}: {} has {count}, counted from 0", self.name());
        Ok(device as c_int)
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        // SAFETY: every listener and comm borrows `self`, so all are closed.
        let _ = unsafe { self.table.finalize(self.context) };
    }
}

/// The receiving end of a connection that is being made.
pub struct Listener<'net> {
    net: &'net Net,
    listener: Option<Opaque>,
}

impl<'net> Listener<'net> {
    /// Yields the connection once, and then closes the listener as NCCL does.
    pub fn poll(&mut self, window: Window) -> Result<Option<Receiver<'net>>> {
        let Some(listener) = self.listener else { return Ok(None) };
        // SAFETY: the listener is open.
        let comm = unsafe { self.net.table.accept(listener) }?;
        if comm.is_null() {
            return Ok(None);
        }
        self.listener = None;
        // SAFETY: the listener is closed this once, and the new comm has no other owner.
        unsafe {
            self.net.table.close_listen(listener)?;
            Receiver::new(self.net, comm, window).map(Some)
        }
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        if let Some(listener) = self.listener {
            // SAFETY: the listener is open.
            let _ = unsafe { self.net.table.close_listen(listener) };
        }
    }
}

/// The sending end of a connection that is being made.
pub struct Dialer<'net> {
    net: &'net Net,
    device: c_int,
    /// Boxed, because a plugin may keep state in it and expects the same address on every retry.
    handle: Option<Box<Handle>>,
}

impl<'net> Dialer<'net> {
    /// Yields the connection once.
    pub fn poll(&mut self, window: Window) -> Result<Option<Sender<'net>>> {
        let Some(handle) = &mut self.handle else { return Ok(None) };
        // SAFETY: the context is live, and the device exists.
        let comm = unsafe { self.net.table.connect(self.net.context, self.device, handle) }?;
        if comm.is_null() {
            return Ok(None);
        }
        self.handle = None;
        // SAFETY: the new comm has no other owner.
        unsafe { Sender::new(self.net, comm, window) }.map(Some)
    }
}
