//! What a stream knows of one node that subscribes to it.

use std::collections::VecDeque;
use std::ops::Range;

use smallvec::SmallVec;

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
    pub skips: bool,
    pub is_tap: bool,
    /// Its node is back after an eviction, so the subscriber may have begun before this match.
    pub has_returned: bool,
}

impl Match {
    /// From where it is owed the stream.
    pub fn owed(&self) -> Position {
        if self.has_returned { Position::default() } else { self.start }
    }
}

pub struct Member {
    pub node: NodeId,
    pub matches: SmallVec<[Match; 1]>,
    pub received: u64,
    /// As in its last status.
    pub skipped: u64,
    /// As in its last answer to `AskTaken`.
    pub taken: u64,
    /// It is waited for from this offset on.
    owed_from: u64,
    /// While it is overtaken: the offset from which it is waited for again, once it is.
    pub overtaken_until: Option<u64>,
    pub may_hold: bool,
    /// Whether it has been told `Lapsed` on its present link, and has not answered.
    pub is_lapsed: bool,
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
    /// What the link carries before this is not new, and counts as repair.
    stale_until: u64,
    /// Most links never need any.
    #[expect(clippy::box_collection)]
    repairs: Option<Box<VecDeque<Range<u64>>>>,
    has_repairs: bool,
    probe: Probe,
    /// Whether a status has come since the last check.
    pub answered: bool,
}

/// What a stream asks of each link.
#[derive(Clone, Copy)]
pub struct Requests {
    pub acknowledge_every: u64,
    pub flush_to: u64,
    /// Its rate lets it send what lies before this.
    pub allowed: u64,
}

#[derive(PartialEq)]
enum Probe {
    None,
    Due,
    Sent,
}

impl Member {
    pub fn new(node: NodeId, received: u64, may_hold: bool) -> Self {
        Self {
            node,
            matches: SmallVec::new(),
            received,
            skipped: 0,
            taken: 0,
            owed_from: u64::MAX,
            overtaken_until: None,
            may_hold,
            is_lapsed: false,
            service: None,
        }
    }

    pub fn lossless(&self) -> impl Iterator<Item = &Match> {
        self.matches.iter().filter(|each| !each.skips)
    }

    pub fn is_tap(&self) -> bool {
        self.matches.iter().all(|each| each.is_tap)
    }

    /// The first sequence that it is not known to have consumed.
    pub fn untaken(&self) -> u64 {
        self.lossless().map(|each| each.owed().sequence).min().unwrap_or(u64::MAX).max(self.taken)
    }

    /// Follows any change of its matches.
    pub fn review(&mut self) {
        let start = self.lossless().map(|each| each.owed().offset).min();
        self.overtaken_until = start.and(self.overtaken_until);
        self.owed_from = start.unwrap_or(u64::MAX).max(self.overtaken_until.unwrap_or_default());
    }

    /// The publisher waits for it to have all from this offset on.
    pub fn needs(&self) -> u64 {
        self.received.max(self.owed_from)
    }

    pub fn is_waited_for(&self) -> bool {
        self.owed_from != u64::MAX
    }

    pub fn overtake(&mut self) -> NodeId {
        self.overtaken_until = Some(u64::MAX);
        self.review();
        self.node
    }

    /// One that has room for all is waited for again. True once it has all from before that.
    pub fn catch_up(&mut self, limit: u64, end: u64) -> bool {
        let Some(until) = self.overtaken_until else { return false };
        let until = if limit > end || self.received >= end { until.min(end) } else { until };
        self.overtaken_until = Some(until).filter(|until| self.received < *until);
        self.review();
        self.overtaken_until.is_none()
    }

    /// The least start that is offered and not accepted. All from there is held for the node, whose
    /// present readers may leave before the offer reaches it.
    pub fn offered_from(&self) -> u64 {
        let offered = self.matches.iter().filter(|each| !each.confirmed);
        offered.map(|each| each.start.offset).fold(u64::MAX, Ord::min)
    }

    pub fn in_group(&self) -> Option<&Service> {
        self.service.as_ref().filter(|service| service.is_in_group())
    }
}

