//! Runs plans over a plugin from one spinning thread, as NCCL's proxy does.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::plan::{Link, Plan, Shape, Step};
use crate::job::team::Team;
use crate::plugin::{Handle, Net, Receiver, Sender, Window};

/// The clock is read only once in this many idle passes, to keep it off the measured path.
const PASSES_PER_CLOCK_READ: u32 = 256;

/// A message's bytes, and a number that both of its ends know and no other message has.
pub struct Message<Bytes> {
    pub id: u64,
    pub bytes: Bytes,
}

/// Stands in for the GPU: consumes what a step receives and produces what it sends.
pub trait Kernel {
    fn step(&mut self, step: &Step, received: Option<Message<&[u8]>>, sent: Option<Message<&mut [u8]>>);

    /// Where in the pool a message lies, if it is sent from there and not from what `step` wrote.
    fn ready_made(&self, _id: u64, _bytes: usize) -> Option<Range<usize>> {
        None
    }
}

/// The connections that some plans need.
pub struct Wiring {
    shape: Shape,
    incoming: Vec<Link>,
    outgoing: Vec<Link>,
}

impl Wiring {
    pub fn of<'a>(shape: Shape, plans: impl IntoIterator<Item = &'a Plan>) -> Self {
        let (mut incoming, mut outgoing) = (Vec::new(), Vec::new());
        for lane in plans.into_iter().flat_map(|plan| &plan.lanes) {
            incoming.extend(lane.from.filter(|link| !incoming.contains(link)));
            outgoing.extend(lane.to.filter(|link| !outgoing.contains(link)));
        }
        Self { shape, incoming, outgoing }
    }

    fn window(&self, link: &Link, sends: bool) -> Window {
        self.shape.window(link, sends, if sends { &self.outgoing } else { &self.incoming })
    }

    pub fn buffer_bytes(&self) -> usize {
        let received = self.incoming.iter().map(|link| self.window(link, false));
        received.chain(self.outgoing.iter().map(|link| self.window(link, true))).map(|it| it.bytes()).sum()
    }
}

/// Where a lane stands, with its connections looked up.
struct Cursor {
    receiver: Option<usize>,
    sender: Option<usize>,
    next_step: usize,
}

pub struct Engine<'net> {
    rank: usize,
    wiring: Wiring,
    /// In the order of the wiring's links.
    receivers: Vec<Receiver<'net>>,
    senders: Vec<Sender<'net>>,
    timeout: Duration,
}

fn message_id(from: usize, to: usize, link: &Link, number: usize) -> u64 {
    (number as u64) << 32 | (from << 20 | to << 8 | link.channel << 2 | link.route as usize) as u64
}

fn rank_list(peers: impl Iterator<Item = usize>) -> String {
    let peers: BTreeSet<_> = peers.collect();
    peers.iter().map(|peer| format!("rank {peer}")).collect::<Vec<_>>().join(", ")
}

/// The peers of those `links` whose `ends` are still missing.
fn unconnected<'a, T>(links: &'a [Link], ends: &'a [Option<T>]) -> impl Iterator<Item = usize> + 'a {
    links.iter().zip(ends).filter(|(_, end)| end.is_none()).map(|(link, _)| link.peer)
}

impl<'net> Engine<'net> {
    pub fn connect(
        net: &'net Net,
        device: usize,
        team: &Team,
        wiring: Wiring,
        pool: &'net [u8],
        timeout: Duration,
    ) -> Result<Self> {
        let (mut listeners, mut invitations) = (Vec::new(), Vec::new());
        for link in &wiring.incoming {
            let (listener, handle) = net.listen(device)?;
            listeners.push(listener);
            invitations.push((link.peer, (Link { peer: team.rank, ..*link }, handle)));
        }
        let handles: HashMap<Link, Handle> = team.exchange(invitations)?.into_iter().collect();
        let dial =
            |link| net.dial(device, *handles.get(link).context("the ranks disagree on their connections")?);
        let mut dialers = wiring.outgoing.iter().map(dial).collect::<Result<Vec<_>>>()?;

        let mut receivers: Vec<_> = listeners.iter().map(|_| None).collect();
        let mut senders: Vec<_> = dialers.iter().map(|_| None).collect();
        let deadline = Instant::now() + timeout;
        loop {
            for ((link, dialer), end) in wiring.outgoing.iter().zip(&mut dialers).zip(&mut senders) {
                let made = dialer.poll(wiring.window(link, true));
                *end = end.take().or(made.with_context(|| format!("connecting to rank {}", link.peer))?);
            }
            for ((link, listener), end) in wiring.incoming.iter().zip(&mut listeners).zip(&mut receivers) {
                let made = listener.poll(wiring.window(link, false));
                *end = end.take().or(made.with_context(|| format!("accepting rank {}", link.peer))?);
            }
            let missing = rank_list(
                unconnected(&wiring.outgoing, &senders).chain(unconnected(&wiring.incoming, &receivers)),
            );
            if missing.is_empty() {
                break;
            }
            let seconds = timeout.as_secs();
            ensure!(
                Instant::now() < deadline,
                "no connection with {missing} after {seconds} s: check NCCL_SOCKET_IFNAME"
            );
            std::thread::yield_now();
        }
        let receivers = receivers.into_iter().flatten().collect();
        let senders =
            senders.into_iter().flatten().map(|sender| sender.with_pool(pool)).collect::<Result<_>>()?;
        Ok(Self { rank: team.rank, wiring, receivers, senders, timeout })
    }

