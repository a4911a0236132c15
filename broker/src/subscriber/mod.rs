mod batch;
mod conversion;
mod options;

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

pub use batch::Batch;
use conversion::Converter;
use fabricast_actors::{Feed, Inbox, Notice, Run, Stopped};
use fabricast_wire::REPAIRED;
use fabricast_wire::record::{HEADER, Header};
use futures_core::Stream;
pub use options::SubscriberOptions;
use rkyv::rancor::BoxedError;

use crate::blocking::block_on;
use crate::runner::Running;
use crate::{
    Decode, Error, Gap, InvalidMessage, Pattern, PublisherLost, RecvError, Sample, TypeTag,
};

/// After a look for the next run: what came in its place, if anything did.
type Filled = Result<(), Box<Notice>>;

/// The next message of a run.
#[derive(Default)]
struct Cursor {
    offset: usize,
    sequence: u64,
}

impl Cursor {
    /// Where the next record lies, without its padding, and its sequence.
    #[inline]
    fn advance(&mut self, records: &[u8], feed: &Feed) -> Option<(Range<usize>, u64)> {
        // An offset lies in a block, and the sum is then seen not to overflow.
        let start = self.offset as u32 as usize + HEADER;
        let header = Header::read(records.get(start - HEADER..start)?)?;
        self.offset += header.size();
        self.sequence += 1;
        feed.note_taken(self.sequence);
        Some((start - HEADER..start + header.len, self.sequence - 1))
    }
}

#[cold]
pub(crate) fn invalid(feed: &Feed, sequence: u64, error: &BoxedError) -> RecvError {
    // rkyv adds a line for each level of the type.
    let reason = error.to_string().lines().next().unwrap_or_default().into();
    let (origin, sequence) = (feed.origin.clone(), sequence & !REPAIRED);
    RecvError::Invalid(Box::new(InvalidMessage { origin, sequence, reason }))
}

#[cold]
fn error_for(notice: Notice) -> RecvError {
    match notice {
        Notice::Gap { origin, sequences, cause } => {
            RecvError::Gap(Gap { origin, sequences, cause }.into())
        }
        Notice::Live(origin) => RecvError::Live(origin.into()),
        Notice::Closed(origin) => RecvError::Closed(origin.into()),
        Notice::Lost { origin, next_sequence } => {
            RecvError::PublisherLost(PublisherLost { origin, next_sequence }.into())
        }
        Notice::Mismatch(mismatch) => RecvError::Mismatch(mismatch.into()),
        Notice::Singles(_) | Notice::Latest(_) | Notice::Stopped => RecvError::Stopped,
    }
}

/// Receives from all publishers that match, present and future. Dropping it unsubscribes.
///
/// Unless it skips, publishers wait for it, so keep reading or drop it. As a [`Stream`] it feeds an actix actor
/// through `ctx.add_stream`, and ends when the broker stops.
pub struct Subscriber<T: ?Sized> {
    run: Option<Run>,
    cursor: Cursor,
    inbox: Inbox,
    converter: Option<Box<Converter>>,
    pattern: Pattern,
    running: Arc<Running>,
    message: PhantomData<fn(&T)>,
}

impl<T: Decode + ?Sized> Subscriber<T> {
    /// `tag_of` gives what a type must be published as.
    pub(crate) fn open(
        running: &Arc<Running>,
        pattern: Pattern,
        options: SubscriberOptions<T>,
        tag_of: impl Fn(TypeTag) -> TypeTag,
    ) -> Result<Self, Error> {
        let manner = options.manner;
        let (interest, conversions) = options.into_interest(pattern.clone(), tag_of)?;
        let converter = Converter::new(conversions, &running.hub.pool);
        let inbox = running.hub.subscriber(interest, manner).map_err(|Stopped| Error::Stopped)?;
        let (cursor, running) = (Cursor::default(), running.clone());
        Ok(Self { run: None, cursor, inbox, converter, pattern, running, message: PhantomData })
    }

    /// The topic or topics that it subscribes to.
    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// Of a message of 1 MiB or more that is on its way: how many bytes have come, and of how many.
    pub fn arriving(&self) -> Option<(usize, usize)> {
        self.inbox.arriving()
    }

    /// Waits for the next message.
    pub async fn recv(&mut self) -> Result<Sample<T>, RecvError> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// The next message, if it has come.
    #[inline(always)]
    pub fn try_recv(&mut self) -> Result<Option<Sample<T>>, RecvError> {
        match self.try_fill() {
            Ok(()) => self.next_sample().transpose(),
            Err(notice) => self.sample_from(notice).map(Some),
        }
    }

