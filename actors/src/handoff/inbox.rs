//! From the engine to one subscriber.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use crossbeam_utils::CachePadded;
use fabricast_fabric::memory::Bytes;
use fabricast_wire::{Mismatch, Origin, SubscriptionId};

use super::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicWaker};
use super::{Bell, Command, Hub, ring};
use crate::UNWAKEABLE;

/// One stream, as one subscriber reads it.
pub struct Feed {
    pub origin: Origin,
    pub(crate) consumed: AtomicU64,
}

/// Consecutive messages of one publisher, side by side in memory.
pub struct Run {
    pub records: Bytes,
    pub feed: Arc<Feed>,
    pub first_sequence: u64,
}

/// What a subscriber finds in place of messages.
#[derive(Debug, PartialEq)]
pub enum Notice {
    Gap {
        origin: Origin,
        sequences: Range<u64>,
    },
    Lost {
        origin: Origin,
        next_sequence: u64,
    },
    Mismatch(Mismatch),
    /// It comes after all that was delivered.
    Stopped,
}

enum Post {
    Run(Run),
    Notice(Box<Notice>),
    /// The publisher is to have credit up to this offset.
    Receipt(Arc<Feed>, u64),
    /// The runs that follow pin another block.
    NextBlock,
}

type Taken = Result<Option<Run>, Box<Notice>>;

#[derive(Default)]
struct Shared {
    reader: CachePadded<AtomicWaker>,
    blocks_taken: CachePadded<AtomicU32>,
    stopped: AtomicBool,
}

/// The subscriber's end. Dropping it unsubscribes.
pub struct Inbox {
    posts: ring::Receiver<Post>,
    shared: Arc<Shared>,
    hub: Arc<Hub>,
    id: SubscriptionId,
    has_waited: bool,
}

/// The engine's end.
pub struct Chute {
    posts: ring::Sender<Post>,
    shared: Arc<Shared>,
    /// How often posts have moved on to pin another block, and the latest such block.
    blocks: u32,
    last_block: usize,
    blocks_known_taken: u32,
    /// It starts as true, so that a reader who only polls costs no wake-ups.
    unannounced: bool,
}

pub fn pair(hub: &Arc<Hub>, id: SubscriptionId) -> (Inbox, Chute) {
    let ((sender, receiver), shared) = (ring::ring(), Arc::<Shared>::default());
    let inbox =
        Inbox { posts: receiver, shared: shared.clone(), hub: hub.clone(), id, has_waited: false };
    let (blocks, last_block, blocks_known_taken) = Default::default();
    (
        inbox,
        Chute { posts: sender, shared, blocks, last_block, blocks_known_taken, unannounced: true },
    )
}

impl Inbox {
    #[inline(always)]
    pub fn try_take(&mut self) -> Taken {
        loop {
            let has_stopped = self.shared.stopped.load(Ordering::Acquire);
            match self.posts.pop() {
                Some(Post::Run(run)) => return Ok(Some(run)),
                Some(Post::Notice(notice)) => return Err(notice),
                Some(Post::Receipt(feed, offset)) => self.confirm(feed, offset),
                Some(Post::NextBlock) => {
                    _ = self.shared.blocks_taken.fetch_add(1, Ordering::Relaxed)
                }
                None if has_stopped => return Err(stopped()),
                None => return Ok(None),
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn confirm(&self, feed: Arc<Feed>, offset: u64) {
        feed.consumed.store(offset, Ordering::Relaxed);
        self.hub.ring(Bell::Consumed(feed.origin.source));
    }

    #[inline]
    pub fn poll_take(&mut self, cx: &mut Context<'_>) -> Poll<Result<Run, Box<Notice>>> {
        if let Some(run) = self.try_take()? {
            return Poll::Ready(Ok(run));
        } else if cx.waker().will_wake(UNWAKEABLE) {
            return Poll::Pending;
        }
        self.shared.reader.register(cx.waker());
        if !std::mem::replace(&mut self.has_waited, true) {
            // A broker that has stopped has said so, and the look below finds that.
            let _ = self.hub.command(Command::Announce(self.id));
        }
        self.try_take().transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

#[cold]
fn stopped() -> Box<Notice> {
    Notice::Stopped.into()
}

impl Drop for Inbox {
    fn drop(&mut self) {
        // A broker that has stopped has no subscriptions.
        let _ = self.hub.command(Command::Unsubscribe(self.id));
    }
}

impl Chute {
    /// Whether the latest run that pins a block pins this one.
    #[inline]
    pub fn is_on(&self, block: usize) -> bool {
        self.last_block == block
    }

    /// Whether one more block would make waiting runs pin more than `quota`.
    pub fn is_at_quota(&mut self, quota: u32) -> bool {
        let held = |chute: &Self| chute.blocks.wrapping_sub(chute.blocks_known_taken);
        held(self) >= quota && {
            self.blocks_known_taken = self.shared.blocks_taken.load(Ordering::Relaxed);
            held(self) >= quota
        }
    }

    /// The next run pins this block.
    pub fn move_to(&mut self, block: usize) {
        if std::mem::replace(&mut self.last_block, block) != block {
            self.blocks = self.blocks.wrapping_add(1);
            self.posts.push(Post::NextBlock);
        }
    }

    /// What comes next ends at `offset`, and the engine is to hear when it is taken.
    pub fn ask_for_receipt(&mut self, feed: Arc<Feed>, offset: u64) {
        self.posts.push(Post::Receipt(feed, offset));
    }

    #[inline(always)]
    pub fn push(&mut self, run: Run) {
        self.posts.push(Post::Run(run));
    }

    pub fn notify(&mut self, notice: Notice) {
        self.posts.push(Post::Notice(notice.into()));
    }

    /// True for the first call since [`announce`](Self::announce).
    #[inline]
    pub fn owe_announcement(&mut self) -> bool {
        !std::mem::replace(&mut self.unannounced, true)
    }

    #[inline]
    pub fn announce(&mut self) {
        self.unannounced = false;
        self.shared.reader.wake();
    }

    pub fn stop(&self) {
        self.shared.stopped.store(true, Ordering::Release);
        self.shared.reader.wake();
    }
}

impl Drop for Chute {
    fn drop(&mut self) {
        self.stop();
    }
}
