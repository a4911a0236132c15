//! From one publisher to the engine. Messages are written once, into the blocks that are sent.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use fabricast_fabric::memory::{Appender, Bytes, Follower, Warden, Writer, log};
use fabricast_wire::record::{self, HEADER, Header, Label, MESSAGE, OVERHEAD, START};
use fabricast_wire::{Position, Release, StreamId};

use super::sync::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicWaker, step};
use super::{Bell, Hub, Progress, lock};

/// A publisher's blocks start at this size and double as it fills them, so that only busy
/// publishers take registered blocks.
const FIRST_BLOCK: usize = 256;
const REGISTERED_FROM: usize = 32 << 10;

const FLUSH: u8 = 1;
const CLOSE: u8 = 2;
const ROLL_CALL: u8 = 4;

#[derive(Debug)]
pub struct OutOfMemory;

/// They cover what [`Collector::take`] gives next.
pub struct Requests {
    pub flush: bool,
    pub close: bool,
    /// Its number, and the sequence before which the publisher waits for all to be consumed.
    pub roll_call: Option<(u32, u64)>,
}

/// What is seldom touched keeps what the publisher reads for each message from what the engine writes.
#[derive(Default)]
#[repr(C)]
struct Shared {
    /// Whether the engine will look again without a bell.
    watched: AtomicBool,
    requests: AtomicU8,
    stopped: AtomicBool,
    roll_calls: AtomicU32,
    awaited: AtomicU64,
    progress: Mutex<Progress>,
    released: Released,
    writer: AtomicWaker,
    /// Blocks that the engine has yet to come to. A ring would be most of an idle topic's size.
    blocks: Mutex<VecDeque<Follower>>,
    blocks_waiting: AtomicU32,
}

/// As in [`Release`].
#[derive(Default)]
struct Released {
    settled: AtomicU64,
    room: AtomicU64,
}

/// The publisher's end. Dropping it closes the stream.
pub struct Outbox {
    line: Line,
    blocks: Blocks,
    published: Position,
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
    size: usize,
}

/// The engine's end.
pub struct Collector {
    pub stream: StreamId,
    shared: Arc<Shared>,
    block: Option<Follower>,
    changed_block: bool,
    warden: Warden,
}

/// The publisher starts with `room` bytes to write in.
pub fn pair(hub: &Arc<Hub>, stream: StreamId, room: u64) -> (Outbox, Collector) {
    let (writer, warden) = log();
    let shared = Arc::new(Shared { watched: true.into(), ..Shared::default() });
    let collector =
        Collector { stream, shared: shared.clone(), block: None, changed_block: false, warden };
    let line = Line { shared, hub: hub.clone(), stream };
    let blocks = Blocks { writer, size: 0 };
    (Outbox { line, blocks, published: Position::default(), limit: room }, collector)
}

impl Outbox {
    /// The end of the last message.
    pub fn published(&self) -> Position {
        self.published
    }

    /// Every node that is waited for has all before this offset.
    pub fn settled(&self) -> u64 {
        self.line.shared.released.settled.load(Ordering::Acquire)
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.line.shared.stopped.load(Ordering::Relaxed)
    }

    /// Whether one more message, of any size, may be written.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        self.published.offset < self.limit || {
            self.limit = self.limit.max(self.line.shared.released.room.load(Ordering::Acquire));
            self.published.offset < self.limit
        }
    }

    pub fn is_full(&self) -> bool {
        self.published.offset
            >= self.limit.max(self.line.shared.released.room.load(Ordering::Acquire))
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        lock(&self.line.shared.progress)
    }

    /// Wakes the task at the next change of `settled`, the room or `progress`.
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
        let Self { line, blocks: Blocks { writer, size }, published, .. } = self;
        let pool = &line.hub.pool;
        let appender = writer.append_or_open(needed(len), START, |filled_one| {
            *size = if filled_one { *size * 2 } else { FIRST_BLOCK };
            *size = (*size).max(START + needed(len)).min(pool.block_size());
            let size = (*size).max(START + needed(len));
            if size < REGISTERED_FROM { pool.heap(size) } else { pool.spare_or_heap(size) }
        });
        let (appender, follower) = appender.ok_or(OutOfMemory)?;
        if let Some(follower) = follower {
            lock(&line.shared.blocks).push_back(follower);
            line.shared.blocks_waiting.fetch_add(1, Ordering::Release);
            // The engine must learn of the block even if nothing is ever committed to it.
            line.notify();
        }
        Ok(Draft { appender, line, published })
    }

    pub fn request_flush(&self) {
        self.line.request(FLUSH);
    }

    /// Has the audience brought up to date with all that this thread has done, and has it say when it
    /// has consumed all before the sequence `awaited`. Gives a number for `Progress::has_called`.
    pub fn call_roll(&self, awaited: u64) -> u32 {
        self.line.shared.awaited.fetch_max(awaited, Ordering::Relaxed);
        let before = self.line.shared.roll_calls.fetch_add(1, Ordering::Release);
        self.line.request(ROLL_CALL);
        before.wrapping_add(1)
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
    published: &'a mut Position,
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
    pub fn commit(self, len: usize) -> bool {
        self.commit_as(Header { len, kind: MESSAGE })
    }

    /// The same, with a label, which the message moves up for.
    #[inline(never)]
    pub fn commit_labelled(mut self, len: usize, label: Label<'_>) -> bool {
        let header = label.header(len);
        let Some(both) = self.room().get_mut(..header.len) else { return false };
        both.copy_within(..len, header.len - len);
        label.write(&mut both[..header.len - len]);
        self.commit_as(header)
    }

    #[inline(always)]
    fn commit_as(mut self, Header { len, kind }: Header) -> bool {
        let Some(record) = self.appender.spare().get_mut(..needed(len)) else { return false };
        let header = Header { len: record.len() - OVERHEAD, kind };
        header.enclose(record);
        step();
        self.appender.commit(header.size());
        self.published.offset += header.size() as u64;
        self.published.sequence += 1;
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

    pub fn take_requests(&self) -> Requests {
        let requests = self.shared.requests.swap(0, Ordering::Acquire);
        let roll_call = (requests & ROLL_CALL != 0).then(|| {
            (
                self.shared.roll_calls.load(Ordering::Acquire),
                self.shared.awaited.load(Ordering::Relaxed),
            )
        });
        Requests { flush: requests & FLUSH != 0, close: requests & CLOSE != 0, roll_call }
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
        let claim = |waiting: u32| waiting.checked_sub(1);
        let claimed =
            self.shared.blocks_waiting.fetch_update(Ordering::Acquire, Ordering::Relaxed, claim);
        self.block = claimed.ok().and_then(|_| lock(&self.shared.blocks).pop_front());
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

    pub fn shrink(&self) {
        lock(&self.shared.blocks).shrink_to_fit();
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
    pub fn release(&self, Release { settled, room }: Release) {
        self.shared.released.settled.store(settled, Ordering::Release);
        self.shared.released.room.store(room, Ordering::Release);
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
