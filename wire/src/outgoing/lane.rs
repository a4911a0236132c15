//! One way out for a stream: its group, or the link to one node.

use std::ops::Range;

use super::log::{Cursor, Log};
use crate::frame::{ACKNOWLEDGE, DATA_HEADER, Data};
use crate::record::ALIGN;
use crate::{NodeId, Payload, StreamId};

/// What one lane sends in one turn before others get theirs.
const BYTES_PER_TURN: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Group(std::net::Ipv4Addr),
    Node(NodeId),
    /// The same link, counted apart.
    Repair(NodeId),
}

/// Takes data frames.
pub trait Sink<B> {
    /// The size of the largest frame, or `None` while nothing can be sent there.
    fn room(&mut self, to: Target) -> Option<usize>;
    fn send(&mut self, to: Target, data: Data, bytes: Option<&B>);
}

/// How a turn at sending ended, from least to most pressing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// Nothing may be sent until more is published or acknowledged.
    Done,
    /// A send queue is full.
    Blocked,
    More,
}

/// Where one stream's frames go.
pub struct Sender<'a, S> {
    pub sink: &'a mut S,
    pub stream: StreamId,
    /// Ask for a status once this offset is sent.
    pub flush_to: u64,
    pub sent_data: bool,
}

impl<S> Sender<'_, S> {
    /// Room for a slice of the stream.
    #[inline]
    pub fn room<B>(&mut self, to: Target) -> Option<usize>
    where
        S: Sink<B>,
    {
        Some(self.sink.room(to)?.saturating_sub(DATA_HEADER) & !(ALIGN - 1))
    }

    #[inline]
    pub fn send<B>(&mut self, to: Target, offset: u64, flags: u8, slice: Option<(&B, Range<usize>)>)
    where
        S: Sink<B>,
    {
        let (bytes, place) = slice.unzip();
        self.sent_data |= bytes.is_some();
        let place = place.unwrap_or_default();
        self.sink.send(to, Data { stream: self.stream, offset, flags, place }, bytes);
    }
}

/// How far a lane may go.
pub struct Bounds {
    /// No record that starts at or after this.
    pub credit: u64,
    /// No frame that starts at or after this.
    pub window: u64,
    /// Ask for a status after this many bytes.
    pub acknowledge_every: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Lane {
    pub cursor: Cursor,
    /// Where a status was last asked for.
    asked_at: u64,
    /// Ask for one even if there is nothing to send.
    pub nudge: bool,
}

impl Lane {
    pub fn starting_at(cursor: Cursor) -> Self {
        Self { cursor, asked_at: cursor.offset, nudge: false }
    }

    /// Moves past what has arrived by another way.
    pub fn skip_to<B: Payload>(&mut self, log: &Log<B>, offset: u64) {
        if offset > self.cursor.offset {
            self.cursor = log.cursor_at(offset);
        }
    }

    fn owes_request(&self, flush_to: u64) -> bool {
        self.nudge || (self.asked_at < flush_to && self.cursor.offset >= flush_to)
    }

    pub fn send<B: Payload>(
        &mut self,
        log: &Log<B>,
        bounds: &Bounds,
        to: Target,
        sender: &mut Sender<'_, impl Sink<B>>,
    ) -> Progress {
        let mut sent = 0;
        loop {
            let offset = self.cursor.offset;
            let has_data = offset < log.end().offset.min(bounds.window);
            if !has_data && !self.owes_request(sender.flush_to) {
                return Progress::Done;
            } else if sent >= BYTES_PER_TURN {
                return Progress::More;
            }
            let Some(room) = sender.room(to) else { return Progress::Blocked };
            let slice = has_data.then(|| log.cut(&mut self.cursor, bounds.credit, room)).flatten();
            let ask = self.owes_request(sender.flush_to)
                || self.cursor.offset - self.asked_at >= bounds.acknowledge_every;
            if ask {
                (self.asked_at, self.nudge) = (self.cursor.offset, false);
            } else if slice.is_none() {
                return Progress::Done;
            }
            sent += (self.cursor.offset - offset) as usize;
            sender.send(to, offset, if ask { ACKNOWLEDGE } else { 0 }, slice);
        }
    }
}
