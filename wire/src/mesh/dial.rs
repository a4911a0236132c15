//! When to try again to reach a node.

use std::net::SocketAddr;
use std::time::Duration;

use crate::{Backoff, LinkId, NodeId, Time};

/// How long an unanswered attempt has before another joins it.
const PACE: Duration = Duration::from_millis(200);
/// After this long the node is probably gone, and is tried less often.
const EAGER_FOR: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Callee {
    Peer(NodeId),
    /// Whoever is at that address.
    Seed(SocketAddr),
}

/// Keeps up to two attempts going. The older is left to finish, for a slow network. The newer is
/// replaced often, so that the end of a partition is noticed without the kernel's long retries.
pub struct Dialler {
    pub address: SocketAddr,
    pub due: Time,
    pub attempts: Vec<LinkId>,
    /// Attempts that found nobody listening.
    pub vacancies: u32,
    pub has_failed: bool,
    since: Time,
    backoff: Backoff,
}

impl Dialler {
    pub fn new(address: SocketAddr, now: Time) -> Self {
        Self {
            address,
            due: now,
            attempts: Vec::new(),
            vacancies: 0,
            has_failed: false,
            since: now,
            backoff: Backoff::new(Duration::from_millis(2), PACE),
        }
    }

    /// Records an attempt, and gives the one that it replaces. `crowd` counts all diallers.
    pub fn start(
        &mut self,
        link: LinkId,
        crowd: usize,
        now: Time,
        random: &mut fastrand::Rng,
    ) -> Option<LinkId> {
        let replaced = (self.attempts.len() > 1).then(|| self.attempts.pop()).flatten();
        self.attempts.push(link);
        let pace = PACE.mul_f32(0.5 + random.f32() / 2.0) * (1 + crowd as u32 / 16);
        self.due = now + pace * self.weariness(now);
        replaced
    }

    pub fn fail(&mut self, link: LinkId, now: Time, random: &mut fastrand::Rng) {
        self.attempts.retain(|each| *each != link);
        self.has_failed = true;
        self.due = self.due.min(now + self.backoff.wait(random) * self.weariness(now));
    }

    fn weariness(&self, now: Time) -> u32 {
        if now - self.since < EAGER_FOR { 1 } else { 5 }
    }
}
