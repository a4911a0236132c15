//! What a node tells its user.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::unicast::is_group_of_one;
use crate::{Difference, Name, Refusal, Topic, TypeTag};

/// Something that happened to the broker or the cluster.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A node was met, or came back after its eviction.
    PeerJoined { node: Name, address: SocketAddr },
    /// A node said goodbye.
    PeerLeft { node: Name },
    /// A node was silent for the peer timeout, or another took its address.
    PeerEvicted { node: Name },
    /// The node at an address in `peers` would not connect.
    Refused { address: SocketAddr, reason: Refusal },
    /// A node of this cluster's name has another key, or one of the two has none. It is told at most
    /// every ten minutes.
    OtherKey,
    /// The broker has taken up the keys with these fingerprints.
    KeysChanged { fingerprints: Vec<String> },
    /// The key file or a name in `peers` cannot be used now. The broker goes on as it was, and tries again.
    Unreadable { what: Name, reason: Name },
    /// A publisher and a subscriber, one of them here, have different types.
    Mismatch(Mismatch),
    /// A node held a publisher here back for its `max_hold`, and is not waited for until it catches up.
    Overtaken { node: Name, topic: Topic },
    /// A node is now sent this node's topics on `group` by another route. A group in 0.0.0.0/8
    /// stands for unicast to that node.
    RouteChanged { node: Name, group: Ipv4Addr, route: Route },
    /// Something broke. The broker is mending it, and no message is lost meanwhile.
    Fault { resource: Resource, cause: Fault },
    /// What broke works again.
    Recovered { resource: Resource, cause: Fault, after: Duration },
    /// The reader fell behind by this many events.
    Missed(u64),
}

impl Event {
    /// Whether an operator would want to hear of it.
    pub fn is_trouble(&self) -> bool {
        !matches!(
            self,
            Self::PeerJoined { .. }
                | Self::PeerLeft { .. }
                | Self::KeysChanged { .. }
                | Self::RouteChanged { route: Route::Multicast | Route::Unicast, .. }
        )
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PeerJoined { node, address } => write!(f, "{node} joined from {address}"),
            Self::PeerLeft { node } => write!(f, "{node} left"),
            Self::PeerEvicted { node } => write!(f, "{node} stopped answering and was evicted"),
            Self::Refused { address, reason } => write!(f, "cannot join {address}: {reason}"),
            Self::OtherKey => f.write_str(
                "a node of this cluster has another key, or one of the two has none, so they \
                 refuse each other; give both the same `key_file`",
            ),
            Self::KeysChanged { fingerprints } => {
                write!(f, "the keys are now {}", fingerprints.join(" and "))
            }
            Self::Unreadable { what, reason } => write!(f, "cannot use {what} now: {reason}"),
            Self::Mismatch(mismatch) => mismatch.fmt(f),
            Self::Overtaken { node, topic } => {
                write!(f, "{node} held {topic} back for too long, and may miss messages")
            }
            Self::RouteChanged { node, group, route: Route::Multicast } => {
                write!(f, "{node} hears group {group} and is served by multicast")
            }
            Self::RouteChanged { node, route: Route::Unicast, .. } => {
                write!(f, "{node} is served by unicast")
            }
            Self::RouteChanged { node, group, .. } if is_group_of_one(*group) => {
                write!(f, "{node} hears no unicast on its UDP port and is served by link")
            }
            Self::RouteChanged { node, group, route: Route::Link } => {
                write!(f, "{node} does not hear group {group} and is served by link")
            }
            Self::Fault { resource, cause } => write!(f, "{resource} failed: {cause}"),
            Self::Recovered { resource, cause, after } => {
                write!(f, "{resource} recovered from {cause} after {after:.1?}")
            }
            Self::Missed(count) => write!(f, "{count} events were missed"),
        }
    }
}

