//! Fabricast's protocol: frames, topics, schemas, and state machines that do no I/O and are handed
//! the time. [`Node`] ties them together.

#![forbid(unsafe_code)]

mod backoff;
mod bucket;
mod control;
mod directory;
mod event;
pub mod frame;
#[cfg(any(test, feature = "testing"))]
pub mod fuzzing;
#[cfg(test)]
mod golden;
mod groups;
mod handshake;
mod id;
mod incoming;
mod interner;
mod io;
mod mesh;
mod name;
mod node;
mod outgoing;
pub mod record;
pub mod report;
mod schema;
mod settings;
mod table;
mod terms;
mod time;
mod unicast;

pub use backoff::Backoff;
pub use event::{Audience, Event, Fault, Mismatch, Resource, Route};
pub use frame::DATAGRAM_HEADER;
pub use handshake::Refusal;
pub use id::{LinkId, NodeId, Position, Source, StreamId, SubscriptionId};
pub use io::{
    Attachment, Destination, Exposure, GapCause, Item, Membership, Memory, Order, Origin, Outlets,
    Output, Pacing, Part, Payload, Piece, REPAIRED, Release, RemoteBytes, Roll, Subscribers, Way,
};
pub use mesh::USUAL_QUEUE;
pub use name::{InvalidName, Name, Pattern, REPLIES, Topic};
pub use node::{Asked, Node, ROWS_PER_PAGE, Surveyed};
pub use report::Stats;
pub use schema::{Description, Difference, Schema, TypeTag};
pub use settings::{MAX_GROUPS, MAX_HANDLES, MAX_PEERS, Routing, Settings};
pub use table::Table;
pub use terms::{History, Interest, MAX_OLDER_TYPES, Role, Terms, Wish};
pub use time::Time;
pub use unicast::{group_of_one, is_group_of_one};
