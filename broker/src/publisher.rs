use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::{Context, Poll};

use fabricast_actors::{Draft, OutOfMemory, Outbox};
use rkyv::rancor::BoxedError;
use rkyv::ser::allocator::Arena;

use crate::blocking::block_on;
use crate::message::DraftWriter;
use crate::runner::Running;
use crate::{Audience, Encode, PublishError, Topic};

type Result<T> = std::result::Result<T, PublishError>;

/// Publishes on one topic. Subscribers get what is published after they are matched.
///
/// Dropping it closes it in the background. Call [`close`](Self::close) to learn how that went.
pub struct Publisher<T: ?Sized> {
    outbox: Outbox,
    topic: Topic,
    arena: Arena,
    limit: usize,
    /// The next message is likely to be as long, and is then serialized only once.
    last_len: usize,
    /// The offset that a flush was last asked for.
    flushed_to: u64,
    running: Arc<Running>,
    message: PhantomData<fn(&T)>,
}

impl<T: Encode + ?Sized> Publisher<T> {
    /// Publishes a message, first waiting while the slowest subscriber is `send_buffer` behind.
    #[inline]
    pub async fn publish(&mut self, message: &T) -> Result<()> {
        poll_fn(|cx| self.poll_until(cx, Self::has_room)).await?;
        self.write(message)
    }

    /// Publishes a message, or fails with [`PublishError::Full`].
    #[inline]
    pub fn try_publish(&mut self, message: &T) -> Result<()> {
        if self.has_room()? { self.write(message) } else { Err(PublishError::Full) }
    }

    /// Like [`publish`](Self::publish), but blocks the thread.
    #[inline]
    pub fn publish_blocking(&mut self, message: &T) -> Result<()> {
        self.block_until(Self::has_room)?;
        self.write(message)
    }

    /// The one place where a type is serialized, so that the compiler inlines all of that here.
    #[inline]
    fn write(&mut self, mut message: &T) -> Result<()> {
        loop {
            if let Some(mut draft) = self.outbox.try_draft(self.last_len) {
                let mut writer = DraftWriter { room: draft.room(), len: 0, limit: &self.limit };
                let (encoded, len) = (message.encode(&mut writer, &mut self.arena), writer.len);
                if len > self.limit {
                    return Err(PublishError::TooLarge { limit: self.limit });
                }
                encoded.map_err(unserializable)?;
                self.last_len = len;
                if draft.commit(len) {
                    return Ok(());
                }
            }
            self.open_block()?;
            // Or the compiler would copy its fields ahead of the loop, for a second pass that is rare.
            message = std::hint::black_box(message);
        }
    }

    #[cold]
    #[inline(never)]
    fn open_block(&mut self) -> std::result::Result<(), OutOfMemory> {
        self.outbox.draft(self.last_len).map(drop)
    }
}

impl From<OutOfMemory> for PublishError {
    fn from(OutOfMemory: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

#[cold]
fn unserializable(error: BoxedError) -> PublishError {
    PublishError::Serialize(error.to_string())
}

impl Publisher<[u8]> {
    /// Waits like [`publish`](Self::publish), then lends `len` zeroed bytes to write a message in.
    pub async fn loan(&mut self, len: usize) -> Result<Loan<'_>> {
        poll_fn(|cx| self.poll_until(cx, Self::has_room)).await?;
        self.lend(len)
    }

    /// Lends `len` zeroed bytes, or fails with [`PublishError::Full`].
    #[inline]
    pub fn try_loan(&mut self, len: usize) -> Result<Loan<'_>> {
        if self.has_room()? { self.lend(len) } else { Err(PublishError::Full) }
    }

    /// Like [`loan`](Self::loan), but blocks the thread.
    #[inline]
    pub fn loan_blocking(&mut self, len: usize) -> Result<Loan<'_>> {
        self.block_until(Self::has_room)?;
        self.lend(len)
    }

    #[inline]
    fn lend(&mut self, len: usize) -> Result<Loan<'_>> {
        if len > self.limit {
            return Err(PublishError::TooLarge { limit: self.limit });
        }
        let mut draft = self.outbox.draft(len)?;
        // The block held other topics' messages.
        draft.room()[..len].fill(0);
        Ok(Loan { draft, len })
    }
}

impl<T: ?Sized> Publisher<T> {
    pub(crate) fn new(outbox: Outbox, topic: Topic, running: Arc<Running>) -> Self {
        let (arena, limit) = (Arena::with_capacity(0), running.hub.settings.max_message);
        Self {
            outbox,
            topic,
            arena,
            limit,
            last_len: 0,
            flushed_to: 0,
            running,
            message: PhantomData,
        }
    }

    /// The topic that it publishes on.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// How many subscribers are matched, and will get the next message.
    pub fn subscribers(&self) -> usize {
        self.outbox.progress().subscribers
    }

    /// The nodes that subscribe. How far each is behind is at most half a second old.
    pub fn audience(&self) -> Vec<Audience> {
        self.outbox.audience()
    }

