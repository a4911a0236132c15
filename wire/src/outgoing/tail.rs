//! When to ask about a tail that nobody has acknowledged. No later frame would show its loss.

use std::time::Duration;

use crate::Time;

const SHORTEST_WAIT: Duration = Duration::from_micros(50);
const LONGEST_WAIT: Duration = Duration::from_millis(20);
/// How long a node may give no status while there is data for it to acknowledge.
const PATIENCE: Duration = Duration::from_millis(20);
/// Where no loss would go unseen, asking again only frees memory sooner.
const LONG_PATIENCE: Duration = Duration::from_millis(150);

pub struct Tail {
    round_trip: Duration,
    /// For an answer.
    wait: Duration,
    nudge_at: Time,
    probe_at: Time,
}

#[derive(Debug, PartialEq)]
pub enum Due {
    /// Ask on the group, where the question cannot overtake the data.
    Nudge,
    /// Ask over their links those who have not answered.
    Probe,
}

impl Tail {
    pub fn new() -> Self {
        let (nudge_at, probe_at) = (Time::NEVER, Time::NEVER);
        Self { round_trip: Duration::ZERO, wait: SHORTEST_WAIT, nudge_at, probe_at }
    }

    /// Follows the slowest node.
    pub fn observe(&mut self, round_trip: Duration) {
        self.round_trip = round_trip.max(self.round_trip * 7 / 8);
        self.wait = (self.round_trip * 2).clamp(SHORTEST_WAIT, LONGEST_WAIT);
    }

    #[inline]
    pub fn nudge_soon(&mut self, now: Time) {
        self.nudge_at = now + self.wait;
    }

    pub fn will_nudge(&self) -> bool {
        self.nudge_at != Time::NEVER
    }

    /// It follows every send, so it computes nothing while a probe is planned.
    #[inline(always)]
    pub fn plan_first_probe(&mut self, now: Time) {
        if self.probe_at == Time::NEVER {
            self.probe_at = now + self.patience();
        }
    }

    /// On a slow path it is 64 round trips, or probes would be a large part of a light flow.
    #[inline(always)]
    fn patience(&self) -> Duration {
        (self.wait * 32).clamp(PATIENCE, LONG_PATIENCE)
    }

    /// For a node that has yet to acknowledge.
    pub fn plan_next_probe(&mut self, now: Time, is_pressing: bool) {
        let patience = if is_pressing { self.patience() } else { LONG_PATIENCE };
        self.probe_at = self.probe_at.min(now + patience);
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.nudge_at.min(self.probe_at)
    }

    pub fn take_due(&mut self, now: Time) -> Option<Due> {
        if self.nudge_at <= now {
            (self.nudge_at, self.probe_at) = (Time::NEVER, now + self.wait * 2);
            return Some(Due::Nudge);
        }
        (self.probe_at <= now).then(|| {
            self.probe_at = Time::NEVER;
            Due::Probe
        })
    }
}
