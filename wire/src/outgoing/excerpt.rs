//! Messages that are kept apart from their stream's log, and how a side stream carries them.

use std::ops::Range;
use std::rc::Rc;

use super::log::Log;
use crate::id::Position;
use crate::record::{self, GAP, JUMP, START};
use crate::{Memory, Payload};

/// A longer record lies in a heap block of about its size, and is kept there.
const LONGEST_COPY: usize = 256 << 10;
/// Short records are kept, and passed on, in pieces of about this size.
const PIECE: usize = 8 << 10;

/// Consecutive messages.
#[derive(Clone)]
pub struct Excerpt<B> {
    pub start: Position,
    pub count: u64,
    records: Records<B>,
}

#[derive(Clone)]
enum Records<B> {
    Copied(Rc<[u8]>, Range<u32>),
    Long(B),
    /// They are no longer held.
    Missed,
}

impl<B: Payload> Excerpt<B> {
    pub fn missed(offset: u64, sequences: Range<u64>) -> Self {
        let start = Position { offset, sequence: sequences.start };
        Self { start, count: sequences.end - sequences.start, records: Records::Missed }
    }

    /// At most `most` messages from `start` on, of those that start before the offset `until`.
    pub fn from_log(log: &Log<B>, start: Position, until: u64, most: u64) -> Option<Self> {
        let (segment, index) = log.records_at(start.offset)?;
        let (mut len, mut count) = (0, 0);
        for record in record::messages(&segment[index..]) {
            let is_due = count < most && start.offset + (len as u64) < until;
            if !is_due || (count > 0 && len + record.len() > PIECE) {
                break;
            }
            (len, count) = (len + record.len(), count + 1);
        }
        let records = match len {
            0 => return None,
            1..=LONGEST_COPY => Records::Copied(segment[index..][..len].into(), 0..len as u32),
            _ => Records::Long(segment.slice(index..index + len)),
        };
        Some(Self { start, count, records })
    }

    /// Becomes that one message without allocating, if it is as long and nobody shares this.
    pub fn overwrite(&mut self, start: Position, record: &[u8]) -> Option<()> {
        let Records::Copied(bytes, _) = &mut self.records else { return None };
        Rc::get_mut(bytes).filter(|it| it.len() == record.len())?.copy_from_slice(record);
        self.start = start;
        Some(())
    }

    pub fn records(&self) -> &[u8] {
        match &self.records {
            Records::Copied(bytes, place) => &bytes[place.start as usize..place.end as usize],
            Records::Long(bytes) => bytes,
            Records::Missed => &[],
        }
    }

    pub fn end(&self) -> Position {
        let offset = self.start.offset + self.records().len() as u64;
        Position { offset, sequence: self.start.sequence + self.count }
    }

    /// Splits off the first `count` messages, which must not be all.
    pub fn split_front(&mut self, count: u64) -> Self {
        let len: usize =
            record::messages(self.records()).take(count as usize).map(<[u8]>::len).sum();
        let mut front = Self { count, ..self.clone() };
        if let (Records::Copied(_, first), Records::Copied(_, rest)) =
            (&mut front.records, &mut self.records)
        {
            rest.start += len as u32;
            first.end = rest.start;
        }
        (self.start, self.count) = (front.end(), self.count - count);
        front
    }
}

/// Writes excerpts to the log of a side stream.
#[derive(Default)]
pub struct Splicer {
    next_sequence: u64,
    unwritten: Vec<u8>,
}

impl Splicer {
    /// `None` for want of memory. Follow the last with [`finish`](Self::finish).
    pub fn add<M: Memory>(
        &mut self,
        excerpt: &Excerpt<M::Bytes>,
        log: &mut Log<M::Bytes>,
        memory: &mut M,
    ) -> Option<()> {
        if self.unwritten.len() + excerpt.records().len() > PIECE {
            self.finish(log, memory)?;
        }
        let (start, end) = (excerpt.start.sequence, excerpt.end().sequence);
        if std::mem::replace(&mut self.next_sequence, end) != start {
            self.unwritten.extend(record::marker(JUMP, start));
        }
        match &excerpt.records {
            Records::Copied(..) => self.unwritten.extend(excerpt.records()),
            Records::Missed => self.unwritten.extend(record::marker(GAP, end)),
            Records::Long(record) => {
                self.finish(log, memory)?;
                log.append(record.clone(), 0);
            }
        }
        Some(())
    }

    pub fn finish<M: Memory>(&mut self, log: &mut Log<M::Bytes>, memory: &mut M) -> Option<()> {
        let place = START..START + self.unwritten.len();
        if !place.is_empty() {
            let mut buffer = memory.allocate(place.end)?;
            buffer[place.clone()].copy_from_slice(&self.unwritten);
            log.append(M::freeze(buffer, place), 0);
            self.unwritten.clear();
        }
        Some(())
    }
}
