//! A safe wrapper over the C table of any NCCL net plugin, called as NCCL's proxy calls it.
//!
//! [`Net::load`], then [`Net::listen`] on one side and [`Net::dial`] on the other. Poll both until
//! they yield a [`Receiver`] and a [`Sender`]. No call blocks, so one thread can drive both ends.

mod choice;
mod cloud;
mod log;
mod outcome;
mod pipe;

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use braid_ffi::{NET_HANDLE_BYTES, NET_SUCCESS, NET_UNSET, net_result};
use braid_testkit::table::{Device, Init, Opaque, Table};
use braid_testkit::{libnccl, library};

use crate::launch::{TRANSPORT, libnccl::of_python, variables::Variables};
pub use choice::{Choice, SOCKET_THREADS, SOCKETS_PER_THREAD, Source, socket_tuning};
pub use cloud::Cloud;
use outcome::{check, object};
pub use pipe::{Receiver, Sender, Window};

/// What a listener gives its peer to connect with. Plugins keep aligned structures in it.
pub type Handle = [u64; NET_HANDLE_BYTES / 8];

/// An initialised transport.
pub struct Net {
    table: Table,
    context: Opaque,
    pub abi: u32,
    pub devices: Vec<Device>,
}

/// NCCL always passes a profiler, so some plugins call it unchecked.
extern "C" fn ignore_event(_: *mut Opaque, _: c_int, _: Opaque, _: i64, _: Opaque) -> net_result {
    NET_SUCCESS
}

/// Fails if there is no library to take NCCL's own transport from.
pub fn find_libnccl(given: Option<&Path>) -> Result<()> {
    libnccl::find(libnccl_path(given).as_deref())
}

fn libnccl_path(given: Option<&Path>) -> Option<PathBuf> {
    given.map(Into::into).or_else(of_python)
}

impl Net {
    /// Loads and initialises a transport. `abi` applies to a library, `libnccl` to Socket.
    pub fn load(source: &Source, abi: Option<u32>, libnccl: Option<&Path>) -> Result<Self> {
        let (table, abi) = match source {
            Source::Braid => (Table::V12(&nccl_net_braid::abi::ncclNetPlugin_v12.0), 12),
            Source::Socket => libnccl::socket(libnccl_path(libnccl).as_deref())?,
            Source::Library(path) => library::exported_table(path, abi)?,
        };
        let init = Init {
            // Any other number would make all benchmarks one job, in the counters.
            communicator: 0,
            traffic_class: NET_UNSET,
            logger: log::LOGGER,
            profiler: Some(ignore_event),
        };
        // SAFETY: init takes no object of the plugin's.
        let context = object(|context| unsafe { table.init(init, context) })?;
        let (mut net, mut count) = (Self { table, context, abi, devices: Vec::new() }, 0);
        // SAFETY: the table is initialised.
        check(unsafe { table.devices(&mut count) })?;
        for index in 0..count {
            // SAFETY: the index is below the count.
            check(unsafe { table.device(index) }.map(|device| net.devices.push(device)))?;
        }
        if let (true, Some(switch)) =
            (net.devices.is_empty() && net.name() == TRANSPORT, Variables::read().off_switch())
        {
            bail!("Braid is switched off by {switch}");
        }
        ensure!(!net.devices.is_empty(), "{} found no interface: check NCCL_SOCKET_IFNAME", net.name());
        Ok(net)
    }

    /// The name that `NCCL_NET` selects the transport by.
    pub fn name(&self) -> String {
        self.table.name().to_string_lossy().into()
    }

    pub fn listen(&self, device: usize) -> Result<(Listener<'_>, Handle)> {
        let (device, mut handle) = (self.index(device)?, Handle::default());
        let place = handle.as_mut_ptr().cast();
        // SAFETY: the context is live, and the device exists.
        let listener = object(|out| unsafe { self.table.listen(self.context, device, place, out) })?;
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
        let comm = object(|comm| unsafe { self.net.table.accept(listener, comm) })?;
        if comm.is_null() {
            return Ok(None);
        }
        self.listener = None;
        // SAFETY: the listener is closed this once, and the new comm has no other owner.
        unsafe {
            check(self.net.table.close_listen(listener))?;
            Receiver::new(&self.net.table, comm, window).map(Some)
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
        let (&Net { table, context, .. }, handle) = (self.net, handle.as_mut_ptr().cast());
        // SAFETY: the context is live, and the device exists.
        let comm = object(|comm| unsafe { table.connect(context, NET_UNSET, self.device, handle, comm) })?;
        if comm.is_null() {
            return Ok(None);
        }
        self.handle = None;
        // SAFETY: the new comm has no other owner.
        unsafe { Sender::new(&self.net.table, comm, window) }.map(Some)
    }
}
