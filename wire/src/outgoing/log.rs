//! The records of a stream that some node may still need.

use std::collections::VecDeque;
use std::ops::Range;

use crate::Payload;
use crate::id::Position;
use crate::record::{self, Header};

/// A place to send from, which may lie inside a record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cursor {
    pub offset: u64,
    /// The first start of a record at or after `offset`.
    boundary: u64,
}

/// Whole records, side by side in memory.
struct Segment<B> {
    start: Position,
    records: B,
}

impl<B: Payload> Segment<B> {
    fn end(&self) -> u64 {
        self.start.offset + self.records.len() as u64
    }

    #[inline]
    fn size_at(&self, index: usize) -> usize {
        Header::read(&self.records[index..]).map_or(self.records.len(), Header::size)
    }
}

pub struct Log<B> {
    segments: VecDeque<Segment<B>>,
    end: Position,
}

impl<B: Payload> Log<B> {
    pub fn new() -> Self {
        Self { segments: VecDeque::new(), end: Position::default() }
    }

    pub fn start(&self) -> Position {
        self.segments.front().map_or(self.end, |segment| segment.start)
    }

    pub fn end(&self) -> Position {
        self.end
    }

    pub fn append(&mut self, records: B, count: u64) {
        let start = self.end;
        self.end.offset += records.len() as u64;
        self.end.sequence += count;
        if !self.segments.back_mut().is_some_and(|last| last.records.extend(&records)) {
            self.segments.push_back(Segment { start, records });
        }
    }

    pub fn release(&mut self, offset: u64) {
        while self.segments.pop_front_if(|segment| segment.end() <= offset).is_some() {}
    }

    pub fn segments_mut(&mut self) -> impl Iterator<Item = &mut B> {
        self.segments.iter_mut().map(|segment| &mut segment.records)
    }

    #[inline]
    fn segment_at(&self, offset: u64) -> Option<(&Segment<B>, usize)> {
        let segment = match self.segments.back()? {
            last if last.start.offset <= offset => Some(last).filter(|it| offset < it.end()),
            _ => self.segments.get(self.segments.partition_point(|it| it.end() <= offset)),
        }?;
        Some((segment, offset.checked_sub(segment.start.offset)? as usize))
    }

    pub fn cursor_at(&self, offset: u64) -> Cursor {
        let mut boundary = offset;
        if let Some((segment, wanted)) = self.segment_at(offset) {
            let mut index = 0;
            while index < wanted {
                index += segment.size_at(index);
            }
            boundary = segment.start.offset + index as u64;
        }
        Cursor { offset, boundary }
    }

    /// The next bytes to send, at most `room`, of records that start before `limit`. A record is
    /// cut only if no frame could hold it, so that the others can be read where they land. The end
    /// of the stream, which is a segment of its own, knows no limit.
    #[inline]
    pub fn cut(&self, cursor: &mut Cursor, limit: u64, room: usize) -> Option<(&B, Range<usize>)> {
        let (segment, start) = self.segment_at(cursor.offset)?;
        let base = segment.start.offset;
        let most = segment.records.len().min(start.saturating_add(room));
        let limit = if record::is_end(&segment.records) { u64::MAX } else { limit };
        let starts_before = limit.saturating_sub(base).min(most as u64) as usize;
        let mut boundary = (cursor.boundary - base) as usize;
        if starts_before == segment.records.len() {
            // All the rest goes, so there is no need to find its records.
            boundary = starts_before;
        }
        // First those that fit the frame, and then one that no frame could hold.
        let mut rest = segment.records.get(boundary..most).unwrap_or_default();
        let unstartable = (most - starts_before).max(record::HEADER);
        while rest.len() > unstartable
            && let Some(after) = Header::read(rest).and_then(|header| rest.get(header.size()..))
        {
            rest = after;
        }
        boundary = boundary.max(most - rest.len());
        if boundary < starts_before && segment.size_at(boundary) > room {
            boundary += segment.size_at(boundary);
        }
        let end = boundary.min(most);
        *cursor = Cursor { offset: base + end as u64, boundary: base + boundary as u64 };
        (end > start).then_some((&segment.records, start..end))
    }

    /// The front of `wanted`, in at most `room` bytes.
    pub fn slice(&self, wanted: &Range<u64>, room: usize) -> Option<(&B, Range<usize>)> {
        let (segment, start) = self.segment_at(wanted.start)?;
        let len = (wanted.end.min(segment.end()) - wanted.start).min(room as u64);
        Some((&segment.records, start..start + len as usize))
    }
}
