//! What every entry point does: stop panics, check pointers, and turn errors into NCCL's codes.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use braid_ffi::{
    NET_INTERNAL_ERROR, NET_INVALID_ARGUMENT, NET_INVALID_USAGE, NET_REMOTE_ERROR, NET_SUCCESS,
    NET_SYSTEM_ERROR, net_result,
};

use crate::error::{Class, Error, Result};
use crate::telemetry::log;

pub(super) fn guard(call: impl FnOnce() -> Result<()>) -> net_result {
    let error = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return NET_SUCCESS,
        Ok(Err(error)) => error,
        Err(_) => Class::Internal.error("Braid met an internal error; please report it"),
    };
    if let Some(message) = &error.message {
        log::warn(message);
    }
    match error.class {
        Class::Remote => NET_REMOTE_ERROR,
        Class::System => NET_SYSTEM_ERROR,
        Class::Usage => NET_INVALID_USAGE,
        Class::Argument => NET_INVALID_ARGUMENT,
        Class::Internal => NET_INTERNAL_ERROR,
    }
}

fn null(what: &str) -> Error {
    Class::Argument.error(format!("the {what} is a null pointer"))
}

/// Writes an output, which arrives dirty or uninitialised.
///
/// # Safety
/// `out` must be null or valid for a write.
pub(super) unsafe fn put<T>(out: *mut T, value: T) -> Result<()> {
    let out = std::ptr::NonNull::new(out).ok_or_else(|| null("place for a result"))?;
    // SAFETY: by this function's contract.
    unsafe { out.write(value) };
    Ok(())
}

/// # Safety
/// `pointer` must be null, or point to a `T` that lives for `'a`.
pub(super) unsafe fn borrow<'a, T>(pointer: *const c_void, what: &str) -> Result<&'a T> {
    // SAFETY: by this function's contract.
    unsafe { pointer.cast::<T>().as_ref() }.ok_or_else(|| null(what))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_code() {
        assert_eq!(guard(|| panic!("on purpose")), NET_INTERNAL_ERROR);
    }
}
