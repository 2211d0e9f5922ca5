//! Waits between two views of `braid top`, and hears the keys that end it.

use std::io::stdin;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, read, tcgetpgrp};

/// Control-C is read as a key, since its signal would leave the terminal without echo.
const QUIT_KEYS: [u8; 3] = [b'q', b'Q', 0x03];

/// Holds the terminal's usual mode, if it has taken the terminal.
#[derive(Default)]
pub struct Keyboard(Option<Termios>);

impl Keyboard {
    pub fn take() -> Self {
        // A job in the background would be stopped for changing the mode.
        let usual =
            tcgetattr(stdin()).ok().filter(|_| tcgetpgrp(stdin()).is_ok_and(|group| group == getpgrp()));
        if let Some(mut mode) = usual.clone() {
            mode.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG);
            _ = tcsetattr(stdin(), SetArg::TCSANOW, &mode);
        }
        Self(usual)
    }

    /// Returns whether to go on.
    pub fn wait(&self, time: Duration) -> bool {
        if self.0.is_none() {
            std::thread::sleep(time);
            return true;
        }
        let (deadline, input, mut key) = (Instant::now() + time, stdin(), [0]);
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let limit = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
            let is_ready = poll(&mut [PollFd::new(input.as_fd(), PollFlags::POLLIN)], limit) == Ok(1);
            if is_ready && (read(&input, &mut key) != Ok(1) || QUIT_KEYS.contains(&key[0])) {
                return false;
            }
        }
        true
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        if let Some(usual) = &self.0 {
            _ = tcsetattr(stdin(), SetArg::TCSANOW, usual);
        }
    }
}
