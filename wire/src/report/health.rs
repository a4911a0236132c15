//! How a node fares.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Fault, Name, Resource};

/// Totals since the broker started, and then what it has now. Bytes are those of records, without
/// packet headers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    pub messages_published: u64,
    pub bytes_published: u64,
    /// Once each, however many subscribers here read it.
    pub messages_received: u64,
    pub bytes_received: u64,
    pub bytes_sent_by_multicast: u64,
    pub bytes_sent_by_unicast: u64,
    /// To other nodes, without repairs.
    pub bytes_sent_by_link: u64,
    /// With history, and what nodes are sent to catch up after a fault.
    pub bytes_sent_as_repair: u64,
    /// Holes that this node asked to have repaired.
    pub repairs_asked: u64,
    /// Gaps that subscribers here have come to.
    pub gaps: u64,
    /// The messages in those gaps.
    pub messages_missed: u64,
    /// Datagrams that were malformed, or of another cluster or program, and were dropped.
    pub stray_datagrams: u64,
    pub faults: u64,
    pub recoveries: u64,
    /// Of other nodes, by this one.
    pub evictions: u64,

    pub peers: u64,
    pub publishers: u64,
    pub subscribers: u64,
    pub pool_size: u64,
    pub pool_free: u64,
}

impl Stats {
    #[inline]
    pub(crate) fn count_published(&mut self, bytes: usize, messages: u64) {
        self.bytes_published += bytes as u64;
        self.messages_published += messages;
    }
}

/// Whether a broker works.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Health {
    pub status: Status,
    /// What is broken now. The broker is mending it.
    pub outages: Vec<Outage>,
}

impl Health {
    #[doc(hidden)]
    pub fn new(status: Status, outages: Vec<Outage>) -> Self {
        Self { status, outages }
    }

    /// Whether it can reach other nodes, and has had time to meet them.
    pub fn is_ready(&self) -> bool {
        matches!(self.status, Status::Healthy | Status::Degraded)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// Of a node that has not said.
    #[default]
    Unknown,
    /// It is meeting the nodes that were running before it.
    Starting,
    Healthy,
    /// A link, a group or the datagram queue is out.
    Degraded,
    /// The device is out.
    Down,
    Stopped,
}

/// A resource that is out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outage {
    pub resource: Resource,
    pub cause: Fault,
    pub lasted: Duration,
}

impl Outage {
    #[doc(hidden)]
    pub fn new(resource: Resource, cause: Fault, lasted: Duration) -> Self {
        Self { resource, cause, lasted }
    }
}

/// An [`Event`](crate::Event) that was trouble.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Incident {
    pub ago: Duration,
    pub text: Name,
}

impl Incident {
    #[doc(hidden)]
    pub fn new(ago: Duration, text: Name) -> Self {
        Self { ago, text }
    }
}
