//! A received message, read where it lies. It is validated once, when it is made.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;

use fabricast_actors::Feed;
use fabricast_fabric::memory::{Bytes, Payload};
use rkyv::api::high::HighDeserializer;
use rkyv::rancor::BoxedError;

use crate::{Decode, Name, Origin, Topic};

/// How a message looks in place.
pub trait View {
    /// `[u8]`, or the type's archived form.
    type Archived: ?Sized;

    /// # Safety
    /// `Decode::validate` has passed these same bytes.
    #[doc(hidden)]
    unsafe fn view(bytes: &[u8]) -> &Self::Archived;
}

impl View for [u8] {
    type Archived = [u8];

    #[inline]
    unsafe fn view(bytes: &[u8]) -> &[u8] {
        bytes
    }
}

impl<T: rkyv::Archive> View for T {
    type Archived = T::Archived;

    #[inline]
    unsafe fn view(bytes: &[u8]) -> &T::Archived {
        // SAFETY: the caller's promise.
        unsafe { rkyv::access_unchecked(bytes) }
    }
}

/// A message in the buffer where it arrived. It dereferences to the archived value, or to `[u8]`.
///
/// It stays readable whatever happens to the broker or the device. It holds its whole buffer, of
/// up to 256 KiB, so [`deserialize`](Self::deserialize) or copy what you keep for long.
pub struct Sample<T: ?Sized> {
    bytes: Bytes,
    feed: Arc<Feed>,
    sequence: u64,
    message: PhantomData<fn(&T) -> &T>,
}

impl<T: Decode + ?Sized> Sample<T> {
    #[inline(always)]
    pub(crate) fn new(
        records: &Bytes,
        place: Range<usize>,
        feed: &Arc<Feed>,
        sequence: u64,
    ) -> Result<Self, BoxedError> {
        T::validate(&records[place.clone()])?;
        Ok(Self { bytes: records.slice(place), feed: feed.clone(), sequence, message: PhantomData })
    }
}

impl<T: ?Sized> Sample<T> {
    /// The topic that it was published on.
    pub fn topic(&self) -> &Topic {
        &self.feed.origin.topic
    }

    /// The name of the node that published it.
    pub fn publisher(&self) -> &Name {
        &self.feed.origin.node
    }

    /// Tells its publisher from any other, on the same node too.
    pub fn origin(&self) -> &Origin {
        &self.feed.origin
    }

    /// Each publisher numbers its messages from 0.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// The message as it was sent.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl<T: rkyv::Archive> Sample<T> {
    /// An owned value, for a type that also derives [`rkyv::Deserialize`].
    pub fn deserialize(&self) -> Result<T, BoxedError>
    where
        T::Archived: rkyv::Deserialize<T, HighDeserializer<BoxedError>>,
    {
        rkyv::deserialize(&**self)
    }
}

impl<T: View + ?Sized> Deref for Sample<T> {
    type Target = T::Archived;

    #[inline]
    fn deref(&self) -> &T::Archived {
        // SAFETY: `new` validated the bytes, which neither move nor change while they are held.
        unsafe { T::view(&self.bytes) }
    }
}

impl<T: ?Sized> Clone for Sample<T> {
    fn clone(&self) -> Self {
        Self { bytes: self.bytes.clone(), feed: self.feed.clone(), ..*self }
    }
}

impl<T: ?Sized> fmt::Debug for Sample<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sample = f.debug_struct("Sample");
        sample.field("topic", self.topic()).field("publisher", self.publisher());
        sample.field("sequence", &self.sequence).field("size", &self.bytes).finish()
    }
}
