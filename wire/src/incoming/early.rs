//! Slices that arrived ahead of a hole.

use std::collections::VecDeque;
use std::ops::Range;

use crate::Payload;

/// Past this, further slices are dropped, and asked for like any other hole.
const MAX_SLICES: usize = 1 << 15;

/// In order of offset. No two overlap, so they hold no more bytes than the range that they span.
/// Each has its offset, and says whether it is a repair.
pub struct Early<B>(VecDeque<(u64, B, bool)>);

fn end_of(slice: &(u64, impl Payload, bool)) -> u64 {
    slice.0 + slice.1.len() as u64
}

impl<B: Payload> Early<B> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Stores those parts of `range` that are missing, getting each from `bytes_of`.
    pub fn insert(
        &mut self,
        range: Range<u64>,
        is_repair: bool,
        mut bytes_of: impl FnMut(Range<u64>) -> B,
    ) {
        let mut from = range.start;
        while self.0.len() < MAX_SLICES
            && let Some(hole) = self.first_hole(from..range.end)
        {
            from = hole.end;
            let index = self.0.partition_point(|(offset, ..)| *offset < hole.start);
            self.0.insert(index, (hole.start, bytes_of(hole), is_repair));
        }
    }

    /// The first slice, if it starts at or before `received`.
    #[inline]
    pub fn pop_reached(&mut self, received: u64) -> Option<(u64, B, bool)> {
        self.0.pop_front_if(|(offset, ..)| *offset <= received)
    }

    pub fn first_hole(&self, within: Range<u64>) -> Option<Range<u64>> {
        let mut hole = within;
        for slice in self.0.range(self.0.partition_point(|slice| end_of(slice) <= hole.start)..) {
            if slice.0 > hole.start || hole.is_empty() {
                hole.end = hole.end.min(slice.0);
                break;
            }
            hole.start = end_of(slice);
        }
        (!hole.is_empty()).then_some(hole)
    }
}
