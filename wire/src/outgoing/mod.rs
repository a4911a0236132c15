//! The publisher's end of a stream.

mod lane;
mod log;
mod member;
mod tail;
#[cfg(test)]
mod tests;
mod window;

use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use lane::{Bounds, Lane};
pub use lane::{Port, Progress, Sink, Target};
use log::Log;
pub use member::Member;
use member::{Match, Service};
use tail::{Due, Tail};
use window::Window;

use crate::control::Status;
use crate::id::Position;
use crate::{LinkId, NodeId, Payload, SubscriptionId, Time, Topic, TypeTag};

pub struct Outgoing<B> {
    pub topic: Topic,
    pub tag: TypeTag,
    pub group: Ipv4Addr,
    pub log: Log<B>,
    pub members: Vec<Member>,
    pub closing: bool,
    send_buffer: u64,
    released: u64,
    flush_to: u64,
    lanes: Lanes,
    multicast: Lane,
    /// The least that a node on multicast had when last looked at.
    multicast_floor: u64,
    window: Window,
    tail: Tail,
}

/// Which lanes reached all members at the stream's last turn.
#[derive(Clone, Copy)]
enum Lanes {
    Multicast,
    /// That of the only member.
    Link(LinkId),
    Other,
}

/// How a node took a stream up on a new link.
#[derive(Debug, PartialEq)]
pub enum Resumption {
    Whole,
    /// What it needs before this is no longer held.
    From(Position),
}

impl<B: Payload> Outgoing<B> {
    pub fn new(topic: Topic, tag: TypeTag, group: Ipv4Addr, send_buffer: usize) -> Self {
        Self {
            topic,
            tag,
            group,
            log: Log::new(),
            members: Vec::new(),
            closing: false,
            send_buffer: send_buffer as u64,
            released: 0,
            flush_to: 0,
            lanes: Lanes::Other,
            multicast: Lane::default(),
            multicast_floor: 0,
            window: Window::new(),
            tail: Tail::new(),
        }
    }

    fn index_of(&self, node: NodeId) -> Option<usize> {
        self.members.iter().position(|member| member.node == node)
    }

    /// Matches a subscription from the next record on, and gives its start. Asking again changes
    /// nothing. A closing stream takes nobody new.
    pub fn add(&mut self, node: NodeId, subscription: SubscriptionId) -> Option<Position> {
        let index = self.index_of(node);
        let matches = index.map_or(&[][..], |index| &self.members[index].matches);
        if let Some(known) = matches.iter().find(|each| each.subscription == subscription) {
            return Some(known.start);
        } else if self.closing {
            return None;
        }
        let start = self.log.end();
        let added = Match { subscription, start, confirmed: false };
        match index {
            Some(index) => self.members[index].matches.push(added),
            None => {
                let (matches, received) = (vec![added], start.offset);
                self.members.reserve_exact(1);
                self.members.push(Member { node, matches, received, skipped: 0, service: None });
            }
        }
        Some(start)
    }

    pub fn remove(&mut self, node: NodeId, subscription: SubscriptionId) {
        let Some(index) = self.index_of(node) else { return };
        self.members[index].matches.retain(|each| each.subscription != subscription);
        if self.members[index].matches.is_empty() {
            self.members.remove(index);
        }
    }

    /// Counts the subscription. On a new link, also serves the node from what it says it has.
    pub fn accept(
        &mut self,
        (node, link): (NodeId, Option<LinkId>),
        id: SubscriptionId,
        status: &Status,
    ) -> Option<Resumption> {
        let index = self.index_of(node).filter(|_| status.received <= self.log.end().offset)?;
        let member = &mut self.members[index];
        member.matches.iter_mut().find(|each| each.subscription == id)?.confirmed = true;
        if member.service.is_some() {
            return None;
        }
        let held = self.log.start();
        member.received = status.received.min(member.offered_from()).max(held.offset);
        member.service = Some(Service::by_link(link, &self.log, member.received, status.limit));
        Some(if status.received < held.offset { Resumption::From(held) } else { Resumption::Whole })
    }

    /// Sends the node nothing until it accepts the stream again.
    pub fn suspend(&mut self, node: NodeId) {
        if let Some(index) = self.index_of(node) {
            self.members[index].service = None;
        }
    }

    /// True if the node has skipped another message.
    pub fn status(&mut self, node: NodeId, status: &Status, round_trip: Duration) -> bool {
        let Some(index) = self.index_of(node) else { return false };
        let member = &mut self.members[index];
        let most = member.offered_from().min(self.log.end().offset);
        let Some(service) = &mut member.service else { return false };
        member.received = member.received.max(status.received.min(most));
        (service.limit, service.answered) = (status.limit, true);
        if status.answers_probe {
            service.probe_answered();
        }
        if service.needs_its_lane() {
            service.lane.skip_to(&self.log, member.received);
        }
        if service.is_on_multicast() {
            self.tail.observe(round_trip);
        }
        std::mem::replace(&mut member.skipped, status.skipped) < status.skipped
    }

