//! A token bucket, which may go into debt.

use std::time::Duration;

use crate::Time;

/// What may go at once after a silence, in seconds of the rate. Timers are good to a millisecond.
const BURST: f64 = 0.01;

pub struct Bucket {
    pub per_second: f64,
    tokens: f64,
    filled_at: Time,
}

impl Bucket {
    pub fn new(per_second: f64, now: Time) -> Self {
        Self { per_second, tokens: 1.0, filled_at: now }
    }

    pub fn fill(&mut self, now: Time) -> u64 {
        let elapsed = now - std::mem::replace(&mut self.filled_at, now);
        let most = 1.0 + self.per_second * BURST;
        self.tokens = most.min(self.tokens + elapsed.as_secs_f64() * self.per_second);
        self.tokens as u64
    }

    pub fn spend(&mut self, tokens: u64) {
        self.tokens -= tokens as f64;
    }

    /// When it is worth filling again, if it is empty.
    pub fn ready_at(&self) -> Option<Time> {
        let seconds = ((1.0 - self.tokens) / self.per_second).max(BURST / 20.0);
        let wait = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        (self.tokens < 1.0).then(|| self.filled_at + wait)
    }
}
