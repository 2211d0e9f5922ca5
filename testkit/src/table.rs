//! One set of calls over a net plugin's C tables, ABI 6 to 12. It converts types and holds no logic.
//!
//! Outputs are passed in, so that a test can see whether the plugin wrote them, even on an error.
#![expect(
    clippy::missing_safety_doc,
    reason = "one rule for all calls: pointers are live objects of this table, or memory that stays \
              valid for as long as NCCL's contract requires"
)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::ops::RangeInclusive;
use std::ptr::null_mut;

use braid_ffi::*;

pub const ABIS: RangeInclusive<u32> = 6..=12;

/// A context, listener, comm, memory region or request that the plugin owns.
pub type Opaque = *mut c_void;
pub type Outcome<T = ()> = Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    entry: &'static str,
    /// What the entry returned, or none if the table lacks it.
    pub code: Option<net_result>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(code) = self.code else { return write!(f, "the plugin's table has no {}", self.entry) };
        let name = match code {
            NET_SYSTEM_ERROR => "ncclSystemError",
            NET_INTERNAL_ERROR => "ncclInternalError",
            NET_INVALID_ARGUMENT => "ncclInvalidArgument",
            NET_INVALID_USAGE => "ncclInvalidUsage",
            NET_REMOTE_ERROR => "ncclRemoteError",
            _ => "error",
        };
        write!(f, "the plugin's {} returned {name} ({code})", self.entry)
    }
}

impl std::error::Error for Error {}

/// The arguments of `init`, of which older versions take fewer.
pub struct Init {
    pub communicator: u64,
    pub traffic_class: c_int,
    pub logger: net_logger,
    pub profiler: net_profiler,
}

/// A buffer to send or to receive into.
#[derive(Clone, Copy)]
pub struct Message {
    pub data: *mut c_void,
    pub bytes: usize,
    pub region: Opaque,
    /// The profiler's handle, or null.
    pub parent: Opaque,
}

pub struct Device {
    pub name: String,
    pub speed_mbit: c_int,
}

