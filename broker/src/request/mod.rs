//! Request and reply, on ordinary streams.
//!
//! A requester is a publisher, and a subscriber to a topic that is named after that publisher. A
//! responder publishes there, with the request's sequence as the key.

mod exchange;
mod requester;
mod responder;

use fabricast_wire::{REPLIES, Source};
pub use requester::{Replies, Requester};
pub use responder::{Replier, Responder};

fn reply_topic(requester: Source) -> String {
    format!("{REPLIES}.{:x}.{}", requester.node.0, requester.stream.0)
}
