//! The receiving half: places chunks, and answers with acknowledgements and credit.
//!
//! It only ever reacts. Whatever it says may be lost with a flow, and the sender asks again.

pub(super) mod inbox;
pub(super) mod receiver;
