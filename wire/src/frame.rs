//! Packets and frames. A packet on a link is a run of frames; a datagram has a header before them.
//!
//! Each frame starts on a 16-byte boundary. Integers are little-endian.

use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::record::ALIGN;
use crate::{Name, NodeId, StreamId};

pub(crate) const VERSION: u8 = 1;

/// Zeros fill the rest of the packet.
const PADDING: u8 = 0;
const DATA: u8 = 1;
const CONTROL: u8 = 2;

/// Asks the receiver for its status.
pub(crate) const ACKNOWLEDGE: u8 = 1;
/// On a link: all before this offset has been sent, so ask again for what is missing.
pub(crate) const PROBE: u8 = 2;
/// On a link: the slice did not reach the node when it was new.
pub(crate) const REPAIR: u8 = 4;

const MAGIC: [u8; 2] = *b"Fc";
pub const SEALED_MAGIC: [u8; 2] = *b"Fs";
/// Every datagram starts with this much, which has its magic first and its cluster last.
pub const KIND: usize = size_of::<Kind>();

pub fn cluster_hash(cluster: &Name) -> u64 {
    xxhash_rust::xxh3::xxh3_64(cluster.as_bytes())
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct DatagramHeader {
    kind: Kind,
    sender: U64,
}

/// All that must be equal for a datagram to be ours.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Kind {
    magic: [u8; 2],
    version: u8,
    flags: u8,
    cluster: U32,
}

impl DatagramHeader {
    pub fn new(cluster: u64, sender: NodeId) -> Self {
        let kind =
            Kind { magic: MAGIC, version: VERSION, flags: 0, cluster: (cluster as u32).into() };
        Self { kind, sender: sender.0.into() }
    }

    /// The sender of a datagram, if it is of the same cluster as this one.
    #[inline]
    pub fn sender_of(&self, datagram: &[u8]) -> Option<NodeId> {
        let (header, _) = Self::ref_from_prefix(datagram).ok()?;
        (header.kind == self.kind).then(|| NodeId(header.sender.get()))
    }

    /// Whether it is of this cluster, and is sealed or else could not be opened. Only its kind is
    /// passed on then.
    pub fn has_other_key(&self, datagram: &[u8]) -> bool {
        Kind::ref_from_prefix(datagram).is_ok_and(|(kind, rest)| {
            kind.cluster == self.kind.cluster
                && (kind.magic == SEALED_MAGIC || (kind.magic == MAGIC && rest.is_empty()))
        })
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct FrameHeader {
    kind: u8,
    flags: u8,
    spare: U16,
    /// Of what follows, without padding.
    len: U32,
}

impl FrameHeader {
    pub fn control(len: usize) -> Self {
        Self { kind: CONTROL, flags: 0, spare: 0.into(), len: (len as u32).into() }
    }
}

/// Any slice of a stream, cut at multiples of 16 bytes, follows this.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct DataHeader {
    frame: FrameHeader,
    stream: U64,
    offset: U64,
}

pub const DATAGRAM_HEADER: usize = size_of::<DatagramHeader>();
pub(crate) const FRAME_HEADER: usize = size_of::<FrameHeader>();
pub(crate) const DATA_HEADER: usize = size_of::<DataHeader>();

/// No stream gets this far, and sums of smaller offsets cannot overflow.
pub(crate) const MAX_OFFSET: u64 = 1 << 62;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Data {
    pub stream: StreamId,
    pub offset: u64,
    pub flags: u8,
    /// Where the slice lies in the bytes that come with it.
    pub place: Range<usize>,
}

impl Data {
    #[inline]
    pub fn header(&self) -> DataHeader {
        let len = ((DATA_HEADER - FRAME_HEADER + self.place.len()) as u32).into();
        let frame = FrameHeader { kind: DATA, flags: self.flags, spare: 0.into(), len };
        DataHeader { frame, stream: self.stream.0.into(), offset: self.offset.into() }
    }

    pub fn end(&self) -> u64 {
        self.offset + (self.place.end - self.place.start) as u64
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Frame<'a> {
    Data(Data),
    Control(&'a [u8]),
    /// Of a later version, and to be skipped.
    Unknown,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Malformed;

/// The frames that lie at `place` in `bytes`.
#[derive(Clone)]
pub(crate) struct Frames<'a> {
    pub bytes: &'a [u8],
    pub place: Range<usize>,
}

impl<'a> Frames<'a> {
    /// What most packets are: one data frame, and no other.
    #[inline(always)]
    pub fn only_data(mut self) -> Option<Data> {
        let Frame::Data(data) = self.split_first()? else { return None };
        self.is_done().then_some(data)
    }

    #[inline(always)]
    fn is_done(&self) -> bool {
        self.place.is_empty()
            || self.bytes.get(self.place.start).is_none_or(|&kind| kind == PADDING)
    }

    #[inline(always)]
    fn split_first(&mut self) -> Option<Frame<'a>> {
        let (start, rest) = (self.place.start, self.bytes.get(self.place.clone())?);
        let (header, after) = FrameHeader::ref_from_prefix(rest).ok()?;
        let body = after.get(..header.len.get() as usize)?;
        let end = start + FRAME_HEADER + body.len();
        self.place.start += (end - start).next_multiple_of(ALIGN);
        match header.kind {
            DATA => {
                let (data, slice) = DataHeader::ref_from_prefix(&rest[..end - start]).ok()?;
                let (stream, offset) = (StreamId(data.stream.get()), data.offset.get());
                let place = end - slice.len()..end;
                (is_offset(offset) && slice.len().is_multiple_of(ALIGN))
                    .then_some(Frame::Data(Data { stream, offset, flags: header.flags, place }))
            }
            CONTROL => Some(Frame::Control(body)),
            _ => Some(Frame::Unknown),
        }
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Result<Frame<'a>, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.is_done() {
            return None;
        }
        let frame = self.split_first();
        if frame.is_none() {
            self.place = 0..0;
        }
        Some(frame.ok_or(Malformed))
    }
}

/// Whether a number from the network can be an offset in a stream.
#[inline]
pub(crate) fn is_offset(number: u64) -> bool {
    number < MAX_OFFSET && number.is_multiple_of(ALIGN as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(bytes: &[u8]) -> Vec<Result<Frame<'_>, Malformed>> {
        Frames { bytes, place: 0..bytes.len() }.collect()
    }

    fn data_frame(offset: u64, len: usize) -> (Data, Vec<u8>) {
        let data = Data { stream: StreamId(7), offset, flags: 1, place: 24..24 + len };
        let bytes = [data.header().as_bytes(), &vec![9; len]].concat();
        (data, bytes)
    }

    #[test]
    fn padding_ends_a_packet_and_unknown_frames_are_skipped() {
        let (data, mut packet) = data_frame(32, 16);
        packet.extend([0; 8].iter().chain(&[99, 0, 0, 0, 1, 0, 0, 0, 5]).chain(&[0; 40]));
        assert_eq!(frames(&packet), [Ok(Frame::Data(data)), Ok(Frame::Unknown)]);
    }

    #[test]
    fn a_cut_or_misaligned_frame_is_malformed() {
        let (_, whole) = data_frame(0, 32);
        for len in 1..whole.len() {
            assert_eq!(frames(&whole[..len]), [Err(Malformed)]);
        }
        for (offset, len) in [(8, 16), (0, 8), (MAX_OFFSET, 16)] {
            assert_eq!(frames(&data_frame(offset, len).1), [Err(Malformed)]);
        }
    }
}
