//! One epoll set, which stands in for a completion queue.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;
use rustix::event::{Timespec, epoll};
use socket2::SockRef;
use tokio::io::unix::AsyncFd;

use super::favourite::Favourite;
use super::multicast::UdpMulticast;
use super::packets::Reader;
use super::{Events, SocketFabric, handshake};
use crate::error::Doing;
use crate::ids::IdTable;
use crate::memory::{Block, Bytes, Pool};
use crate::{
    Backlog, Completion, Device, Error, Exposed, Fault, Link, Listener, Multicast, Result, Token,
    Tuning,
};

const EVENTS_PER_POLL: usize = 32;

/// A socket in the set.
pub trait Endpoint {
    /// Those are read last, so that a packet on a link never overtakes a datagram that arrived
    /// before it.
    fn has_datagrams(&self) -> bool;
    /// With `on_chance`, nothing has said that there is anything to read.
    fn receive(&self, completions: &mut Vec<Completion>, on_chance: bool) -> Backlog;
    fn resume_sending(&self);
    /// `None` while it waits for room to send.
    fn unblocked_socket(&self) -> Option<BorrowedFd<'_>>;
}

/// What the sockets of one device share.
pub struct Sockets {
    pub address: IpAddr,
    pub tuning: Tuning,
    pub events: Events,
    pub ids: IdTable,
    pub reader: RefCell<Reader>,
    /// How many links may lead to other nodes of this host.
    pub local_links: Cell<usize>,
    pool: Pool,
    epoll: AsyncFd<OwnedFd>,
    endpoints: RefCell<FxHashMap<Token, Weak<dyn Endpoint>>>,
    /// The one endpoint that is out of the set, because every poll reads it.
    outsider: Cell<Option<Token>>,
    finished: RefCell<Vec<Completion>>,
}

impl Sockets {
    /// Sockets need no registration, so the heap serves when the pool is empty.
    pub fn receive_block(&self, least: usize) -> Option<Block> {
        let usual = self.pool.block_size();
        let registered = (least <= usual).then(|| self.pool.registered()).flatten();
        registered.or_else(|| self.pool.heap(least.max(usual)))
    }

    pub fn set_traffic_class(&self, socket: SockRef<'_>) -> std::io::Result<()> {
        match (self.tuning.traffic_class(), self.address) {
            (Some(class), IpAddr::V4(_)) => socket.set_tos_v4(class.into()),
            (Some(class), IpAddr::V6(_)) => socket.set_tclass_v6(class.into()),
            (None, _) => Ok(()),
        }
    }

    pub fn watch(&self, token: Token, fd: impl AsFd, endpoint: Weak<dyn Endpoint>) -> Result<()> {
        self.add(token, fd, epoll::EventFlags::IN).doing("watch a socket")?;
        self.endpoints.borrow_mut().insert(token, endpoint);
        Ok(())
    }

    fn add(&self, token: Token, fd: impl AsFd, flags: epoll::EventFlags) -> std::io::Result<()> {
        Ok(epoll::add(self.epoll.get_ref(), fd, epoll::EventData::new_u64(token.0), flags)?)
    }

    pub fn watch_for_room(&self, token: Token, fd: impl AsFd, wanted: bool) -> std::io::Result<()> {
        let mut flags = epoll::EventFlags::IN;
        flags.set(epoll::EventFlags::OUT, wanted);
        if self.outsider.get() == Some(token) {
            return self.add(token, fd, flags).map(|()| self.outsider.set(None));
        }
        Ok(epoll::modify(self.epoll.get_ref(), fd, epoll::EventData::new_u64(token.0), flags)?)
    }

    /// For a further socket of an endpoint, which only sends.
    pub fn watch_once_for_room(&self, token: Token, fd: BorrowedFd<'_>) -> std::io::Result<()> {
        // It is still in the set if it has been full before.
        let _ = epoll::delete(self.epoll.get_ref(), fd);
        self.add(token, fd, epoll::EventFlags::OUT | epoll::EventFlags::ONESHOT)
    }

