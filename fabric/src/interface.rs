//! The traits that every back end implements. Dropping a resource releases it.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::{Context, Poll};

use crate::ids::IdTable;
use crate::memory::{Buffer, Bytes, Pool};
use crate::{Completion, Error, Event, Membership, RemoteBytes, Result, Token};

/// The most private data that a connection request, an acceptance or a refusal may carry.
pub const MAX_PRIVATE_DATA: usize = 56;

/// A back end at one local address, with its event channel.
pub trait Fabric {
    fn name(&self) -> &'static str;
    /// How many bytes this process may lock, where that limits the pool.
    fn lockable(&self) -> Option<usize>;
    /// Nodes hear each other's groups only if they agree on this.
    fn multicast_port(&self) -> Option<u16> {
        None
    }
    /// Whether it knows the memberships of a group of one.
    fn has_unicast(&self) -> bool {
        false
    }

    /// Opens the device that has the address now, and registers the pool with it.
    fn open(&self, token: Token, pool: &Pool) -> Result<Rc<dyn Device>>;
    fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Event>;
    /// It follows the ids that are opened and closed from now on, too.
    fn ids(&self) -> IdTable {
        IdTable::default()
    }
}

/// A protection domain with its completion and receive queues, which it keeps filled.
pub trait Device {
    /// Port 0 takes any free port.
    fn listen(&self, token: Token, port: u16) -> Result<Box<dyn Listener>>;
    fn connect(&self, token: Token, to: SocketAddr, private_data: &[u8]) -> Result<Rc<dyn Link>>;
    fn multicast(&self, token: Token) -> Result<Rc<dyn Multicast>>;
    /// Opens these bytes, and no others, to remote reads.
    fn expose(&self, bytes: Bytes) -> Result<Box<dyn Exposed>>;
    /// A new buffer of zeros that peers may write. It is for `rping`: no broker has one.
    fn open_target(&self, _len: u32) -> Result<Box<dyn Target>> {
        Err(Error::Unsupported("RDMA WRITE"))
    }
    /// Appends a bounded number of completions.
    fn poll(&self, completions: &mut Vec<Completion>) -> Backlog;
    /// Arms the queues. After `Pending`, the next completion wakes the task.
    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()>;
    /// For a thread that blocks by itself: it arms, polls, and then waits for the descriptor.
    fn arm(&self) {}
    /// `None` if there is none, or a completion is waiting that it would not show.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

pub trait Listener {
    fn address(&self) -> SocketAddr;
    fn take_request(&self) -> Option<Box<dyn Request>>;
}

pub trait Request {
    fn private_data(&self) -> &[u8];
    /// The side that connected must send first.
    fn accept(self: Box<Self>, token: Token, private_data: &[u8]) -> Result<Rc<dyn Link>>;
    fn reject(self: Box<Self>, private_data: &[u8]);
}

pub trait SendQueue {
    /// Valid once the queue can send.
    fn limits(&self) -> SendLimits;
    /// Posts all of `sends` as one chain, and empties it. The caller counts slots, and keeps to
    /// the limits. After an error the queue is finished.
    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()>;
}

/// A reliable connection: packets arrive whole, in order and once.
pub trait Link: SendQueue {
    fn can_read(&self) -> bool;
    /// Reads exposed bytes of the peer into registered memory. Takes a slot, and is signalled.
    fn read(&self, from: RemoteBytes, into: Buffer) -> Result<()>;
    /// Writes registered bytes to the start of a peer's target. Takes a slot, and is signalled.
    fn write(&self, _to: RemoteBytes, _from: Bytes) -> Result<()> {
        Err(Error::Unsupported("RDMA WRITE"))
    }
}

/// One datagram queue, and the groups that it has joined.
pub trait Multicast: SendQueue {
    /// Answered by `Joined` or `MulticastError`. Replaces an earlier membership of the group.
    fn join(&self, group: Ipv4Addr, membership: Membership) -> Result<()>;
    /// `None` unless the latest join has succeeded: a `Joined` may be of an earlier one.
    fn handle(&self, group: Ipv4Addr) -> Option<AddressHandle>;
    /// The group's address handle must not be used again.
    fn leave(&self, group: Ipv4Addr);
    /// The bytes of full-size datagrams that can wait here for a poll.
    fn capacity(&self) -> usize;
}

pub trait Exposed {
    fn remote(&self) -> RemoteBytes;
}

pub trait Target: Exposed {
    fn contents(&self) -> Vec<u8>;
}

/// The way to one group, good for one membership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AddressHandle(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendLimits {
    /// Slots. One is freed only by the completion of its own or a later signalled send.
    pub depth: usize,
    /// The largest packet.
    pub packet: usize,
    /// Where it is larger, one packet at a time may be this long instead.
    pub longest: usize,
    /// The largest packet that can be sent inline.
    pub inline: usize,
    /// Whether what is not inline must lie in the registered pool.
    pub registered: bool,
}

/// Whether a poll left datagrams waiting, which packets on links may have overtaken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backlog {
    None,
    /// It did not look. One of the next few polls will.
    Unknown,
    Some,
}

impl From<bool> for Backlog {
    #[inline]
    fn from(is_waiting: bool) -> Self {
        if is_waiting { Self::Some } else { Self::None }
    }
}

/// One packet: `head`, then `body`.
#[derive(Debug)]
pub struct SendRequest {
    pub head: Bytes,
    pub body: Option<Bytes>,
    /// The group, for a datagram.
    pub to: Option<AddressHandle>,
    pub inline: bool,
    pub signal: bool,
}

impl SendRequest {
    pub fn parts(&self) -> impl Iterator<Item = &Bytes> {
        std::iter::once(&self.head).chain(&self.body)
    }

    pub fn size(&self) -> usize {
        self.head.len() + self.body.as_ref().map_or(0, |body| body.len())
    }
}
