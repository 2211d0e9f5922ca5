//! NCCL's network plugin interface, versions 6 to 12, as declared in `include/net_abi.h`.
#![no_std]
#![allow(non_camel_case_types, missing_docs)]

#[allow(clippy::undocumented_unsafe_blocks)]
mod bindings;

pub use bindings::*;
