//! The rules of NCCL's interface, in every version.

use std::ffi::CStr;
use std::process::Command;
use std::ptr::null_mut;

use crate::harness::*;

/// Runs a check in a process of its own for each version.
pub fn in_every_abi(check: fn(&mut Job, ())) {
    for abi in 6..=12 {
        let rank = Rank::on_loopback(&[]);
        rank.run(abi, |job, abi| job.plugin = Some(Nccl::load(abi).init()));
        rank.run((), check);
        rank.assert_no_warning();
    }
}

/// Sends one message into a receive of `room` bytes, and checks it.
pub fn exchange((send, receive): (Comm, Comm), size: usize, room: usize) {
    let (message, mut place) = (Buffer::holding(size as u64, size), Buffer::new(room));
    let (sent, received) = (send.post(&message), receive.post(&place));
    assert_eq!((sent.wait(), received.wait()), (Ok(size), Ok(size)));
    place.assert_holds(size as u64, size);
}

#[test]
fn the_library_exports_seven_tables_and_nothing_else() {
    let listing = Command::new("nm")
        .args(["-D", "--defined-only", "--format=just-symbols"])
        .arg(library())
        .output()
        .unwrap();
    let mut exported: Vec<_> = str::from_utf8(&listing.stdout).unwrap().lines().collect();
    exported.sort_by_key(|name| (name.len(), *name));
    assert_eq!(exported, (6..=12).map(|abi| format!("ncclNetPlugin_v{abi}")).collect::<Vec<_>>());
}

#[test]
fn messages_of_every_size_arrive_in_receives_that_fit_or_are_larger() {
    in_every_abi(|job, ()| {
        assert_eq!(job.nccl().name(), c"Braid");
        let comms = job.nccl().connect_to_self();
        for size in [0, 1, 127, 128, 129, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, 614_400, MIB + 1, 0] {
            exchange(comms, size, size);
            exchange(comms, size, size + 4099);
        }
    });
}

#[test]
fn the_oldest_and_the_newest_abi_work_together() {
    let pair = Pair::on_loopback(&[]);
    pair.sender.run((), |job, ()| job.plugin = Some(Nccl::load(6).init()));
    pair.streaming(Traffic::Mixed).finish();
}

#[test]
fn an_empty_message_needs_no_buffer_and_test_no_place_for_the_size() {
    in_every_abi(|job, ()| {
        let comms = job.nccl().connect_to_self();
        for comm in [comms.0, comms.1] {
            let request = comm.try_post(null_mut(), 0, null_mut(), 0).unwrap().unwrap();
            wait_until("an empty message", || request.test_into(null_mut()).unwrap());
        }
        exchange(comms, 5, 5);
    });
}

#[test]
fn a_comm_holds_32_requests_and_matches_them_in_order() {
    in_every_abi(|job, ()| {
        let (send, receive) = job.nccl().connect_to_self();
        let size = |number: usize| [100 * KIB + number, number, 60 * KIB][number % 3];
        let messages: Vec<_> = (0..NET_MAX_REQUESTS).map(|n| Buffer::holding(n as u64, size(n))).collect();
        let mut places: Vec<_> = messages.iter().map(|_| Buffer::new(128 * KIB)).collect();
        let sends: Vec<_> = messages.iter().map(|message| send.post(message)).collect();
        let receives: Vec<_> = places.iter().map(|place| receive.post(place)).collect();
        for comm in [send, receive] {
            assert!(comm.try_post(null_mut(), 0, null_mut(), 0).unwrap().is_none(), "the 33rd must wait");
        }
        for (number, place) in places.iter_mut().enumerate() {
            assert_eq!((receives[number].wait(), sends[number].wait()), (Ok(size(number)), Ok(size(number))));
            place.assert_holds(number as u64, size(number));
        }
        exchange((send, receive), 9, 9);
    });
}

#[test]
fn accept_and_test_return_at_once_with_nothing_to_report() {
    in_every_abi(|job, ()| {
        let (listener, _) = job.nccl().listen(0).unwrap();
        assert!(listener.try_accept().unwrap().is_none());
        let (place, (_, receive)) = (Buffer::new(8), job.nccl().connect_to_self());
        assert_eq!(receive.post(&place).test(), Ok(None));
        receive.close();
    });
}

