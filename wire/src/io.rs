//! What a [`Node`](crate::Node) needs of its surroundings, and what it asks them to do.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{Deref, DerefMut, Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::report::NodeReport;
use crate::{
    Asked, Audience, Event, LinkId, Mismatch, Name, NodeId, Position, Source, StreamId,
    SubscriptionId, Topic,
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
    pub is_repair: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    /// May still receive, where the fabric has only full members.
    SendOnly,
    Full,
    /// Of a group of one, which is the node at this address.
    SendTo(SocketAddr),
    /// Of this node's own group of one.
    ListenAt(SocketAddr),
}

/// One publisher. No two have the same origin, even on one node and topic.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Origin {
    #[doc(hidden)]
    pub source: Source,
    /// The name of its node.
    pub node: Name,
    /// What it publishes on.
    pub topic: Topic,
    /// The name of the type that it publishes.
    pub type_name: Name,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the publisher of {} on {}", self.topic, self.node)
    }
}

#[cfg(feature = "testing")]
impl Origin {
    #[doc(hidden)]
    pub fn plain(source: Source, topic: Topic) -> Self {
        Self { source, node: Name::lossy("plain"), topic, type_name: Name::lossy("plain") }
    }
}

/// Why messages were missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[non_exhaustive]
pub enum GapCause {
    /// They were no longer held: the subscriber skips, or was overtaken or evicted.
    #[strum(to_string = "the subscriber was too far behind")]
    Behind,
    /// It is larger than the subscriber's `max_message_size`.
    #[strum(to_string = "it is too large; raise `max_message_size` here")]
    TooLarge,
    /// The subscriber's node was at its `memory_limit`.
    #[strum(to_string = "no memory was left; raise `memory_limit` here")]
    OutOfMemory,
    /// The publisher went halfway through a long message, or through its history.
    #[strum(to_string = "the publisher went before it had sent all")]
    Unfinished,
}

/// Set in the first sequence of messages that came, at least in part, as a repair.
pub const REPAIRED: u64 = 1 << 63;

/// One subscriber's start on one stream.
pub struct Attachment {
    pub subscription: SubscriptionId,
    pub origin: Origin,
    /// The stream that is read. For a side stream that is not the origin's.
    pub source: Source,
    pub fingerprint: u64,
    /// What lies before this is not for the subscriber.
    pub start: Position,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Live,
    /// Live, but held until [`Subscribers::go_live`].
    AfterHistory,
    History,
    /// What a member of a queue group is dealt.
    Share,
}

/// Comes with each item.
#[derive(Clone, Copy)]
pub struct Pacing {
    /// The offset where the item ends.
    pub through: u64,
    /// Whether to call `Node::consumed` as each reader gets there.
    pub report: bool,
    /// The stream's credit.
    pub window: u64,
}

/// What a subscriber finds next in a stream.
#[derive(Clone, Debug, PartialEq)]
pub enum Item<B> {
    /// Whole message records.
    Messages {
        records: B,
        first_sequence: u64,
    },
    Gap(Range<u64>, GapCause),
    /// The publisher has closed.
    End,
    /// So much of a long record has come.
    Arriving {
        have: u32,
        size: u32,
    },
    /// The publisher vanished. What it sent from this sequence on, if anything, has not come.
    Lost {
        next_sequence: u64,
    },
}

/// Hands streams to the node's subscribers.
pub trait Subscribers<B> {
    /// Those who read one stream.
    type Readers: Default;

    /// The subscription gets the stream's items from now on.
    fn attach(&mut self, readers: &mut Self::Readers, attachment: Attachment);
    fn detach(readers: &mut Self::Readers, subscription: SubscriptionId);
    fn deliver(&mut self, readers: &mut Self::Readers, item: Item<B>, pacing: Pacing);
    /// The history is over, but for what was missed of it.
    fn go_live(&mut self, subscription: SubscriptionId, source: Source, missed: Range<u64>);
    /// The offset that credit counts from.
    fn consumed(readers: &Self::Readers) -> Option<u64>;
    /// How far the slowest that does not skip has taken messages, as in `Control::Taken`.
    fn taken(readers: &Self::Readers) -> Option<u64>;
    /// The same, of one subscription.
    fn taken_by(readers: &Self::Readers, subscription: SubscriptionId) -> Option<u64>;
    /// A member of a queue group may take no more, because the rest goes to another.
    fn revoke(readers: &Self::Readers);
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

/// Offsets in a publisher's stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Release {
    /// Every node that is waited for has all before this.
    pub settled: u64,
    /// A message may be written if it starts before this.
    pub room: u64,
}

/// Who a publisher is heard by.
#[derive(Debug)]
pub struct Roll {
    pub audience: Vec<Audience>,
    /// How many get each message: subscribers, confirmed or not, and one for each queue group.
    pub recipients: usize,
}

#[derive(Debug)]
pub enum Output {
    Order(Order),

    // Of links.
    Named {
        link: LinkId,
        name: Name,
    },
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
    Released {
        stream: StreamId,
        release: Release,
    },
    /// The publisher has no room, and waits for this node, or else for its rate.
    HeldBack {
        stream: StreamId,
        by: Option<Name>,
    },
    /// As it was then, so that it tells of nothing that a later output has yet to.
    AudienceChanged {
        stream: StreamId,
        roll: Roll,
    },
    /// A matched node has only this much, and is not waited for. Comes before any `Released`.
    Abandoned {
        stream: StreamId,
        node: NodeId,
        name: Name,
        received: u64,
        taken: u64,
    },
    /// A subscriber has left, and is not known to have taken this sequence or any later one.
    Departed {
        stream: StreamId,
        node: NodeId,
        name: Name,
        taken: u64,
    },
    /// An abandoned node has taken the stream up again, and will have all of it.
    Resumed {
        stream: StreamId,
        node: NodeId,
    },
    /// What an abandoned node lacks, it will never get.
    WrittenOff {
        stream: StreamId,
        node: NodeId,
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
    /// For the summary or the ids. Pass the page to [`Node::answer`](crate::Node::answer).
    Asked(Asked),
    /// The reports that [`Node::survey`](crate::Node::survey) asked for.
    Surveyed {
        survey: u64,
        reports: Vec<NodeReport>,
    },
    /// The nodes that were running when this one started have had time to say what they want.
    Discovered,
    /// The time of [`Node::set_alarm`](crate::Node::set_alarm) has come.
    Alarm,
    /// Comes with each heartbeat, for housekeeping.
    Tick,
}

impl From<Event> for Output {
    fn from(event: Event) -> Self {
        Self::Event(Box::new(event))
    }
}
