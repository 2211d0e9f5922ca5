//! The meeting point in rank 0. It admits the ranks, carries their letters, and tells all of them
//! which rank ended the run.

use std::io::{self, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::wire::{self, HEARTBEAT, Hello, MAX_HELLO_BYTES, Member, ToHub, ToRank};

/// A rank's death makes its peers fail too, and they may report first. This is long enough for the
/// closed connection of the real cause to show.
const BLAME_DELAY: Duration = Duration::from_millis(300);
/// A job that cannot start still admits ranks for this long, so that they too learn why.
const LATECOMER_GRACE: Duration = Duration::from_secs(1);
const ACCEPT_POLL: Duration = Duration::from_millis(2);

enum Event {
    Joined(Hello, Arc<TcpStream>),
    Said(usize, ToHub),
    Lost(usize, io::Error),
}

struct Hub {
    seats: Vec<Option<(Member, Arc<TcpStream>)>>,
    events: mpsc::Receiver<Event>,
    timeout: Duration,
    last_heartbeat: Instant,
}

/// Serves one job from threads of its own.
pub fn spawn(listener: TcpListener, ranks: usize, work: String, timeout: Duration) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (sender, events) = mpsc::channel();
    let mut hub = Hub { seats: vec![None; ranks], events, timeout, last_heartbeat: Instant::now() };
    thread::spawn(move || {
        let outcome = hub.admit(listener, &sender, &work).and_then(|()| hub.relay());
        hub.broadcast(&outcome.map_or_else(ToRank::Abort, |()| ToRank::Dismissed));
    });
    Ok(())
}

/// Turns one connection into events. One that does not begin with a greeting is dropped.
fn listen_to(stream: TcpStream, events: &mpsc::Sender<Event>, timeout: Duration) -> Option<()> {
    wire::configure(&stream, timeout).ok()?;
    let stream = Arc::new(stream);
    let mut reader = BufReader::new(&*stream);
    let hello: Hello = wire::receive_within(&mut reader, MAX_HELLO_BYTES).ok()?;
    let rank = hello.member.rank;
    events.send(Event::Joined(hello, stream.clone())).ok()?;
    loop {
        match wire::receive(&mut reader) {
            Ok(ToHub::Alive) => {}
            Ok(message) => events.send(Event::Said(rank, message)).ok()?,
            Err(error) => return events.send(Event::Lost(rank, error)).ok(),
        }
    }
}

impl Hub {
    fn admit(
        &mut self,
        listener: TcpListener,
        sender: &mpsc::Sender<Event>,
        work: &str,
    ) -> Result<(), String> {
        let (mut deadline, timeout, mut fault) = (Instant::now() + self.timeout, self.timeout, None);
        while self.seats.iter().any(Option::is_none) && Instant::now() < deadline {
            while let Ok((stream, _)) = listener.accept() {
                let sender = sender.clone();
                thread::spawn(move || listen_to(stream, &sender, timeout));
            }
            let found = match self.next_event(ACCEPT_POLL) {
                Some(Event::Joined(hello, stream)) => self.seat(hello, stream, work).err(),
                Some(Event::Lost(rank, error)) => Some(self.obituary(rank, &error)),
                _ => None,
            };
            if fault.is_none() && found.is_some() {
                (fault, deadline) = (found, Instant::now() + LATECOMER_GRACE);
            }
        }
        if let Some(reason) = fault.or_else(|| self.absentees()) {
            return Err(reason);
        }
        // A rank that goes on to the next run must find this port closed.
        drop(listener);
        self.broadcast(&ToRank::Welcome(self.seats.iter().flatten().map(|seat| seat.0.clone()).collect()));
        Ok(())
    }

    fn seat(&mut self, hello: Hello, stream: Arc<TcpStream>, work: &str) -> Result<(), String> {
        if let Some(objection) = self.objection(&hello, work) {
            let _ = wire::send(&stream, &ToRank::Abort(objection.clone()));
            return Err(objection);
        }
        let rank = hello.member.rank;
        self.seats[rank] = Some((hello.member, stream));
        Ok(())
    }

    fn absentees(&self) -> Option<String> {
        let absent = (0..self.seats.len()).filter(|&rank| self.seats[rank].is_none());
        let names = absent.map(|rank| self.name(rank)).collect::<Vec<_>>().join(", ");
        (!names.is_empty()).then(|| format!("{names} did not come within {} s", self.timeout.as_secs()))
    }

    fn objection(&self, hello: &Hello, work: &str) -> Option<String> {
        let (member, ranks) = (&hello.member, self.seats.len());
        match self.seats.get(member.rank).filter(|_| hello.ranks == ranks) {
            None => Some(format!("{member} expects {} ranks, but rank 0 expects {ranks}", hello.ranks)),
            Some(Some((first, _))) => Some(format!("{first} and {member} claim the same rank")),
            Some(None) => (hello.work != work)
                .then(|| format!("{member} was started with other flags or another version than rank 0")),
        }
    }

    fn relay(&mut self) -> Result<(), String> {
        let ranks = self.seats.len();
        let mut posts: Vec<Option<Vec<(usize, Value)>>> = vec![None; ranks];
        let mut leaving = 0;
        while leaving < ranks {
            match self.next_event(HEARTBEAT) {
                Some(Event::Said(rank, ToHub::Post(letters))) => {
                    posts[rank] = Some(letters);
                    if posts.iter().all(Option::is_some) {
                        self.deliver(posts.iter_mut().filter_map(Option::take).flatten());
                    }
                }
                Some(Event::Said(_, ToHub::Leaving)) => leaving += 1,
                Some(Event::Said(rank, ToHub::Failed(reason))) => return Err(self.blame(rank, &reason)),
                Some(Event::Lost(rank, error)) => return Err(self.obituary(rank, &error)),
                _ => {}
            }
        }
        Ok(())
    }

    fn deliver(&self, letters: impl Iterator<Item = (usize, Value)>) {
        let mut mail = vec![Vec::new(); self.seats.len()];
        for (addressee, letter) in letters.filter(|(addressee, _)| *addressee < self.seats.len()) {
            mail[addressee].push(letter);
        }
        for ((_, stream), letters) in self.seats.iter().flatten().zip(mail) {
            let _ = wire::send(stream, &ToRank::Mail(letters));
        }
    }

    fn blame(&mut self, reporter: usize, reason: &str) -> String {
        let deadline = Instant::now() + BLAME_DELAY;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Some(Event::Lost(rank, error)) = self.next_event(left) {
                return self.obituary(rank, &error);
            }
        }
        format!("{} failed: {}", self.name(reporter), reason.replace(char::is_control, " "))
    }

    fn obituary(&self, rank: usize, error: &io::Error) -> String {
        format!("{} {}", self.name(rank), wire::fate(error, self.timeout))
    }

    fn name(&self, rank: usize) -> String {
        let seat = self.seats.get(rank).and_then(Option::as_ref);
        seat.map_or(format!("rank {rank}"), |(member, _)| member.to_string())
    }

    fn next_event(&mut self, patience: Duration) -> Option<Event> {
        if self.last_heartbeat.elapsed() >= HEARTBEAT {
            self.broadcast(&ToRank::Alive);
            self.last_heartbeat = Instant::now();
        }
        self.events.recv_timeout(patience).ok()
    }

    /// Rank 0 hears last, because its exit ends the hub. A failed write shows up as a lost reader.
    fn broadcast(&self, message: &ToRank) {
        for (_, stream) in self.seats.iter().rev().flatten() {
            let _ = wire::send(stream, message);
        }
    }
}
