//! Takes one stream's frames to links, groups, or this node's own subscribers.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use zerocopy::IntoBytes;

use super::ToSelf;
use crate::control::Control;
use crate::frame::{DATA_HEADER, Data, REPAIR};
use crate::outgoing::{Port, Sink, Target};
use crate::record::ALIGN;
use crate::unicast::is_group_of_one;
use crate::{Destination, Exposure, Outlets, Payload, Stats, StreamId, Way};

pub struct Router<'a, B, O> {
    pub stream: StreamId,
    pub outlets: &'a mut O,
    pub to_self: &'a mut VecDeque<ToSelf<B>>,
    pub stats: &'a mut Stats,
    /// The count of repaired bytes at which their rate is reached.
    pub most_repaired: u64,
    pub is_shared: bool,
    pub taken: usize,
}

struct Opened<'a, B, W> {
    stream: StreamId,
    exit: Exit<'a, B, W>,
    taken: &'a mut usize,
}

enum Exit<'a, B, W> {
    Local(&'a mut VecDeque<ToSelf<B>>),
    /// For repairs, with the count that they stop at.
    Remote {
        way: W,
        counter: &'a mut u64,
        repairs_until: Option<u64>,
    },
}

impl<B: Payload, O: Outlets<B>> Sink<B> for Router<'_, B, O> {
    #[inline(always)]
    fn open(&mut self, to: Target) -> Option<impl Port<B>> {
        let (stream, stats, taken) = (self.stream, &mut *self.stats, &mut self.taken);
        let (destination, counter) = match to {
            Target::Local => {
                return Some(Opened { stream, exit: Exit::Local(self.to_self), taken });
            }
            Target::Link(link) => (Destination::Link(link), &mut stats.bytes_sent_by_link),
            Target::Repair(link) => (Destination::Link(link), &mut stats.bytes_sent_as_repair),
            Target::Group(group) if is_group_of_one(group) => {
                (Destination::Group(group), &mut stats.bytes_sent_by_unicast)
            }
            Target::Group(group) => (Destination::Group(group), &mut stats.bytes_sent_by_multicast),
        };
        let repairs_until = matches!(to, Target::Repair(_)).then_some(self.most_repaired);
        let exit = Exit::Remote { way: self.outlets.open(destination)?, counter, repairs_until };
        Some(Opened { stream, exit, taken })
    }

    #[inline]
    fn taken(&self) -> usize {
        self.taken
    }

    #[inline]
    fn is_shared(&self) -> bool {
        self.is_shared
    }
}

/// What a frame of that size can carry.
#[inline]
fn slice_in(frame: usize) -> usize {
    frame.saturating_sub(DATA_HEADER) & !(ALIGN - 1)
}

impl<B: Payload, W: Way<B>> Port<B> for Opened<'_, B, W> {
    #[inline(always)]
    fn room(&self) -> Option<usize> {
        let Exit::Remote { way, counter, repairs_until } = &self.exit else {
            return Some(usize::MAX / 2);
        };
        way.room().map(slice_in).filter(|_| repairs_until.is_none_or(|most| **counter < most))
    }

    #[inline]
    fn long_sizes(&self) -> Option<RangeInclusive<usize>> {
        let Exit::Remote { way, .. } = &self.exit else { return None };
        way.long_sizes().map(|frames| *frames.start()..=slice_in(*frames.end()))
    }

    fn expose(&mut self, offset: u64, bytes: &B, place: Range<usize>) -> Exposure {
        let Exit::Remote { way, counter, repairs_until } = &mut self.exit else {
            return Exposure::Needless;
        };
        let (exposure, len) = (way.expose(bytes, place.clone()), place.len());
        if let Exposure::At(at) = exposure {
            let (mut frame, is_repair) = (Vec::with_capacity(64), repairs_until.is_some());
            Control::Exposed { stream: self.stream, offset, at, is_repair }.write(&mut frame);
            way.send(&frame, None);
            (**counter, *self.taken) = (**counter + len as u64, *self.taken + len);
        }
        exposure
    }

    #[inline(always)]
    fn send(&mut self, offset: u64, flags: u8, slice: Option<(&B, Range<usize>)>) {
        let (bytes, place) = slice.clone().unzip();
        let mut data =
            Data { stream: self.stream, offset, flags, place: place.unwrap_or_default() };
        *self.taken += data.place.len();
        match &mut self.exit {
            Exit::Local(queue) => queue.push_back(ToSelf::Data(data, bytes.cloned())),
            Exit::Remote { way, counter, repairs_until } => {
                data.flags |= repairs_until.map_or(0, |_| REPAIR);
                **counter += data.place.len() as u64;
                way.send(data.header().as_bytes(), slice);
            }
        }
    }
}
