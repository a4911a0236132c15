//! One way out for a stream: its group, or the link to one node.

use std::ops::Range;

use super::log::{Cursor, Log};
use crate::frame::ACKNOWLEDGE;
use crate::{NodeId, Payload};

/// What one lane sends in one turn before others get theirs.
const BYTES_PER_TURN: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Group(std::net::Ipv4Addr),
    Node(NodeId),
    /// The same link, counted apart.
    Repair(NodeId),
}

/// Takes one stream's frames.
pub trait Sink<B> {
    /// `None` while nothing can be sent there.
    fn open(&mut self, to: Target) -> Option<impl Port<B>>;
    /// How many bytes of the stream it has taken.
    fn taken(&self) -> usize;
}

/// Takes them to one target.
pub trait Port<B> {
    /// The size of the largest slice, or `None` while the queue is full.
    fn room(&self) -> Option<usize>;
    fn send(&mut self, offset: u64, flags: u8, slice: Option<(&B, Range<usize>)>);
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

/// How far a lane may go.
pub struct Bounds {
    /// No record that starts at or after this.
    pub credit: u64,
    /// No frame that starts at or after this.
    pub window: u64,
    /// Ask for a status after this many bytes.
    pub acknowledge_every: u64,
    /// Ask for one once this offset is sent, too.
    pub flush_to: u64,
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
        sink: &mut impl Sink<B>,
    ) -> Progress {
        let (end, flush_to) = (log.end().offset.min(bounds.window), bounds.flush_to);
        let is_done = |lane: &Self| lane.cursor.offset >= end && !lane.owes_request(flush_to);
        if is_done(self) {
            return Progress::Done;
        }
        let Some(mut port) = sink.open(to) else { return Progress::Blocked };
        let turn_ends = self.cursor.offset + BYTES_PER_TURN;
        while self.cursor.offset < turn_ends {
            let Some(room) = port.room() else { return Progress::Blocked };
            let offset = self.cursor.offset;
            let slice = (offset < end).then(|| log.cut(&mut self.cursor, bounds.credit, room));
            let slice = slice.flatten();
            let ask = self.owes_request(flush_to)
                || self.cursor.offset - self.asked_at >= bounds.acknowledge_every;
            if ask {
                (self.asked_at, self.nudge) = (self.cursor.offset, false);
            } else if slice.is_none() {
                return Progress::Done;
            }
            port.send(offset, if ask { ACKNOWLEDGE } else { 0 }, slice);
            if is_done(self) {
                return Progress::Done;
            }
        }
        Progress::More
    }
}
