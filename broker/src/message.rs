//! What can be a message, and how it is written and checked.

use std::num::NonZeroUsize;

use fabricast_wire::record;
use rkyv::api::high::{HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{BoxedError, Failure, Source};
use rkyv::ser::allocator::{Arena, ArenaHandle};
use rkyv::ser::{Positional, Writer};
use rkyv::validation::Validator;
use rkyv::validation::archive::ArchiveValidator;
use rkyv::validation::shared::SharedValidator;
use rkyv::{Archive, Portable, Serialize};

use crate::sample::View;
use crate::{Description, Schema, TypeTag};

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
    /// It is given a whole record, without its padding.
    #[doc(hidden)]
    fn validate(record: &[u8]) -> Result<&Self::Archived, BoxedError>;
}

impl Message for [u8] {
    const ALIGN: usize = 1;

    fn tag() -> TypeTag {
        TypeTag::new("raw bytes", "", "")
    }
}

impl Encode for [u8] {
    #[inline(always)]
    fn encode(&self, writer: &mut DraftWriter<'_>, _: &mut Arena) -> Result<(), BoxedError> {
        writer.write(self)
    }
}

impl Decode for [u8] {
    #[inline]
    fn validate(record: &[u8]) -> Result<&[u8], BoxedError> {
        Ok(record::message_of(record))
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
        TypeTag::new(
            std::any::type_name::<T>(),
            &format!("{format:?}{layout:?}"),
            &Description::of::<T>(),
        )
    }
}

type Serializer<'w, 'd, 'a> = HighSerializer<&'w mut DraftWriter<'d>, ArenaHandle<'a>, BoxedError>;

impl<T> Encode for T
where
    T: Schema + for<'w, 'd, 'a> Serialize<Serializer<'w, 'd, 'a>> + Archive,
{
    #[inline(always)]
    fn encode(&self, writer: &mut DraftWriter<'_>, arena: &mut Arena) -> Result<(), BoxedError> {
        rkyv::api::high::to_bytes_in_with_alloc(self, writer, arena.acquire()).map(drop)
    }
}

impl<T: Archive + Schema> Decode for T
where
    <T as Archive>::Archived: Checked<Failure> + Checked<BoxedError>,
{
    #[inline(always)]
    fn validate(record: &[u8]) -> Result<&<T as Archive>::Archived, BoxedError> {
        // An archive is read from its end, so a label before it is not in the way.
        check(&record[record::HEADER..])
    }
}

#[inline]
fn check<T: Checked<Failure> + Checked<BoxedError>>(bytes: &[u8]) -> Result<&T, BoxedError> {
    // A check that gives no reasons is much shorter.
    access(bytes).or_else(|Failure| access_with_reason(bytes))
}

#[doc(hidden)]
pub trait Checked<E>: Portable + for<'a> CheckBytes<HighValidator<'a, E>> {}
impl<T: Portable + for<'a> CheckBytes<HighValidator<'a, E>>, E> Checked<E> for T {}

#[inline]
fn access<T: Checked<E>, E: Source>(bytes: &[u8]) -> Result<&T, E> {
    let archive = ArchiveValidator::with_max_depth(bytes, NonZeroUsize::new(MAX_DEPTH + 2));
    rkyv::api::access_with_context(bytes, &mut Validator::new(archive, SharedValidator::new()))
}

#[cold]
#[inline(never)]
fn access_with_reason<T: Checked<BoxedError>>(bytes: &[u8]) -> Result<&T, BoxedError> {
    access(bytes)
}

/// Serializes into a publisher's block. Of a message that outgrows it, it only learns the length.
#[doc(hidden)]
pub struct DraftWriter<'a> {
    pub(crate) room: &'a mut [u8],
    pub(crate) len: usize,
    pub(crate) limit: &'a usize,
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
        // Padding usually is.
        if bytes.is_empty() {
            return Ok(());
        }
        let start = self.len;
        self.len += bytes.len();
        match self.room.get_mut(start..self.len) {
            Some(place) => place.copy_from_slice(bytes),
            None if self.len > *self.limit => return Err(give_up()),
            None => {}
        }
        Ok(())
    }
}

#[cold]
fn give_up() -> BoxedError {
    BoxedError::new(std::fmt::Error)
}
