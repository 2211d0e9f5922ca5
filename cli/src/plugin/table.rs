//! One set of calls over the C tables of ABI 6 to 12. It converts types and holds no logic.
//!
//! Every method is `unsafe` for one reason: its pointers must be live objects of this table, or
//! memory that stays valid for as long as NCCL's contract requires.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::ptr::null_mut;

use anyhow::{Context, Result, bail};
use braid_ffi::*;

use super::{Device, Handle, libnccl, log};

pub const ABIS: RangeInclusive<u32> = 6..=12;

/// A context, listener, comm, memory region or request that the plugin owns.
pub type Opaque = *mut c_void;

#[derive(Clone, Copy)]
pub enum Table {
    V6(&'static net_table_v6),
    V7(&'static net_table_v7),
    V8(&'static net_table_v8),
    V9(&'static net_table_v9),
    V10(&'static net_table_v10),
    V11(&'static net_table_v11),
    V12(&'static net_table_v12),
}

/// Expands each body once for each version, since their tables are distinct types.
macro_rules! by_abi {
    ($this:expr, $table:ident, $([$($version:ident)+] => $body:expr),+ $(,)?) => {
        match $this { $($(Table::$version($table) => $body,)+)+ }
    };
    ($this:expr, $table:ident => $body:expr) => { by_abi!($this, $table, [V6 V7 V8 V9 V10 V11 V12] => $body) };
}

macro_rules! call {
    ($table:ident.$entry:ident($($argument:expr),*)) => {{
        let entry = $table.$entry.context(concat!("the plugin's table has no ", stringify!($entry)))?;
        // SAFETY: the signature is this ABI's, and the caller vouches for the pointers.
        check(stringify!($entry), unsafe { entry($($argument),*) })
    }};
}

fn check(entry: &str, code: net_result) -> Result<()> {
    /// NCCL counts `ncclInProgress` as success.
    const IN_PROGRESS: net_result = 7;
    let name = match code {
        NET_SUCCESS | IN_PROGRESS => return Ok(()),
        NET_SYSTEM_ERROR => "ncclSystemError",
        NET_INTERNAL_ERROR => "ncclInternalError",
        NET_INVALID_ARGUMENT => "ncclInvalidArgument",
        NET_INVALID_USAGE => "ncclInvalidUsage",
        NET_REMOTE_ERROR => "ncclRemoteError",
        _ => "error",
    };
    let reason = libnccl::last_warning().map(|text| format!(": {text}")).unwrap_or_default();
    bail!("the plugin's {entry} returned {name} ({code}){reason}")
}

/// # Safety
/// `text` is null or a terminated string.
pub unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

impl Table {
    /// # Safety
    /// `address` holds a table of version `abi` for the rest of the process.
    pub unsafe fn at(address: *const c_void, abi: u32) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Ok(match abi {
                6 => Self::V6(&*address.cast()),
                7 => Self::V7(&*address.cast()),
                8 => Self::V8(&*address.cast()),
                9 => Self::V9(&*address.cast()),
                10 => Self::V10(&*address.cast()),
                11 => Self::V11(&*address.cast()),
                12 => Self::V12(&*address.cast()),
                _ => bail!("ABI {abi} is not one of {ABIS:?}"),
            })
        }
    }

    pub fn name(self) -> String {
        // SAFETY: a table's name is a static string.
        unsafe { string(by_abi!(self, table => table.name)) }
    }

    pub unsafe fn init(self) -> Result<Opaque> {
        const COMMUNICATOR: u64 = 1;
        let mut context = null_mut();
        let mut config = net_config { traffic_class: NET_UNSET };
        by_abi!(self, table,
            [V6 V7 V8 V9] => call!(table.init(log::LOGGER)),
            [V10] => call!(table.init(log::LOGGER, Some(ignore_event))),
            [V11 V12] => {
                call!(table.init(&mut context, COMMUNICATOR, &mut config, log::LOGGER, Some(ignore_event)))
            },
        )?;
        Ok(context)
    }

    pub unsafe fn finalize(self, context: Opaque) -> Result<()> {
        by_abi!(self, _table, [V6 V7 V8 V9 V10] => Ok(()), [V11 V12] => call!(_table.finalize(context)))
    }

    pub unsafe fn devices(self) -> Result<c_int> {
        let mut count = 0;
        by_abi!(self, table => call!(table.devices(&mut count)))?;
        Ok(count)
    }

    pub unsafe fn device(self, index: c_int) -> Result<Device> {
        by_abi!(self, table => {
            // SAFETY: properties are numbers and pointers, for which zero is a value.
            let mut properties = unsafe { std::mem::zeroed() };
            call!(table.get_properties(index, &raw mut properties))?;
            // SAFETY: the plugin keeps the strings of its properties alive.
            Ok(Device { name: unsafe { string(properties.name) }, speed_mbit: properties.speed_mbit })
        })
    }

    pub unsafe fn listen(self, context: Opaque, device: c_int, handle: &mut Handle) -> Result<Opaque> {
        let (handle, mut listener) = (handle.as_mut_ptr().cast(), null_mut());
        by_abi!(self, table,
            [V6 V7 V8 V9 V10] => call!(table.listen(device, handle, &mut listener)),
            [V11 V12] => call!(table.listen(context, device, handle, &mut listener)),
        )?;
        Ok(listener)
    }

    /// Null until the connection is made.
    pub unsafe fn connect(self, context: Opaque, device: c_int, handle: &mut Handle) -> Result<Opaque> {
        let (handle, mut comm, mut offload) = (handle.as_mut_ptr().cast(), null_mut(), null_mut());
        let mut config = net_config { traffic_class: NET_UNSET };
        by_abi!(self, table,
            [V6] => call!(table.connect(device, handle, &mut comm)),
            [V7 V8 V9] => call!(table.connect(device, handle, &mut comm, &mut offload)),
            [V10] => call!(table.connect(device, &mut config, handle, &mut comm, &mut offload)),
            [V11 V12] => call!(table.connect(context, device, handle, &mut comm, &mut offload)),
        )?;
        Ok(comm)
    }

    /// Null until the connection is made.
    pub unsafe fn accept(self, listener: Opaque) -> Result<Opaque> {
        let (mut comm, mut offload) = (null_mut(), null_mut());
        by_abi!(self, table,
            [V6] => call!(table.accept(listener, &mut comm)),
            [V7 V8 V9 V10 V11 V12] => call!(table.accept(listener, &mut comm, &mut offload)),
        )?;
        Ok(comm)
    }

    pub unsafe fn register(self, comm: Opaque, data: *mut u8, bytes: usize) -> Result<Opaque> {
        let mut region = null_mut();
        by_abi!(self, table => call!(table.reg_mr(comm, data.cast(), bytes as _, NET_PTR_HOST, &mut region)))?;
        Ok(region)
    }

    pub unsafe fn deregister(self, comm: Opaque, region: Opaque) -> Result<()> {
        by_abi!(self, table => call!(table.dereg_mr(comm, region)))
    }

    /// Null if the plugin wants the call repeated.
    pub unsafe fn isend(self, comm: Opaque, data: *mut u8, bytes: usize, region: Opaque) -> Result<Opaque> {
        let (data, mut request) = (data.cast(), null_mut());
        by_abi!(self, table,
            [V6 V7 V8] => call!(table.isend(comm, data, bytes as c_int, 0, region, &mut request)),
            [V9] => call!(table.isend(comm, data, bytes, 0, region, &mut request)),
            [V10 V11 V12] => call!(table.isend(comm, data, bytes, 0, region, null_mut(), &mut request)),
        )?;
        Ok(request)
    }

    /// Null if the plugin wants the call repeated.
    pub unsafe fn irecv(
        self,
        comm: Opaque,
        data: *mut u8,
        room: usize,
        mut region: Opaque,
    ) -> Result<Opaque> {
        let (mut data, mut tag, mut parent, mut request) = (data.cast(), 0, null_mut(), null_mut());
        let (mut narrow, mut wide) = (room as c_int, room);
        by_abi!(self, table,
            [V6 V7 V8] => call!(table.irecv(comm, 1, &mut data, &mut narrow, &mut tag, &mut region, &mut request)),
            [V9] => call!(table.irecv(comm, 1, &mut data, &mut wide, &mut tag, &mut region, &mut request)),
            [V10 V11 V12] => {
                call!(table.irecv(comm, 1, &mut data, &mut wide, &mut tag, &mut region, &mut parent, &mut request))
            },
        )?;
        Ok(request)
    }

    /// The size that the plugin reports, once the request is done.
    pub unsafe fn test(self, request: Opaque) -> Result<Option<c_int>> {
        // NCCL leaves room for the sizes of a whole group of receives.
        let (mut done, mut sizes) = (0, [0; 8]);
        by_abi!(self, table => call!(table.test(request, &mut done, sizes.as_mut_ptr())))?;
        Ok((done != 0).then_some(sizes[0]))
    }

    pub unsafe fn close_send(self, comm: Opaque) -> Result<()> {
        by_abi!(self, table => call!(table.close_send(comm)))
    }

    pub unsafe fn close_recv(self, comm: Opaque) -> Result<()> {
        by_abi!(self, table => call!(table.close_recv(comm)))
    }

    pub unsafe fn close_listen(self, listener: Opaque) -> Result<()> {
        by_abi!(self, table => call!(table.close_listen(listener)))
    }
}

/// NCCL always passes a profiler, so some plugins call it unchecked.
extern "C" fn ignore_event(_: *mut Opaque, _: c_int, _: Opaque, _: i64, _: Opaque) -> net_result {
    NET_SUCCESS
}
