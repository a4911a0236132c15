//! What a back end reports: slow control events, and fast completions.

use std::net::Ipv4Addr;

use crate::Fault;
use crate::memory::{Buffer, Bytes};

/// Chosen by the owner of a resource, and returned with everything that concerns it.
/// It is never a pointer, because events outlive resources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// An owned copy of a connection manager or device event. The original is already acknowledged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub token: Token,
    pub kind: EventKind,
}

/// Private data may arrive with trailing zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// The listener has a request to take.
    ConnectRequest,
    /// The peer accepted. Only the side that connected gets this.
    Established {
        private_data: Vec<u8>,
    },
    /// On verbs, the side that accepted gets this once the other is ready, perhaps after its first packet.
    Confirmed,
    /// The peer refused, or, with no private data, nobody listens there.
    Rejected {
        private_data: Vec<u8>,
    },
    Joined {
        group: Ipv4Addr,
    },
    /// The subnet administrator says so, perhaps of a membership before the present one.
    GroupDeleted {
        group: Ipv4Addr,
    },
    Fault(Fault),
}

/// Finished work. Received bytes start on a 16-byte boundary, and may end in added zeros.
#[derive(Debug)]
pub enum Completion {
    /// Datagrams of `stride` bytes each, of which the last may be shorter.
    Datagrams {
        bytes: Buffer,
        stride: usize,
    },
    Packet {
        token: Token,
        bytes: Buffer,
    },
    /// A signalled send finished, which frees `slots` places in its queue.
    Sent {
        token: Token,
        slots: usize,
    },
    Read {
        token: Token,
        bytes: Bytes,
        slots: usize,
    },
    /// The resource is finished.
    Failed {
        token: Token,
        fault: Fault,
    },
}