    /// Blocks the thread until the next message.
    #[inline]
    pub fn recv_blocking(&mut self) -> Result<Sample<T>, RecvError> {
        loop {
            if let Some(sample) = self.try_recv()? {
                return Ok(sample);
            } else if let Err(notice) = self.fill_blocking()? {
                return self.sample_from(notice);
            }
        }
    }

    /// Waits for messages, and lends those that arrived together. It is the fastest way to read.
    pub async fn recv_batch(&mut self) -> Result<Batch<'_, T>, RecvError> {
        let filled = poll_fn(|cx| self.poll_fill(cx)).await;
        self.batch(filled)?.ok_or(RecvError::Stopped)
    }

    /// The next batch, if it has come.
    #[inline]
    pub fn try_recv_batch(&mut self) -> Result<Option<Batch<'_, T>>, RecvError> {
        let filled = self.try_fill();
        self.batch(filled)
    }

    /// Blocks the thread until the next batch.
    pub fn recv_batch_blocking(&mut self) -> Result<Batch<'_, T>, RecvError> {
        let filled = self.fill_blocking()?;
        self.batch(filled)?.ok_or(RecvError::Stopped)
    }

    #[inline(always)]
    pub(crate) fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Sample<T>, RecvError>> {
        Poll::Ready(match ready!(self.poll_fill(cx)) {
            Ok(()) => self.next_sample().unwrap_or(Err(RecvError::Stopped)),
            Err(notice) => self.sample_from(notice),
        })
    }

    #[inline(always)]
    fn next_sample(&mut self) -> Option<Result<Sample<T>, RecvError>> {
        let Run { records, feed, .. } = self.run.as_ref()?;
        let (place, sequence) = self.cursor.advance(records, feed)?;
        let sample = Sample::new(records, place, feed, sequence);
        Some(sample.map_err(|error| invalid(feed, sequence, &error)))
    }

    /// The subscriber keeps no hold on it, so a long message is freed with its sample.
    #[cold]
    #[inline(never)]
    fn sample_from(&mut self, notice: Box<Notice>) -> Result<Sample<T>, RecvError> {
        self.open_single(notice)?;
        let sample = self.next_sample();
        self.run = None;
        sample.unwrap_or(Err(RecvError::Stopped))
    }

    /// Opens a run of one message, or gives the error that stands in its place.
    #[cold]
    #[inline(never)]
    fn open_single(&mut self, notice: Box<Notice>) -> Result<(), RecvError> {
        let mut run = self.inbox.take_single(notice).map_err(|it| error_for(*it))?;
        if let Some(converter) = &mut self.converter {
            converter
                .convert(&mut run)
                .map_err(|it| invalid(&run.feed, run.first_sequence, &it))?;
        }
        self.open_run(run);
        Ok(())
    }

    #[inline]
    fn batch(&mut self, filled: Filled) -> Result<Option<Batch<'_, T>>, RecvError> {
        filled.or_else(|notice| self.open_single(notice))?;
        let (cursor, message) = (&mut self.cursor, PhantomData);
        Ok(self.run.as_ref().map(|Run { records, feed, .. }| Batch {
            records,
            feed,
            cursor,
            message,
        }))
    }

    #[inline]
    fn has_message(&self) -> bool {
        self.run.as_ref().is_some_and(|run| self.cursor.offset < run.records.len())
    }

    #[inline(always)]
    fn try_fill(&mut self) -> Filled {
        if self.has_message() { Ok(()) } else { self.try_next_run() }
    }

    #[inline(never)]
    fn try_next_run(&mut self) -> Filled {
        self.run = None;
        if let Some(run) = self.inbox.try_take()? {
            self.open_run(run);
        }
        Ok(())
    }

    #[inline]
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Filled> {
        if self.has_message() { Poll::Ready(Ok(())) } else { self.poll_next_run(cx) }
    }

    #[inline(never)]
    fn poll_next_run(&mut self, cx: &mut Context<'_>) -> Poll<Filled> {
        self.run = None;
        self.inbox.poll_take(cx).map_ok(|run| self.open_run(run))
    }

    fn fill_blocking(&mut self) -> Result<Filled, RecvError> {
        block_on(self.running.waiting, poll_fn(|cx| self.poll_fill(cx)))
            .ok_or(RecvError::WouldDeadlock)
    }

    #[inline(always)]
    fn open_run(&mut self, run: Run) {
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
        f.debug_struct("Subscriber").field("pattern", &self.pattern).finish_non_exhaustive()
    }
}
