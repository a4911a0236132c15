//! Turns the bytes of a stream, in order but cut anywhere, back into records.

use std::ops::Range;

use crate::frame::MAX_OFFSET;
use crate::id::Position;
use crate::record::{self, END, GAP, Header, JUMP};
use crate::{GapCause, Item, Memory, Payload};

/// A record of this size is long: its progress is told, and it is given up with its publisher.
const LONG: usize = 1 << 20;

pub struct Assembler<M: Memory> {
    /// The first record that is not yet whole.
    pub next: Position,
    /// The bytes and records that are not yet in the node's totals.
    pub uncounted: Position,
    pub received: u64,
    pub ended: bool,
    /// The end of the last record that had credit when it started.
    pub reach: u64,
    /// The end of the last record that could not be delivered.
    pub skipped: u64,
    /// `REPAIRED` while the bytes that are pushed are a repair, and otherwise 0.
    pub mark: u64,
    max_message: usize,
    partial: Option<Partial<M::Buffer>>,
}

struct Partial<Buffer> {
    size: usize,
    mark: u64,
    /// A record that cannot be delivered is skipped.
    buffer: Result<Buffer, GapCause>,
}

impl<M: Memory> Assembler<M> {
    pub fn new(start: Position, max_message: usize) -> Self {
        let (received, reach, skipped) = (start.offset, start.offset, 0);
        Self {
            next: start,
            uncounted: Position::default(),
            received,
            ended: false,
            reach,
            skipped,
            mark: 0,
            max_message,
            partial: None,
        }
    }

    /// Gives up on all before `resume`, and gives the sequences that are lost.
    pub fn skip_to(&mut self, resume: Position) -> Range<u64> {
        let lost = self.next.sequence..resume.sequence;
        (self.next, self.received, self.partial) = (resume, resume.offset, None);
        self.reach = resume.offset;
        lost
    }

    /// The end of a long record that has partly come.
    pub fn end_of_long_record(&self) -> Option<Position> {
        let size =
            self.partial.as_ref().map(|it| it.size as u64).filter(|it| *it >= LONG as u64)?;
        Some(Position { offset: self.next.offset + size, sequence: self.next.sequence + 1 })
    }

    /// Takes the next bytes. Each item comes with the offset of its end.
    ///
    /// It starts to join no record at or past `credit`. Such bytes were multicast for other nodes,
    /// and a publisher finishes any record that it hears has been started.
    #[inline(always)]
    pub fn push(
        &mut self,
        bytes: &M::Bytes,
        mut place: Range<usize>,
        credit: u64,
        memory: &mut M,
        mut deliver: impl FnMut(Item<M::Bytes>, u64),
    ) {
        place.start += self.take_whole(bytes, place.clone(), credit, &mut deliver);
        if !place.is_empty() {
            self.push_parts(bytes, place, credit, memory, deliver);
        }
    }

    /// The slice starts with no whole message.
    #[inline(never)]
    fn push_parts(
        &mut self,
        bytes: &M::Bytes,
        mut place: Range<usize>,
        credit: u64,
        memory: &mut M,
        mut deliver: impl FnMut(Item<M::Bytes>, u64),
    ) {
        while !place.is_empty() && !self.ended {
            let (rest, has_credit) = (&bytes[place.clone()], self.next.offset < credit);
            if self.partial.is_none() && !has_credit && !record::is_end(rest) {
                return;
            } else if self.partial.is_none() && self.take_marker(rest, &mut deliver).is_some() {
                place.start += record::ALIGN;
            } else {
                let size = self.start_part(rest, memory);
                if has_credit {
                    self.reach = self.next.offset + size as u64;
                }
                place.start += self.take_part(rest, &mut deliver);
            }
            place.start += self.take_whole(bytes, place.clone(), credit, &mut deliver);
        }
    }

    fn is_wanted(&self, header: Header) -> bool {
        header.is_message() && header.len <= self.max_message + header.label_size()
    }

