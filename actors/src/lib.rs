//! The actors that own fabric resources, their supervisor, and the data path between them and the
//! application. It is written once for all back ends.
//!
//! - `owners`: one actor for each resource. Their mailboxes carry control, never messages.
//! - `engine`: the streams, which outlive every resource, and the loop that moves them.
//! - `handoff`: what application threads hold.

#![forbid(unsafe_code)]

mod engine;
mod handoff;
mod idle;
mod owners;
mod start;

pub use engine::{Engine, Patience, Undelivered};
pub use handoff::{
    Alarm, Couch, Draft, Feed, Hub, Inbox, Latest, Manner, Notice, OutOfMemory, Outbox, Progress,
    Run, Singles, Stopped, lock,
};
pub use idle::{Idle, UNWAKEABLE};
pub use start::{DEFAULT_POOL, Port, Setup, pool_within, start};
