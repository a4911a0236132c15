//! Takes one stream's frames to links, groups, or this node's own subscribers.

use std::collections::VecDeque;
use std::ops::Range;

use zerocopy::IntoBytes;

use super::ToSelf;
use crate::frame::{DATA_HEADER, Data};
use crate::mesh::Mesh;
use crate::outgoing::{Port, Sink, Target};
use crate::record::ALIGN;
use crate::{Counters, Destination, Outlets, Payload, Source, StreamId, Way};

pub struct Router<'a, B, O> {
    pub source: Source,
    pub mesh: &'a Mesh,
    pub outlets: &'a mut O,
    pub to_self: &'a mut VecDeque<ToSelf<B>>,
    pub counters: &'a mut Counters,
    pub taken: usize,
}

struct Opened<'a, B, W> {
    stream: StreamId,
    exit: Exit<'a, B, W>,
    taken: &'a mut usize,
}

enum Exit<'a, B, W> {
    Local(&'a mut VecDeque<ToSelf<B>>),
    Remote { way: W, counter: &'a mut u64 },
}

impl<B: Payload, O: Outlets<B>> Sink<B> for Router<'_, B, O> {
    #[inline(always)]
    fn open(&mut self, to: Target) -> Option<impl Port<B>> {
        let (stream, counters, taken) = (self.source.stream, &mut *self.counters, &mut self.taken);
        let link = |node| self.mesh.link_to(node).map(Destination::Link);
        let (destination, counter) = match to {
            Target::Node(node) | Target::Repair(node) if node == self.source.node => {
                return Some(Opened { stream, exit: Exit::Local(self.to_self), taken });
            }
            Target::Node(node) => (link(node)?, &mut counters.bytes_sent_by_link),
            Target::Repair(node) => (link(node)?, &mut counters.bytes_sent_as_repair),
            Target::Group(group) => {
                (Destination::Group(group), &mut counters.bytes_sent_by_multicast)
            }
        };
        let exit = Exit::Remote { way: self.outlets.open(destination)?, counter };
        Some(Opened { stream, exit, taken })
    }

    #[inline]
    fn taken(&self) -> usize {
        self.taken
    }
}

impl<B: Payload, W: Way<B>> Port<B> for Opened<'_, B, W> {
    #[inline]
    fn room(&self) -> Option<usize> {
        let Exit::Remote { way, .. } = &self.exit else { return Some(usize::MAX / 2) };
        Some(way.room()?.saturating_sub(DATA_HEADER) & !(ALIGN - 1))
    }

    #[inline(always)]
    fn send(&mut self, offset: u64, flags: u8, slice: Option<(&B, Range<usize>)>) {
        let (bytes, place) = slice.clone().unzip();
        let data = Data { stream: self.stream, offset, flags, place: place.unwrap_or_default() };
        *self.taken += data.place.len();
        match &mut self.exit {
            Exit::Local(queue) => queue.push_back(ToSelf::Data(data, bytes.cloned())),
            Exit::Remote { way, counter } => {
                **counter += data.place.len() as u64;
                way.send(data.header().as_bytes(), slice);
            }
        }
    }
}
