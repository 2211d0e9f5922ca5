//! Entry points that describe and fuse devices.

use std::ffi::c_int;

use braid_ffi::{
    NET_DEVICE_HOST, NET_PTR_HOST, NET_UNSET, net_members_v9, net_members_v12, net_properties_v6,
    net_properties_v7, net_properties_v8, net_properties_v9, net_properties_v11, net_properties_v12,
    net_result,
};

use super::guard::{borrow, guard, put};
use crate::error::Class;
use crate::plugin::{self, Device};

/// As NCCL's own Socket transport says; only descriptors really limit it.
const MAX_COMMS: c_int = 65536;
/// NCCL splits larger transfers. A power of two that a C `int` holds.
const MAX_TRANSFER_BYTES: usize = 1 << 30;

pub(super) trait Properties {
    fn of(device: &Device) -> Self;
}

/// What is not named is 0: no global registration, no flush.
macro_rules! properties {
    ($layout:ident, |$device:ident| { $($field:ident: $value:expr),* }) => {
        impl Properties for $layout {
            fn of($device: &Device) -> Self {
                Self {
                    name: $device.name.as_ptr().cast_mut(),
                    pci_path: $device.pci_path.map_or(std::ptr::null_mut(), |path| path.as_ptr().cast_mut()),
                    guid: $device.guid,
                    pointer_kinds: NET_PTR_HOST,
                    speed_mbit: $device.speed_mbit.try_into().unwrap_or(c_int::MAX),
                    latency_us: $device.latency_us as f32,
                    max_comms: MAX_COMMS,
                    max_grouped_receives: 1,
                    $($field: $value,)*
                    ..Default::default()
                }
            }
        }
    };
    ($layout:ident, fusing $members:ident { $($field:ident: $value:expr),* }) => {
        properties!($layout, |device| {
            device_kind: NET_DEVICE_HOST,
            members: {
                let (count, devices) = members(device);
                $members { count, devices }
            },
            max_p2p_bytes: MAX_TRANSFER_BYTES,
            max_collective_bytes: MAX_TRANSFER_BYTES
            $(, $field: $value)*
        });
    };
}

properties!(net_properties_v6, |device| {});
properties!(net_properties_v7, |device| { device_kind: NET_DEVICE_HOST });
properties!(net_properties_v8, |device| { device_kind: NET_DEVICE_HOST });
properties!(net_properties_v9, fusing net_members_v9 {});
properties!(net_properties_v11, fusing net_members_v9 { max_multi_request: 1 });
properties!(net_properties_v12, fusing net_members_v12 { max_multi_request: 1, rail: NET_UNSET as i16, plane: NET_UNSET as i16 });

fn members<const N: usize>(device: &Device) -> (c_int, [c_int; N]) {
    let member = |at| device.members.get(at).map_or(0, |&index: &usize| index as c_int);
    (device.members.len().min(N) as c_int, std::array::from_fn(member))
}

pub(super) unsafe extern "C" fn devices(out: *mut c_int) -> net_result {
    // SAFETY: NCCL passes a place for the count.
    guard(|| plugin::with_devices(|devices| unsafe { put(out, devices.count() as c_int) }))
}

pub(super) unsafe extern "C" fn get_properties<P: Properties>(device: c_int, out: *mut P) -> net_result {
    // SAFETY: NCCL passes a place for this version's properties.
    guard(|| plugin::with_devices(|devices| unsafe { put(out, P::of(devices.get(device)?)) }))
}

pub(super) unsafe extern "C" fn make_vdevice_v9(out: *mut c_int, members: *mut net_members_v9) -> net_result {
    // SAFETY: NCCL passes a list of members and a place for the new device.
    guard(|| unsafe {
        borrow(members.cast(), "list of devices")
            .and_then(|it: &net_members_v9| fuse(out, it.count, &it.devices))
    })
}

pub(super) unsafe extern "C" fn make_vdevice_v12(
    out: *mut c_int,
    members: *mut net_members_v12,
) -> net_result {
    // SAFETY: NCCL passes a list of members and a place for the new device.
    guard(|| unsafe {
        borrow(members.cast(), "list of devices")
            .and_then(|it: &net_members_v12| fuse(out, it.count, &it.devices))
    })
}

/// # Safety
/// `out` must be null or valid for a write.
unsafe fn fuse(out: *mut c_int, count: c_int, members: &[c_int]) -> crate::error::Result<()> {
    let members = usize::try_from(count).ok().and_then(|count| members.get(..count));
    let members = members.ok_or_else(|| Class::Argument.error(format!("cannot fuse {count} devices")))?;
    let device = plugin::with_devices(|devices| devices.fuse(members))?;
    // SAFETY: by this function's contract.
    unsafe { put(out, device as c_int) }
}
