//! What a [`Node`](crate::Node) needs of its surroundings, and what it asks them to do.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{Deref, DerefMut, Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::{
    Event, LinkId, Mismatch, Name, NodeId, Position, Source, StreamId, SubscriptionId, Topic,
};

/// Shared bytes that can be cut up without copying.
pub trait Payload: Clone + Deref<Target = [u8]> {
    fn slice(&self, range: Range<usize>) -> Self;
    /// Grows to cover `next`, if that follows directly in the same memory.
    fn extend(&mut self, next: &Self) -> bool;
}

pub trait Memory {
    type Bytes: Payload;
    type Buffer: DerefMut<Target = [u8]>;

    /// At least `len` bytes, on a 16-byte boundary.
    fn allocate(&mut self, len: usize) -> Option<Self::Buffer>;
    fn freeze(buffer: Self::Buffer, range: Range<usize>) -> Self::Bytes;
    /// Received bytes that must wait a little. They are copied if their buffer is needed, or is far larger.
    fn keep(&mut self, bytes: Self::Bytes) -> Self::Bytes;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Link(LinkId),
    Group(Ipv4Addr),
}

/// The send queues.
pub trait Outlets<B> {
    /// `None` while nothing can be sent there.
    fn open(&mut self, to: Destination) -> Option<impl Way<B>>;
}

/// Takes frames to one destination.
pub trait Way<B> {
    /// The size of the largest frame, or `None` while its queue is full.
    fn room(&self) -> Option<usize>;
    /// The sizes of the frames that may go beyond the room, to spare a long record from being cut.
    fn long_sizes(&self) -> Option<RangeInclusive<usize>>;
    /// Comes before sending such a frame, for which there must be room as for any other.
    fn expose(&mut self, body: &B, place: Range<usize>) -> Exposure;
    /// Queues a frame for which there is room: `head`, then that part of `body`.
    fn send(&mut self, head: &[u8], body: Option<(&B, Range<usize>)>);
}

/// Bytes that a node has opened to RDMA READ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteBytes {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// How the body of a long frame is to travel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exposure {
    /// In the frame.
    Needless,
    /// The peer reads it there.
    At(RemoteBytes),
    /// Not before the peer has read an earlier one.
    Later,
    /// In frames of the usual size.
    Refused,
}

/// Where bytes that are read from a peer belong.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub stream: StreamId,
    pub offset: u64,
    /// Whether they end what was exposed.
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    /// May still receive, where the fabric has only full members.
    SendOnly,
    Full,
}

/// Whose messages these are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub source: Source,
    pub node: Name,
    pub topic: Topic,
}

/// What a subscriber finds next in a stream.
#[derive(Clone, Debug, PartialEq)]
pub enum Item<B> {
    /// Whole message records.
    Messages {
        records: B,
        first_sequence: u64,
    },
    Gap(Range<u64>),
    /// The publisher vanished. What it sent from this sequence on, if anything, has not come.
    Lost {
        next_sequence: u64,
    },
}

/// Hands streams to the node's subscribers.
pub trait Subscribers<B> {
    /// Those who read one stream.
    type Readers: Default;

    /// The subscription gets the stream's items from now on. Those before `start` are not its own.
    fn attach(
        &mut self,
        readers: &mut Self::Readers,
        subscription: SubscriptionId,
        origin: Origin,
        start: Position,
    );
    fn detach(readers: &mut Self::Readers, subscription: SubscriptionId);
    /// With `report`, call `Node::consumed` as each reader reaches `through`, where the item ends.
    fn deliver(&mut self, readers: &mut Self::Readers, item: Item<B>, through: u64, report: bool);
    /// How far the slowest has read.
    fn consumed(readers: &Self::Readers) -> Option<u64>;
    fn mismatch(&mut self, subscription: SubscriptionId, mismatch: Mismatch);
}

/// What is asked of the fabric.
#[derive(Debug, PartialEq)]
pub enum Order {
    Dial {
        link: LinkId,
        address: SocketAddr,
        private_data: Vec<u8>,
    },
    Close {
        link: LinkId,
    },
    /// `None` leaves the group.
    Join {
        group: Ipv4Addr,
        membership: Option<Membership>,
    },
    /// The group is silent though a publisher is sending to it.
    Rejoin {
        group: Ipv4Addr,
    },
    /// A node does not hear us, so the datagram size may have changed.
    Remeasure,
}

#[derive(Debug)]
pub enum Output {
    Order(Order),

    // Of links.
    /// Read these bytes, in order and in any number of pieces, and pass each to `receive_read`.
    Read {
        link: LinkId,
        piece: Piece,
        from: RemoteBytes,
    },
    /// The peer is done with the oldest bytes that are exposed to it.
    WasRead {
        link: LinkId,
    },

    // Of publishers.
    /// Every matched node has all before this offset.
    Released {
        stream: StreamId,
        offset: u64,
    },
    AudienceChanged {
        stream: StreamId,
    },
    /// A matched node has only this much, and is not waited for. Comes before any `Released`.
    Abandoned {
        stream: StreamId,
        node: NodeId,
        name: Name,
        received: u64,
    },
    /// A node has taken the stream up again.
    Resumed {
        stream: StreamId,
        node: NodeId,
        with_gap: bool,
    },
    /// A closed stream has reached every matched node, and is forgotten.
    Finished {
        stream: StreamId,
    },
    PublisherMismatch {
        stream: StreamId,
        mismatch: Box<Mismatch>,
    },

    // Of the node.
    Event(Box<Event>),
    /// The nodes that were running when this one started have had time to say what they want.
    Discovered,
    /// Comes with each heartbeat, for housekeeping.
    Tick,
}

impl From<Event> for Output {
    fn from(event: Event) -> Self {
        Self::Event(Box::new(event))
    }
}
