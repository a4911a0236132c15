use std::fmt;
use std::marker::PhantomData;

use fabricast_actors::Feed;
use fabricast_wire::record::Label;
use fabricast_wire::{Part, REPAIRED};

use super::{Cursor, invalid};
use crate::{Decode, Origin, RecvError};

/// One or more consecutive messages of one publisher. What is left unread stays in the subscriber.
pub struct Batch<'a, T: ?Sized> {
    pub(super) records: &'a [u8],
    pub(super) feed: &'a Feed,
    pub(super) cursor: &'a mut Cursor,
    pub(super) message: PhantomData<fn(&T)>,
}

impl<'a, T: ?Sized> Batch<'a, T> {
    /// Whose messages they are.
    pub fn origin(&self) -> &'a Origin {
        &self.feed.origin
    }

    /// The sequence of the message that comes next.
    pub fn next_sequence(&self) -> u64 {
        self.cursor.sequence & !REPAIRED
    }

    /// Whether they were published before the subscriber was matched.
    pub fn is_history(&self) -> bool {
        self.feed.part == Part::History
    }

    /// The key of the message that comes next. It is empty if there is none.
    pub fn next_key(&self) -> &'a [u8] {
        self.records.get(self.cursor.offset..).and_then(Label::of).unwrap_or_default().key
    }
}

impl<'a, T: Decode<Archived: 'a> + ?Sized> Iterator for Batch<'a, T> {
    type Item = Result<&'a T::Archived, RecvError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (place, sequence) = self.cursor.advance(self.records, self.feed)?;
        Some(
            T::validate(&self.records[place]).map_err(|error| invalid(self.feed, sequence, &error)),
        )
    }
}

impl<'a, T: Decode<Archived: 'a> + ?Sized> Batch<'a, T> {
    /// Each message with its key.
    pub fn keyed(mut self) -> impl Iterator<Item = Result<(&'a [u8], &'a T::Archived), RecvError>> {
        std::iter::from_fn(move || {
            let key = self.next_key();
            Some(self.next()?.map(|message| (key, message)))
        })
    }
}

impl<T: ?Sized> fmt::Debug for Batch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("origin", self.origin()).finish_non_exhaustive()
    }
}
