//! One send queue, as the data path uses it: pack, chain, inline, and signal selectively.

use std::ops::{Range, RangeInclusive};
use std::rc::{Rc, Weak};

use fabricast_fabric::memory::{Block, Buffer, Bytes, Carver, Payload, Pool};
use fabricast_fabric::{AddressHandle, Error, Fault, SendLimits, SendQueue, SendRequest};
use fabricast_wire::DATAGRAM_HEADER;
use fabricast_wire::record::ALIGN;

use super::transfers::Transfers;

/// Frames are packed in heap blocks of this size.
const BLOCK: usize = 32 << 10;

/// Short-lived copies of what a device could not reach.
pub struct Staging {
    pool: Pool,
    registered: Carver,
}

impl Staging {
    pub fn new(pool: Pool) -> Self {
        Self { pool, registered: Carver::default() }
    }

    fn copy(&mut self, bytes: &[u8]) -> Option<Bytes> {
        let mut buffer = self.registered.cut(bytes.len(), || self.pool.registered())?;
        buffer[..bytes.len()].copy_from_slice(bytes);
        Some(buffer.freeze(0..bytes.len()))
    }
}

/// What follows from a queue's limits.
#[derive(Clone, Copy)]
struct Measures {
    limits: SendLimits,
    largest_frame: usize,
    /// A longer body is sent from where it lies.
    longest_copy: usize,
    /// A packet is started only with this much room to grow.
    headroom: usize,
}

impl Measures {
    fn new(limits: SendLimits, prefix: usize) -> Self {
        Self {
            limits,
            largest_frame: limits.packet - prefix,
            longest_copy: (limits.packet / 8).max(256),
            headroom: limits.packet.min(BLOCK / 4),
        }
    }
}

pub struct Outlet {
    /// The owning actor can take the queue away at any time.
    queue: Weak<dyn SendQueue>,
    measures: Measures,
    /// What each datagram starts with.
    prefix: Option<[u8; DATAGRAM_HEADER]>,
    pool: Pool,
    /// Its first `filled` bytes are the packet that is open to more frames.
    space: Buffer,
    filled: usize,
    open_to: Option<AddressHandle>,
    chain: Vec<SendRequest>,
    /// Slots of the open packet, the chain, and what is posted and not known to be done.
    taken: usize,
    /// How many may be taken. It is none while a long packet is among them.
    slots: usize,
    /// The latest sends, which no signal covers.
    unsignalled: usize,
    /// Whether the chain holds memory or is otherwise waited for, and so must end in a signal.
    is_awaited: bool,
    out_of_memory: bool,
    /// Of a link that can read.
    pub transfers: Option<Box<Transfers>>,
}

impl Outlet {
    pub fn new(
        queue: &Rc<dyn SendQueue>,
        prefix: Option<[u8; DATAGRAM_HEADER]>,
        transfers: Option<Transfers>,
        pool: Pool,
    ) -> Option<Self> {
        let limits = queue.limits();
        Some(Self {
            queue: Rc::downgrade(queue),
            measures: Measures::new(limits, prefix.map_or(0, |it| it.len())),
            prefix,
            space: pool.heap(0)?.into_buffer(),
            pool,
            filled: 0,
            open_to: None,
            chain: Vec::new(),
            taken: 0,
            slots: limits.depth,
            unsignalled: 0,
            is_awaited: false,
            out_of_memory: false,
            transfers: transfers.map(Box::new),
        })
    }

    pub fn remeasure(&mut self) {
        if let Some(queue) = self.queue.upgrade() {
            self.measures = Measures::new(queue.limits(), self.prefix.map_or(0, |it| it.len()));
        }
    }

    /// The largest frame, if there is a slot for it.
    #[inline]
    pub fn room(&self) -> Option<usize> {
        (self.taken < self.slots).then_some(self.measures.largest_frame)
    }

    pub fn packet_size(&self) -> usize {
        self.measures.limits.packet
    }

    pub fn long_sizes(&self) -> Option<RangeInclusive<usize>> {
        let SendLimits { packet, longest, .. } = self.measures.limits;
        match self.transfers {
            Some(_) => Some(Transfers::sizes(&self.pool)),
            None => (longest > packet).then_some(packet..=longest),
        }
    }

    /// Posts the reads that it can. True if more are wanted.
    pub fn read(&mut self) -> Result<bool, Fault> {
        let Some(transfers) = &mut self.transfers else { return Err(Fault::Protocol) };
        while self.taken < self.slots && transfers.read_next(&self.pool)? {
            self.taken += 1;
        }
        Ok(transfers.wants_more())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.filled | self.chain.len() == 0
    }

    /// Adds a frame. A short body is copied, so that more frames can follow it in the packet.
    #[inline(always)]
    pub fn push(
        &mut self,
        to: Option<AddressHandle>,
        head: &[u8],
        body: Option<(&Bytes, Range<usize>)>,
    ) {
        match body {
            Some((bytes, place)) if place.len() > self.measures.longest_copy => {
                if self.write(to, head, &[], place.len()).is_some() {
                    self.seal_with(bytes.slice(place));
                }
            }
            Some((bytes, place)) => _ = self.write(to, head, &bytes[place], 0),
            None => _ = self.write(to, head, &[], 0),
        }
    }

