use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use fabricast_actors::{Feed, Inbox, Notice, Run};
use fabricast_wire::record::{HEADER, Header};
use futures_core::Stream;
use rkyv::rancor::BoxedError;

use crate::blocking::block_on;
use crate::runner::Running;
use crate::{Decode, Gap, InvalidMessage, Origin, PublisherLost, RecvError, Sample, Topic};

/// The next message of a run.
#[derive(Default)]
struct Cursor {
    offset: usize,
    sequence: u64,
}

impl Cursor {
    /// Where the next message lies, and its sequence.
    #[inline]
    fn advance(&mut self, records: &[u8]) -> Option<(Range<usize>, u64)> {
        // An offset lies in a block, and the sum is then seen not to overflow.
        let start = self.offset as u32 as usize + HEADER;
        let header = Header::read(records.get(start - HEADER..start)?)?;
        self.offset += header.size();
        self.sequence += 1;
        Some((start..start + header.len, self.sequence - 1))
    }
}

#[cold]
fn invalid(feed: &Feed, sequence: u64, error: &BoxedError) -> RecvError {
    // rkyv adds a line for each level of the type.
    let reason = error.to_string().lines().next().unwrap_or_default().into();
    RecvError::Invalid(Box::new(InvalidMessage { origin: feed.origin.clone(), sequence, reason }))
}

#[cold]
fn error_for(notice: Notice) -> RecvError {
    match notice {
        Notice::Gap { origin, sequences } => RecvError::Gap(Gap { origin, sequences }.into()),
        Notice::Lost { origin, next_sequence } => {
            RecvError::PublisherLost(PublisherLost { origin, next_sequence }.into())
        }
        Notice::Mismatch(mismatch) => RecvError::Mismatch(mismatch.into()),
        Notice::Stopped => RecvError::Stopped,
    }
}

/// Receives one topic from all its publishers, present and future. Dropping it unsubscribes.
///
/// Publishers wait for it, so keep reading or drop it. As a [`Stream`] it feeds an actix actor
/// through `ctx.add_stream`, and ends when the broker stops.
pub struct Subscriber<T: ?Sized> {
    run: Option<Run>,
    cursor: Cursor,
    inbox: Inbox,
    topic: Topic,
    running: Arc<Running>,
    message: PhantomData<fn(&T)>,
}

impl<T: Decode + ?Sized> Subscriber<T> {
    pub(crate) fn new(inbox: Inbox, topic: Topic, running: Arc<Running>) -> Self {
        Self { run: None, cursor: Cursor::default(), inbox, topic, running, message: PhantomData }
    }

    /// The topic that it subscribes to.
    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// Waits for the next message.
    pub async fn recv(&mut self) -> Result<Sample<T>, RecvError> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// The next message, if it has come.
    #[inline(always)]
    pub fn try_recv(&mut self) -> Result<Option<Sample<T>>, RecvError> {
        self.try_fill()?;
        self.next_sample().transpose()
    }

    /// Blocks the thread until the next message.
    #[inline]
    pub fn recv_blocking(&mut self) -> Result<Sample<T>, RecvError> {
        loop {
            if let Some(sample) = self.try_recv()? {
                return Ok(sample);
            }
            self.fill_blocking()?;
        }
    }

