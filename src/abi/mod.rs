//! The tables that NCCL looks up. Each bears only the adapters that its version changed.
#![allow(non_upper_case_globals)]

mod guard;
mod profiler;
mod properties;
mod setup;
mod transfer;

use std::ffi::CStr;

use braid_ffi::{
    net_table_v6, net_table_v7, net_table_v8, net_table_v9, net_table_v10, net_table_v11, net_table_v12,
};

/// The transport's name, as `NCCL_NET` takes it.
pub const NAME: &CStr = c"Braid";

/// One of NCCL's tables of entry points.
#[repr(transparent)]
pub struct Table<T>(pub T);

// SAFETY: a table holds only functions and a pointer to a constant string.
unsafe impl<T> Sync for Table<T> {}

/// Fills in what every version shares. GPU memory is not offered, so its entries stay empty.
macro_rules! table {
    ($symbol:ident: $layout:ident { $($entry:ident: $function:expr),* $(,)? } without { $($absent:ident),* }) => {
        #[unsafe(no_mangle)]
        pub static $symbol: Table<$layout> = Table($layout {
            name: NAME.as_ptr(),
            devices: Some(properties::devices),
            get_properties: Some(properties::get_properties),
            reg_mr: Some(transfer::reg_mr),
            reg_mr_dma_buf: None,
            dereg_mr: Some(transfer::dereg_mr),
            iflush: Some(transfer::iflush),
            test: Some(transfer::test),
            close_send: Some(setup::close_comm),
            close_recv: Some(setup::close_comm),
            close_listen: Some(setup::close_listen),
            $($entry: Some($function),)*
            $($absent: None,)*
        });
    };
}

table!(ncclNetPlugin_v6: net_table_v6 {
    init: setup::init_v6,
    listen: setup::listen_v6,
    connect: setup::connect_v6,
    accept: setup::accept_v6,
    isend: transfer::isend_v6,
    irecv: transfer::irecv_v6,
} without {});

table!(ncclNetPlugin_v7: net_table_v7 {
    init: setup::init_v6,
    listen: setup::listen_v6,
    connect: setup::connect_v7,
    accept: setup::accept_v7,
    isend: transfer::isend_v6,
    irecv: transfer::irecv_v6,
} without { get_device_mr, irecv_consumed });

table!(ncclNetPlugin_v8: net_table_v8 {
    init: setup::init_v6,
    listen: setup::listen_v6,
    connect: setup::connect_v7,
    accept: setup::accept_v7,
    isend: transfer::isend_v6,
    irecv: transfer::irecv_v6,
} without { get_device_mr, irecv_consumed });

table!(ncclNetPlugin_v9: net_table_v9 {
    init: setup::init_v6,
    listen: setup::listen_v6,
    connect: setup::connect_v7,
    accept: setup::accept_v7,
    isend: transfer::isend_v6,
    irecv: transfer::irecv_v6,
    make_vdevice: properties::make_vdevice_v9,
} without { get_device_mr, irecv_consumed });

table!(ncclNetPlugin_v10: net_table_v10 {
    init: setup::init_v10,
    listen: setup::listen_v6,
    connect: setup::connect_v10,
    accept: setup::accept_v7,
    isend: transfer::isend_v10,
    irecv: transfer::irecv_v10,
    make_vdevice: properties::make_vdevice_v9,
} without { get_device_mr, irecv_consumed });

table!(ncclNetPlugin_v11: net_table_v11 {
    init: setup::init_v11,
    listen: setup::listen_v11,
    connect: setup::connect_v11,
    accept: setup::accept_v7,
    isend: transfer::isend_v10,
    irecv: transfer::irecv_v10,
    make_vdevice: properties::make_vdevice_v9,
    finalize: setup::finalize,
} without { get_device_mr, irecv_consumed, set_net_attr });

table!(ncclNetPlugin_v12: net_table_v12 {
    init: setup::init_v11,
    listen: setup::listen_v11,
    connect: setup::connect_v11,
    accept: setup::accept_v7,
    isend: transfer::isend_v10,
    irecv: transfer::irecv_v10,
    make_vdevice: properties::make_vdevice_v12,
    finalize: setup::finalize,
} without { get_device_mr, irecv_consumed, set_net_attr });

/// Runs after every `atexit` handler, so the application may use NCCL in those. The library is
/// never unloaded, so it runs only at exit.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        guard::guard(|| {
            crate::plugin::at_exit();
            Ok(())
        });
    }
    at_exit
};
