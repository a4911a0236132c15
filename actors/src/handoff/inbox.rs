//! From the engine to one subscriber.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use crossbeam_utils::CachePadded;
use fabricast_fabric::memory::Bytes;
use fabricast_wire::{Item, Mismatch, Origin, SubscriptionId};

use super::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicWaker};
use super::{Bell, Command, Hub, Stopped, ring};
use crate::UNWAKEABLE;

/// One stream, as one subscriber reads it.
pub struct Feed {
    pub origin: Origin,
    pub(crate) consumed: AtomicU64,
}

pub struct Letter {
    pub feed: Arc<Feed>,
    pub item: Item<Bytes>,
    /// The offset to pass to [`Inbox::confirm`] once the item has been taken.
    pub receipt: Option<u64>,
}

pub enum Post {
    Letter(Letter),
    Mismatch(Box<Mismatch>),
}

#[derive(Default)]
struct Shared {
    reader: CachePadded<AtomicWaker>,
    /// The `blocks` of the post that was taken last.
    blocks_taken: CachePadded<AtomicU32>,
    stopped: AtomicBool,
}

/// The subscriber's end. Dropping it unsubscribes.
pub struct Inbox {
    posts: ring::Receiver<(Post, u32)>,
    shared: Arc<Shared>,
    hub: Arc<Hub>,
    id: SubscriptionId,
}

/// The engine's end.
pub struct Chute {
    posts: ring::Sender<(Post, u32)>,
    shared: Arc<Shared>,
    /// How often posts have moved on to pin another block, and the latest such block.
    blocks: u32,
    last_block: usize,
    blocks_known_taken: u32,
    unannounced: bool,
}

pub fn pair(hub: &Arc<Hub>, id: SubscriptionId) -> (Inbox, Chute) {
    let ((sender, receiver), shared) = (ring::ring(), Arc::<Shared>::default());
    let inbox = Inbox { posts: receiver, shared: shared.clone(), hub: hub.clone(), id };
    let (blocks, last_block, blocks_known_taken, unannounced) = Default::default();
    (inbox, Chute { posts: sender, shared, blocks, last_block, blocks_known_taken, unannounced })
}

impl Inbox {
    #[inline(always)]
    fn pop(&mut self) -> Option<Post> {
        let (post, blocks) = self.posts.pop()?;
        self.shared.blocks_taken.store(blocks, Ordering::Relaxed);
        Some(post)
    }

    /// All that was delivered comes before `Stopped`.
    #[inline(always)]
    pub fn try_take(&mut self) -> Result<Option<Post>, Stopped> {
        let has_stopped = self.shared.stopped.load(Ordering::Acquire);
        match self.pop() {
            None if has_stopped => Err(Stopped),
            post => Ok(post),
        }
    }

    #[inline]
    pub fn poll_take(&mut self, cx: &mut Context<'_>) -> Poll<Result<Post, Stopped>> {
        if let Some(post) = self.try_take()? {
            return Poll::Ready(Ok(post));
        } else if cx.waker().will_wake(UNWAKEABLE) {
            return Poll::Pending;
        }
        self.shared.reader.register(cx.waker());
        self.try_take().transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Gives the publisher credit for what has been read.
    pub fn confirm(&self, feed: &Feed, receipt: u64) {
        feed.consumed.store(receipt, Ordering::Relaxed);
        self.hub.ring(Bell::Consumed(feed.origin.source));
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        // A broker that has stopped has no subscriptions.
        let _ = self.hub.command(Command::Unsubscribe(self.id));
    }
}

impl Chute {
    /// Whether these bytes would make waiting posts pin more than `quota` blocks.
    #[inline]
    pub fn would_pass_quota(&mut self, bytes: &Bytes, quota: u32) -> bool {
        let held = |chute: &Self| chute.blocks.wrapping_sub(chute.blocks_known_taken);
        if bytes.block_id() == self.last_block || held(self) < quota {
            return false;
        }
        self.blocks_known_taken = self.shared.blocks_taken.load(Ordering::Relaxed);
        held(self) >= quota
    }

    /// True if it is the first since [`announce`](Self::announce).
    #[inline(always)]
    pub fn push(&mut self, post: Post) -> bool {
        if let Post::Letter(Letter { item: Item::Messages { records, .. }, .. }) = &post
            && records.pins_more()
            && records.block_id() != self.last_block
        {
            (self.blocks, self.last_block) = (self.blocks.wrapping_add(1), records.block_id());
        }
        self.posts.push((post, self.blocks));
        !std::mem::replace(&mut self.unannounced, true)
    }

    #[inline]
    pub fn announce(&mut self) {
        self.unannounced = false;
        self.shared.reader.wake();
    }
}

impl Drop for Chute {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::Release);
        self.shared.reader.wake();
    }
}
