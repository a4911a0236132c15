use std::time::Duration;

/// Waits that double up to a ceiling, each shortened at random so that nodes fall out of step.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    ceiling: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, ceiling: Duration) -> Self {
        Self { first, ceiling, next: first }
    }

    pub fn wait(&mut self, random: &mut fastrand::Rng) -> Duration {
        let wait = self.next;
        self.next = (wait * 2).min(self.ceiling);
        wait.mul_f32(0.5 + random.f32() / 2.0)
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