    /// Writes the start of a frame that has `uncopied` more bytes.
    #[inline(always)]
    fn write(
        &mut self,
        to: Option<AddressHandle>,
        head: &[u8],
        body: &[u8],
        uncopied: usize,
    ) -> Option<()> {
        let len = head.len() + body.len();
        let start = self.find_place(to, len, len + uncopied)?;
        let (for_head, for_body) = self.space[start..start + len].split_at_mut(head.len());
        self.filled = start + len;
        for_head.copy_from_slice(head);
        for_body.copy_from_slice(body);
        Some(())
    }

    /// Where to write `len` bytes of a frame of `size`: in the open packet, or else in a new one.
    #[inline(always)]
    fn find_place(&mut self, to: Option<AddressHandle>, len: usize, size: usize) -> Option<usize> {
        if self.filled > 0
            && let Some(start) = self.join_or_seal(to, len, size)
        {
            return Some(start);
        }
        if self.space.len() < self.measures.headroom + len {
            self.renew_space(len)?;
        }
        (self.taken, self.open_to) = (self.taken + 1, to);
        let Some(prefix) = &self.prefix else { return Some(0) };
        self.space[..DATAGRAM_HEADER].copy_from_slice(prefix);
        Some(DATAGRAM_HEADER)
    }

    fn join_or_seal(
        &mut self,
        to: Option<AddressHandle>,
        len: usize,
        size: usize,
    ) -> Option<usize> {
        let start = self.filled.next_multiple_of(ALIGN);
        let fits = start + size <= self.measures.limits.packet && start + len <= self.space.len();
        if fits && to == self.open_to {
            self.space[self.filled..start].fill(0);
            return Some(start);
        }
        self.seal(None);
        None
    }

    #[cold]
    fn renew_space(&mut self, len: usize) -> Option<()> {
        let block = self.pool.heap(BLOCK.max(self.measures.headroom + len));
        (self.out_of_memory, self.is_awaited) = (self.out_of_memory || block.is_none(), true);
        block.map(Block::into_buffer).map(|space| self.space = space)
    }

    #[inline(never)]
    fn seal_with(&mut self, body: Bytes) {
        if self.filled + body.len() > self.measures.limits.packet {
            (self.slots, self.is_awaited) = (0, true);
        }
        self.seal(Some(body));
    }

    /// ConnectX frees a slot, and we free a buffer, only when a later send is seen to complete.
    #[inline(always)]
    fn seal(&mut self, body: Option<Bytes>) {
        let (len, limits) = (std::mem::take(&mut self.filled), &self.measures.limits);
        let head = self.space.split_to(len.next_multiple_of(ALIGN)).freeze(0..len);
        let inline = len + body.as_ref().map_or(0, |it| it.len()) <= limits.inline;
        self.is_awaited |= !inline;
        self.unsignalled += 1;
        let signal = self.unsignalled >= limits.depth / 4;
        if signal {
            self.unsignalled = 0;
        }
        self.chain.push(SendRequest { head, body, to: self.open_to, inline, signal });
    }

    /// Posts what is packed as one chain. What finds no registered memory waits for the next call.
    #[inline(always)]
    pub fn post(&mut self, staging: &mut Staging) -> Result<(), Fault> {
        if self.filled > 0 {
            self.seal(None);
        } else if self.chain.is_empty() && !self.out_of_memory {
            return Ok(());
        }
        if self.is_awaited { self.post_awaited(staging) } else { self.post_chain() }
    }

    #[inline(never)]
    fn post_awaited(&mut self, staging: &mut Staging) -> Result<(), Fault> {
        if self.out_of_memory {
            return Err(Fault::OutOfMemory);
        }
        let unready = self.measures.limits.registered.then(|| self.register(staging)).flatten();
        let waiting = unready.map_or(Vec::new(), |first| self.chain.split_off(first));
        if let Some(last) = self.chain.last_mut() {
            (last.signal, self.unsignalled) = (true, 0);
        }
        let posted = if self.chain.is_empty() { Ok(()) } else { self.post_chain() };
        self.is_awaited = !waiting.is_empty();
        self.chain.extend(waiting);
        posted
    }

    #[inline(always)]
    fn post_chain(&mut self) -> Result<(), Fault> {
        if let Some(queue) = self.queue.upgrade() {
            match &queue.post(&mut self.chain) {
                Ok(()) => return Ok(()),
                Err(error) => log(error),
            }
        }
        self.chain.clear();
        Err(Fault::QueuePairError)
    }

    /// Moves the chain into registered memory, and gives the first send that could not be.
    fn register(&mut self, staging: &mut Staging) -> Option<usize> {
        self.chain.iter_mut().position(|send| {
            let mut parts = std::iter::once(&mut send.head).chain(&mut send.body);
            !send.inline
                && parts.any(|part| {
                    !part.is_registered() && staging.copy(part).map(|copy| *part = copy).is_none()
                })
        })
    }

    #[inline]
    pub fn completed(&mut self, slots: usize) {
        self.taken -= slots.min(self.taken);
        if self.taken == 0 {
            self.slots = self.measures.limits.depth;
        }
    }

    /// Drops what waits for an address handle that is about to go.
    pub fn discard(&mut self, handle: AddressHandle) {
        if self.filled > 0 {
            self.seal(None);
        }
        let dropped = self.chain.extract_if(.., |send| send.to == Some(handle)).count();
        if dropped > 0 {
            // A signal may have gone with them.
            (self.taken, self.unsignalled) = (self.taken - dropped, self.measures.limits.depth);
        }
    }
}

#[cold]
fn log(error: &Error) {
    tracing::debug!(%error, "cannot post");
}