/// A publisher and a subscriber of one topic have different types. Nothing passes between them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "topic {topic}: {publisher} publishes {published}, but {subscriber} subscribes to {subscribed}; {}",
    self.advice()
)]
#[non_exhaustive]
pub struct Mismatch {
    pub topic: Topic,
    pub publisher: Name,
    pub published: TypeTag,
    pub subscriber: Name,
    pub subscribed: TypeTag,
}

impl Mismatch {
    /// The first field that differs, where both types have fields.
    pub fn difference(&self) -> Option<Difference> {
        self.published.first_difference(&self.subscribed)
    }

    fn advice(&self) -> String {
        self.difference().map_or("give both the same type".into(), |it| it.to_string())
    }
}

/// How messages reach a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Route {
    /// Its own copy, over RC or TCP; or, within one broker, no copy at all.
    Link,
    /// One copy for all, with repairs by link.
    Multicast,
    /// Its own copy in UDP datagrams, with repairs by link.
    Unicast,
}

impl Route {
    pub(crate) fn through(group: Ipv4Addr) -> Self {
        if is_group_of_one(group) { Self::Unicast } else { Self::Multicast }
    }
}

/// What can fail.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Resource {
    /// The device, and all that is on it.
    Device,
    /// The datagram queue, and all its groups.
    Multicast,
    Group(Ipv4Addr),
    /// The link to a node.
    Link(Name),
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device => f.write_str("the device"),
            Self::Multicast => f.write_str("multicast"),
            Self::Group(group) if is_group_of_one(*group) => {
                f.write_str("a UDP socket for unicast")
            }
            Self::Group(group) => write!(f, "group {group}"),
            Self::Link(node) => write!(f, "the link to {node}"),
        }
    }
}

/// Why something failed. Those of rdma_cm and verbs print under their usual names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    #[error("ADDR_ERROR")]
    AddressError,
    #[error("ROUTE_ERROR")]
    RouteError,
    #[error("CONNECT_ERROR")]
    ConnectError,
    #[error("UNREACHABLE")]
    Unreachable,
    #[error("REJECTED")]
    Rejected,
    #[error("DISCONNECTED")]
    Disconnected,
    #[error("MULTICAST_ERROR")]
    MulticastError(Ipv4Addr),
    #[error("ADDR_CHANGE")]
    AddressChange,
    #[error("DEVICE_REMOVAL")]
    DeviceRemoval,
    #[error("QP_ERROR")]
    QueuePairError,
    #[error("CQ_ERROR")]
    CompletionQueueError,
    #[error("PORT_ERR")]
    PortDown,
    #[error("PORT_ACTIVE")]
    PortActive,
    #[error("GID_CHANGE")]
    GidChange,
    #[error("LID_CHANGE")]
    LidChange,
    #[error("silence")]
    Silence,
    #[error("a breach of the protocol")]
    Protocol,
    #[error("a lack of memory")]
    OutOfMemory,
    #[error("a panic")]
    Panic,
    #[error("the subnet administrator's word that the port is gone")]
    PortGone,
    #[error("a refusal of the key")]
    KeyRefused,
    #[error("the retirement of its key")]
    KeyRetired,
    #[error("a packet that was changed, replayed or forged")]
    Forgery,
}

/// A node that subscribes to a publisher, or one member of a queue group. Taps are left out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Audience {
    pub node: Name,
    /// Its subscribers that have confirmed the match.
    pub subscribers: usize,
    pub queue: Option<Name>,
    pub route: Route,
    /// Bytes published that it has not acknowledged.
    pub behind: u64,
    /// Whether all its subscribers skip.
    pub skips: bool,
    /// Whether it held the publisher back for `max_hold`, and has not caught up since.
    pub is_overtaken: bool,
    /// It is known to have consumed what it is owed before this sequence. It says so only when asked.
    #[serde(skip)]
    pub(crate) taken: u64,
}

impl Audience {
    #[doc(hidden)]
    pub fn has_consumed(&self, sequence: u64) -> bool {
        self.skips || self.taken > sequence
    }
}
