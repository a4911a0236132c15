//! One epoll set, which stands in for a completion queue.

use std::cell::RefCell;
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
use crate::{Completion, Device, Error, Exposed, Link, Listener, Multicast, Result, Token};

const EVENTS_PER_POLL: usize = 32;

/// A socket in the set.
pub trait Endpoint {
    /// Whether it carries datagrams. Those are read last, so that a packet on a link never
    /// overtakes a datagram that arrived before it.
    fn is_multicast(&self) -> bool;
    /// True if more may be waiting.
    fn receive(&self, completions: &mut Vec<Completion>) -> bool;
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

pub struct SocketDevice(Rc<Sockets>);

impl SocketDevice {
    pub fn open(address: IpAddr, multicast_port: u16, pool: &Pool, events: Events) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).doing("create an epoll set")?;
        Ok(Self(Rc::new(Sockets {
            address,
            multicast_port,
            events,
            reader: RefCell::default(),
            pool: pool.clone(),
            epoll: crate::os::watch_readable(epoll).doing("watch an epoll set")?,
            endpoints: RefCell::default(),
            finished: RefCell::default(),
        })))
    }
}

impl Device for SocketDevice {
    fn listen(&self, token: Token, port: u16) -> Result<Box<dyn Listener>> {
        handshake::listen(&self.0, token, port)
    }

    fn connect(&self, token: Token, to: SocketAddr, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        handshake::connect(&self.0, token, to, private_data)
    }

    fn multicast(&self, token: Token) -> Result<Rc<dyn Multicast>> {
        Ok(UdpMulticast::open(&self.0, token)?)
    }

    fn expose(&self, _: Bytes) -> Result<Box<dyn Exposed>> {
        Err(Error::Unsupported("RDMA READ"))
    }

    fn poll(&self, completions: &mut Vec<Completion>) -> bool {
        let mut space = [MaybeUninit::uninit(); EVENTS_PER_POLL];
        // The one possible error is an interruption, after which the caller comes back.
        let Ok((ready, _)) = epoll::wait(&self.0.epoll, &mut space, Some(&Timespec::default()))
        else {
            return true;
        };
        let mut multicast = None;
        for event in &*ready {
            let Some(endpoint) = self.0.endpoint(Token(event.data.u64())) else { continue };
            let flags = event.flags;
            if flags.contains(epoll::EventFlags::OUT) {
                endpoint.resume_sending();
            }
            if endpoint.is_multicast() {
                multicast = Some(endpoint);
            } else if flags != epoll::EventFlags::OUT {
                endpoint.receive(completions);
            }
        }
        let more = multicast.is_some_and(|multicast| multicast.receive(completions));
        completions.append(&mut self.0.finished.borrow_mut());
        more || ready.len() == EVENTS_PER_POLL
    }

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.0.finished.borrow().is_empty() {
            return Poll::Ready(());
        }
        match self.0.epoll.poll_read_ready(cx) {
            Poll::Ready(Ok(mut ready)) => {
                ready.clear_ready();
                Poll::Ready(())
            }
            // An error means that the runtime is shutting down.
            _ => Poll::Pending,
        }
    }
}
