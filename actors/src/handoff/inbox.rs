//! From the engine to one subscriber: the subscriber's end.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use fabricast_fabric::memory::{Bytes, Payload};
use fabricast_wire::{GapCause, Mismatch, Origin, REPAIRED, SubscriptionId, record};

use super::sync::{AtomicBool, AtomicU32, AtomicU64, AtomicWaker};
use super::{Chute, Command, Feed, Hub, Latest, OpenGap, ring};
use crate::UNWAKEABLE;

/// How a subscriber is handed what its node gets. No publisher knows of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Manner {
    pub is_conflating: bool,
    pub wants_boundaries: bool,
}

/// Consecutive messages of one publisher, side by side in memory.
pub struct Run {
    pub records: Bytes,
    pub feed: Arc<Feed>,
    /// With `REPAIRED`, if they were.
    pub first_sequence: u64,
}

/// A run whose messages each go through [`Inbox::take_single`].
pub struct Singles {
    pub(crate) run: Run,
    /// Of a message so long that the next should not come while it is held: where it ends.
    pub(crate) credit_on_drop: Option<u64>,
}

/// What a subscriber finds in place of a plain run.
pub enum Notice {
    Singles(Singles),
    Latest(Latest),
    Live(Origin),
    Closed(Origin),
    Gap {
        origin: Origin,
        sequences: Range<u64>,
        cause: GapCause,
    },
    Lost {
        origin: Origin,
        next_sequence: u64,
    },
    Mismatch(Mismatch),
    /// It comes after all that was delivered.
    Stopped,
}

pub enum Post {
    Run(Run),
    Notice(Box<Notice>),
    Gap(Arc<OpenGap>),
    /// The publisher is to have credit up to this offset.
    Receipt(Arc<Feed>, u64),
    /// The runs that follow pin another block.
    NextBlock,
}

impl From<Notice> for Post {
    fn from(notice: Notice) -> Self {
        Self::Notice(notice.into())
    }
}

type Taken = Result<Option<Run>, Box<Notice>>;

#[derive(Default)]
pub(super) struct Shared {
    pub reader: AtomicWaker,
    pub blocks_taken: AtomicU32,
    /// Of a long message: how much has come, above its size.
    pub arriving: AtomicU64,
    pub stopped: AtomicBool,
}

/// Dropping it unsubscribes.
pub struct Inbox {
    posts: ring::Receiver<Post>,
    /// What is left of the last `Singles` or `Latest`.
    rest: Option<Box<Notice>>,
    shared: Arc<Shared>,
    hub: Arc<Hub>,
    id: SubscriptionId,
    has_waited: bool,
}

pub fn pair(hub: &Arc<Hub>, id: SubscriptionId) -> (Inbox, Chute) {
    let ((sender, posts), shared) = (ring::ring(), Arc::<Shared>::default());
    let chute = Chute::new(sender, shared.clone());
    (Inbox { posts, rest: None, shared, hub: hub.clone(), id, has_waited: false }, chute)
}

impl Inbox {
    #[inline(always)]
    pub fn try_take(&mut self) -> Taken {
        if self.rest.is_some() {
            std::hint::cold_path();
            return self.rest.take().map_or(Ok(None), Err);
        }
        loop {
            let has_stopped = self.shared.stopped.load(Ordering::Acquire);
            match self.posts.pop() {
                Some(Post::Run(run)) => return Ok(Some(run)),
                Some(Post::Notice(notice)) => return Err(notice),
                Some(Post::Gap(gap)) => return Err(self.close(gap)),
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
        feed.confirm(offset, &self.hub);
    }

    #[cold]
    #[inline(never)]
    fn close(&self, gap: Arc<OpenGap>) -> Box<Notice> {
        let sequences = gap.close(&self.hub).filter(|it| gap.feed.claim(it.clone()));
        sequences.iter().for_each(|missed| self.hub.count_gap(missed.end - missed.start));
        let (origin, cause) = (gap.feed.origin.clone(), gap.cause);
        sequences
            .map_or(Notice::Stopped, |sequences| Notice::Gap { origin, sequences, cause })
            .into()
    }

    /// The first message of `Singles` or `Latest`, which now counts as taken; or else the notice, which
    /// is `Stopped` if the message has gone back to its queue group.
    pub fn take_single(&mut self, mut notice: Box<Notice>) -> Result<Run, Box<Notice>> {
        if let Notice::Latest(latest) = &mut *notice {
            let single = latest.take(&self.hub);
            self.rest = latest.has_more().then_some(notice);
            return single;
        }
        let Notice::Singles(Singles { run, credit_on_drop }) = &mut *notice else {
            return Err(notice);
        };
        let (sequence, len) = (run.first_sequence & !REPAIRED, run.records.len());
        let size = record::Header::read(&run.records).map_or(len, record::Header::size);
        if !run.feed.claim(sequence..sequence + 1) {
            return Err(stopped());
        }
        let feed = credit_on_drop
            .map_or_else(|| run.feed.clone(), |it| run.feed.with_receipt(it, &self.hub));
        let single =
            Run { records: run.records.slice(0..size), feed, first_sequence: run.first_sequence };
        if size < len {
            (run.records, run.first_sequence) =
                (run.records.slice(size..len), run.first_sequence + 1);
            self.rest = Some(notice);
        }
        Ok(single)
    }

    /// How much has come of a long message, and its size.
    pub fn arriving(&self) -> Option<(usize, usize)> {
        let both = self.shared.arriving.load(Ordering::Relaxed);
        Some(((both >> 32) as usize, both as u32 as usize)).filter(|(have, size)| have < size)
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
