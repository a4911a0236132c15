//! Numbers that name things. None is ever used twice.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);
    };
}

id! {
    /// One run of a broker, drawn at random when it starts.
    NodeId
}
id! {
    /// A publisher, within its node.
    StreamId
}
id! {
    /// A subscriber, within its node.
    SubscriptionId
}
id! {
    /// One connection or attempt at one, within a node.
    LinkId
}

/// A publisher, within the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source {
    pub node: NodeId,
    pub stream: StreamId,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}/{}", self.node.0, self.stream.0)
    }
}

/// The start of a record: bytes and records before it in its stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub offset: u64,
    pub sequence: u64,
}
