//! The passive end of every measurement, and the requests that it takes.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use nix::time::ClockId;

/// Several packets of any MTU, and less than TCP's first window of jumbo ones.
pub const BLOCK_BYTES: usize = 32 << 10;
pub const BUFFER_BYTES: usize = 256 << 10;
/// A flow that says nothing for this long has been given up by the other end.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// How often a sink that gets nothing looks at the clock.
const TICK: Duration = Duration::from_millis(20);

/// Each is answered with one byte when it has arrived.
#[derive(Clone, Copy)]
pub enum Request {
    Ping,
    /// [`BLOCK_BYTES`] follow.
    Block,
    /// A stream follows. The bytes of it that arrive in twice `warm_up`, after `warm_up`, are answered too,
    /// and then the nanoseconds of CPU time that receiving took.
    Sink {
        warm_up: Duration,
    },
}

impl Request {
    pub fn encode(self, token: u64) -> Vec<u8> {
        let (kind, micros) = match self {
            Self::Ping => (0_u32, 0),
            Self::Block => (1, 0),
            Self::Sink { warm_up } => (2, warm_up.as_micros() as u32),
        };
        [&token.to_le_bytes()[..], &kind.to_le_bytes(), &micros.to_le_bytes()].concat()
    }

    fn read(mut stream: &TcpStream, token: u64) -> io::Result<Self> {
        let mut words = [0_u32; 4];
        stream.read_exact(bytemuck::bytes_of_mut(&mut words))?;
        let [low, high, kind, micros] = words.map(u32::from_le);
        match (u64::from(high) << 32 | u64::from(low) == token, kind) {
            (true, 0) => Ok(Self::Ping),
            (true, 1) => Ok(Self::Block),
            (true, 2) => Ok(Self::Sink { warm_up: Duration::from_micros(micros.into()) }),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }
}

pub fn spawn(listener: TcpListener, token: u64) {
    thread::spawn(move || {
        for stream in listener.incoming().flat_map(|it| it.inspect_err(|_| thread::sleep(TICK))) {
            // The measuring end reports whatever goes wrong.
            _ = thread::Builder::new().spawn(move || answer(&stream, token));
        }
    });
}

fn answer(mut stream: &TcpStream, token: u64) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(IDLE_LIMIT))?;
    loop {
        let request = Request::read(stream, token)?;
        if let Request::Block = request {
            stream.read_exact(&mut [0; BLOCK_BYTES])?;
        }
        stream.write_all(&[0])?;
        if let Request::Sink { warm_up } = request {
            return sink(stream, warm_up);
        }
    }
}

pub fn thread_cpu_time() -> io::Result<Duration> {
    Ok(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

fn sink(mut stream: &TcpStream, warm_up: Duration) -> io::Result<()> {
    stream.peek(&mut [0])?;
    let (started, mut buffer, mut counted) = (Instant::now(), vec![0; BUFFER_BYTES], 0_u64);
    let cpu = thread_cpu_time()?;
    stream.set_read_timeout(Some(TICK))?;
    while started.elapsed() < 3 * warm_up {
        match stream.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) if started.elapsed() >= warm_up => counted += count as u64,
            Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                return Err(error);
            }
            _ => {}
        }
    }
    let spent = (thread_cpu_time()? - cpu).as_nanos() as u64;
    stream.write_all([counted, spent].map(u64::to_le_bytes).as_flattened())?;
    // Closing with bytes unread would reset the flow, and the count with it.
    stream.set_read_timeout(Some(IDLE_LIMIT))?;
    while stream.read(&mut buffer)? > 0 {}
    Ok(())
}
