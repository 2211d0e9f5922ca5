//! Processes that end or fork at the worst moment.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use nix::sys::signal::{SigHandler, Signal, signal};
use nix::sys::wait::{WaitStatus, waitpid};

use crate::harness::*;
use crate::teardown::fork_child;

#[test]
fn a_receive_that_is_posted_at_exit_is_not_written_once_an_exit_handler_has_freed_it() {
    static LENT: AtomicPtr<Buffer> = AtomicPtr::new(null_mut());
    extern "C" fn free_buffer() {
        // SAFETY: the rank has leaked this box, and nothing else takes it.
        drop(unsafe { Box::from_raw(LENT.load(Relaxed)) });
        eprintln!("freed");
        sleep_ms(500);
    }
    for (size, is_older_than_the_plugin) in [(4 * KIB, true), (MIB, true), (4 * KIB, false)] {
        let mut pair = Pair::on_loopback(&[]);
        // SAFETY: the handler is part of this program.
        let register = || pair.receiver.run((), |_, ()| unsafe { libc::atexit(free_buffer) });
        is_older_than_the_plugin.then(register);
        pair.connect();
        (!is_older_than_the_plugin).then(register);
        pair.receiver.run(size, |job, size| {
            let place = Box::leak(Box::new(Buffer::new(size)));
            assert_eq!(job.comms[0].post(place).test(), Ok(None));
            LENT.store(place, Relaxed);
        });
        pair.receiver.begin_exit();
        wait_until("the exit handler", || pair.receiver.log().contains("freed"));
        pair.sender.run(size, |job, size| _ = job.comms[0].post(job.buffer.insert(Buffer::holding(1, size))));
        assert!(pair.receiver.exit().success());
    }
}

#[test]
fn a_send_that_an_exit_handler_posts_and_never_tests_arrives() {
    static COMM: AtomicPtr<Comm> = AtomicPtr::new(null_mut());
    extern "C" fn send() {
        // SAFETY: the rank has leaked this comm.
        _ = unsafe { *COMM.load(Relaxed) }.post(Box::leak(Box::new(Buffer::holding(1, KIB))));
    }
    let mut pair = Pair::on_loopback(&[]);
    // SAFETY: the handler is part of this program.
    pair.sender.run((), |_, ()| unsafe { libc::atexit(send) });
    pair.connect();
    pair.sender.run((), |job, ()| COMM.store(Box::leak(Box::new(job.comms[0])), Relaxed));
    assert!(pair.sender.exit().success());
    pair.receiver.run((), |job, ()| {
        let mut place = Buffer::new(KIB);
        assert_eq!(job.comms[0].post(&place).wait(), Ok(KIB));
        place.assert_holds(1, KIB);
    });
}

#[test]
fn done_sends_reach_a_receiver_that_is_stopped_until_their_sender_is_gone() {
    const SIZE: usize = 32 * KIB;
    let pair = Pair::on_loopback(&[]);
    pair.connect();
    pair.receiver.signal(Signal::SIGSTOP);
    let done = pair.sender.run((), |job, ()| {
        let messages: Vec<_> = (0..8).map(|number| Buffer::holding(number, SIZE)).collect();
        let requests: Vec<_> = messages.iter().map(|message| job.comms[0].post(message)).collect();
        std::mem::forget(messages);
        requests[0].wait().unwrap();
        sleep_ms(500);
        1 + requests[1..].iter().take_while(|request| request.test() == Ok(Some(SIZE))).count() as u64
    });
    pair.sender.signal(Signal::SIGKILL);
    sleep_ms(200);
    pair.receiver.signal(Signal::SIGCONT);
    pair.receiver.run(done, |job, done| {
        for number in 0..done {
            let mut place = Buffer::new(SIZE);
            assert_eq!(job.comms[0].post(&place).wait(), Ok(SIZE), "message {number} of {done}");
            place.assert_holds(number, SIZE);
        }
    });
}

#[test]
fn exit_from_a_signal_handler_ends_the_process_whatever_the_thread_was_doing() {
    extern "C" fn leave(_: i32) {
        // SAFETY: programs do this, which is what is being tested.
        unsafe { libc::exit(0) }
    }
    let ranks = [(); 6].map(|()| Rank::on_loopback(&[]));
    for (rank, delay_us) in ranks.iter().zip((20_000..).step_by(1777)) {
        let _never_answered = rank.start(delay_us, |job, delay_us: i64| {
            let (send, receive) = job.nccl().connect_to_self();
            let (message, place) = (Buffer::holding(1, 64), Buffer::new(64));
            let mut timer = libc::itimerval {
                it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 },
                it_value: libc::timeval { tv_sec: 0, tv_usec: delay_us },
            };
            // SAFETY: the handler is part of this program, and the timer outlives the call.
            unsafe {
                signal(Signal::SIGALRM, SigHandler::Handler(leave)).unwrap();
                libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &raw mut timer, 0);
            }
            for _ in 0..10_000_000 {
                let requests = [(send, &message), (receive, &place)]
                    .map(|(comm, it)| comm.try_post(it.pointer(), 64, null_mut(), 0));
                requests
                    .into_iter()
                    .for_each(|request| while request.unwrap().unwrap().test() == Ok(None) {});
            }
        });
    }
    assert!(ranks.into_iter().all(|mut rank| rank.exit().success()));
}

#[test]
fn a_child_can_start_the_plugin_whatever_another_thread_was_doing_at_the_fork() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    Rank::on_loopback(&[]).run((), |job, ()| {
        let nccl = job.nccl();
        let starter = std::thread::spawn(|| {
            let nccl = Nccl::load(10);
            (0..100_000)
                .take_while(|_| !IS_OVER.load(Relaxed))
                .for_each(|_| _ = nccl.init_silently().devices());
        });
        sleep_ms(50);
        for _ in 0..30 {
            let child = fork_child(|| assert_eq!(nccl.init_silently().devices(), 1));
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        }
        IS_OVER.store(true, Relaxed);
        starter.join().unwrap();
    });
}
