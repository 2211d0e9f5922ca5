//! A small seeded generator, so that a seed replays a run on every machine and release.

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        (self.next() as f64) < probability * u64::MAX as f64
    }

    /// How many trials fail before one with this `probability` succeeds.
    pub fn failures_before_success(&mut self, probability: f64) -> usize {
        let uniform = (self.next() as f64 + 1.0) / u64::MAX as f64;
        if probability > 0.0 { (uniform.ln() / (1.0 - probability).ln()) as usize } else { usize::MAX }
    }

    /// A number up to `most`, in which every order of magnitude is about as likely.
    pub fn scaled(&mut self, most: usize) -> usize {
        let shift = self.below((most + 1).ilog2() as usize + 1);
        self.below((most >> shift) + 1)
    }

    pub fn time(&mut self, most: Duration) -> Duration {
        Duration::from_micros(self.scaled(most.as_micros() as usize) as u64)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Checks the seeds in `BRAID_SEEDS`, or else the first `count`.
pub fn for_each_seed(count: u64, check: fn(u64)) {
    let seeds: Range<u64> = std::env::var("BRAID_SEEDS").map_or(0..count, |text| {
        let (first, end) = text.split_once("..").expect("BRAID_SEEDS takes first..end");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let failed: Vec<_> = seeds.filter(|&seed| catch_unwind(|| check(seed)).is_err()).collect();
    if let Some(seed) = failed.first() {
        panic!("seeds {failed:?} failed; replay with BRAID_SEEDS={seed}..{}", seed + 1);
    }
}
