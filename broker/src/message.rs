//! What can be a message, and how it is written and checked.

use std::num::NonZeroUsize;

use fabricast_actors::{Draft, OutOfMemory};
use rkyv::api::high::{HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{BoxedError, Source};
use rkyv::ser::allocator::{Arena, ArenaHandle};
use rkyv::ser::{Positional, Writer};
use rkyv::validation::Validator;
use rkyv::validation::archive::ArchiveValidator;
use rkyv::validation::shared::SharedValidator;
use rkyv::{Archive, Serialize};

use crate::sample::View;
use crate::{Description, PublishError, Schema, TypeTag};

/// How deeply the pointers of a received archive may nest.
pub const MAX_DEPTH: usize = 256;

mod sealed {
    pub trait Sealed {}
    impl Sealed for [u8] {}
    impl<T: rkyv::Archive + crate::Schema> Sealed for T {}
}

/// `[u8]`, or any type that derives [`rkyv::Archive`] and [`Schema`].
pub trait Message: sealed::Sealed + View {
    #[doc(hidden)]
    const ALIGN: usize;

    /// What must be equal on a publisher and its subscribers.
    fn tag() -> TypeTag;
}

/// A message that can be published: derive [`rkyv::Serialize`].
pub trait Encode: Message {
    #[doc(hidden)]
    fn encode(&self, writer: &mut DraftWriter<'_>, arena: &mut Arena) -> Result<(), BoxedError>;
}

/// A message that can be validated, as any derived archive can.
pub trait Decode: Message {
    #[doc(hidden)]
    fn validate(bytes: &[u8]) -> Result<&Self::Archived, BoxedError>;
}

impl Message for [u8] {
    const ALIGN: usize = 1;

    fn tag() -> TypeTag {
        TypeTag::new("raw bytes", "")
    }
}

impl Encode for [u8] {
    #[inline]
    fn encode(&self, writer: &mut DraftWriter<'_>, _: &mut Arena) -> Result<(), BoxedError> {
        writer.write(self)
    }
}

impl Decode for [u8] {
    #[inline]
    fn validate(bytes: &[u8]) -> Result<&[u8], BoxedError> {
        Ok(bytes)
    }
}

impl<T: Archive + Schema> Message for T {
    const ALIGN: usize = align_of::<<T as Archive>::Archived>();

    fn tag() -> TypeTag {
        // Any crate in a program can change rkyv's format, through cargo features.
        let word = rkyv::primitive::ArchivedU32::from_native(1);
        let order = rkyv::to_bytes::<BoxedError>(&word).map(|bytes| bytes[0]).unwrap_or_default();
        let format = (order, align_of_val(&word), size_of::<rkyv::primitive::ArchivedUsize>());
        let layout = (size_of::<<T as Archive>::Archived>(), Self::ALIGN);
        let description = format!("{format:?}{layout:?}{}", Description::of::<T>());
        TypeTag::new(std::any::type_name::<T>(), &description)
    }
}

type Serializer<'w, 'd, 'a> = HighSerializer<&'w mut DraftWriter<'d>, ArenaHandle<'a>, BoxedError>;

impl<T> Encode for T
where
    T: Schema + for<'w, 'd, 'a> Serialize<Serializer<'w, 'd, 'a>> + Archive,
{
    #[inline]
    fn encode(&self, writer: &mut DraftWriter<'_>, arena: &mut Arena) -> Result<(), BoxedError> {
        rkyv::api::high::to_bytes_in_with_alloc(self, writer, arena.acquire()).map(drop)
    }
}

impl<T: Archive + Schema> Decode for T
where
    <T as Archive>::Archived: for<'a> CheckBytes<HighValidator<'a, BoxedError>>,
{
    #[inline]
    fn validate(bytes: &[u8]) -> Result<&<T as Archive>::Archived, BoxedError> {
        let archive = ArchiveValidator::with_max_depth(bytes, NonZeroUsize::new(MAX_DEPTH + 2));
        rkyv::api::access_with_context(bytes, &mut Validator::new(archive, SharedValidator::new()))
    }
}

/// Serializes into a publisher's block, and moves to a larger one if the message outgrows it.
#[doc(hidden)]
pub struct DraftWriter<'a> {
    pub(crate) draft: Draft<'a>,
    pub(crate) len: usize,
    pub(crate) limit: usize,
    pub(crate) refusal: Option<PublishError>,
}

impl DraftWriter<'_> {
    #[cold]
    fn grow(&mut self, end: usize) -> Result<(), PublishError> {
        if end > self.limit {
            return Err(PublishError::TooLarge { limit: self.limit });
        }
        // More is likely to follow a part that is not the first. Untouched pages cost nothing.
        let wanted = if self.len == 0 { end } else { (end + self.len).min(self.limit) };
        self.draft.reserve(wanted, self.len).map_err(|OutOfMemory| PublishError::OutOfMemory)
    }
}

impl Positional for DraftWriter<'_> {
    #[inline]
    fn pos(&self) -> usize {
        self.len
    }
}

impl Writer<BoxedError> for DraftWriter<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> Result<(), BoxedError> {
        let end = self.len + bytes.len();
        if end > self.draft.room().len()
            && let Err(refusal) = self.grow(end)
        {
            self.refusal = Some(refusal);
            return Err(BoxedError::new(std::fmt::Error));
        }
        self.draft.room()[self.len..end].copy_from_slice(bytes);
        self.len = end;
        Ok(())
    }
}