    /// True if multicast lost some of the hole.
    pub fn repair(&mut self, node: NodeId, hole: Range<u64>) -> bool {
        let Some(index) = self.index_of(node) else { return false };
        let sharers = self.members.iter().filter_map(Member::on_multicast).count().max(1) as u64;
        let Member { service: Some(service), received, .. } = &mut self.members[index] else {
            return false;
        };
        let lost =
            service.repair(hole.start.max(*received)..hole.end.min(self.multicast.cursor.offset));
        if lost > 0 {
            // Averaged, or a large audience would close the window with loss that each can bear.
            self.window.lost(lost / sharers);
        }
        lost > 0
    }

    /// Chooses each node's route. `hears` gives the capacity of one that multicast may serve.
    pub fn route(&mut self, hears: impl Fn(NodeId) -> Option<(u64, Duration)>) {
        let mut in_use = self.members.iter().any(|member| member.on_multicast().is_some());
        let mut ceiling = self.send_buffer;
        for member in &mut self.members {
            let Some(service) = &mut member.service else { continue };
            let Some((capacity, round_trip)) = hears(member.node) else {
                if service.is_on_multicast() {
                    *service =
                        Service::by_link(service.link, &self.log, member.received, service.limit);
                }
                continue;
            };
            ceiling = ceiling.min(capacity);
            if !std::mem::replace(&mut in_use, true) {
                self.multicast = Lane::starting_at(service.lane.cursor);
            }
            if !service.is_on_multicast() {
                service.move_to_multicast(&self.multicast);
                self.tail.observe(round_trip);
            }
        }
        self.window.set_ceiling(ceiling);
    }

    /// Has each node acknowledge the end of the stream as soon as it gets there.
    pub fn flush(&mut self) {
        self.flush_to = self.log.end().offset;
    }

    /// Frees what every node has, and gives the new offset if it moved.
    pub fn release(&mut self) -> Option<u64> {
        let received = self.members.iter().map(|member| member.received);
        let offset = received.min().unwrap_or(self.log.end().offset);
        self.log.release(offset);
        (std::mem::replace(&mut self.released, offset) != offset).then_some(offset)
    }

    pub fn is_finished(&self) -> bool {
        self.closing && self.released == self.log.end().offset
    }

    /// Sends what was appended without a whole turn, if it is one frame on one lane. Every other
    /// change must have been followed by a turn.
    #[inline(always)]
    pub fn send_if_clear(&mut self, now: Time, sink: &mut impl Sink<B>) -> Option<()> {
        match self.lanes {
            Lanes::Multicast => {
                self.multicast.send_if_clear(&self.log, Target::Group(self.group), sink)?;
                self.tail.nudge_soon(now);
            }
            Lanes::Link(link) => {
                let lane = &mut self.members.first_mut()?.service.as_mut()?.lane;
                lane.send_if_clear(&self.log, Target::Link(link), sink)?;
            }
            Lanes::Other => return None,
        }
        self.tail.keep_watching(now);
        Some(())
    }

    pub fn send(&mut self, now: Time, sink: &mut impl Sink<B>) -> Progress {
        let (mut progress, mut needs_links) = (Progress::Done, false);
        let (mut floor, mut credit) = (u64::MAX, u64::MAX);
        for Member { received, service, .. } in &mut self.members {
            let Some(service) = service else { continue };
            if service.uses_its_link() {
                let (log, requests) = (&self.log, (self.send_buffer / 4, self.flush_to));
                progress =
                    progress.max(service.send(*received, log, &self.multicast, requests, sink));
                needs_links |= service.needs_its_lane();
            }
            if service.is_on_multicast() {
                (floor, credit) = (floor.min(*received), credit.min(service.limit));
            }
        }
        let by_link = sink.taken();
        if floor != u64::MAX {
            progress = progress.max(self.send_to_group(floor, credit, sink));
        }
        if sink.taken() > by_link {
            self.tail.nudge_soon(now);
        }
        if sink.taken() > 0 {
            self.tail.keep_watching(now);
        }
        self.lanes = match (&self.members[..], floor != u64::MAX) {
            _ if progress != Progress::Done => Lanes::Other,
            (_, true) if !needs_links => Lanes::Multicast,
            ([Member { service: Some(only), .. }], false) => {
                only.link.map_or(Lanes::Other, Lanes::Link)
            }
            _ => Lanes::Other,
        };
        progress
    }

    fn send_to_group(&mut self, floor: u64, credit: u64, sink: &mut impl Sink<B>) -> Progress {
        self.window.acknowledged(floor.saturating_sub(self.multicast_floor));
        self.multicast_floor = floor;
        self.multicast.skip_to(&self.log, floor);
        let (size, flush_to) = (self.window.size(), self.flush_to);
        let (received, window, acknowledge_every) = (floor, floor + size, size / 4);
        let bounds = Bounds { received, credit, window, acknowledge_every, flush_to };
        self.multicast.send(&self.log, &bounds, Target::Group(self.group), sink)
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.tail.deadline()
    }

    pub fn handle_timeout(&mut self, now: Time) {
        let Some(due) = self.tail.take_due(now) else { return };
        for member in &mut self.members {
            let Some(service) = &mut member.service else { continue };
            if member.received >= service.sent(&self.multicast) {
                continue;
            }
            let answered = std::mem::take(&mut service.answered);
            match due {
                Due::Nudge => self.multicast.nudge |= service.is_on_multicast(),
                Due::Probe if !answered => service.probe(),
                Due::Probe => {}
            }
            self.tail.keep_watching(now);
        }
    }
}
