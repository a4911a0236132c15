//! One way out for a stream: its group, or the link to one node.

use std::ops::{Range, RangeInclusive};

use super::log::{Cursor, Log};
use crate::frame::ACKNOWLEDGE;
use crate::{Exposure, LinkId, Payload};

/// What one lane sends in one turn before others get theirs. It is a little over the largest
/// block, since a scrap that is left for the next turn costs a send of its own.
const BYTES_PER_TURN: u64 = 320 << 10;

/// While other streams are sending, only this much of a longer record is on its way. Whatever fills
/// the buffers of the kernels and switches delays their messages.
const IN_FLIGHT: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Group(std::net::Ipv4Addr),
    Link(LinkId),
    /// The same link, counted apart.
    Repair(LinkId),
    /// This node's own subscribers.
    Local,
}

/// Takes one stream's frames.
pub trait Sink<B> {
    /// `None` while nothing can be sent there.
    fn open(&mut self, to: Target) -> Option<impl Port<B>>;
    /// How many bytes of the stream it has taken.
    fn taken(&self) -> usize;
    /// Whether other streams have been sending lately.
    fn is_shared(&self) -> bool;
}

/// Takes them to one target.
pub trait Port<B> {
    /// The size of the largest slice, or `None` while the queue is full.
    fn room(&self) -> Option<usize>;
    /// The sizes of the slices that may go beyond the room.
    fn long_sizes(&self) -> Option<RangeInclusive<usize>>;
    /// Comes before sending such a slice. If it is exposed, the peer has been told.
    fn expose(&mut self, offset: u64, bytes: &B, place: Range<usize>) -> Exposure;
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
    /// All before this has arrived.
    pub received: u64,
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
    /// By the bounds of its last turn, a frame that ends before this needs no decision.
    clear_to: u64,
    /// The end of what was exposed. A frame would overtake that until it has been read.
    exposed_to: u64,
}

impl Lane {
    pub fn starting_at(cursor: Cursor) -> Self {
        Self { cursor, asked_at: cursor.offset, ..Self::default() }
    }

    /// Moves past what has arrived by another way.
    pub fn skip_to<B: Payload>(&mut self, log: &Log<B>, offset: u64) {
        if offset > self.cursor.offset {
            self.cursor = log.cursor_at(offset);
        }
    }

    /// The frame that reaches this offset asks for a status.
    fn ask_at(&self, bounds: &Bounds) -> u64 {
        let flush_at = if self.asked_at < bounds.flush_to { bounds.flush_to } else { u64::MAX };
        if self.nudge { 0 } else { flush_at.min(self.asked_at + bounds.acknowledge_every.max(1)) }
    }

    /// Sends all that is left between two turns, if that is one frame and the way is clear.
    #[inline(always)]
    pub fn send_if_clear<B: Payload>(
        &mut self,
        log: &Log<B>,
        to: Target,
        sink: &mut impl Sink<B>,
    ) -> Option<()> {
        let offset = (log.end().offset < self.clear_to).then_some(self.cursor.offset)?;
        let mut port = sink.open(to)?;
        let slice = log.cut_rest(&mut self.cursor, port.room()?)?;
        port.send(offset, 0, Some(slice));
        Some(())
    }

    pub fn send<B: Payload>(
        &mut self,
        log: &Log<B>,
        bounds: &Bounds,
        to: Target,
        sink: &mut impl Sink<B>,
    ) -> Progress {
        let progress = self.send_frames(log, bounds, to, sink);
        let clear_to = self.ask_at(bounds).min(bounds.credit).min(bounds.window);
        self.clear_to = if bounds.received < self.exposed_to { 0 } else { clear_to };
        progress
    }

    #[inline]
    fn send_frames<B: Payload>(
        &mut self,
        log: &Log<B>,
        bounds: &Bounds,
        to: Target,
        sink: &mut impl Sink<B>,
    ) -> Progress {
        let (mut end, mut ask_at) = (log.end().offset.min(bounds.window), self.ask_at(bounds));
        if self.cursor.offset >= end && self.cursor.offset < ask_at {
            return Progress::Done;
        }
        let is_shared = sink.is_shared();
        let Some(mut port) = sink.open(to) else { return Progress::Blocked };
        let (turn_ends, mut long) = (self.cursor.offset + BYTES_PER_TURN, port.long_sizes());
        while self.cursor.offset < turn_ends {
            let Some(room) = port.room() else { return Progress::Blocked };
            let (offset, mut next) = (self.cursor.offset, self.cursor);
            if is_shared
                && self.cursor.left_of_record() > IN_FLIGHT
                && bounds.received >= self.exposed_to
            {
                ask_at = ask_at.min(self.asked_at + IN_FLIGHT / 4);
                end = end.min(bounds.received + IN_FLIGHT);
            }
            let slice =
                (offset < end).then(|| log.cut(&mut next, bounds.credit, room, long.as_ref()));
            let slice = slice.flatten();
            if let Some((bytes, place)) = slice.clone().filter(|(_, place)| place.len() > room) {
                let is_cut = self.cursor.left_of_record() | next.left_of_record() > 0;
                match port.expose(offset, bytes, place) {
                    Exposure::Needless if !(is_shared && is_cut) => {}
                    Exposure::Later => return Progress::Blocked,
                    Exposure::At(_) => {
                        // The reader gives a status unasked.
                        (self.cursor, self.exposed_to, self.asked_at) =
                            (next, next.offset, next.offset);
                        continue;
                    }
                    Exposure::Needless | Exposure::Refused => {
                        long = None;
                        continue;
                    }
                }
            } else if bounds.received < self.exposed_to {
                return Progress::Done;
            }
            self.cursor = next;
            let ask = next.offset >= ask_at;
            if ask {
                (self.asked_at, self.nudge) = (self.cursor.offset, false);
                ask_at = self.ask_at(bounds);
            } else if slice.is_none() {
                return Progress::Done;
            }
            port.send(offset, if ask { ACKNOWLEDGE } else { 0 }, slice);
            if self.cursor.offset >= end {
                return Progress::Done;
            }
        }
        Progress::More
    }
}
