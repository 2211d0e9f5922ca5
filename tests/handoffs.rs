//! Checks the mailbox, by which threads hand each other flows and timers, in every interleaving
//! with few preemptions.

#[path = "../src/io/mailbox.rs"]
mod mailbox;

/// Takes the place of the plugin's module of this name.
mod sync {
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::AtomicBool;

    pub fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Condvar};
use loom::thread;

use crate::mailbox::Mailbox;
use crate::sync::{Mutex, lock};

/// An event loop's mailbox, with a flag for its eventfd. loom reports a sleep that never ends as a deadlock.
struct Address<T> {
    mailbox: Mailbox<T>,
    woken: Mutex<bool>,
    waker: Condvar,
}

impl<T> Address<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self { mailbox: Mailbox::default(), woken: Mutex::new(false), waker: Condvar::new() })
    }

    fn wake(&self) {
        *lock(&self.woken) = true;
        self.waker.notify_one();
    }

    fn send(&self, message: T) {
        if self.mailbox.send(message) {
            self.wake();
        }
    }

    /// Turns and sleeps as a worker does, until it has `count` messages.
    fn collect(&self, count: usize) -> Vec<T> {
        let mut mail = Vec::new();
        while mail.len() < count {
            if self.mailbox.has_mail() {
                self.mailbox.receive(&mut mail);
            } else if self.mailbox.park() {
                let mut woken = lock(&self.woken);
                while !std::mem::take(&mut *woken) {
                    woken = self.waker.wait(woken).unwrap();
                }
                drop(woken);
                self.mailbox.unpark();
            } else {
                // The hint of mail was stale, and loom must be told that this is a spin.
                thread::yield_now();
            }
        }
        mail
    }
}

/// Faults of this kind need two or three, and each one more multiplies the time.
const PREEMPTIONS: usize = 3;

fn model(check: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(check);
}

fn meanwhile<T: 'static>(address: &Arc<Address<T>>, run: impl FnOnce(&Address<T>) + 'static) {
    let address = address.clone();
    thread::spawn(move || run(&address));
}

#[test]
fn no_message_is_lost_and_no_sleeper_misses_one() {
    model(|| {
        let address = Address::new();
        (0..2).for_each(|message| meanwhile(&address, move |address| address.send(message)));
        let mut mail = address.collect(2);
        mail.sort();
        assert_eq!(mail, [0, 1]);
    });
}

/// NCCL's thread cancels the background thread's sleep, and so takes on the duty of waking it.
#[test]
fn a_caller_that_takes_the_loop_back_does_not_swallow_a_wake_up() {
    model(|| {
        let address = Address::new();
        meanwhile(&address, |address| address.send(7));
        meanwhile(&address, |address| {
            if address.mailbox.unpark() {
                address.wake();
            }
        });
        assert_eq!(address.collect(1), [7]);
    });
}

#[test]
fn a_flow_passes_from_loop_to_loop_with_all_that_its_last_owner_wrote() {
    // SAFETY: only the thread that last received the flow touches it, which is what loom checks.
    let touch = |flow: &UnsafeCell<u32>| flow.with_mut(|count| unsafe { (*count += 1, *count).1 });
    model(move || {
        let [home, worker] = [(); 2].map(|()| Address::<Box<UnsafeCell<u32>>>::new());
        let back = home.clone();
        meanwhile(&worker, move |worker| {
            let flow = worker.collect(1).remove(0);
            touch(&flow);
            back.send(flow);
        });
        let flow = Box::new(UnsafeCell::new(0));
        touch(&flow);
        worker.send(flow);
        assert_eq!(touch(&home.collect(1)[0]), 3);
    });
}
