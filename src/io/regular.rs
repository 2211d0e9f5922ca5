//! Spots a lane whose input nearly all comes on one flow, as in a chain of small messages.
//!
//! Reading that flow without asking epoll first takes a system call out of each message's latency.

use nix::sys::epoll::EpollEvent;

/// A flow gains a point for each of its events, up to twice this, and is a regular from here on.
const REGULAR_FROM: u32 = 8;
/// It loses this many for another flow's, so two that take turns make no regular.
const PENALTY: u32 = 3;
/// One turn in this many still asks epoll, which delays other flows by a few microseconds.
const TURNS_PER_POLL: u32 = 8;

/// A read this large takes so long that a call to epoll is nothing beside it, and a wait for one is not.
const BULK_READ: usize = 16 << 10;

#[derive(Debug, Default)]
pub(super) struct Regular {
    key: usize,
    points: u32,
    turn: u32,
}

impl Regular {
    /// The key of the flow to read in this turn, in place of asking epoll.
    pub fn guess(&mut self) -> Option<usize> {
        self.turn = (self.turn + 1) % TURNS_PER_POLL;
        (self.points >= REGULAR_FROM && self.turn > 0).then_some(self.key)
    }

    pub fn handle_events(&mut self, events: &[EpollEvent]) {
        events.iter().for_each(|event| self.handle_input(event.data() as usize));
    }

    /// Notes what a guess brought. It earns no points, since other flows had no such chance.
    pub fn handle_read(&mut self, bytes: usize) {
        if bytes >= BULK_READ {
            self.points = 0;
        }
    }

    fn handle_input(&mut self, key: usize) {
        if key == self.key || self.points == 0 {
            (self.key, self.points) = (key, (self.points + 1).min(2 * REGULAR_FROM));
        } else {
            self.points = self.points.saturating_sub(PENALTY);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesses_after(keys: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut regular = Regular::default();
        keys.for_each(|key| regular.handle_input(key));
        (0..TURNS_PER_POLL).filter_map(|_| regular.guess()).collect()
    }

    #[test]
    fn only_a_flow_with_nearly_all_the_input_is_guessed_and_epoll_keeps_a_turn() {
        assert_eq!(guesses_after((0..99).map(|at| if at % 49 == 0 { 1 } else { 5 })), [5; 7]);
        assert_eq!(guesses_after((0..99).map(|at| at % 2)), []);
        assert_eq!(guesses_after([5; 99].into_iter().chain([1, 2, 3])), []);
    }

    #[test]
    fn a_bulk_flow_is_no_regular() {
        let mut regular = Regular { key: 5, points: REGULAR_FROM, turn: 0 };
        regular.handle_read(BULK_READ - 1);
        assert_eq!(regular.guess(), Some(5));
        regular.handle_read(BULK_READ);
        assert_eq!(regular.guess(), None);
    }
}
