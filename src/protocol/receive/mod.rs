//! The receiving half: says where chunks land, and answers with acknowledgements.
//!
//! It only ever reacts. Whatever it says may be lost with a flow, and the sender asks again.

mod arrivals;
pub(super) mod inbox;
pub(super) mod receiver;
