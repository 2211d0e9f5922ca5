//! Answers a `GET` of each page, on a fixed number of threads and within a fixed time.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// A pair of scrapers and a health probe, with room for a few clients that say nothing.
const THREADS: usize = 8;
/// A request comes in one packet. Reading the answer may take all of Prometheus's default timeout.
const REQUEST_TIME: Duration = Duration::from_secs(2);
const ANSWER_TIME: Duration = Duration::from_secs(10);
const LARGEST_REQUEST: usize = 8192;
const MOST_HEADERS: usize = 64;
/// Keeps a lasting failure, such as a lack of descriptors, from spinning.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Makes the page at a path, if there is one.
type Collect<'a> = &'a (dyn Fn(&str) -> Option<anyhow::Result<String>> + Sync);

pub fn serve(listener: &TcpListener, collect: Collect) {
    let work = || {
        for stream in listener.incoming() {
            match stream {
                // A client that goes away has nobody to be told.
                Ok(stream) => drop(answer(&stream, collect)),
                Err(_) => std::thread::sleep(PAUSE_AFTER_FAILURE),
            }
        }
    };
    std::thread::scope(|scope| (0..THREADS).for_each(|_| drop(scope.spawn(work))));
}

fn answer(mut stream: &TcpStream, collect: Collect) -> io::Result<()> {
    let request = read_request(stream)?;
    let request = request.as_ref().map(|(method, path)| (method.as_str(), path.as_str()));
    let (status, body) = match request {
        Some(("GET" | "HEAD", path)) => match collect(path) {
            Some(Ok(text)) => ("200 OK", text),
            Some(Err(error)) => ("500 Internal Server Error", format!("{error:#}\n")),
            None => ("404 Not Found", "The metrics are at /metrics.\n".into()),
        },
        Some(_) => ("405 Method Not Allowed", String::new()),
        None => ("400 Bad Request", String::new()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if matches!(request, Some(("HEAD", _))) { "" } else { &body },
    );
    let (mut rest, deadline) = (response.as_bytes(), Instant::now() + ANSWER_TIME);
    while !rest.is_empty() {
        stream.set_write_timeout(Some(time_left(deadline)?))?;
        rest = &rest[stream.write(rest)?..];
    }
    Ok(())
}

/// The method and the path without its query, or `None` for what is not a request.
fn read_request(mut stream: &TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut buffer, mut filled, deadline) = ([0; LARGEST_REQUEST], 0, Instant::now() + REQUEST_TIME);
    loop {
        stream.set_read_timeout(Some(time_left(deadline)?))?;
        let read = stream.read(&mut buffer[filled..])?;
        filled += read;
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..filled]) {
            Ok(status) if status.is_complete() => {
                let path = request.path.and_then(|path| path.split('?').next());
                return Ok(request.method.map(String::from).zip(path.map(String::from)));
            }
            Ok(_) if read > 0 && filled < buffer.len() => {}
            _ => return Ok(None),
        }
    }
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut.into())
}
