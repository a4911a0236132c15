//! When to ask about a tail that nobody has acknowledged. No later frame would show its loss.

use std::time::{Duration, Instant};

const SHORTEST_WAIT: Duration = Duration::from_micros(50);
const LONGEST_WAIT: Duration = Duration::from_millis(20);
/// How long a node may give no status while there is data for it to acknowledge.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Tail {
    round_trip: Duration,
    nudge_at: Option<Instant>,
    probe_at: Option<Instant>,
}

#[derive(Debug, PartialEq)]
pub enum Due {
    /// Ask on the group, where the question cannot overtake the data.
    Nudge,
    /// Ask over their links those who have not answered.
    Probe,
}

impl Tail {
    /// Follows the slowest node.
    pub fn observe(&mut self, round_trip: Duration) {
        self.round_trip = round_trip.max(self.round_trip * 7 / 8);
    }

    fn wait(&self) -> Duration {
        (self.round_trip * 2).clamp(SHORTEST_WAIT, LONGEST_WAIT)
    }

    pub fn sent(&mut self, now: Instant, by_multicast: bool) {
        if by_multicast {
            self.nudge_at = Some(now + self.wait());
        }
        self.keep_watching(now);
    }

    pub fn keep_watching(&mut self, now: Instant) {
        if self.probe_at.is_none() {
            self.probe_at = Some(now + PATIENCE.max(self.wait() * 4));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.nudge_at.into_iter().chain(self.probe_at).min()
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Due> {
        if self.nudge_at.take_if(|at| *at <= now).is_some() {
            self.probe_at = Some(now + self.wait() * 2);
            return Some(Due::Nudge);
        }
        self.probe_at.take_if(|at| *at <= now).map(|_| Due::Probe)
    }
}
