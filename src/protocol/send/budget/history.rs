//! What an interface carried in its last few epochs, and on how many flows and threads.

/// A rate is the mean of this many epochs, which is also the length of a probe that goes well.
pub(super) const EPOCHS: usize = 8;
/// Even in a steady job, TCP takes some round trips to use what idled flows have left.
const LEAST_SCATTER: f64 = 1.25;

/// Totals over the time in which some comm was busy.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Epoch {
    pub bytes: f64,
    pub seconds: f64,
    pub flow_seconds: f64,
    pub writing_seconds: f64,
    /// Bytes that the many flows still held when there came to be few. They could double the rate of those.
    pub leftover: f64,
}

/// The last epochs with few flows, or with many.
#[derive(Debug, Default)]
pub(super) struct History {
    epochs: [Epoch; EPOCHS],
    pub count: usize,
}

impl History {
    pub fn push(&mut self, epoch: Epoch) {
        self.epochs[self.count % EPOCHS] = epoch;
        self.count += 1;
    }

    fn sum(&self, field: fn(&Epoch) -> f64) -> f64 {
        self.epochs.iter().map(field).sum()
    }

    fn ratio(&self, bytes: fn(&Epoch) -> f64, time: fn(&Epoch) -> f64) -> f64 {
        self.sum(bytes) / self.sum(time).max(f64::MIN_POSITIVE)
    }

    pub fn rate(&self) -> f64 {
        self.ratio(|it| it.bytes, |it| it.seconds)
    }

    /// The geometric standard deviation of the epochs' rates, about their mean.
    pub fn scatter(&self) -> f64 {
        let (rate, epochs) = (self.rate(), &self.epochs[..self.count.min(EPOCHS)]);
        let squares: f64 = epochs.iter().map(|it| (it.bytes / it.seconds / rate).ln().powi(2)).sum();
        (squares / epochs.len() as f64).sqrt().exp().max(LEAST_SCATTER)
    }

    pub fn flows(&self) -> f64 {
        self.ratio(|it| it.flow_seconds, |it| it.seconds)
    }

    pub fn writers(&self) -> f64 {
        self.ratio(|it| it.writing_seconds, |it| it.seconds)
    }

    pub fn flow_rate(&self) -> f64 {
        self.ratio(|it| it.bytes - it.leftover, |it| it.flow_seconds)
    }
}