#[derive(Clone, Copy, Debug)]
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
    ($table:ident.$entry:ident($($argument:expr),*)) => {
        // SAFETY: the signature is this ABI's, and the caller answers for the pointers.
        match $table.$entry.map(|entry| unsafe { entry($($argument),*) }) {
            Some(NET_SUCCESS) => Ok(()),
            code => Err(Error { entry: stringify!($entry), code }),
        }
    };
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
    /// `abi` is one of [`ABIS`], and `address` holds a table of that version while this is in use.
    pub unsafe fn at(address: *const c_void, abi: u32) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match abi {
                6 => Self::V6(&*address.cast()),
                7 => Self::V7(&*address.cast()),
                8 => Self::V8(&*address.cast()),
                9 => Self::V9(&*address.cast()),
                10 => Self::V10(&*address.cast()),
                11 => Self::V11(&*address.cast()),
                12 => Self::V12(&*address.cast()),
                _ => panic!("ABI {abi} is not one of {ABIS:?}"),
            }
        }
    }

    pub fn name(self) -> &'static CStr {
        let name = by_abi!(self, table => table.name);
        // SAFETY: a table's name is a static string.
        if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } }
    }

    /// Only ABI 11 and later write `context`.
    pub unsafe fn init(self, init: Init, context: &mut Opaque) -> Outcome {
        let Init { communicator, traffic_class, logger, profiler } = init;
        let mut config = net_config { traffic_class };
        by_abi!(self, table,
            [V6 V7 V8 V9] => call!(table.init(logger)),
            [V10] => call!(table.init(logger, profiler)),
            [V11 V12] => call!(table.init(context, communicator, &mut config, logger, profiler)),
        )
    }

    /// Does nothing in the versions that have no such call.
    pub unsafe fn finalize(self, context: Opaque) -> Outcome {
        by_abi!(self, _table, [V6 V7 V8 V9 V10] => Ok(()), [V11 V12] => call!(_table.finalize(context)))
    }

    pub unsafe fn devices(self, count: &mut c_int) -> Outcome {
        by_abi!(self, table => call!(table.devices(count)))
    }

    /// `properties` has this version's layout.
    pub unsafe fn properties(self, device: c_int, properties: *mut c_void) -> Outcome {
        by_abi!(self, table => call!(table.get_properties(device, properties.cast())))
    }

    pub unsafe fn device(self, device: c_int) -> Outcome<Device> {
        by_abi!(self, table => {
            let mut properties = Default::default();
            call!(table.get_properties(device, &raw mut properties))?;
            // SAFETY: the plugin keeps the strings of its properties alive.
            Ok(Device { name: unsafe { string(properties.name) }, speed_mbit: properties.speed_mbit })
        })
    }

    /// The older list of members is a prefix of the newer.
    pub unsafe fn make_vdevice(self, members: *mut net_members_v12, device: &mut c_int) -> Outcome {
        by_abi!(self, _table,
            [V6 V7 V8] => Err(Error { entry: "make_vdevice", code: None }),
            [V9 V10 V11 V12] => call!(_table.make_vdevice(device, members.cast())),
        )
    }

    pub unsafe fn listen(self, context: Opaque, device: c_int, handle: Opaque, out: &mut Opaque) -> Outcome {
        by_abi!(self, table,
            [V6 V7 V8 V9 V10] => call!(table.listen(device, handle, out)),
            [V11 V12] => call!(table.listen(context, device, handle, out)),
        )
    }

    /// `comm` is null until the connection is made. Only ABI 10 takes the traffic class here.
    pub unsafe fn connect(
        self,
        context: Opaque,
        traffic_class: c_int,
        device: c_int,
        handle: Opaque,
        comm: &mut Opaque,
    ) -> Outcome {
        let (mut config, mut offload) = (net_config { traffic_class }, null_mut());
        by_abi!(self, table,
            [V6] => call!(table.connect(device, handle, comm)),
            [V7 V8 V9] => call!(table.connect(device, handle, comm, &mut offload)),
            [V10] => call!(table.connect(device, &mut config, handle, comm, &mut offload)),
            [V11 V12] => call!(table.connect(context, device, handle, comm, &mut offload)),
        )
    }

    /// `comm` is null until the connection is made.
    pub unsafe fn accept(self, listener: Opaque, comm: &mut Opaque) -> Outcome {
        let mut offload = null_mut();
        by_abi!(self, table,
            [V6] => call!(table.accept(listener, comm)),
            [V7 V8 V9 V10 V11 V12] => call!(table.accept(listener, comm, &mut offload)),
        )
    }

    pub unsafe fn register(
        self,
        comm: Opaque,
        data: *mut c_void,
        bytes: usize,
        kind: c_int,
        region: &mut Opaque,
    ) -> Outcome {
        by_abi!(self, table => call!(table.reg_mr(comm, data, bytes as _, kind, region)))
    }

    pub unsafe fn deregister(self, comm: Opaque, region: Opaque) -> Outcome {
        by_abi!(self, table => call!(table.dereg_mr(comm, region)))
    }

    /// `request` is null if the plugin wants the call repeated.
    pub unsafe fn isend(self, comm: Opaque, message: Message, request: &mut Opaque) -> Outcome {
        let Message { data, bytes, region, parent } = message;
        by_abi!(self, table,
            [V6 V7 V8 V9] => call!(table.isend(comm, data, bytes as _, 0, region, request)),
            [V10 V11 V12] => call!(table.isend(comm, data, bytes, 0, region, parent, request)),
        )
    }

    /// `request` is null if the plugin wants the call repeated.
    pub unsafe fn irecv(self, comm: Opaque, message: Message, request: &mut Opaque) -> Outcome {
        // SAFETY: the caller's promises are the same.
        unsafe { self.irecv_group(comm, [message], request) }
    }

    pub unsafe fn irecv_group<const N: usize>(
        self,
        comm: Opaque,
        group: [Message; N],
        request: &mut Opaque,
    ) -> Outcome {
        let (mut data, mut regions) = (group.map(|it| it.data), group.map(|it| it.region));
        let (mut parents, mut tags) = (group.map(|it| it.parent), [0; N]);
        let (count, data, tags, regions) =
            (N as c_int, data.as_mut_ptr(), tags.as_mut_ptr(), regions.as_mut_ptr());
        by_abi!(self, table,
            [V6 V7 V8 V9] => {
                let mut sizes = group.map(|it| it.bytes as _);
                call!(table.irecv(comm, count, data, sizes.as_mut_ptr(), tags, regions, request))
            },
            [V10 V11 V12] => {
                let mut sizes = group.map(|it| it.bytes);
                call!(table.irecv(comm, count, data, sizes.as_mut_ptr(), tags, regions, parents.as_mut_ptr(), request))
            },
        )
    }

    pub unsafe fn test(self, request: Opaque, done: &mut c_int, sizes: *mut c_int) -> Outcome {
        by_abi!(self, table => call!(table.test(request, done, sizes)))
    }

    pub unsafe fn close_send(self, comm: Opaque) -> Outcome {
        by_abi!(self, table => call!(table.close_send(comm)))
    }

    pub unsafe fn close_recv(self, comm: Opaque) -> Outcome {
        by_abi!(self, table => call!(table.close_recv(comm)))
    }

    pub unsafe fn close_listen(self, listener: Opaque) -> Outcome {
        by_abi!(self, table => call!(table.close_listen(listener)))
    }
}
