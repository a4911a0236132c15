//! From one publisher to the engine. Messages are written once, into the blocks that are sent.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use crossbeam_utils::CachePadded;
use crossbeam_utils::atomic::AtomicCell;
use fabricast_fabric::memory::{Appender, Bytes, Follower};
use fabricast_wire::record::{self, ALIGN, HEADER, Header, MESSAGE, START};
use fabricast_wire::{Audience, MAX_PEERS, Mismatch, Name, NodeId, StreamId};

use super::sync::{AtomicBool, AtomicU8, AtomicU64, AtomicWaker, fence};
use super::{Bell, Hub, lock, ring};

/// A publisher's blocks start at this size and double as it fills them, so that only busy
/// publishers take registered blocks.
const FIRST_BLOCK: usize = 4 << 10;
const REGISTERED_FROM: usize = 32 << 10;

const FLUSH: u8 = 1;
const CLOSE: u8 = 2;

#[derive(Debug)]
pub struct OutOfMemory;

/// A matched node that was evicted, and the offset that it had reached.
pub struct Abandoned {
    pub node: NodeId,
    pub name: Name,
    pub received: u64,
    pub(crate) has_gap: bool,
}

/// What the engine has learnt for a publisher.
#[derive(Default)]
pub struct Progress {
    pub subscribers: usize,
    pub was_ever_heard: bool,
    pub mismatch: Option<Box<Mismatch>>,
    pub abandoned: Vec<Abandoned>,
    /// The stream is closed, and every matched node has all of it.
    pub finished: bool,
    /// What was published after this offset came too late for the broker's shutdown.
    pub closed_at: Option<u64>,
    /// The engine has let go of the stream, finished or not.
    pub stopped: bool,
}

impl Progress {
    pub(crate) fn abandon(&mut self, abandoned: Abandoned) {
        // An earlier eviction that was never made good says more. So do the first thousand nodes.
        let known = self.abandoned.iter().any(|each| each.node == abandoned.node);
        if !known && self.abandoned.len() < MAX_PEERS {
            self.abandoned.push(abandoned);
        }
    }

    /// The node is back. A gap, once it has one, is never made good.
    pub(crate) fn resume(&mut self, node: NodeId, with_gap: bool) {
        self.abandoned.retain_mut(|each| {
            each.has_gap |= each.node == node && with_gap;
            each.node != node || each.has_gap
        });
    }
}

#[derive(Default)]
struct Shared {
    /// Empty while the publisher writes. The engine takes it from one that has gone quiet.
    appender: CachePadded<AtomicCell<Option<Appender>>>,
    /// Whether the engine will look again without a bell.
    watched: AtomicBool,
    requests: AtomicU8,
    stopped: AtomicBool,
    released: CachePadded<AtomicU64>,
    writer: AtomicWaker,
    progress: Mutex<Progress>,
}

/// The publisher's end. Dropping it closes the stream.
pub struct Outbox {
    shared: Arc<Shared>,
    blocks: ring::Sender<Follower>,
    hub: Arc<Hub>,
    stream: StreamId,
    published: u64,
    /// Up to here there is known to be room.
    limit: u64,
    block_size: usize,
}

/// The engine's end.
pub struct Collector {
    pub stream: StreamId,
    shared: Arc<Shared>,
    blocks: ring::Receiver<Follower>,
    block: Option<Follower>,
    changed_block: bool,
}

pub fn pair(hub: &Arc<Hub>, stream: StreamId) -> (Outbox, Collector) {
    let (sender, receiver) = ring::ring();
    let shared = Arc::new(Shared { watched: true.into(), ..Shared::default() });
    let collector = Collector {
        stream,
        shared: shared.clone(),
        blocks: receiver,
        block: None,
        changed_block: false,
    };
    let (hub, published, limit, block_size) = (hub.clone(), 0, 0, 0);
    (Outbox { shared, blocks: sender, hub, stream, published, limit, block_size }, collector)
}

impl Outbox {
    /// The offset after the last message.
    pub fn published(&self) -> u64 {
        self.published
    }

    /// Every matched node has all before this offset.
    pub fn released(&self) -> u64 {
        self.shared.released.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.shared.stopped.load(Ordering::Relaxed)
    }