    /// Delivers, where they lie, the whole messages at the front. Gives the bytes taken.
    #[inline(always)]
    fn take_whole(
        &mut self,
        bytes: &M::Bytes,
        place: Range<usize>,
        credit: u64,
        deliver: &mut impl FnMut(Item<M::Bytes>, u64),
    ) -> usize {
        if self.partial.is_some() || self.ended {
            return 0;
        }
        let (taken, count) = record::whole_messages(&bytes[place.clone()], self.max_message);
        if count > 0 {
            let records = bytes.slice(place.start..place.start + taken);
            self.received += taken as u64;
            if self.next.offset < credit {
                self.reach = self.received;
            }
            self.count(taken, count);
            let first_sequence = self.advance(taken, count) | self.mark;
            deliver(Item::Messages { records, first_sequence }, self.received);
        }
        taken
    }

    /// Takes the record at the front, if it is one of those that hold no message.
    fn take_marker(
        &mut self,
        bytes: &[u8],
        deliver: &mut impl FnMut(Item<M::Bytes>, u64),
    ) -> Option<()> {
        let marker = u128::from_le_bytes(*bytes.first_chunk()?);
        let (header, sequence) = (Header::read(bytes)?, (marker >> 64) as u64);
        match header {
            Header { kind: END, .. } => {
                self.ended = true;
                deliver(Item::End, self.next.offset);
            }
            Header { kind: JUMP | GAP, len: 8 } if sequence < MAX_OFFSET => {
                self.next.offset += record::ALIGN as u64;
                let missed = std::mem::replace(&mut self.next.sequence, sequence)..sequence;
                if header.kind == GAP && !missed.is_empty() {
                    deliver(Item::Gap(missed, GapCause::Behind), self.next.offset);
                }
            }
            _ => return None,
        }
        self.received += record::ALIGN as u64;
        Some(())
    }

    /// Gives the size of the record that is being joined. If there is none, that is the one at the
    /// front, which is cut or is not to be delivered.
    fn start_part(&mut self, bytes: &[u8], memory: &mut M) -> usize {
        if let (None, Some(header)) = (&self.partial, Header::read(bytes)) {
            let size = header.size();
            let buffer = match self.is_wanted(header) {
                true => memory.allocate(record::START + size).ok_or(GapCause::OutOfMemory),
                false => Err(GapCause::TooLarge),
            };
            self.partial = Some(Partial { size, mark: 0, buffer });
        }
        self.partial.as_ref().map_or(0, |partial| partial.size)
    }

    fn take_part(&mut self, bytes: &[u8], deliver: &mut impl FnMut(Item<M::Bytes>, u64)) -> usize {
        let Some(Partial { size, mark, buffer }) = &mut self.partial else { return bytes.len() };
        *mark |= self.mark;
        let mark = *mark;
        let (size, have) = (*size, (self.received - self.next.offset) as usize);
        let taken = bytes.len().min(size - have);
        if let Ok(buffer) = buffer {
            buffer[record::START + have..][..taken].copy_from_slice(&bytes[..taken]);
        }
        self.received += taken as u64;
        if size >= LONG && (have / LONG < (have + taken) / LONG || have + taken == size) {
            let [have, size] = [have + taken, size].map(|it| it as u32);
            deliver(Item::Arriving { have, size }, self.next.offset);
        }
        if let Some(Partial { buffer, .. }) = self.partial.take_if(|_| have + taken == size) {
            let sequence = self.advance(size, 1);
            let item = match buffer {
                Ok(buffer) => {
                    self.count(size, 1);
                    let records = M::freeze(buffer, record::START..record::START + size);
                    Item::Messages { records, first_sequence: sequence | mark }
                }
                Err(cause) => {
                    self.skipped = self.next.offset;
                    Item::Gap(sequence..sequence + 1, cause)
                }
            };
            deliver(item, self.next.offset);
        }
        taken
    }

    #[inline]
    fn count(&mut self, bytes: usize, messages: u64) {
        self.uncounted.offset += bytes as u64;
        self.uncounted.sequence += messages;
    }

    #[inline]
    fn advance(&mut self, bytes: usize, records: u64) -> u64 {
        self.next.offset += bytes as u64;
        self.next.sequence += records;
        self.next.sequence - records
    }
}
