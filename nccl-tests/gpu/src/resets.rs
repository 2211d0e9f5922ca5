//! Resets this process's busy TCP connections from inside, which needs no privilege.

use std::os::fd::RawFd;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, mem};

pub const NOTICE: &str = "the test reset a flow";
/// Several resets in the shortest case, with time between them for a flow to be replaced.
const PERIOD: Duration = Duration::from_millis(100);
/// NCCL's own sockets, which would not survive, carry only kilobytes of set-up.
const FLOW_BYTES: u64 = 1 << 20;
const TCP_ESTABLISHED: u8 = 1;

/// The start of Linux's `tcp_info`.
#[repr(C)]
#[derive(Default)]
struct TcpInfo {
    state: u8,
    unused: [u64; 14],
    bytes_acked: u64,
    bytes_received: u64,
}

pub struct Resetter(Option<(Sender<()>, JoinHandle<()>)>);

impl Resetter {
    pub fn start() -> Self {
        let (running, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut turn = 0;
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                turn += 1;
                if reset_a_flow(turn) {
                    println!("{NOTICE}");
                }
            }
        });
        Self(Some((running, thread)))
    }
}

impl Drop for Resetter {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            thread.join().expect("the resetting thread panicked");
        }
    }
}

fn reset_a_flow(turn: usize) -> bool {
    let descriptors = fs::read_dir("/proc/self/fd").expect("/proc is mounted").flatten();
    let flows: Vec<RawFd> = descriptors
        .filter_map(|fd| fd.file_name().to_str()?.parse().ok())
        .filter(|&fd| is_flow(fd))
        .collect();
    // Looking again leaves only an instant in which the number could pass to another socket.
    turn.checked_rem(flows.len()).is_some_and(|at| is_flow(flows[at]) && disconnect(flows[at]))
}

fn is_flow(fd: RawFd) -> bool {
    let mut info = TcpInfo::default();
    let mut len = mem::size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes of plain integers, and refuses what is not TCP.
    let failed =
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) };
    failed == 0 && info.state == TCP_ESTABLISHED && info.bytes_acked + info.bytes_received >= FLOW_BYTES
}

/// Connecting to no address sends the peer a reset, and leaves the descriptor open with an error.
fn disconnect(fd: RawFd) -> bool {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    // SAFETY: the address is as long as stated, and the descriptor stays its owner's.
    unsafe { libc::connect(fd, &nowhere, mem::size_of_val(&nowhere) as _) == 0 }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    fn connection_that_carried(bytes: u64) -> [TcpStream; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut far, _) = listener.accept().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| near.write_all(&vec![0; bytes as usize]).unwrap());
            far.read_exact(&mut vec![0; bytes as usize]).unwrap();
        });
        [near, far]
    }

    #[test]
    fn resets_both_ends_of_a_busy_connection_and_spares_a_quiet_one() {
        let [mut near, mut far] = connection_that_carried(FLOW_BYTES / 2);
        assert!(!reset_a_flow(0));
        let busy = connection_that_carried(FLOW_BYTES);
        assert!(reset_a_flow(0));
        for mut end in busy {
            assert_eq!(end.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
        near.write_all(&[7]).unwrap();
        assert_eq!(far.read(&mut [0]).unwrap(), 1);
    }
}
