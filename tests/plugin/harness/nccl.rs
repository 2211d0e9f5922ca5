//! Calls the library's C tables as NCCL does, in any version, with every output dirty.

use std::ffi::{CStr, CString, c_char, c_int, c_ulong, c_void};
use std::mem::{MaybeUninit, transmute};
use std::path::PathBuf;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;

use braid_ffi::*;
use braid_testkit::table::{self, Init, Message, Table};
use serde::{Deserialize, Serialize};

use super::{Buffer, wait_for};

/// Stands for the old request that NCCL leaves in a slot; it would test whatever stayed there.
const DIRTY: *mut c_void = without_provenance_mut(8);
const COMMUNICATOR: u64 = 0xb4a1d;

pub type Handle = Vec<u8>;
type Outcome<T> = Result<T, net_result>;

/// Cargo builds the library beside the test whenever it builds the test.
pub fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl_net_braid.so")
}

/// Calls a method of the table, and keeps only the code of its error.
macro_rules! call {
    ($nccl:expr, $entry:ident($($argument:expr),*)) => {{
        // SAFETY: the methods below pass what NCCL does.
        let outcome = unsafe { $nccl.table.$entry($($argument),*) };
        outcome.map_err(|error: table::Error| error.code.unwrap_or_else(|| panic!("{error}")))
    }};
}

#[derive(Clone, Copy, Debug)]
pub struct Nccl {
    pub abi: u32,
    library: *mut c_void,
    table: Table,
    context: *mut c_void,
    traffic_class: c_int,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Send,
    Receive,
}

#[derive(Clone, Copy, Debug)]
pub struct Listener(Nccl, *mut c_void);

#[derive(Clone, Copy, Debug)]
pub struct Comm {
    nccl: Nccl,
    raw: *mut c_void,
    pub role: Role,
}

// SAFETY: NCCL too makes a comm on one thread and uses it on another.
unsafe impl Send for Comm {}

#[derive(Clone, Copy, Debug)]
pub struct Request(Nccl, *mut c_void);

impl Nccl {
    pub fn load(abi: u32) -> Self {
        Self::load_from(library().to_str().unwrap(), abi)
    }

    pub fn load_from(file: &str, abi: u32) -> Self {
        let [file, symbol] =
            [file.into(), format!("ncclNetPlugin_v{abi}")].map(|it| CString::new(it).unwrap());
        // SAFETY: both names end in a zero.
        let (library, table) = unsafe {
            let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            assert!(!library.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
            (library, libc::dlsym(library, symbol.as_ptr()))
        };
        assert!(!table.is_null(), "{symbol:?} is not exported");
        // SAFETY: the symbol's name states its layout.
        let table = unsafe { Table::at(table, abi) };
        Self { abi, library, table, context: DIRTY, traffic_class: NET_UNSET }
    }

    /// NCCL's own transport.
    pub fn socket() -> Self {
        let (table, abi) = braid_testkit::libnccl::socket(braid_testkit::skip::libnccl().as_deref()).unwrap();
        Self { abi, library: null_mut(), table, context: null_mut(), traffic_class: NET_UNSET }
    }

    pub fn with_traffic_class(self, traffic_class: c_int) -> Self {
        Self { traffic_class, ..self }
    }

    pub fn init(self) -> Self {
        // SAFETY: on Linux a variadic call passes integers and pointers as a plain call does.
        self.init_with(unsafe { transmute::<*const (), net_logger>(log as *const ()) })
    }

    /// The tests' own logger takes a lock, which a fork may catch.
    pub fn init_silently(self) -> Self {
        self.init_with(None)
    }

    fn init_with(mut self, logger: net_logger) -> Self {
        let init = Init {
            communicator: COMMUNICATOR,
            traffic_class: self.traffic_class,
            logger,
            profiler: Some(profile),
        };
        call!(self, init(init, &mut self.context)).unwrap();
        assert!(self.abi < 11 || self.context != DIRTY);
        self
    }

    /// Does nothing in the versions that have no such call.
    pub fn finalize(self) {
        call!(self, finalize(self.context)).unwrap();
    }

    pub fn unload(self) {
        // SAFETY: the handle is from `dlopen`.
        assert_eq!(unsafe { libc::dlclose(self.library) }, 0);
    }

    pub fn name(self) -> &'static CStr {
        self.table.name()
    }

    pub fn devices(self) -> c_int {
        let mut count = -7;
        call!(self, devices(&mut count)).unwrap();
        count
    }

