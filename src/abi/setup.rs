//! Entry points that start and end the plugin, and make and close comms.
//!
//! NCCL holds a context as a boxed `Arc<Context>`, a listen as a `Box<Listener>`, and a comm as an
//! `Arc<Comm>`.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use braid_ffi::{net_config, net_logger, net_profiler, net_result};

use super::guard::{borrow, guard, put};
use super::profiler;
use crate::error::{Class, Result};
use crate::plugin::{self, Comm, Context, Listener};
use crate::protocol::wire::handle::HANDLE_BYTES;
use crate::telemetry::log;

type Out = *mut *mut c_void;

pub(super) unsafe extern "C" fn init_v6(logger: net_logger) -> net_result {
    // SAFETY: the same contract.
    unsafe { init_v10(logger, None) }
}

/// The profiler's callback is left alone. In NCCL 2.27 it follows a pointer that is set only if the
/// profiler takes proxy steps or network events, and a plugin cannot tell whether it does.
pub(super) unsafe extern "C" fn init_v10(logger: net_logger, _profile: net_profiler) -> net_result {
    guard(|| {
        // SAFETY: this is NCCL's own function.
        unsafe { set_callbacks(logger, None) };
        plugin::init(None, None);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn init_v11(
    out: Out,
    communicator: u64,
    config: *mut net_config,
    logger: net_logger,
    profile: net_profiler,
) -> net_result {
    guard(|| {
        // SAFETY: NCCL passes a place for the context, its own functions, and null or a configuration.
        let traffic_class = unsafe {
            put(out, null_mut())?;
            set_callbacks(logger, profile);
            traffic_class(config)
        };
        let context = plugin::init(Some(communicator), traffic_class);
        // SAFETY: as above.
        unsafe { put(out, context.map_or(null_mut(), |context| Box::into_raw(Box::new(context)).cast())) }
    })
}

pub(super) unsafe extern "C" fn finalize(context: *mut c_void) -> net_result {
    guard(|| {
        // SAFETY: a context from `init_v11`, which NCCL gives up here.
        let context = (!context.is_null()).then(|| unsafe { Box::from_raw(context.cast::<Arc<Context>>()) });
        context.map_or(Ok(()), |context| plugin::finalize(&context))
    })
}

pub(super) unsafe extern "C" fn listen_v6(device: c_int, handle: *mut c_void, out: Out) -> net_result {
    // SAFETY: the same contract, with no context.
    unsafe { listen_v11(null_mut(), device, handle, out) }
}

pub(super) unsafe extern "C" fn listen_v11(
    context: *mut c_void,
    device: c_int,
    handle: *mut c_void,
    out: Out,
) -> net_result {
    // SAFETY: NCCL passes its context, room for a handle, and a place for the listen.
    guard(|| unsafe {
        put(out, null_mut())?;
        let (listener, bytes) = plugin::listen(&resolve(context)?, device)?;
        put(handle.cast(), bytes)?;
        put(out, Box::into_raw(Box::new(listener)).cast())
    })
}

pub(super) unsafe extern "C" fn connect_v6(device: c_int, handle: *mut c_void, out: Out) -> net_result {
    // SAFETY: the same contract, with no context and no configuration.
    unsafe { connect(null_mut(), device, null_mut(), handle, out) }
}

pub(super) unsafe extern "C" fn connect_v7(
    device: c_int,
    handle: *mut c_void,
    out: Out,
    _offload: Out,
) -> net_result {
    // SAFETY: the same contract.
    unsafe { connect_v6(device, handle, out) }
}

pub(super) unsafe extern "C" fn connect_v10(
    device: c_int,
    config: *mut net_config,
    handle: *mut c_void,
    out: Out,
    _offload: Out,
) -> net_result {
    // SAFETY: the same contract, with no context.
    unsafe { connect(null_mut(), device, config, handle, out) }
}

pub(super) unsafe extern "C" fn connect_v11(
    context: *mut c_void,
    device: c_int,
    handle: *mut c_void,
    out: Out,
    _offload: Out,
) -> net_result {
    // SAFETY: the same contract, with no configuration.
    unsafe { connect(context, device, null_mut(), handle, out) }
}

/// # Safety
/// Each pointer must be null or as NCCL passes it to `connect`.
unsafe fn connect(
    context: *mut c_void,
    device: c_int,
    config: *mut net_config,
    handle: *mut c_void,
    out: Out,
) -> net_result {
    // SAFETY: by this function's contract.
    guard(|| unsafe {
        put(out, null_mut())?;
        let handle = borrow::<[u8; HANDLE_BYTES]>(handle, "handle")?;
        put(out, export(plugin::connect(&resolve(context)?, device, handle, traffic_class(config))?))
    })
}

pub(super) unsafe extern "C" fn accept_v6(listener: *mut c_void, out: Out) -> net_result {
    // SAFETY: NCCL passes a listen from `listen_v11`, and a place for the comm.
    guard(|| unsafe {
        put(out, null_mut())?;
        put(out, export(borrow::<Listener>(listener, "listen")?.accept()?))
    })
}

pub(super) unsafe extern "C" fn accept_v7(listener: *mut c_void, out: Out, _offload: Out) -> net_result {
    // SAFETY: the same contract.
    unsafe { accept_v6(listener, out) }
}

pub(super) unsafe extern "C" fn close_listen(listener: *mut c_void) -> net_result {
    guard(|| {
        // SAFETY: a listen from `listen_v11`, which NCCL gives up here.
        drop((!listener.is_null()).then(|| unsafe { Box::from_raw(listener.cast::<Listener>()) }));
        Ok(())
    })
}

/// After a failed `connect` or `accept`, NCCL closes a null comm.
pub(super) unsafe extern "C" fn close_comm(comm: *mut c_void) -> net_result {
    guard(|| {
        if !comm.is_null() {
            // SAFETY: a comm from `export`, which NCCL gives up here.
            unsafe { Arc::from_raw(comm.cast::<Comm>()) }.close();
        }
        Ok(())
    })
}

fn export(comm: Option<Arc<Comm>>) -> *mut c_void {
    comm.map_or(null_mut(), |comm| Arc::into_raw(comm).cast_mut().cast())
}

/// # Safety
/// Both must be null, or functions that stay callable while the plugin is in use.
unsafe fn set_callbacks(logger: net_logger, profile: net_profiler) {
    // SAFETY: by this function's contract.
    unsafe {
        log::set_logger(logger);
        profiler::set(profile);
    }
}

/// # Safety
/// `context` must be null, which stands for the legacy context, or come from [`init_v11`].
unsafe fn resolve(context: *mut c_void) -> Result<Arc<Context>> {
    // SAFETY: by this function's contract.
    let context = unsafe { context.cast::<Arc<Context>>().as_ref() }.cloned().or_else(plugin::legacy_context);
    context.ok_or_else(|| Class::Usage.error("Braid is not initialised, or has no device"))
}

/// # Safety
/// `config` must be null or valid.
unsafe fn traffic_class(config: *mut net_config) -> Option<u8> {
    // SAFETY: by this function's contract.
    let class = unsafe { config.as_ref() }?.traffic_class;
    // ABI 10 passes it with every retry of `connect`.
    static WARNED: AtomicBool = AtomicBool::new(false);
    if class > u8::MAX.into() && !WARNED.swap(true, Relaxed) {
        log::warn(&format!("traffic class {class} is ignored: it must be 0 to 255, four times the DSCP"));
    }
    class.try_into().ok()
}
