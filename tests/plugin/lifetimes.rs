//! Orders of listen, connect, close and exit that NCCL's sockets allow, and other plugins' test suites use.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use nix::sys::signal::Signal;

use crate::contract::{exchange, in_every_abi};
use crate::harness::*;

#[test]
fn connect_returns_a_comm_that_the_peer_has_closed_and_only_a_send_fails() {
    for exits in [false, true] {
        let mut pair = Pair::on_loopback(&[]);
        let handle = pair.receiver.listen();
        pair.receiver.signal(Signal::SIGSTOP);
        pair.sender.run(handle.clone(), |job, mut handle| {
            assert!(job.nccl().try_connect(0, &mut handle).unwrap().is_none());
        });
        pair.receiver.signal(Signal::SIGCONT);
        pair.receiver.accept();
        pair.receiver.destroy();
        assert!(!exits || pair.receiver.exit().success());
        sleep_ms(300);
        pair.sender.start_connect(handle).wait().unwrap();
        pair.sender.assert_no_warning();
        let sent = pair.sender.run((), |job, ()| job.comms[0].post(&Buffer::new(MIB)).wait());
        assert_eq!(sent, Err(NET_REMOTE_ERROR));
    }
}

#[test]
fn one_listen_takes_comm_after_comm_and_several_at_once() {
    in_every_abi(|job, ()| {
        let nccl = job.nccl();
        let (listener, handle) = nccl.listen(0).unwrap();
        let accept = || wait_for("accept", || listener.try_accept().unwrap());
        for together in [1, 1, 3] {
            let sends: Vec<_> = (0..together).map(|_| nccl.connect(0, handle.clone()).unwrap()).collect();
            let comms: Vec<_> = sends.into_iter().map(|send| (send, accept())).collect();
            comms.iter().for_each(|&ends| exchange(ends, MIB, MIB));
            comms.into_iter().flat_map(<[Comm; 2]>::from).for_each(Comm::close);
        }
        assert!(listener.try_accept().unwrap().is_none());
        listener.close();
    });
}

#[test]
fn comms_can_be_closed_with_every_request_in_flight_and_made_again() {
    in_every_abi(|job, ()| {
        // Receives that shared a slot would overwrite each other, and fail their checks.
        let buffers = [(); 2].map(|()| Buffer::new(32 * MIB));
        for _ in 0..4 {
            let comms = <[Comm; 2]>::from(job.nccl().connect_to_self());
            let regions = [0, 1].map(|side| comms[side].register(&buffers[side]));
            for (slot, side) in (0..32).flat_map(|slot| [(slot, 0), (slot, 1)]) {
                let data = buffers[side].pointer().wrapping_byte_add(slot * MIB);
                comms[side].try_post(data, MIB, regions[side], 0).unwrap().unwrap();
            }
            (0..2).for_each(|side| comms[side].deregister(regions[side]));
            comms.into_iter().for_each(Comm::close);
        }
        exchange(job.nccl().connect_to_self(), MIB, MIB);
    });
}

