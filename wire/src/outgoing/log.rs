//! The records of a stream that some node may still need.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use crate::Payload;
use crate::id::Position;
use crate::record::{self, ALIGN, Header, MAX_MESSAGE};

/// A place to send from, which may lie inside a record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cursor {
    pub offset: u64,
    /// The first start of a record at or after `offset`.
    boundary: u64,
}

impl Cursor {
    fn at_boundary(offset: u64) -> Self {
        Self { offset, boundary: offset }
    }

    /// Of one that it lies inside.
    pub fn left_of_record(self) -> u64 {
        self.boundary - self.offset
    }
}

/// The sizes that a frame may have beyond the room, which they all exceed.
pub type Long<'a> = Option<&'a RangeInclusive<usize>>;

/// Whole records, side by side in memory.
struct Segment<B> {
    start: Position,
    records: B,
}

impl<B: Payload> Segment<B> {
    #[inline]
    fn end(&self) -> u64 {
        self.start.offset + self.records.len() as u64
    }

    fn size_at(&self, index: usize) -> usize {
        Header::read(&self.records[index..]).map_or(self.records.len(), Header::size)
    }

    /// Moves the cursor past what [`Log::cut`] may take.
    #[inline]
    fn advance(&self, cursor: &mut Cursor, limit: u64, room: usize, long: Long<'_>) {
        let base = self.start.offset;
        let [start, mut boundary] = [cursor.offset, cursor.boundary].map(|it| (it - base) as usize);
        let mut most = self.records.len().min(start.saturating_add(room));
        let limit = if record::is_end(&self.records) { u64::MAX } else { limit };
        let starts_before = limit.saturating_sub(base).min(most as u64) as usize;
        let inside = self.records.get(boundary..starts_before).unwrap_or_default();
        boundary += record::whole_messages(inside, MAX_MESSAGE).0;
        // Or a short one leads, and then so much can follow only of one that is not long.
        let is_one_record = boundary == start || boundary >= most;
        let long_from = long.map_or(usize::MAX, |sizes| *sizes.start());
        if boundary < starts_before {
            let size = self.size_at(boundary);
            if boundary == start || boundary + size <= most || (room + 1..long_from).contains(&size)
            {
                boundary += size;
            }
        }
        if let Some(sizes) = long
            && let rest = boundary - start
            && rest >= long_from
            && is_one_record
        {
            // Equal pieces, so that the last is long too.
            most = start + rest.div_ceil(rest.div_ceil(*sizes.end())).next_multiple_of(ALIGN);
        }
        let [offset, boundary] = [boundary.min(most), boundary].map(|it| base + it as u64);
        *cursor = Cursor { offset, boundary };
    }
}

pub struct Log<B> {
    earlier: VecDeque<Segment<B>>,
    last: Option<Segment<B>>,
    end: Position,
}

impl<B: Payload> Log<B> {
    pub fn new() -> Self {
        Self { earlier: VecDeque::new(), last: None, end: Position::default() }
    }

    pub fn start(&self) -> Position {
        self.earlier.front().or(self.last.as_ref()).map_or(self.end, |segment| segment.start)
    }

    #[inline]
    pub fn end(&self) -> Position {
        self.end
    }

    #[inline(always)]
    pub fn append(&mut self, records: B, count: u64) {
        let start = self.end;
        self.end.offset += records.len() as u64;
        self.end.sequence += count;
        if !self.last.as_mut().is_some_and(|last| last.records.extend(&records)) {
            self.earlier.extend(self.last.replace(Segment { start, records }));
        }
    }

    pub fn release(&mut self, offset: u64) {
        while self.earlier.pop_front_if(|segment| segment.end() <= offset).is_some() {}
        self.last.take_if(|segment| segment.end() <= offset);
    }

    pub fn segments_mut(&mut self) -> impl Iterator<Item = &mut B> {
        self.earlier.iter_mut().chain(&mut self.last).map(|segment| &mut segment.records)
    }

    #[inline]
    fn segment_at(&self, offset: u64) -> Option<(&Segment<B>, usize)> {
        let segment = match self.last.as_ref()? {
            last if last.start.offset <= offset => Some(last).filter(|it| offset < it.end()),
            _ => self.earlier.get(self.earlier.partition_point(|it| it.end() <= offset)),
        }?;
        Some((segment, offset.checked_sub(segment.start.offset)? as usize))
    }

    /// The segment that holds this offset, and where in it that lies.
    pub fn records_at(&self, offset: u64) -> Option<(&B, usize)> {
        self.segment_at(offset).map(|(segment, index)| (&segment.records, index))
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

    /// The next bytes to send, of records that start before `limit`: at most `room`, or else a long
    /// piece of one record. A record is cut only if no frame could hold it, so that the others can be
    /// read where they land. The end of the stream, which is a segment of its own, knows no limit.
    #[inline]
    pub fn cut(
        &self,
        cursor: &mut Cursor,
        limit: u64,
        room: usize,
        long: Long<'_>,
    ) -> Option<(&B, Range<usize>)> {
        let (segment, start) = self.segment_at(cursor.offset)?;
        let (len, end) = (segment.records.len(), segment.end());
        if len - start <= room && end <= limit {
            // All the rest goes, so there is no need to find its records.
            *cursor = Cursor::at_boundary(end);
            return Some((&segment.records, start..len));
        }
        segment.advance(cursor, limit, room, long);
        let end = (cursor.offset - segment.start.offset) as usize;
        (end > start).then_some((&segment.records, start..end))
    }

    /// All that is left, if it lies in one piece of at most `room` bytes.
    #[inline(always)]
    pub fn cut_rest(&self, cursor: &mut Cursor, room: usize) -> Option<(&B, Range<usize>)> {
        let Segment { start, records } = self.last.as_ref()?;
        let from = cursor.offset.checked_sub(start.offset)? as usize;
        let rest = Some(from..records.len()).filter(|it| !it.is_empty() && it.len() <= room)?;
        *cursor = Cursor::at_boundary(self.end.offset);
        Some((records, rest))
    }

    /// The front of `wanted`, in at most `room` bytes.
    pub fn slice(&self, wanted: &Range<u64>, room: usize) -> Option<(&B, Range<usize>)> {
        let (segment, start) = self.segment_at(wanted.start)?;
        let len = (wanted.end.min(segment.end()) - wanted.start).min(room as u64);
        Some((&segment.records, start..start + len as usize))
    }
}
