//! Entry points that register memory, and post and test requests.

use std::ffi::{c_int, c_void};
use std::fmt::Display;
use std::ptr::{null_mut, without_provenance_mut};

use braid_ffi::{NET_PTR_HOST, NET_RECEIVE_IS_POLLED, net_result};

use super::guard::{borrow, guard, put};
use super::profiler;
use crate::engine::buffer::Buffer;
use crate::error::{Class, Result};
use crate::plugin::{Comm, Request};
use crate::protocol::{MAX_MESSAGE, Region, Role};

type Out = *mut *mut c_void;

/// A size, which is an `int` in older versions and a `size_t` in newer ones.
pub(super) trait Size: Copy + Display + TryInto<usize> {
    /// Whether `irecv` may read its request's slot, which came with `size_t` in version 9.
    const HAS_HINT: bool;
}

impl Size for c_int {
    const HAS_HINT: bool = false;
}

impl Size for usize {
    const HAS_HINT: bool = true;
}

/// Host memory needs no registration. The handle only numbers the comm's buffers.
pub(super) unsafe extern "C" fn reg_mr<S: Size>(
    comm: *mut c_void,
    _data: *mut c_void,
    _size: S,
    kind: c_int,
    out: Out,
) -> net_result {
    guard(|| {
        if kind != NET_PTR_HOST {
            return Err(Class::Usage.error("only host memory can be registered"));
        }
        // SAFETY: NCCL passes a comm that it has not closed, and a place for the handle.
        unsafe { put(out, without_provenance_mut(borrow::<Comm>(comm, "comm")?.register())) }
    })
}

pub(super) unsafe extern "C" fn dereg_mr(comm: *mut c_void, region: *mut c_void) -> net_result {
    guard(|| {
        // SAFETY: NCCL passes null or a comm that it has not closed.
        unsafe { comm.cast::<Comm>().as_ref() }.inspect(|comm| comm.deregister(region.addr()));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn isend_v6<S: Size>(
    comm: *mut c_void,
    data: *mut c_void,
    size: S,
    tag: c_int,
    region: *mut c_void,
    out: Out,
) -> net_result {
    // SAFETY: the same contract, with no profiler handle.
    unsafe { isend_v10(comm, data, size, tag, region, null_mut(), out) }
}

pub(super) unsafe extern "C" fn isend_v10<S: Size>(
    comm: *mut c_void,
    data: *mut c_void,
    size: S,
    _tag: c_int,
    region: *mut c_void,
    parent: *mut c_void,
    out: Out,
) -> net_result {
    // SAFETY: NCCL passes a comm, a buffer that it lends until done, and a place for the request.
    guard(|| unsafe {
        put(out, null_mut())?;
        put(out, post(comm, Role::Sender, lent(data, checked(size)?)?, region, parent)?)
    })
}

pub(super) unsafe extern "C" fn irecv_v6<S: Size>(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut S,
    tags: *mut c_int,
    regions: *mut *mut c_void,
    out: Out,
) -> net_result {
    // SAFETY: the same contract, with no profiler handles.
    unsafe { irecv_v10(comm, count, data, sizes, tags, regions, null_mut(), out) }
}

pub(super) unsafe extern "C" fn irecv_v10<S: Size>(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut S,
    _tags: *mut c_int,
    regions: *mut *mut c_void,
    parents: *mut *mut c_void,
    out: Out,
) -> net_result {
    guard(|| {
        // SAFETY: NCCL passes a place for the request, which holds a hint or an old request.
        let hint = unsafe { out.as_ref() }.filter(|_| S::HAS_HINT).map(|request| request.addr());
        // SAFETY: the same place.
        unsafe { put(out, null_mut()) }?;
        if count != 1 {
            return Err(
                Class::Usage.error(format!("{count} receives were grouped, but Braid takes one at a time"))
            );
        }
        // SAFETY: NCCL passes arrays of `count` entries, of which the last two may be absent.
        let (data, size, [region, parent]) = unsafe {
            let optional = [regions, parents].map(|list| list.as_ref().copied().unwrap_or(null_mut()));
            (*borrow(data.cast(), "list of buffers")?, *borrow::<S>(sizes.cast(), "list of sizes")?, optional)
        };
        // Room beyond the largest message is of no use, and no fault.
        let room = size.try_into().map_or_else(|_| checked(size), |room| Ok(room.min(MAX_MESSAGE)))?;
        let is_polled = hint == Some(NET_RECEIVE_IS_POLLED);
        // SAFETY: NCCL passes a comm, and a buffer that it lends until done.
        unsafe { put(out, post(comm, Role::Receiver, lent(data, room)?.polled(is_polled), region, parent)?) }
    })
}

fn checked(size: impl Size) -> Result<usize> {
    let valid = size.try_into().ok().filter(|&size| size <= MAX_MESSAGE);
    valid
        .ok_or_else(|| Class::Usage.error(format!("a message of {size} bytes is outside 0 to {MAX_MESSAGE}")))
}

/// # Safety
/// `data` must be null, or as [`Buffer::new`] needs.
unsafe fn lent(data: *mut c_void, size: usize) -> Result<Buffer> {
    if data.is_null() && size > 0 {
        return Err(Class::Argument.error(format!("a buffer of {size} bytes is a null pointer")));
    }
    // SAFETY: by this function's contract.
    Ok(unsafe { Buffer::new(data.cast(), size) })
}

/// # Safety
/// `comm` must be null or open, and `parent` null or NCCL's.
unsafe fn post(
    comm: *mut c_void,
    role: Role,
    buffer: Buffer,
    region: *mut c_void,
    parent: *mut c_void,
) -> Result<*mut c_void> {
    // SAFETY: by this function's contract.
    let (comm, size) = (unsafe { borrow::<Comm>(comm, "comm") }?, buffer.size());
    // SAFETY: by this function's contract.
    let start_event = (!parent.is_null()).then_some(|fd| unsafe { profiler::start(parent, role, fd, size) });
    let request = comm.post(role, buffer, region.addr(), start_event)?;
    Ok(request.map_or(null_mut(), |request| std::ptr::from_ref(request).cast_mut().cast()))
}

/// Only GPU memory needs a flush, so there is never a request to wait for.
pub(super) unsafe extern "C" fn iflush(
    _comm: *mut c_void,
    _count: c_int,
    _data: *mut *mut c_void,
    _sizes: *mut c_int,
    _regions: *mut *mut c_void,
    out: Out,
) -> net_result {
    // SAFETY: NCCL passes a place for the request.
    guard(|| unsafe { put(out, null_mut()) })
}

pub(super) unsafe extern "C" fn test(request: *mut c_void, done: *mut c_int, size: *mut c_int) -> net_result {
    // SAFETY: NCCL passes a request of an open comm, a place for the answer, and null or one for the size.
    guard(|| unsafe {
        put(done, 0)?;
        let Some(completion) = borrow::<Request>(request, "request")?.test()? else { return Ok(()) };
        profiler::stop(completion.event);
        if !size.is_null() {
            put(size, completion.size as c_int)?;
        }
        put(done, 1)
    })
}