#[test]
fn every_device_connects_to_every_other_and_a_ring_of_ranks_passes_messages() {
    require_root!();
    let network = Network::with_links(&[&["192.0.2.#/24"], &["198.51.100.#/24"]]);
    for devices in [[0, 0], [0, 1], [1, 0], [1, 1]] {
        let ranks = [&network.near, &network.far, &network.far].map(|host| Rank::on(host, &[]));
        for (rank, next) in ranks.iter().zip(ranks.iter().cycle().skip(1)) {
            next.run(devices[1], |job, device| job.device = device);
            let handle = next.listen();
            rank.run(devices[0], |job, device| job.device = device);
            rank.start_connect(handle).wait().unwrap();
        }
        ranks.iter().for_each(Rank::accept);
        let passing = ranks
            .each_ref()
            .map(|rank| rank.start((), |job, ()| exchange((job.comms[0], job.comms[1]), MIB, MIB)));
        passing.into_iter().for_each(|pending| pending.wait());
        ranks.iter().for_each(Rank::assert_no_warning);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
enum Ending {
    Abort,
    Close,
    Exit,
}

fn bytes_sent_on_r0() -> usize {
    const SENT_BYTES_COLUMN: usize = 8;
    let table = std::fs::read_to_string("/proc/net/dev").unwrap();
    table.split_once("r0:").unwrap().1.split_whitespace().nth(SENT_BYTES_COLUMN).unwrap().parse().unwrap()
}

/// The link is slow enough that no send is acknowledged when its rank ends.
#[test]
fn sends_that_a_socket_would_have_held_arrive_after_an_abort_or_an_exit() {
    require_root!();
    const SIZE: usize = 100 * KIB;
    let network = Network::plain();
    network.near.run("tc qdisc add dev r0 root tbf rate 20mbit burst 16k limit 4m");
    const COPYING: Settings = &[("NCCL_BRAID_ZEROCOPY", "off")];
    for (ending, count, settings) in [
        (Ending::Abort, 4, COPYING),
        (Ending::Abort, 4, &[("NCCL_BRAID_ZEROCOPY", "on")]),
        // A bare close delivers only what the kernel has whole, and a worker may be in mid-write.
        (Ending::Close, 1, &[("NCCL_BRAID_ZEROCOPY", "off"), ("NCCL_BRAID_WORKERS", "0")]),
        (Ending::Exit, 4, COPYING),
    ] {
        for is_posted in [true, false] {
            let mut pair = Pair::on(&network, settings);
            pair.connect();
            let receive: fn(&mut Job, u64) = |job, count| {
                let mut places: Vec<_> = (0..count).map(|_| Buffer::new(SIZE)).collect();
                let requests: Vec<_> = places.iter().map(|place| job.comms[0].post(place)).collect();
                for (number, request) in requests.into_iter().enumerate() {
                    assert_eq!(request.wait(), Ok(SIZE));
                    places[number].assert_holds(number as u64, SIZE);
                }
            };
            let receiving = is_posted.then(|| pair.receiver.start(count, receive));
            pair.sender.run((ending, count), |job, (ending, count)| {
                let (comm, messages): (_, Vec<_>) =
                    (job.comms[0], (0..count).map(|it| Buffer::holding(it, SIZE)).collect());
                let regions: Vec<_> = messages.iter().map(|message| comm.register(message)).collect();
                let before = bytes_sent_on_r0();
                let post = |(it, &region): (&Buffer, _)| {
                    comm.try_post(it.pointer(), SIZE, region, 0).unwrap().unwrap()
                };
                let requests: Vec<_> = messages.iter().zip(&regions).map(post).collect();
                match ending {
                    Ending::Abort => regions.into_iter().for_each(|region| comm.deregister(region)),
                    Ending::Close => {
                        // Its chunks are written during `test`.
                        wait_until("the write", || {
                            requests[0].test() != Ok(None) || bytes_sent_on_r0() > before + SIZE / 5
                        });
                        job.comms.remove(0).close();
                    }
                    Ending::Exit => return std::mem::forget(messages),
                }
                drop(messages);
                job.destroy();
            });
            assert!(pair.sender.exit().success());
            receiving.unwrap_or_else(|| pair.receiver.start(count, receive)).wait();
        }
    }
}

/// CUDA frees NCCL's buffers in an exit handler that is older than the plugin's.
#[test]
fn sends_arrive_though_an_exit_handler_frees_their_buffers() {
    require_root!();
    const SIZE: usize = 2 * MIB;
    static LENT: AtomicPtr<Buffer> = AtomicPtr::new(null_mut());
    extern "C" fn free_buffer() {
        // SAFETY: the rank has leaked this box, and nothing else takes it.
        drop(unsafe { Box::from_raw(LENT.load(Relaxed)) });
    }
    let network = Network::plain();
    network.near.run("tc qdisc add dev r0 root tbf rate 50mbit burst 16k limit 4m");
    let mut pair = Pair::on(&network, &[]);
    // SAFETY: the handler is part of this program.
    pair.sender.run((), |_, ()| unsafe { libc::atexit(free_buffer) });
    pair.connect();
    pair.sender.run((), |job, ()| {
        let message = Box::leak(Box::new(Buffer::holding(7, SIZE)));
        job.comms[0].post(message);
        LENT.store(message, Relaxed);
    });
    let receiving = pair.receiver.start((), |job, ()| {
        let mut place = Buffer::new(SIZE);
        assert_eq!(job.comms[0].post(&place).wait(), Ok(SIZE));
        place.assert_holds(7, SIZE);
    });
    assert!(pair.sender.exit().success());
    receiving.wait();
}