#[test]
fn every_version_of_the_properties_is_filled_in() {
    in_every_abi(|job, ()| {
        let nccl = job.nccl();
        assert_eq!(nccl.devices(), 1);
        macro_rules! check {
            ($layout:ty $(, $field:ident == $value:expr)*) => {{
                // SAFETY: each arm below names its version's layout, whose name the plugin keeps alive.
                let (it, name) = unsafe { nccl.properties_as::<$layout>(0).map(|it| (it, CStr::from_ptr(it.name))) }.unwrap();
                assert_eq!((name, it.pci_path, it.pointer_kinds), (c"lo", null_mut(), NET_PTR_HOST));
                assert_eq!((it.speed_mbit, it.port, it.latency_us), (10_000, 0, 0.0));
                assert_eq!((it.max_comms, it.max_grouped_receives), (65536, 1));
                $(assert_eq!(it.$field, $value);)*
                it
            }};
            (fusing $layout:ty $(, $field:ident == $value:expr)*) => {{
                let it = check!($layout, device_kind == NET_DEVICE_HOST, registration_is_global == 0, force_flush == 0 $(, $field == $value)*);
                assert_eq!((it.members.count, it.members.devices[0]), (1, 0));
                assert!([it.max_p2p_bytes, it.max_collective_bytes].iter().all(|most| (MIB..1 << 31).contains(most)));
            }};
        }
        match nccl.abi {
            6 => _ = check!(net_properties_v6),
            7 => _ = check!(net_properties_v7, device_kind == NET_DEVICE_HOST),
            8 => _ = check!(net_properties_v8, device_kind == NET_DEVICE_HOST, registration_is_global == 0),
            9 | 10 => check!(fusing net_properties_v9),
            11 => check!(fusing net_properties_v11, max_multi_request == 1),
            _ => check!(fusing net_properties_v12, max_multi_request == 1, rail == -1, plane == -1),
        }
    });
}

#[test]
fn the_profiler_sees_each_request_that_has_a_parent_start_and_stop() {
    in_every_abi(|job, ()| {
        let (send, receive) = job.nccl().connect_to_self();
        exchange((send, receive), 10, 10);
        assert_eq!(profiled(), [""; 0]);
        let (message, place) = (Buffer::holding(0, 100), Buffer::new(200));
        let post = |comm: Comm, buffer: &Buffer, parent| {
            comm.try_post(buffer.pointer(), buffer.size, comm.register(buffer), parent).unwrap().unwrap()
        };
        for request in [post(send, &message, 8), post(receive, &place, 16)] {
            request.wait().unwrap();
        }
        let events =
            ["start 8 receiving=0 length=100", "start 16 receiving=1 length=200", "stop 8", "stop 16"];
        assert_eq!(profiled(), if job.nccl().abi >= 11 { &events[..] } else { &[] });
    });
}

#[test]
fn communicators_on_their_own_threads_share_a_process() {
    Rank::on_loopback(&[]).run((), |_, ()| {
        let communicator = || {
            for _ in 0..5 {
                let nccl = Nccl::load(12).init();
                let (send, receive) = nccl.connect_to_self();
                [0, 300, MIB].into_iter().for_each(|size| exchange((send, receive), size, MIB));
                [send, receive].into_iter().for_each(Comm::close);
                nccl.finalize();
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(communicator)));
    });
}

#[test]
fn the_summary_line_counts_what_was_moved() {
    for (abi, name) in [(8, "all communicators"), (12, "communicator 0xb4a1d")] {
        let rank = Rank::on_loopback(&[]);
        rank.run(abi, |job, abi| {
            job.plugin = Some(Nccl::load(abi).init());
            let (send, receive) = job.nccl().connect_to_self();
            // Nothing acknowledges the last before the close.
            [100_000, 7].into_iter().for_each(|size| exchange((send, receive), size, MIB));
            job.comms = vec![send, receive];
            job.destroy();
        });
        let parts =
            [name, "2 comms, sent 100007 bytes, received 100007 bytes", "resent", "replaced", "on peers"];
        assert_mentions(&rank.only_line_with(" ended: "), &parts);
    }
}