    /// Runs `plan` that many times, each after the last has wholly finished on this rank.
    pub fn run(&mut self, plan: &Plan, times: u32, kernel: &mut impl Kernel) -> Result<()> {
        let find = |links: &[Link], link: Option<Link>| {
            link.map(|link| {
                links.iter().position(|known| *known == link).expect("the wiring covers the plan")
            })
        };
        let cursors = plan.lanes.iter().map(|lane| Cursor {
            receiver: find(&self.wiring.incoming, lane.from),
            sender: find(&self.wiring.outgoing, lane.to),
            next_step: 0,
        });
        let mut cursors: Vec<_> = cursors.collect();
        for _ in 0..times {
            for (lane, cursor) in plan.lanes.iter().zip(&mut cursors) {
                cursor.next_step = 0;
                if let Some(index) = cursor.receiver {
                    self.receivers[index].expect(lane.steps.iter().filter(|step| step.receives).count());
                }
            }
            if let Some(kept) = &plan.kept {
                kernel.step(kept, None, None);
            }
            self.finish(plan, &mut cursors, kernel)?;
        }
        Ok(())
    }

    fn finish(&mut self, plan: &Plan, cursors: &mut [Cursor], kernel: &mut impl Kernel) -> Result<()> {
        let (mut idle_passes, mut idle_since) = (0_u32, None);
        loop {
            let (mut moved, mut finished) = (false, true);
            for (lane, cursor) in plan.lanes.iter().zip(&mut *cursors) {
                moved |= self.advance(&lane.steps, cursor, kernel)?;
                finished &= cursor.next_step == lane.steps.len()
                    && cursor.sender.is_none_or(|index| self.senders[index].is_idle());
            }
            if finished {
                return Ok(());
            }
            if moved {
                (idle_passes, idle_since) = (0, None);
                continue;
            }
            idle_passes = idle_passes.wrapping_add(1);
            if idle_passes.is_multiple_of(PASSES_PER_CLOCK_READ)
                && idle_since.get_or_insert_with(Instant::now).elapsed() > self.timeout
            {
                bail!("no message moved for {} s, waiting for {}", self.timeout.as_secs(), self.awaited());
            }
            std::thread::yield_now();
        }
    }

    /// One pass over one lane. Returns whether anything moved.
    fn advance(&mut self, steps: &[Step], cursor: &mut Cursor, kernel: &mut impl Kernel) -> Result<bool> {
        let mut from =
            cursor.receiver.map(|index| (&self.wiring.incoming[index], &mut self.receivers[index]));
        let mut to = cursor.sender.map(|index| (&self.wiring.outgoing[index], &mut self.senders[index]));
        let mut moved = false;
        if let Some((link, receiver)) = &mut from {
            moved |= receiver.progress().with_context(|| format!("receiving from rank {}", link.peer))?;
        }
        while let Some(step) = steps.get(cursor.next_step) {
            let (from, mut to) =
                (from.as_mut().filter(|_| step.receives), to.as_mut().filter(|_| step.sends));
            let received = from.as_ref().and_then(|(link, receiver)| {
                let id = message_id(link.peer, self.rank, link, receiver.released());
                Some(Message { id, bytes: receiver.arrived()? })
            });
            let sent = to.as_mut().and_then(|(link, sender)| {
                let id = message_id(self.rank, link.peer, link, sender.submitted());
                Some(Message { id, bytes: &mut sender.vacant()?[..step.bytes] })
            });
            if received.is_some() != step.receives || sent.is_some() != step.sends {
                break;
            }
            if let Some(Message { bytes, .. }) = received {
                ensure!(
                    bytes.len() == step.bytes,
                    "a message of {} bytes arrived as {}",
                    step.bytes,
                    bytes.len()
                );
            }
            let ready_made = sent.as_ref().and_then(|message| kernel.ready_made(message.id, step.bytes));
            kernel.step(step, received, sent);
            if let Some((_, receiver)) = from {
                receiver.release();
            }
            if let Some((_, sender)) = to {
                match ready_made {
                    Some(stretch) => sender.submit_from_pool(stretch),
                    None => sender.submit(step.bytes),
                }
            }
            cursor.next_step += 1;
            moved = true;
        }
        if let Some((link, sender)) = &mut to {
            moved |= sender.progress().with_context(|| format!("sending to rank {}", link.peer))?;
        }
        Ok(moved)
    }

    fn awaited(&self) -> String {
        let sources = self.wiring.incoming.iter().zip(&self.receivers).filter(|(_, end)| !end.is_idle());
        let sinks = self.wiring.outgoing.iter().zip(&self.senders).filter(|(_, end)| !end.is_idle());
        rank_list(sources.map(|(link, _)| link.peer).chain(sinks.map(|(link, _)| link.peer)))
    }
}
