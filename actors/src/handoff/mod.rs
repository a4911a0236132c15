//! How messages cross between application threads and the engine: single-producer rings, and
//! doorbells that are rung only when the other side may have stopped looking.

mod hub;
mod inbox;
#[cfg(test)]
mod interleavings;
mod outbox;
mod ring;
mod sync;

pub(crate) use hub::{Bell, Command};
pub use hub::{Hub, Stopped};
pub(crate) use inbox::Chute;
pub use inbox::{Feed, Inbox, Notice, Run};
pub(crate) use outbox::Collector;
pub use outbox::{Abandoned, Draft, OutOfMemory, Outbox, Progress};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What these locks guard is whole between any two statements.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
