//! One send queue, as the data path uses it: pack, chain, inline, and signal selectively.

use std::ops::Range;
use std::rc::{Rc, Weak};

use fabricast_fabric::memory::{Block, Bytes, Carver, Payload, Pool};
use fabricast_fabric::{AddressHandle, Fault, SendLimits, SendQueue, SendRequest};
use fabricast_wire::DATAGRAM_HEADER;
use fabricast_wire::record::ALIGN;

use super::memory::SHARED_BLOCK;

/// Short-lived copies: the heads of packets, and bodies that a device could not reach.
pub struct Staging {
    pool: Pool,
    heap: Carver,
    registered: Carver,
}

impl Staging {
    pub fn new(pool: Pool) -> Self {
        Self { pool, heap: Carver::default(), registered: Carver::default() }
    }

    #[inline]
    fn copy_to_heap(&mut self, bytes: &[u8]) -> Option<Bytes> {
        copy(&mut self.heap, bytes, || self.pool.heap(SHARED_BLOCK))
    }

    #[inline]
    fn copy_to_registered(&mut self, bytes: &[u8]) -> Option<Bytes> {
        copy(&mut self.registered, bytes, || self.pool.registered())
    }
}

#[inline]
fn copy(carver: &mut Carver, bytes: &[u8], block: impl FnOnce() -> Option<Block>) -> Option<Bytes> {
    let mut buffer = carver.cut(bytes.len(), block)?;
    buffer[..bytes.len()].copy_from_slice(bytes);
    Some(buffer.freeze(0..bytes.len()))
}

pub struct Outlet {
    /// The owning actor can take the queue away at any time.
    queue: Weak<dyn SendQueue>,
    limits: SendLimits,
    /// What each datagram starts with.
    prefix: Option<[u8; DATAGRAM_HEADER]>,
    /// The packet being filled, or nothing.
    open: Vec<u8>,
    open_to: Option<AddressHandle>,
    chain: Vec<SendRequest>,
    /// Whether any of the chain is too long to go inline.
    holds_memory: bool,
    /// Slots posted and not yet known to be free; and the latest of them, which no signal covers.
    in_flight: usize,
    unsignalled: usize,
    out_of_memory: bool,
}

impl Outlet {
    pub fn new(
        queue: &Rc<dyn SendQueue>,
        limits: SendLimits,
        prefix: Option<[u8; DATAGRAM_HEADER]>,
    ) -> Self {
        Self {
            queue: Rc::downgrade(queue),
            limits,
            prefix,
            open: Vec::new(),
            open_to: None,
            chain: Vec::new(),
            holds_memory: false,
            in_flight: 0,
            unsignalled: 0,
            out_of_memory: false,
        }
    }

    pub fn remeasure(&mut self) {
        if let Some(queue) = self.queue.upgrade() {
            self.limits = queue.limits();
        }
    }

    /// The largest frame, if there is a slot for it.
    #[inline]
    pub fn room(&self) -> Option<usize> {
        let taken = self.in_flight + self.chain.len() + usize::from(!self.open.is_empty());
        (taken < self.limits.depth)
            .then(|| self.limits.packet - self.prefix.map_or(0, |it| it.len()))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.chain.is_empty()
    }

    /// Adds a frame. A short body is copied, so that more frames can follow it in the packet.
    #[inline(always)]
    pub fn push(
        &mut self,
        to: Option<AddressHandle>,
        head: &[u8],
        body: Option<(&Bytes, Range<usize>)>,
        staging: &mut Staging,
    ) {
        let size = head.len() + body.as_ref().map_or(0, |(_, place)| place.len());
        let start = self.open.len().next_multiple_of(ALIGN);
        if !self.open.is_empty() && to == self.open_to && start + size <= self.limits.packet {
            self.open.resize(start, 0);
        } else {
            self.seal(None, staging);
            self.prefix.inspect(|prefix| self.open.extend_from_slice(prefix));
            self.open_to = to;
        }
        self.open.extend_from_slice(head);
        match body {
            Some((bytes, place)) if place.len() > (self.limits.packet / 8).max(256) => {
                self.seal(Some(bytes.slice(place)), staging);
            }
            Some((bytes, place)) => self.open.extend_from_slice(&bytes[place]),
            None => {}
        }
    }

    #[inline(always)]
    fn seal(&mut self, body: Option<Bytes>, staging: &mut Staging) {
        if !self.open.is_empty() {
            self.chain_open_packet(body, staging);
        }
    }

    fn chain_open_packet(&mut self, body: Option<Bytes>, staging: &mut Staging) {
        let inline = self.open.len() + body.as_ref().map_or(0, |it| it.len()) <= self.limits.inline;
        let registered = self.limits.registered && !inline;
        self.holds_memory |= !inline;
        let head = registered.then(|| staging.copy_to_registered(&self.open)).flatten();
        match head.or_else(|| staging.copy_to_heap(&self.open)) {
            Some(head) => {
                self.chain.push(SendRequest { head, body, to: self.open_to, inline, signal: false })
            }
            None => self.out_of_memory = true,
        }
        self.open.clear();
    }

    /// Posts what is packed as one chain. What finds no registered memory waits for the next call.
    #[inline]
    pub fn post(&mut self, staging: &mut Staging) -> Result<(), Fault> {
        self.seal(None, staging);
        if self.out_of_memory {
            return Err(Fault::OutOfMemory);
        }
        if !std::mem::take(&mut self.holds_memory) {
            return self.post_chain();
        }
        let unready = self.limits.registered.then(|| self.register(staging)).flatten();
        let waiting = unready.map_or(Vec::new(), |first| self.chain.split_off(first));
        let posted = self.post_chain();
        self.holds_memory = !waiting.is_empty();
        self.chain.extend(waiting);
        posted
    }

    #[inline(always)]
    fn post_chain(&mut self) -> Result<(), Fault> {
        if self.chain.is_empty() {
            return Ok(());
        }
        self.choose_signals();
        self.in_flight += self.chain.len();
        let posted = self.queue.upgrade().is_some_and(|queue| {
            queue.post(&mut self.chain).inspect_err(|error| tracing::debug!(%error)).is_ok()
        });
        self.chain.clear();
        if posted { Ok(()) } else { Err(Fault::QueuePairError) }
    }

    /// Moves the chain into registered memory, and gives the first send that could not be.
    fn register(&mut self, staging: &mut Staging) -> Option<usize> {
        self.chain.iter_mut().position(|send| {
            let mut parts = std::iter::once(&mut send.head).chain(&mut send.body);
            !send.inline
                && parts.any(|part| {
                    !part.is_registered()
                        && staging.copy_to_registered(part).map(|copy| *part = copy).is_none()
                })
        })
    }

    /// ConnectX frees a slot, and we free a buffer, only when a later send is seen to complete.
    #[inline]
    fn choose_signals(&mut self) {
        let mut holds_memory = false;
        for send in &mut self.chain {
            self.unsignalled += 1;
            holds_memory |= !send.inline;
            if self.unsignalled >= self.limits.depth / 4 {
                (send.signal, self.unsignalled, holds_memory) = (true, 0, false);
            }
        }
        if let Some(last) = self.chain.last_mut().filter(|_| holds_memory) {
            (last.signal, self.unsignalled) = (true, 0);
        }
    }

    #[inline]
    pub fn completed(&mut self, slots: usize) {
        self.in_flight -= slots.min(self.in_flight);
    }

    /// Drops what waits for an address handle that is about to go.
    pub fn discard(&mut self, handle: AddressHandle) {
        self.chain.retain(|send| send.to != Some(handle));
    }
}
