//! How messages cross between application threads and the engine: single-producer rings, and
//! doorbells that are rung only when the other side may have stopped looking.

mod alarm;
mod chute;
mod couch;
mod feed;
mod hub;
mod inbox;
mod insight;
#[cfg(test)]
mod interleavings;
mod journal;
mod latest;
mod losses;
mod outbox;
mod progress;
mod ring;
mod sync;

pub use alarm::Alarm;
pub(crate) use alarm::Alarms;
pub(crate) use chute::Chute;
pub use couch::Couch;
pub use feed::Feed;
pub(crate) use feed::OpenGap;
pub(crate) use hub::{Backend, Bell, Command};
pub use hub::{Hub, Stopped};
pub(crate) use inbox::Post;
pub use inbox::{Inbox, Manner, Notice, Run, Singles};
pub use latest::Latest;
pub(crate) use latest::OpenLatest;
pub(crate) use outbox::{Collector, Requests};
pub use outbox::{Draft, OutOfMemory, Outbox};
pub use progress::Progress;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What these locks guard is whole between any two statements.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
