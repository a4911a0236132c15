//! From one publisher to the engine. Messages are written once, into the blocks that are sent.

use std::sync::atomic::{Ordering, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use crossbeam_utils::CachePadded;
use fabricast_fabric::memory::{Appender, Bytes, Follower, Warden, Writer, log};
use fabricast_wire::record::{self, HEADER, Header, MESSAGE, OVERHEAD, START};
use fabricast_wire::{Audience, MAX_PEERS, Mismatch, Name, NodeId, StreamId};

use super::sync::{AtomicBool, AtomicU8, AtomicU64, AtomicWaker, step};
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
    line: Line,
    blocks: Blocks,
    published: u64,
    /// Up to here there is known to be room.
    limit: u64,
}

/// How a publisher reaches the engine.
struct Line {
    shared: Arc<Shared>,
    hub: Arc<Hub>,
    stream: StreamId,
}

struct Blocks {
    writer: Writer,
    followers: ring::Sender<Follower>,
    size: usize,
}

/// The engine's end.
pub struct Collector {
    pub stream: StreamId,
    shared: Arc<Shared>,
    blocks: ring::Receiver<Follower>,
    block: Option<Follower>,
    changed_block: bool,
    warden: Warden,
}

pub fn pair(hub: &Arc<Hub>, stream: StreamId) -> (Outbox, Collector) {
    let ((sender, receiver), (writer, warden)) = (ring::ring(), log());
    let shared = Arc::new(Shared { watched: true.into(), ..Shared::default() });
    let collector = Collector {
        stream,
        shared: shared.clone(),
        blocks: receiver,
        block: None,
        changed_block: false,
        warden,
    };
    let line = Line { shared, hub: hub.clone(), stream };
    let blocks = Blocks { writer, followers: sender, size: 0 };
    (Outbox { line, blocks, published: 0, limit: 0 }, collector)
}

impl Outbox {
    /// The offset after the last message.
    pub fn published(&self) -> u64 {
        self.published
    }

    /// Every matched node has all before this offset.
    pub fn released(&self) -> u64 {
        self.line.shared.released.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.line.shared.stopped.load(Ordering::Relaxed)
    }

    /// Whether one more message, of any size, may be written.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.published < self.limit || {
            self.limit = self.released() + self.line.hub.settings.send_buffer as u64;
            self.published < self.limit
        }
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        lock(&self.line.shared.progress)
    }

    pub fn audience(&self) -> Vec<Audience> {
        self.line
            .hub
            .audiences
            .get(&self.line.stream)
            .map_or(Vec::new(), |audience| audience.clone())
    }

    /// Wakes the task at the next change of `released` or `progress`.
    pub fn wake_on_change(&self, waker: &Waker) {
        self.line.shared.writer.register(waker);
    }

    /// Starts a message, if the open block has room for `len` bytes.
    #[inline(always)]
    pub fn try_draft(&mut self, len: usize) -> Option<Draft<'_>> {
        let Self { line, blocks, published, .. } = self;
        step();
        let appender = blocks.writer.append().filter(|it| it.peek().len() >= needed(len))?;
        Some(Draft { appender, line, published })
    }

    /// Starts a message, with room for `len` bytes.
    #[inline]
    pub fn draft(&mut self, len: usize) -> Result<Draft<'_>, OutOfMemory> {
        let Self { line, blocks: Blocks { writer, followers, size }, published, .. } = self;
        let pool = &line.hub.pool;
        let appender = writer.append_or_open(needed(len), START, |filled_one| {
            *size = if filled_one { *size * 2 } else { FIRST_BLOCK };
            *size = (*size).max(START + needed(len)).min(pool.block_size());
            let size = (*size).max(START + needed(len));
            if size < REGISTERED_FROM { pool.heap(size) } else { pool.spare_or_heap(size) }
        });
        let (appender, follower) = appender.ok_or(OutOfMemory)?;
        if let Some(follower) = follower {
            followers.push(follower);
            // The engine must learn of the block even if nothing is ever committed to it.
            line.notify();
        }
        Ok(Draft { appender, line, published })
    }

    pub fn request_flush(&self) {
        self.line.request(FLUSH);
    }

    pub fn request_close(&self) {
        self.line.request(CLOSE);
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.request_close();
    }
}

/// No message is too long for 32 bits, and the sum is then seen not to overflow.
#[inline]
fn needed(len: usize) -> usize {
    len as u32 as usize + OVERHEAD
}

impl Line {
    fn request(&self, request: u8) {
        self.shared.requests.fetch_or(request, Ordering::Release);
        self.notify();
    }

    /// It takes no fence: see [`Collector::unwatch`].
    #[inline]
    fn notify(&self) {
        compiler_fence(Ordering::SeqCst);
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

/// One message being written. Dropping it publishes nothing.
pub struct Draft<'a> {
    appender: Appender<'a>,
    line: &'a Line,
    published: &'a mut u64,
}

impl Draft<'_> {
    /// Where the message goes, on a 16-byte boundary.
    #[inline]
    pub fn room(&mut self) -> &mut [u8] {
        record::place_in(self.appender.spare())
    }

    /// The first `len` bytes of the room.
    #[inline]
    pub fn written(&self, len: usize) -> &[u8] {
        &self.appender.peek()[HEADER..][..len]
    }

    /// Publishes the first `len` bytes of the room. False if it has fewer.
    #[inline(always)]
    pub fn commit(mut self, len: usize) -> bool {
        let Some(record) = self.appender.spare().get_mut(..needed(len)) else { return false };
        let header = Header { len: record.len() - OVERHEAD, kind: MESSAGE };
        header.enclose(record);
        step();
        self.appender.commit(header.size());
        *self.published += header.size() as u64;
        self.line.notify();
        true
    }
}

impl Collector {
    /// After a `take`, whether there is a request or more to take.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.block.as_ref().is_some_and(Follower::has_news)
            || self.shared.requests.load(Ordering::Relaxed) != 0
    }

    /// Whether a flush, and whether a close, was asked for. They cover what `take` gives next.
    pub fn take_requests(&self) -> (bool, bool) {
        let requests = self.shared.requests.swap(0, Ordering::Acquire);
        (requests & FLUSH != 0, requests & CLOSE != 0)
    }

    /// The next whole records, and how many they are.
    #[inline(always)]
    pub fn take(&mut self) -> Option<(Bytes, u64)> {
        loop {
            if let written @ Some(_) = self.block.as_mut().and_then(Follower::take) {
                return written;
            }
            self.move_on()?;
        }
    }

    /// `None` if the block is still open, or there is no other.
    #[inline(never)]
    fn move_on(&mut self) -> Option<()> {
        self.block.as_ref().is_none_or(Follower::is_finished).then_some(())?;
        self.block = self.blocks.pop();
        self.changed_block |= self.block.is_some();
        self.block.as_ref().map(drop)
    }

    /// Asks for a bell at the next change. A commit may cross the request, so go on looking for
    /// longer than a store takes to reach another core.
    pub fn unwatch(&self) {
        self.shared.watched.store(false, Ordering::SeqCst);
    }

    pub fn has_block(&self) -> bool {
        self.block.is_some()
    }

    /// The size of the block and what can close it, if none was filled since the last call.
    pub fn idle_block(&mut self) -> Option<(usize, Warden)> {
        let is_slow = !std::mem::take(&mut self.changed_block);
        let block = self.block.as_ref().filter(|_| is_slow)?;
        Some((block.block_size(), self.warden.clone()))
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