    /// # Safety
    /// `P` must be this version's properties.
    pub unsafe fn properties_as<P>(self, device: c_int) -> Outcome<P> {
        let mut properties = MaybeUninit::<P>::uninit();
        // SAFETY: the properties are integers and pointers, for which any bytes will do.
        unsafe { properties.as_mut_ptr().write_bytes(0x77, 1) };
        call!(self, properties(device, properties.as_mut_ptr().cast()))?;
        // SAFETY: as above.
        Ok(unsafe { properties.assume_init() })
    }

    pub fn properties(self, device: c_int) -> Outcome<(String, net_properties_v12)> {
        assert_eq!(self.abi, 12);
        // SAFETY: the version is checked, and the plugin keeps its names alive.
        unsafe {
            let properties: net_properties_v12 = self.properties_as(device)?;
            Ok((CStr::from_ptr(properties.name).to_str().unwrap().into(), properties))
        }
    }

    pub fn fuse(self, members: &[c_int]) -> Outcome<c_int> {
        let (mut device, count) = (-7, members.len() as c_int);
        let mut list = net_members_v12 { count, devices: [-7; 8] };
        list.devices[..members.len()].copy_from_slice(members);
        call!(self, make_vdevice(&raw mut list, &mut device)).map(|()| device)
    }

    pub fn listen(self, device: c_int) -> Outcome<(Listener, Handle)> {
        let (mut handle, mut listener) = (vec![0x77; NET_HANDLE_BYTES], DIRTY);
        call!(self, listen(self.context, device, handle.as_mut_ptr().cast(), &mut listener))?;
        Ok((Listener(self, written(listener).unwrap()), handle))
    }

    pub fn try_connect(self, device: c_int, handle: &mut Handle) -> Outcome<Option<Comm>> {
        let (handle, mut comm) = (handle.as_mut_ptr().cast(), DIRTY);
        let outcome = call!(self, connect(self.context, self.traffic_class, device, handle, &mut comm));
        self.made(outcome, comm, Role::Send)
    }

    pub fn connect(self, device: c_int, mut handle: Handle) -> Outcome<Comm> {
        wait_for("connect", || self.try_connect(device, &mut handle).transpose())
    }

    /// Both ends of a comm in this process. `connect` has to finish before `accept` is called.
    pub fn connect_to_self(self) -> (Comm, Comm) {
        let (listener, handle) = self.listen(0).unwrap();
        (self.connect(0, handle).unwrap(), listener.accept().unwrap())
    }

    fn made(self, outcome: Outcome<()>, comm: *mut c_void, role: Role) -> Outcome<Option<Comm>> {
        let comm = written(comm).map(|raw| Comm { nccl: self, raw, role });
        assert!(outcome.is_ok() || comm.is_none(), "NCCL closes a comm that comes with an error twice");
        outcome.map(|()| comm)
    }

    pub fn null_comm(self, role: Role) -> Comm {
        Comm { nccl: self, raw: null_mut(), role }
    }

    pub fn null_listener(self) -> Listener {
        Listener(self, null_mut())
    }
}

fn written(slot: *mut c_void) -> Option<*mut c_void> {
    assert_ne!(slot, DIRTY, "an output was not written");
    (!slot.is_null()).then_some(slot)
}

impl Listener {
    pub fn try_accept(self) -> Outcome<Option<Comm>> {
        let mut comm = DIRTY;
        let outcome = call!(self.0, accept(self.1, &mut comm));
        self.0.made(outcome, comm, Role::Receive)
    }

    /// Closes the listen at once, as NCCL does.
    pub fn accept(self) -> Outcome<Comm> {
        let comm = wait_for("accept", || self.try_accept().transpose());
        self.close();
        comm
    }

    pub fn close(self) {
        call!(self.0, close_listen(self.1)).unwrap();
    }
}

impl Comm {
    pub fn register_as(self, buffer: &Buffer, kind: c_int) -> Outcome<*mut c_void> {
        let mut region = DIRTY;
        call!(self.nccl, register(self.raw, buffer.pointer(), buffer.size, kind, &mut region))
            .map(|()| region)
    }

    pub fn register(self, buffer: &Buffer) -> *mut c_void {
        self.register_as(buffer, NET_PTR_HOST).unwrap()
    }

    pub fn deregister(self, region: *mut c_void) {
        call!(self.nccl, deregister(self.raw, region)).unwrap();
    }

