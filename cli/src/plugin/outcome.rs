//! What a call of the plugin's table came to, as NCCL would read it.

use std::ptr::null_mut;

use anyhow::{Result, bail};
use braid_ffi::net_result;
use braid_testkit::libnccl;
use braid_testkit::table::{Opaque, Outcome};

/// NCCL counts `ncclInProgress` as success.
const IN_PROGRESS: net_result = 7;

pub fn check(outcome: Outcome) -> Result<()> {
    match outcome {
        Err(error) if error.code != Some(IN_PROGRESS) => match libnccl::last_warning() {
            Some(reason) => bail!("{error}: {reason}"),
            None => bail!(error),
        },
        _ => Ok(()),
    }
}

/// The object that a call makes, or null if it made none.
pub fn object(call: impl FnOnce(&mut Opaque) -> Outcome) -> Result<Opaque> {
    let mut object = null_mut();
    check(call(&mut object)).map(|()| object)
}