    /// Waits until `count` subscribers are matched. It fails if one has another type.
    pub async fn wait_for_subscribers(&mut self, count: usize) -> Result<()> {
        poll_fn(|cx| self.poll_until(cx, |this| this.try_wait_for_subscribers(count))).await
    }

    /// Whether `count` subscribers are matched.
    pub fn try_wait_for_subscribers(&mut self, count: usize) -> Result<bool> {
        let mut progress = self.outbox.progress();
        if progress.stopped {
            return Err(PublishError::Stopped);
        }
        let enough = progress.subscribers >= count;
        progress
            .mismatch
            .take_if(|_| !enough)
            .map_or(Ok(enough), |it| Err(PublishError::Mismatch(it)))
    }

    /// Like [`wait_for_subscribers`](Self::wait_for_subscribers), but blocks the thread.
    pub fn wait_for_subscribers_blocking(&mut self, count: usize) -> Result<()> {
        self.block_until(|this| this.try_wait_for_subscribers(count))
    }

    /// Waits until every matched subscriber's node has all that was published.
    ///
    /// It fails, once for each, with the nodes that were evicted without it or could not take it;
    /// and with a mismatch, if the only subscribers have another type.
    pub async fn flush(&mut self) -> Result<()> {
        poll_fn(|cx| self.poll_until(cx, Self::try_flush)).await
    }

    /// Starts a flush, and says whether it is complete.
    pub fn try_flush(&mut self) -> Result<bool> {
        let (published, stopped) = (self.outbox.published(), self.outbox.progress().stopped);
        if self.outbox.released() >= published {
            return self.verdict().map(|()| true);
        } else if std::mem::replace(&mut self.flushed_to, published) != published {
            self.outbox.request_flush();
        }
        if stopped { Err(PublishError::Stopped) } else { Ok(false) }
    }

    /// Like [`flush`](Self::flush), but blocks the thread.
    pub fn flush_blocking(&mut self) -> Result<()> {
        self.block_until(Self::try_flush)
    }

    /// Flushes, and tells subscribers that nothing more will come.
    pub async fn close(mut self) -> Result<()> {
        self.outbox.request_close();
        poll_fn(|cx| self.poll_until(cx, Self::is_closed)).await
    }

    /// Like [`close`](Self::close), but blocks the thread.
    pub fn close_blocking(mut self) -> Result<()> {
        self.outbox.request_close();
        self.block_until(Self::is_closed)
    }

    fn is_closed(&mut self) -> Result<bool> {
        let progress = self.outbox.progress();
        let (finished, stopped) = (progress.finished, progress.stopped);
        drop(progress);
        match (finished, stopped) {
            (true, _) => self.verdict().map(|()| true),
            (false, true) => Err(PublishError::Stopped),
            (false, false) => Ok(false),
        }
    }

    /// Nobody is waited for any longer. Is that because all have everything?
    fn verdict(&self) -> Result<()> {
        let (mut progress, published) = (self.outbox.progress(), self.outbox.published());
        if progress.closed_at.is_some_and(|end| end < published) {
            return Err(PublishError::Stopped);
        }
        let behind = progress.abandoned.extract_if(.., |node| node.received < published);
        let nodes: Vec<_> = behind.map(|node| node.name).collect();
        if !nodes.is_empty() {
            return Err(PublishError::Undelivered { topic: self.topic.clone(), nodes });
        }
        let unheard = !progress.was_ever_heard;
        progress.mismatch.take_if(|_| unheard).map_or(Ok(()), |it| Err(PublishError::Mismatch(it)))
    }

    #[inline]
    fn has_room(&mut self) -> Result<bool> {
        if self.outbox.is_stopped() {
            Err(PublishError::Stopped)
        } else {
            Ok(self.outbox.has_room())
        }
    }

    #[inline]
    fn poll_until(
        &mut self,
        cx: &mut Context<'_>,
        mut holds: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Poll<Result<()>> {
        if holds(self)? {
            return Poll::Ready(Ok(()));
        }
        self.outbox.wake_on_change(cx.waker());
        if holds(self)? { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    #[inline]
    fn block_until(&mut self, mut holds: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        if holds(self)? {
            return Ok(());
        }
        block_on(self.running.waiting, poll_fn(|cx| self.poll_until(cx, &mut holds)))
            .ok_or(PublishError::WouldDeadlock)?
    }
}

impl<T: ?Sized> fmt::Debug for Publisher<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("topic", &self.topic).finish_non_exhaustive()
    }
}

/// Room for one message, in the memory that it will be sent from. Dropping it publishes nothing.
#[must_use = "nothing is published without `commit`"]
pub struct Loan<'a> {
    draft: Draft<'a>,
    len: usize,
}

impl Loan<'_> {
    /// Keeps only the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Publishes the bytes.
    #[inline]
    pub fn commit(self) {
        // It was given room for that much.
        self.draft.commit(self.len);
    }
}

impl Deref for Loan<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.draft.written(self.len)
    }
}

impl DerefMut for Loan<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.draft.room()[..self.len]
    }
}

impl fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("len", &self.len).finish_non_exhaustive()
    }
}
