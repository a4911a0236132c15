//! Fabricast's protocol: frames, topics, schemas, and state machines that do no I/O and are handed
//! the time. [`Node`] ties them together.

#![forbid(unsafe_code)]

mod backoff;
mod control;
mod directory;
mod event;
pub mod frame;
mod groups;
mod handshake;
mod id;
mod incoming;
mod io;
mod mesh;
mod name;
mod node;
mod outgoing;
pub mod record;
mod schema;
mod settings;
mod table;
mod time;

pub use backoff::Backoff;
pub use event::{Audience, Counters, Event, Fault, Mismatch, Resource, Route};
pub use frame::DATAGRAM_HEADER;
pub use handshake::Refusal;
pub use id::{LinkId, NodeId, Position, Source, StreamId, SubscriptionId};
pub use io::{
    Destination, Exposure, Item, Membership, Memory, Order, Origin, Outlets, Output, Payload,
    Piece, RemoteBytes, Subscribers, Way,
};
pub use name::{InvalidName, Name, Topic};
pub use node::Node;
pub use schema::{Description, Schema, TypeTag};
pub use settings::{MAX_GROUPS, MAX_HANDLES, MAX_PEERS, Routing, Settings};
pub use table::Table;
pub use time::Time;
