//! Deadlines for application tasks. The engine keeps them, so they work on any executor, and on
//! simulated time.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Waker;

use fabricast_wire::Time;

use super::sync::AtomicWaker;
use super::{Command, Hub};
use crate::UNWAKEABLE;

/// It may ring early. Many waits in a row then cost the engine one entry for each timeout's length.
pub struct Alarm {
    waker: Arc<AtomicWaker>,
    set_for: Time,
}

impl Default for Alarm {
    fn default() -> Self {
        Self { waker: Arc::default(), set_for: Time::NEVER }
    }
}

impl Alarm {
    /// Whether the deadline has passed. If not, `waker` is woken by then.
    pub fn has_passed(&mut self, hub: &Hub, deadline: Time, waker: &Waker) -> bool {
        if waker.will_wake(UNWAKEABLE) {
            return deadline <= hub.now();
        }
        self.waker.register(waker);
        let now = hub.now();
        if now < deadline
            && deadline < Time::NEVER
            && (self.set_for <= now || deadline < self.set_for)
        {
            self.set_for = deadline;
            // A broker that has stopped has woken every task.
            let _ = hub.command(Command::Alarm(deadline, Arc::downgrade(&self.waker)));
        }
        deadline <= now
    }
}

/// The engine's end.
#[derive(Default)]
pub struct Alarms(BTreeMap<Time, Vec<Weak<AtomicWaker>>>);

impl Alarms {
    pub fn set(&mut self, time: Time, waker: Weak<AtomicWaker>) {
        self.0.entry(time).or_default().push(waker);
    }

    /// Rings those that are due, and gives the time of the next.
    pub fn ring(&mut self, now: Time) -> Time {
        let due = self.0.extract_if(..=now, |_, _| true).flat_map(|(_, wakers)| wakers);
        due.filter_map(|waker| waker.upgrade()).for_each(|waker| waker.wake());
        self.0.first_key_value().map_or(Time::NEVER, |(time, _)| *time)
    }
}