    /// Whether one more message, of any size, may be written.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.published < self.limit || {
            self.limit = self.released() + self.hub.settings.send_buffer as u64;
            self.published < self.limit
        }
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        lock(&self.shared.progress)
    }

    pub fn audience(&self) -> Vec<Audience> {
        self.hub.audiences.get(&self.stream).map_or(Vec::new(), |audience| audience.clone())
    }

    /// Wakes the task at the next change of `released` or `progress`.
    pub fn wake_on_change(&self, waker: &Waker) {
        self.shared.writer.register(waker);
    }

    #[inline]
    pub fn draft(&mut self) -> Draft<'_> {
        Draft { appender: ManuallyDrop::new(self.shared.appender.take()), outbox: self }
    }

    #[cold]
    fn next_block(&mut self, len: usize, filled_one: bool) -> Result<Appender, OutOfMemory> {
        let (pool, needed) = (&self.hub.pool, START + record::size(len));
        let doubled = if filled_one { self.block_size * 2 } else { FIRST_BLOCK };
        self.block_size = doubled.max(needed).min(pool.block_size());
        let size = self.block_size.max(needed);
        let block = if size < REGISTERED_FROM { pool.heap(size) } else { pool.spare_or_heap(size) };
        let (appender, follower) = block.ok_or(OutOfMemory)?.into_log(START as u32);
        self.blocks.push(follower);
        Ok(appender)
    }

    pub fn request_flush(&self) {
        self.shared.requests.fetch_or(FLUSH, Ordering::Release);
        self.notify();
    }

    pub fn request_close(&self) {
        self.shared.requests.fetch_or(CLOSE, Ordering::Release);
        self.notify();
    }

    #[inline]
    fn notify(&self) {
        // Pairs with the fence in `Collector::unwatch`.
        fence(Ordering::SeqCst);
        if !self.shared.watched.load(Ordering::Relaxed) {
            self.ring();
        }
    }

    #[cold]
    fn ring(&self) {
        if !self.shared.watched.swap(true, Ordering::Relaxed) {
            self.hub.ring(Bell::Published(self.stream));
        }
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.request_close();
    }
}

/// One message being written. Dropping it publishes nothing.
pub struct Draft<'a> {
    outbox: &'a mut Outbox,
    /// It always goes back to the outbox.
    appender: ManuallyDrop<Option<Appender>>,
}

impl Draft<'_> {
    /// Where the message goes, on a 16-byte boundary. It is empty until the first `reserve`.
    #[inline]
    pub fn room(&mut self) -> &mut [u8] {
        let spare = self.appender.as_mut().map(Appender::spare).unwrap_or_default();
        let records = spare.len() & !(ALIGN - 1);
        spare.get_mut(HEADER..records).unwrap_or_default()
    }

    /// The first `len` bytes of the room.
    #[inline]
    pub fn written(&self, len: usize) -> &[u8] {
        self.appender.as_ref().map_or(&[], |appender| &appender.peek()[HEADER..][..len])
    }

    /// Gives room for at least `len` bytes.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<&mut [u8], OutOfMemory> {
        if self.room().len() < len.max(1) {
            *self.appender = Some(self.outbox.next_block(len, self.appender.is_some())?);
        }
        Ok(self.room())
    }

    /// Publishes the first `len` bytes of the room.
    #[inline(always)]
    pub fn commit(mut self, len: usize) {
        let Some(appender) = &mut *self.appender else { return };
        let header = Header { len, kind: MESSAGE };
        header.enclose(appender.spare());
        appender.commit(header.size());
        self.outbox.published += header.size() as u64;
    }
}

impl Drop for Draft<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.outbox.shared.appender.store(self.appender.take());
        self.outbox.notify();
    }
}

impl Collector {
    /// Whether a flush, and whether a close, was asked for. They cover what `take` gives next.
    #[inline]
    pub fn take_requests(&self) -> (bool, bool) {
        let requests = &self.shared.requests;
        let asked = requests.load(Ordering::Relaxed) != 0;
        let requests = if asked { requests.swap(0, Ordering::Acquire) } else { 0 };
        (requests & FLUSH != 0, requests & CLOSE != 0)
    }

    /// The next whole records, and how many they are.
    #[inline]
    pub fn take(&mut self) -> Option<(Bytes, u64)> {
        loop {
            if let Some(block) = &mut self.block {
                match block.take() {
                    None if block.is_finished() => self.block = None,
                    records => return records,
                }
            }
            self.block = Some(self.blocks.pop()?);
            self.changed_block = true;
        }
    }

    /// Asks for a bell at the next change. Look once more afterwards.
    pub fn unwatch(&self) {
        self.shared.watched.store(false, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Takes the block from a publisher that has not filled one since the last call.
    /// True if it may still have one.
    pub fn reclaim_if_slow(&mut self) -> bool {
        if !std::mem::take(&mut self.changed_block) {
            drop(self.shared.appender.take());
            self.block.take_if(|block| block.is_finished());
        }
        self.block.is_some()
    }

    /// Makes the publisher fail from its next message on.
    pub fn refuse_more(&self) {
        self.shared.stopped.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn release(&self, offset: u64) {
        self.shared.released.store(offset, Ordering::Release);
        self.shared.writer.wake();
    }

    pub fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut lock(&self.shared.progress));
        self.shared.writer.wake();
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.refuse_more();
        self.update(|progress| progress.stopped = true);
    }
}
