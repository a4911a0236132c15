//! One epoll set, which stands in for a completion queue.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};

use rustc_hash::FxHashMap;
use rustix::event::{Timespec, epoll};
use tokio::io::unix::AsyncFd;

use super::multicast::UdpMulticast;
use super::packets::Reader;
use super::{Events, handshake};
use crate::error::Doing;
use crate::memory::{Block, Bytes, Pool};
use crate::{
    Backlog, Completion, Device, Error, Exposed, Link, Listener, Multicast, Result, Token,
};

const EVENTS_PER_POLL: usize = 32;
/// A socket that alone was ready this often in a row is read without asking epoll first, which
/// saves a system call between a packet's arrival and its delivery.
const STREAK: u32 = 4;
const DIRECT_READS: u32 = 15;

/// A socket in the set.
pub trait Endpoint {
    /// Whether it carries datagrams. Those are read last, so that a packet on a link never
    /// overtakes a datagram that arrived before it.
    fn is_multicast(&self) -> bool;
    /// With `on_chance`, nothing has said that there is anything to read.
    fn receive(&self, completions: &mut Vec<Completion>, on_chance: bool) -> Backlog;
    fn resume_sending(&self);
}

/// What the sockets of one device share.
pub struct Sockets {
    pub address: IpAddr,
    pub multicast_port: u16,
    pub events: Events,
    pub reader: RefCell<Reader>,
    pool: Pool,
    epoll: AsyncFd<OwnedFd>,
    endpoints: RefCell<FxHashMap<Token, Weak<dyn Endpoint>>>,
    finished: RefCell<Vec<Completion>>,
}

impl Sockets {
    /// Sockets need no registration, so the heap serves when the pool is empty.
    pub fn receive_block(&self) -> Option<Block> {
        self.pool.registered().or_else(|| self.pool.heap(self.pool.block_size()))
    }

    pub fn watch(&self, token: Token, fd: impl AsFd, endpoint: Weak<dyn Endpoint>) -> Result<()> {
        let data = epoll::EventData::new_u64(token.0);
        epoll::add(self.epoll.get_ref(), fd, data, epoll::EventFlags::IN)
            .doing("watch a socket")?;
        self.endpoints.borrow_mut().insert(token, endpoint);
        Ok(())
    }

    pub fn watch_for_room(&self, token: Token, fd: impl AsFd, wanted: bool) -> std::io::Result<()> {
        let mut flags = epoll::EventFlags::IN;
        flags.set(epoll::EventFlags::OUT, wanted);
        Ok(epoll::modify(self.epoll.get_ref(), fd, epoll::EventData::new_u64(token.0), flags)?)
    }

    pub fn forget(&self, token: Token, fd: impl AsFd) {
        if self.endpoints.borrow_mut().remove(&token).is_some() {
            // It fails only for a socket that is already out of the set.
            let _ = epoll::delete(self.epoll.get_ref(), fd);
        }
    }

    /// Queues a completion for the next poll.
    pub fn complete(&self, completion: Completion) {
        self.finished.borrow_mut().push(completion);
    }

    fn endpoint(&self, token: Token) -> Option<Rc<dyn Endpoint>> {
        self.endpoints.borrow().get(&token)?.upgrade()
    }
}

#[derive(Default)]
struct Favourite {
    token: Cell<Option<Token>>,
    streak: Cell<u32>,
    /// Until epoll is asked again.
    reads_left: Cell<u32>,
}

impl Favourite {
    fn observe(&self, ready: &[epoll::Event]) {
        let alone = match ready {
            [] => None,
            [one] if { one.flags } == epoll::EventFlags::IN => Some(Some(Token(one.data.u64()))),
            _ => Some(None),
        };
        if let Some(token) = alone {
            let is_same = self.token.replace(token) == token;
            self.streak.update(|streak| if is_same { STREAK.min(streak + 1) } else { 0 });
        }
        self.reads_left.set(if self.streak.get() == STREAK { DIRECT_READS } else { 0 });
    }

    fn take_turn(&self) -> Option<Token> {
        self.reads_left.set(self.reads_left.get().checked_sub(1)?);
        self.token.get()
    }
}

pub struct SocketDevice {
    sockets: Rc<Sockets>,
    favourite: Favourite,
}

impl SocketDevice {
    pub fn open(address: IpAddr, multicast_port: u16, pool: &Pool, events: Events) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).doing("create an epoll set")?;
        let sockets = Rc::new(Sockets {
            address,
            multicast_port,
            events,
            reader: RefCell::default(),
            pool: pool.clone(),
            epoll: crate::os::watch_readable(epoll).doing("watch an epoll set")?,
            endpoints: RefCell::default(),
            finished: RefCell::default(),
        });
        Ok(Self { sockets, favourite: Favourite::default() })
    }

    fn read_ready(&self, completions: &mut Vec<Completion>) -> bool {
        let mut space = [MaybeUninit::uninit(); EVENTS_PER_POLL];
        // The one possible error is an interruption, after which the caller comes back.
        let Ok((ready, _)) =
            epoll::wait(&self.sockets.epoll, &mut space, Some(&Timespec::default()))
        else {
            return true;
        };
        self.favourite.observe(ready);
        let mut multicast = None;
        for event in &*ready {
            let Some(endpoint) = self.sockets.endpoint(Token(event.data.u64())) else { continue };
            let flags = event.flags;
            if flags.contains(epoll::EventFlags::OUT) {
                endpoint.resume_sending();
            }
            if endpoint.is_multicast() {
                multicast = Some(endpoint);
            } else if flags != epoll::EventFlags::OUT {
                endpoint.receive(completions, false);
            }
        }
        let more = multicast.is_some_and(|it| it.receive(completions, false) == Backlog::Some);
        more || ready.len() == EVENTS_PER_POLL
    }
}

impl Device for SocketDevice {
    fn listen(&self, token: Token, port: u16) -> Result<Box<dyn Listener>> {
        handshake::listen(&self.sockets, token, port)
    }

    fn connect(&self, token: Token, to: SocketAddr, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        handshake::connect(&self.sockets, token, to, private_data)
    }

    fn multicast(&self, token: Token) -> Result<Rc<dyn Multicast>> {
        Ok(UdpMulticast::open(&self.sockets, token)?)
    }

    fn expose(&self, _: Bytes) -> Result<Box<dyn Exposed>> {
        Err(Error::Unsupported("RDMA READ"))
    }

    fn poll(&self, completions: &mut Vec<Completion>) -> Backlog {
        let backlog = match self.favourite.take_turn().and_then(|it| self.sockets.endpoint(it)) {
            Some(endpoint) => endpoint.receive(completions, true),
            None => self.read_ready(completions).into(),
        };
        completions.append(&mut self.sockets.finished.borrow_mut());
        backlog
    }

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.sockets.finished.borrow().is_empty() {
            return Poll::Ready(());
        }
        match self.sockets.epoll.poll_read_ready(cx) {
            Poll::Ready(Ok(mut ready)) => {
                ready.clear_ready();
                // Whatever made it ready will not do so again.
                self.favourite.reads_left.set(0);
                Poll::Ready(())
            }
            // An error means that the runtime is shutting down.
            _ => Poll::Pending,
        }
    }
}
