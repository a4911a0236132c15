//! Whose turn it is to send, and whose timer is next. Idle streams cost nothing here.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::{StreamId, Time, USUAL_QUEUE};

/// A stream's own record of where it stands.
pub struct Standing {
    ready: bool,
    blocked: bool,
    timer: Time,
}

#[derive(Default)]
pub struct Schedule {
    ready: VecDeque<StreamId>,
    /// Waiting for room in a send queue: those that got none last time, and those that got some.
    starved: Vec<StreamId>,
    served: Vec<StreamId>,
    timers: BinaryHeap<Reverse<(Time, StreamId)>>,
}

impl Schedule {
    #[inline]
    pub fn wake(&mut self, stream: StreamId, standing: &mut Standing) {
        if !std::mem::replace(&mut standing.ready, true) {
            self.ready.push_back(stream);
        }
    }

    #[inline]
    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    /// Follow it with [`Standing::start_turn`].
    #[inline]
    pub fn next(&mut self) -> Option<StreamId> {
        self.ready.pop_front()
    }

    pub fn block(&mut self, stream: StreamId, standing: &mut Standing, was_served: bool) {
        if !std::mem::replace(&mut standing.blocked, true) {
            (if was_served { &mut self.served } else { &mut self.starved }).push(stream);
        }
    }

    /// Puts the blocked ahead of the ready, the starved first. `unblock` is [`Standing::unblock`].
    #[inline]
    pub fn retry_blocked(&mut self, mut unblock: impl FnMut(StreamId) -> bool) {
        while let Some(stream) = self.served.pop().or_else(|| self.starved.pop()) {
            if unblock(stream) {
                self.ready.push_front(stream);
            }
        }
    }

    /// A timer that has moved later is left to fire early, which saves a heap operation per send.
    #[inline]
    pub fn arm(&mut self, stream: StreamId, standing: &mut Standing, deadline: Time) {
        if deadline < standing.timer {
            standing.timer = deadline;
            self.timers.push(Reverse((deadline, stream)));
        }
    }

    pub fn shrink(&mut self) {
        self.ready.shrink_to(USUAL_QUEUE);
        self.starved.shrink_to(USUAL_QUEUE);
        self.served.shrink_to(USUAL_QUEUE);
        self.timers.shrink_to(USUAL_QUEUE);
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.timers.peek().map_or(Time::NEVER, |Reverse((deadline, _))| *deadline)
    }

    #[inline]
    pub fn take_due(&mut self, now: Time) -> Option<StreamId> {
        (self.deadline() <= now).then_some(())?;
        self.timers.pop().map(|Reverse((_, stream))| stream)
    }
}

impl Standing {
    pub fn new() -> Self {
        Self { ready: false, blocked: false, timer: Time::NEVER }
    }

    #[inline]
    pub fn start_turn(&mut self) {
        self.ready = false;
    }

    /// True if the stream was not ready already.
    pub fn unblock(&mut self) -> bool {
        self.blocked = false;
        !std::mem::replace(&mut self.ready, true)
    }

    /// False for a timer that an earlier one has replaced.
    pub fn fire(&mut self, now: Time) -> bool {
        let is_due = self.timer <= now;
        if is_due {
            self.timer = Time::NEVER;
        }
        is_due
    }
}
