//! What a stream knows of one node that subscribes to it.

use std::collections::VecDeque;
use std::ops::Range;

use super::lane::{Bounds, Lane, Port, Progress, Sink, Target};
use super::log::Log;
use crate::frame::{ACKNOWLEDGE, PROBE};
use crate::id::Position;
use crate::{LinkId, NodeId, Payload, SubscriptionId};

/// Holes waiting to be repaired for one node. Past this the last one grows to cover the new.
const MAX_REPAIRS: usize = 4096;

pub struct Match {
    pub subscription: SubscriptionId,
    pub start: Position,
    pub confirmed: bool,
}

pub struct Member {
    pub node: NodeId,
    pub matches: Vec<Match>,
    pub received: u64,
    /// As in its last status.
    pub skipped: u64,
    /// `None` until the node accepts the stream on its present link.
    pub service: Option<Service>,
}

/// Lives as long as a link. A new link starts again from what the node says it has, which makes
/// every fault an ordinary hole.
pub struct Service {
    /// `None` for this node itself.
    pub link: Option<LinkId>,
    pub limit: u64,
    pub lane: Lane,
    /// What the link carries anyway, so that holes in it need no repair. Multicast has the rest.
    direct: Range<u64>,
    repairs: VecDeque<Range<u64>>,
    probe: Probe,
    /// Whether a status has come since the last check.
    pub answered: bool,
}

#[derive(PartialEq)]
enum Probe {
    None,
    Due,
    Sent,
}

impl Member {
    pub fn confirmed(&self) -> usize {
        self.matches.iter().filter(|each| each.confirmed).count()
    }

    /// The least start that is offered and not accepted. All from there is held for the node, whose
    /// present readers may leave before the offer reaches it.
    pub fn offered_from(&self) -> u64 {
        let offered = self.matches.iter().filter(|each| !each.confirmed);
        offered.map(|each| each.start.offset).fold(u64::MAX, Ord::min)
    }

    pub fn on_multicast(&self) -> Option<&Service> {
        self.service.as_ref().filter(|service| service.is_on_multicast())
    }
}

impl Service {
    pub fn by_link<B: Payload>(
        link: Option<LinkId>,
        log: &Log<B>,
        received: u64,
        limit: u64,
    ) -> Self {
        Self {
            link,
            limit,
            lane: Lane::starting_at(log.cursor_at(received)),
            direct: received..u64::MAX,
            repairs: VecDeque::new(),
            probe: Probe::None,
            answered: true,
        }
    }

    pub fn is_on_multicast(&self) -> bool {
        self.direct.end != u64::MAX
    }

    /// The link catches up with the group, and then carries only repairs.
    pub fn move_to_multicast(&mut self, multicast: &Lane) {
        self.direct.end = self.lane.cursor.offset.max(multicast.cursor.offset);
    }

    #[inline]
    pub fn needs_its_lane(&self) -> bool {
        self.lane.cursor.offset < self.direct.end
    }

    #[inline]
    pub fn uses_its_link(&self) -> bool {
        self.needs_its_lane() || !self.repairs.is_empty() || self.probe == Probe::Due
    }

    fn target(&self) -> Target {
        self.link.map_or(Target::Local, Target::Link)
    }

    /// The end of what was sent to the node by either route.
    pub fn sent(&self, multicast: &Lane) -> u64 {
        let by_multicast = if self.is_on_multicast() { multicast.cursor.offset } else { 0 };
        self.lane.cursor.offset.max(by_multicast)
    }

    /// Queues the part of a hole that multicast should have filled, and gives its size.
    pub fn repair(&mut self, hole: Range<u64>) -> u64 {
        let hole = hole.start.max(self.direct.end)..hole.end;
        if hole.is_empty() {
            return 0;
        }
        let full = self.repairs.len() >= MAX_REPAIRS;
        match self.repairs.back_mut() {
            Some(last) if full => *last = last.start.min(hole.start)..last.end.max(hole.end),
            _ => self.repairs.push_back(hole.clone()),
        }
        hole.end - hole.start
    }

    pub fn probe(&mut self) {
        if self.probe == Probe::None {
            self.probe = Probe::Due;
        }
    }

    pub fn probe_answered(&mut self) {
        self.probe = Probe::None;
    }

    /// Repairs, then new data, then a probe, which so comes after all that could answer it.
    #[inline(never)]
    pub fn send<B: Payload>(
        &mut self,
        received: u64,
        log: &Log<B>,
        multicast: &Lane,
        (acknowledge_every, flush_to): (u64, u64),
        sink: &mut impl Sink<B>,
    ) -> Progress {
        if !self.repairs.is_empty() && self.send_repairs(received, log, sink).is_none() {
            return Progress::Blocked;
        }
        if self.needs_its_lane() {
            let (credit, window) = (self.limit, self.direct.end);
            let bounds = Bounds { received, credit, window, acknowledge_every, flush_to };
            match self.lane.send(log, &bounds, self.target(), sink) {
                Progress::Done => {}
                unfinished => return unfinished,
            }
        }
        if self.probe == Probe::Due && self.send_probe(multicast, sink).is_none() {
            return Progress::Blocked;
        }
        Progress::Done
    }

    /// `None` if there is no room.
    #[cold]
    fn send_probe<B>(&mut self, multicast: &Lane, sink: &mut impl Sink<B>) -> Option<()> {
        let mut port = sink.open(self.target()).filter(|port| port.room().is_some())?;
        port.send(self.sent(multicast), PROBE, None);
        self.probe = Probe::Sent;
        Some(())
    }

    /// `None` if there is no room for all.
    #[inline(never)]
    fn send_repairs<B: Payload>(
        &mut self,
        received: u64,
        log: &Log<B>,
        sink: &mut impl Sink<B>,
    ) -> Option<()> {
        let mut port = sink.open(self.link.map_or(Target::Local, Target::Repair))?;
        while let Some(mut hole) = self.repairs.front().cloned() {
            let room = port.room()?;
            self.repairs.pop_front();
            hole.start = hole.start.max(received);
            let Some(slice) = (!hole.is_empty()).then(|| log.slice(&hole, room)).flatten() else {
                continue;
            };
            let rest = hole.start + slice.1.len() as u64..hole.end;
            if !rest.is_empty() {
                self.repairs.push_front(rest);
            }
            let flags = if self.repairs.is_empty() { ACKNOWLEDGE } else { 0 };
            port.send(hole.start, flags, Some(slice));
        }
        Some(())
    }
}