    pub fn forget(&self, token: Token, fd: impl AsFd) {
        self.outsider.update(|outsider| outsider.filter(|it| *it != token));
        if self.endpoints.borrow_mut().remove(&token).is_some() {
            // It fails only for a socket that is already out of the set.
            let _ = epoll::delete(self.epoll.get_ref(), fd);
        }
    }

    fn take_out(&self, token: Token, endpoint: &dyn Endpoint) {
        if self.outsider.get().is_none()
            && let Some(fd) = endpoint.unblocked_socket()
            && epoll::delete(self.epoll.get_ref(), fd).is_ok()
        {
            self.outsider.set(Some(token));
        }
    }

    fn put_back(&self) {
        if let Some(token) = self.outsider.take()
            && let Some(endpoint) = self.endpoint(token)
            && endpoint
                .unblocked_socket()
                .is_none_or(|fd| self.add(token, fd, epoll::EventFlags::IN).is_err())
        {
            self.complete(Completion::Failed { token, fault: Fault::QueuePairError });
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

pub struct SocketDevice {
    sockets: Rc<Sockets>,
    favourite: Favourite,
}

impl SocketDevice {
    pub fn open(fabric: &SocketFabric, pool: &Pool) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).doing("create an epoll set")?;
        let sockets = Rc::new(Sockets {
            address: fabric.address,
            tuning: fabric.tuning,
            events: fabric.sender.clone(),
            ids: fabric.ids.clone(),
            reader: RefCell::default(),
            local_links: 0.into(),
            pool: pool.clone(),
            epoll: crate::os::watch_readable(epoll).doing("watch an epoll set")?,
            endpoints: RefCell::default(),
            outsider: None.into(),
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
        let outsider = self.sockets.outsider.get().map(|token| (token, epoll::EventFlags::IN));
        if !self.favourite.observe(ready) {
            self.sockets.put_back();
        }
        let mut last = ArrayVec::<_, { EVENTS_PER_POLL + 1 }>::new();
        for (token, flags) in
            ready.iter().map(|it| (Token(it.data.u64()), it.flags)).chain(outsider)
        {
            let Some(endpoint) = self.sockets.endpoint(token) else { continue };
            // An error spends a single watch for room too.
            if flags.intersects(epoll::EventFlags::OUT | epoll::EventFlags::ERR) {
                endpoint.resume_sending();
            }
            if endpoint.has_datagrams() {
                last.push(endpoint);
            } else if flags != epoll::EventFlags::OUT {
                endpoint.receive(completions, false);
            }
        }
        let backlogged = last.iter().filter(|it| it.receive(completions, false) == Backlog::Some);
        backlogged.count() > 0 || ready.len() == EVENTS_PER_POLL
    }

    fn read_favourite(&self, completions: &mut Vec<Completion>) -> Option<Backlog> {
        let token = self.favourite.take_turn()?;
        let (endpoint, before) = (self.sockets.endpoint(token)?, completions.len());
        let backlog = endpoint.receive(completions, true);
        if completions.len() > before && self.favourite.caught() {
            self.sockets.take_out(token, &*endpoint);
        }
        Some(backlog)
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
        let backlog =
            self.read_favourite(completions).unwrap_or_else(|| self.read_ready(completions).into());
        completions.append(&mut self.sockets.finished.borrow_mut());
        backlog
    }

    fn arm(&self) {
        self.sockets.put_back();
        // Whatever makes the set ready will not do so again, so epoll must be asked next.
        self.favourite.pause();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.sockets.finished.borrow().is_empty().then(|| self.sockets.epoll.as_fd())
    }

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.arm();
        if self.descriptor().is_none() {
            return Poll::Ready(());
        }
        match self.sockets.epoll.poll_read_ready(cx) {
            Poll::Ready(Ok(mut ready)) => {
                ready.clear_ready();
                Poll::Ready(())
            }
            // An error means that the runtime is shutting down.
            _ => Poll::Pending,
        }
    }
}