impl Service {
    pub fn by_link<B: Payload>(
        link: Option<LinkId>,
        log: &Log<B>,
        received: u64,
        limit: u64,
        stale_until: u64,
    ) -> Self {
        Self {
            link,
            limit,
            lane: Lane::starting_at(log.cursor_at(received)),
            direct: received..u64::MAX,
            stale_until,
            repairs: None,
            has_repairs: false,
            probe: Probe::None,
            answered: true,
        }
    }

    pub fn is_in_group(&self) -> bool {
        self.direct.end != u64::MAX
    }

    /// The link catches up with the group, and then carries only repairs.
    pub fn move_to_group(&mut self, group_lane: &Lane) {
        self.direct.end = self.lane.cursor.offset.max(group_lane.cursor.offset);
    }

    #[inline]
    pub fn needs_its_lane(&self) -> bool {
        self.lane.cursor.offset < self.direct.end
    }

    #[inline]
    pub fn uses_its_link(&self) -> bool {
        self.needs_its_lane() || self.has_repairs || self.probe == Probe::Due
    }

    fn target(&self) -> Target {
        self.link.map_or(Target::Local, Target::Link)
    }

    /// The end of what was sent to the node by either route.
    pub fn sent(&self, group_lane: &Lane) -> u64 {
        let by_group = if self.is_in_group() { group_lane.cursor.offset } else { 0 };
        self.lane.cursor.offset.max(by_group)
    }

    /// Queues the part of a hole that the group should have filled, and gives its size.
    pub fn repair(&mut self, hole: Range<u64>) -> u64 {
        let hole = hole.start.max(self.direct.end)..hole.end;
        if hole.is_empty() {
            return 0;
        }
        let repairs = self.repairs.get_or_insert_default();
        let full = repairs.len() >= MAX_REPAIRS;
        match repairs.back_mut() {
            Some(last) if full => *last = last.start.min(hole.start)..last.end.max(hole.end),
            _ => repairs.push_back(hole.clone()),
        }
        self.has_repairs = true;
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
        group_lane: &Lane,
        Requests { acknowledge_every, flush_to, allowed }: Requests,
        sink: &mut impl Sink<B>,
    ) -> Progress {
        if self.has_repairs && self.send_repairs(received, log, sink).is_none() {
            return Progress::Blocked;
        }
        if self.needs_its_lane() {
            let stale = self.link.filter(|_| self.lane.cursor.offset < self.stale_until);
            let (to, end) = stale
                .map_or((self.target(), u64::MAX), |link| (Target::Repair(link), self.stale_until));
            let end = end.min(allowed);
            let (credit, window) = (self.limit.min(end), self.direct.end.min(end));
            let bounds = Bounds { received, credit, window, acknowledge_every, flush_to };
            match self.lane.send(log, &bounds, to, sink) {
                Progress::Done
                    if stale.is_some() && self.lane.cursor.offset >= self.stale_until =>
                {
                    return Progress::More;
                }
                Progress::Done => {}
                unfinished => return unfinished,
            }
        }
        if self.probe == Probe::Due && self.send_probe(group_lane, sink).is_none() {
            return Progress::Blocked;
        }
        Progress::Done
    }

    /// `None` if there is no room.
    #[cold]
    fn send_probe<B>(&mut self, group_lane: &Lane, sink: &mut impl Sink<B>) -> Option<()> {
        let mut port = sink.open(self.target()).filter(|port| port.room().is_some())?;
        port.send(self.sent(group_lane), PROBE, None);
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
        let repairs = self.repairs.get_or_insert_default();
        while let Some(mut hole) = repairs.front().cloned() {
            let room = port.room()?;
            repairs.pop_front();
            hole.start = hole.start.max(received);
            let Some(slice) = (!hole.is_empty()).then(|| log.slice(&hole, room)).flatten() else {
                continue;
            };
            let rest = hole.start + slice.1.len() as u64..hole.end;
            if !rest.is_empty() {
                repairs.push_front(rest);
            }
            let flags = if repairs.is_empty() { ACKNOWLEDGE } else { 0 };
            port.send(hole.start, flags, Some(slice));
        }
        self.has_repairs = false;
        Some(())
    }
}
