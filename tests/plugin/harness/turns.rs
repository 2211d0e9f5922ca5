//! Lets a test whose counts depend on timing run while no other does.

use std::any::Any;
use std::cell::OnceCell;
use std::sync::{PoisonError, RwLock};

static MACHINE: RwLock<()> = RwLock::new(());

thread_local! {
    /// A test's hold on the machine, which ends with its thread.
    static HOLD: OnceCell<Box<dyn Any>> = const { OnceCell::new() };
}

pub(super) fn run_beside_others() {
    HOLD.with(|hold| {
        _ = hold.get_or_init(|| Box::new(MACHINE.read().unwrap_or_else(PoisonError::into_inner)))
    });
}

/// Must come before the test's first rank.
pub fn run_alone() {
    HOLD.with(|hold| {
        _ = hold.get_or_init(|| Box::new(MACHINE.write().unwrap_or_else(PoisonError::into_inner)))
    });
}
