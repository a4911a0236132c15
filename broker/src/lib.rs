//! An embedded pub/sub broker over RDMA multicast, or sockets where there is no RDMA.
//!
//! A publisher sends each message once, the switch copies it, and each subscriber reads it in place
//! as an [`rkyv`] archive: in order, once, and never lost silently.
//!
//! ```
//! use fabricast::{Broker, Config, Schema};
//!
//! #[derive(rkyv::Archive, rkyv::Serialize, Schema)]
//! struct Quote {
//!     symbol: String,
//!     bid: f64,
//! }
//!
//! let broker = Broker::start(Config::load()?)?;
//! let mut subscriber = broker.subscribe::<Quote>("quotes.eurusd")?;
//! let mut publisher = broker.publisher::<Quote>("quotes.eurusd")?;
//!
//! publisher.publish_blocking(&Quote { symbol: "EURUSD".into(), bid: 1.08 })?;
//! let quote = subscriber.recv_blocking()?;
//! assert_eq!((quote.symbol.as_str(), quote.bid.to_native()), ("EURUSD", 1.08));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Use `[u8]` as the type for raw bytes. Whatever sends, receives or waits for subscribers has an
//! async form, which runs on any executor and is cancel-safe, a `try_` form and a `_blocking` form.
//! [`block_for`] blocks on any other. Publishers and subscribers are `Send`, for one task at a time.

#![warn(missing_docs)]

mod blocking;
mod broker;
mod config;
pub mod doctor;
mod driver;
mod error;
mod events;
mod message;
#[cfg(any(feature = "metrics", feature = "prometheus"))]
mod metrics;
mod observer;
mod publisher;
mod request;
mod runner;
#[allow(unsafe_code)]
mod sample;
mod subscriber;
#[cfg(feature = "testing")]
pub mod testing;
mod upkeep;

pub use blocking::block_for;
pub use broker::Broker;
pub use config::{Config, ConfigBuilder, ConfigError, Fabric, Layer, Setting};
pub use driver::Driver;
pub use error::{
    Error, Gap, InvalidMessage, PublishError, PublisherLost, RecvError, RequestError, ShutdownError,
};
pub use events::Events;
pub use fabricast_actors::{Idle, Undelivered};
pub use fabricast_derive::Schema;
pub use fabricast_fabric::Error as FabricError;
pub use fabricast_fabric::sealed::{InvalidKeys, Keys};
pub use fabricast_wire::report::{Health, NodeReport, Section};
pub use fabricast_wire::{
    Audience, Description, Difference, Event, Fault, GapCause, History, InvalidName, Mismatch,
    Name, Origin, Pattern, Refusal, Resource, Route, Routing, Schema, Stats, Topic, TypeTag,
};
pub use message::{Decode, Encode, MAX_DEPTH, Message};
pub use observer::Observer;
pub use publisher::{Loan, Publisher, PublisherOptions};
pub use request::{Replier, Replies, Requester, Responder};
pub use rkyv;
pub use sample::{Sample, View};
pub use subscriber::{Batch, Subscriber, SubscriberOptions};

/// Events of rdma_cm, ports, devices and routes, and an InfiniBand subnet's traps.
pub mod notifications {
    pub use fabricast_fabric::notifications::{
        CmEvent, DeviceEvent, Filter, Kind, Notification, Notifications, PortEvent, RouteChange,
        Trap, subscribe,
    };
}

/// The parts of a [`NodeReport`] and of [`Health`].
pub mod report {
    pub use fabricast_fabric::ids::host_ids;
    pub use fabricast_wire::report::{
        Actor, Heard, IdReport, IdState, Incident, NodeType, Outage, PeerReport, PortSpace,
        PublisherReport, QpType, Sounding, Status, SubscriberReport, Summary,
    };
}