    /// Waits for messages, and lends those that arrived together. It is the fastest way to read.
    pub async fn recv_batch(&mut self) -> Result<Batch<'_, T>, RecvError> {
        poll_fn(|cx| self.poll_fill(cx)).await?;
        self.batch().ok_or(RecvError::Stopped)
    }

    /// The next batch, if it has come.
    #[inline]
    pub fn try_recv_batch(&mut self) -> Result<Option<Batch<'_, T>>, RecvError> {
        self.try_fill()?;
        Ok(self.batch())
    }

    /// Blocks the thread until the next batch.
    pub fn recv_batch_blocking(&mut self) -> Result<Batch<'_, T>, RecvError> {
        self.fill_blocking()?;
        self.batch().ok_or(RecvError::Stopped)
    }

    #[inline(always)]
    fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Sample<T>, RecvError>> {
        ready!(self.poll_fill(cx))?;
        Poll::Ready(self.next_sample().unwrap_or(Err(RecvError::Stopped)))
    }

    #[inline(always)]
    fn next_sample(&mut self) -> Option<Result<Sample<T>, RecvError>> {
        let Run { records, feed, .. } = self.run.as_ref()?;
        let (place, sequence) = self.cursor.advance(records)?;
        let sample = Sample::new(records, place, feed, sequence);
        Some(sample.map_err(|error| invalid(feed, sequence, &error)))
    }

    #[inline]
    fn batch(&mut self) -> Option<Batch<'_, T>> {
        let Run { records, feed, .. } = self.run.as_ref()?;
        Some(Batch { records, feed, cursor: &mut self.cursor, message: PhantomData })
    }

    #[inline]
    fn has_message(&self) -> bool {
        self.run.as_ref().is_some_and(|run| self.cursor.offset < run.records.len())
    }

    #[inline(always)]
    fn try_fill(&mut self) -> Result<(), RecvError> {
        if self.has_message() { Ok(()) } else { self.try_next_run().map_err(|it| error_for(*it)) }
    }

    #[inline(never)]
    fn try_next_run(&mut self) -> Result<(), Box<Notice>> {
        self.run = None;
        if let Some(run) = self.inbox.try_take()? {
            self.open(run);
        }
        Ok(())
    }

    #[inline]
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), RecvError>> {
        if self.has_message() { Poll::Ready(Ok(())) } else { self.poll_next_run(cx) }
    }

    #[inline(never)]
    fn poll_next_run(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), RecvError>> {
        self.run = None;
        self.inbox.poll_take(cx).map_ok(|run| self.open(run)).map_err(|it| error_for(*it))
    }

    fn fill_blocking(&mut self) -> Result<(), RecvError> {
        block_on(self.running.waiting, poll_fn(|cx| self.poll_fill(cx)))
            .ok_or(RecvError::WouldDeadlock)?
    }

    #[inline(always)]
    fn open(&mut self, run: Run) {
        self.cursor = Cursor { offset: 0, sequence: run.first_sequence };
        self.run = Some(run);
    }
}

impl<T: Decode + ?Sized> Stream for Subscriber<T> {
    type Item = Result<Sample<T>, RecvError>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut()
            .poll_recv(cx)
            .map(|it| Some(it).filter(|it| !matches!(it, Err(RecvError::Stopped))))
    }
}

impl<T: ?Sized> fmt::Debug for Subscriber<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscriber").field("topic", &self.topic).finish_non_exhaustive()
    }
}

/// One or more consecutive messages of one publisher. What is left unread stays in the subscriber.
pub struct Batch<'a, T: ?Sized> {
    records: &'a [u8],
    feed: &'a Feed,
    cursor: &'a mut Cursor,
    message: PhantomData<fn(&T)>,
}

impl<'a, T: ?Sized> Batch<'a, T> {
    /// Whose messages they are.
    pub fn origin(&self) -> &'a Origin {
        &self.feed.origin
    }

    /// The sequence of the message that comes next.
    pub fn next_sequence(&self) -> u64 {
        self.cursor.sequence
    }
}

impl<'a, T: Decode<Archived: 'a> + ?Sized> Iterator for Batch<'a, T> {
    type Item = Result<&'a T::Archived, RecvError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (place, sequence) = self.cursor.advance(self.records)?;
        Some(
            T::validate(&self.records[place]).map_err(|error| invalid(self.feed, sequence, &error)),
        )
    }
}

impl<T: ?Sized> fmt::Debug for Batch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("origin", self.origin()).finish_non_exhaustive()
    }
}