    /// `parent` is the profiler's handle, or 0.
    pub fn try_post(
        self,
        data: *mut c_void,
        size: usize,
        region: *mut c_void,
        parent: usize,
    ) -> Outcome<Option<Request>> {
        let message = Message { data, bytes: size, region, parent: without_provenance_mut(parent) };
        let mut request = DIRTY;
        let outcome = match self.role {
            Role::Send => call!(self.nccl, isend(self.raw, message, &mut request)),
            Role::Receive => call!(self.nccl, irecv(self.raw, message, &mut request)),
        };
        let request = written(request).map(|raw| Request(self.nccl, raw));
        outcome.map(|()| request)
    }

    /// Posts a receive with the hint that NCCL gives for the LL protocols.
    pub fn post_polled(self, buffer: &Buffer) -> Request {
        let (data, region) = (buffer.pointer(), self.register(buffer));
        let message = Message { data, bytes: buffer.size, region, parent: null_mut() };
        let mut request = without_provenance_mut(NET_RECEIVE_IS_POLLED);
        call!(self.nccl, irecv(self.raw, message, &mut request)).unwrap();
        Request(self.nccl, request)
    }

    /// Posts two receives as one request.
    pub fn try_post_group(self, buffers: [&Buffer; 2]) -> Outcome<()> {
        let group = buffers.map(|it| Message {
            data: it.pointer(),
            bytes: 1,
            region: self.register(it),
            parent: null_mut(),
        });
        let mut request = DIRTY;
        call!(self.nccl, irecv_group(self.raw, group, &mut request))
    }

    /// Registers a whole buffer and posts it.
    pub fn post(self, buffer: &Buffer) -> Request {
        self.try_post(buffer.pointer(), buffer.size, self.register(buffer), 0)
            .unwrap()
            .expect("a free request")
    }

    pub fn close(self) {
        match self.role {
            Role::Send => call!(self.nccl, close_send(self.raw)).unwrap(),
            Role::Receive => call!(self.nccl, close_recv(self.raw)).unwrap(),
        }
    }
}

impl Request {
    /// The size, once it is done.
    pub fn test(self) -> Outcome<Option<usize>> {
        let mut size = -7;
        Ok(self.test_into(&raw mut size)?.then_some(size as usize))
    }

    pub fn test_into(self, size: *mut c_int) -> Outcome<bool> {
        let mut done = -7;
        let outcome = call!(self.0, test(self.1, &mut done, size));
        assert!(done == 0 || (done == 1 && outcome.is_ok()), "done is {done} with {outcome:?}");
        outcome.map(|()| done == 1)
    }

    pub fn wait(self) -> Outcome<usize> {
        wait_for("a request", || self.test().transpose())
    }
}

/// Prints the lines that NCCL would show at `NCCL_DEBUG=INFO`.
unsafe extern "C" fn log(
    level: c_int,
    subsystems: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    text: *const c_char,
) {
    // SAFETY: a format is a string.
    assert_eq!(unsafe { CStr::from_ptr(format) }, c"%s");
    // SAFETY: by the format.
    let text = unsafe { CStr::from_ptr(text) }.to_str().unwrap();
    if subsystems & NET_LOG_INIT != 0 {
        let line = format!("{} {text}\n", if level == NET_LOG_WARN { "WARN" } else { "INFO" });
        eprint!("{line}");
    }
}

static PROFILED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Takes the profiler's events so far.
pub fn profiled() -> Vec<String> {
    std::mem::take(&mut PROFILED.lock().unwrap())
}

/// An event's handle is its parent's.
unsafe extern "C" fn profile(
    event: *mut *mut c_void,
    action: c_int,
    parent: *mut c_void,
    family: i64,
    details: *mut c_void,
) -> net_result {
    let line = if action == NET_PROFILE_START {
        // SAFETY: a start has a place for the event, and its details.
        let details = unsafe {
            *event = parent;
            *details.cast::<net_socket_event>()
        };
        assert_eq!((family, details.kind), (NET_PROFILE_SOCKET_ID, NET_PROFILE_SOCKET_EVENT));
        let file = std::fs::read_link(format!("/proc/self/fd/{}", details.socket.fd)).unwrap();
        assert!(file.to_str().unwrap().starts_with("socket:"));
        format!(
            "start {} receiving={} length={}",
            parent.addr(),
            details.socket.receiving,
            details.socket.length
        )
    } else {
        assert_eq!(action, NET_PROFILE_STOP);
        // SAFETY: a stop names its event.
        format!("stop {}", unsafe { *event }.addr())
    };
    PROFILED.lock().unwrap().push(line);
    NET_SUCCESS
}
