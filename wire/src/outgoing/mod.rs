//! The publisher's end of a stream.

mod excerpt;
mod extras;
mod history;
mod lane;
mod log;
mod member;
mod members;
mod pace;
mod queue;
mod tail;
#[cfg(test)]
mod tests;
mod window;

use std::net::Ipv4Addr;
use std::sync::Arc;

pub use excerpt::{Excerpt, Splicer};
pub use extras::{Extras, Notice, Replay};
use lane::{Bounds, Lane};
pub use lane::{Port, Progress, Sink, Target};
use log::Log;
pub use member::Member;
use member::Requests;
pub use members::Resumption;
pub use queue::{Queue, Worker};
use tail::{Due, Tail};
use window::Window;

use crate::unicast::is_group_of_one;
use crate::{LinkId, NodeId, Payload, Release, Time, Topic, TypeTag};

pub struct Outgoing<B> {
    pub topic: Topic,
    pub tag: Arc<TypeTag>,
    pub group: Ipv4Addr,
    pub log: Log<B>,
    pub members: Vec<Member>,
    pub closing: bool,
    /// It has some as soon as any node is not waited for.
    pub extras: Option<Box<Extras<B>>>,
    /// Whether all that it carries counts as repair.
    pub is_replay: bool,
    send_buffer: u64,
    released: Release,
    held_by: Option<NodeId>,
    flush_to: u64,
    lanes: Lanes,
    group_lane: Lane,
    /// The least that a node in the group had when last looked at.
    group_floor: u64,
    window: Window,
    tail: Tail,
}

/// Which lanes reached all members at the stream's last turn.
#[derive(Clone, Copy)]
enum Lanes {
    Group,
    /// That of the first member, when no other is served.
    Link(LinkId),
    Other,
}

impl<B: Payload> Outgoing<B> {
    pub fn new(topic: Topic, tag: Arc<TypeTag>, group: Ipv4Addr, send_buffer: usize) -> Self {
        Self {
            topic,
            tag,
            group,
            log: Log::new(),
            members: Vec::new(),
            closing: false,
            send_buffer: send_buffer as u64,
            extras: None,
            is_replay: false,
            released: Release { settled: 0, room: 0 },
            held_by: None,
            flush_to: 0,
            lanes: Lanes::Other,
            group_lane: Lane::default(),
            group_floor: 0,
            window: Window::new(),
            tail: Tail::new(),
        }
    }

    /// Has each node acknowledge the end of the stream as soon as it gets there.
    pub fn flush(&mut self) {
        self.flush_to = self.log.end().offset;
    }

    pub fn settled(&self) -> u64 {
        self.released.settled
    }

    /// Frees what nobody is to get, and gives the new offsets if they moved.
    pub fn release(&mut self, now: Time) -> Option<Release> {
        let release = match self.extras.take() {
            Some(mut extras) => {
                let release = self.release_with(&mut extras, now);
                self.extras = Some(extras);
                release
            }
            None => {
                let received = self.members.iter().map(|member| member.received);
                let settled = received.min().unwrap_or(self.log.end().offset);
                self.log.release(settled);
                Release { settled, room: settled + self.send_buffer }
            }
        };
        (std::mem::replace(&mut self.released, release) != release).then_some(release)
    }

    /// Whom the publisher waits for, if it has no room and that has changed.
    #[inline]
    pub fn new_holder(&mut self) -> Option<Option<NodeId>> {
        (self.released.room <= self.log.end().offset).then(|| self.find_holder()).flatten()
    }

    pub fn holder(&self) -> Option<NodeId> {
        self.held_by.filter(|_| self.released.room <= self.log.end().offset)
    }

    #[inline(never)]
    fn find_holder(&mut self) -> Option<Option<NodeId>> {
        // In a group all have as much as the one that is out of credit.
        let limit = |it: &Member| it.service.as_ref().map(|service| service.limit);
        let members = self.members.iter().map(|it| (it.needs(), limit(it), it.node));
        let queues = self.extras.iter().flat_map(|it| &it.queues).filter(|it| !it.is_overtaken);
        let queues = queues.filter_map(|it| Some((it.next.offset, None, it.workers.front()?.node)));
        let is_in_the_way =
            |needs: u64| needs.saturating_add(self.send_buffer) <= self.released.room;
        let holder = members.chain(queues).min().filter(|it| is_in_the_way(it.0)).map(|it| it.2);
        (std::mem::replace(&mut self.held_by, holder) != holder).then_some(holder)
    }

    pub fn is_finished(&self, now: Time) -> bool {
        self.closing
            && self.settled() == self.log.end().offset
            && !self.extras.as_ref().is_some_and(|it| it.is_lingering(now))
    }

    /// Sends what was appended without a whole turn, if it is one frame on one lane. Every other
    /// change must have been followed by a turn.
    #[inline(always)]
    pub fn send_if_clear(&mut self, now: Time, sink: &mut impl Sink<B>) -> Option<()> {
        match self.lanes {
            Lanes::Group => {
                self.group_lane.send_if_clear(&self.log, Target::Group(self.group), sink)?;
                self.tail.nudge_soon(now);
            }
            Lanes::Link(link) => {
                let lane = &mut self.members.first_mut()?.service.as_mut()?.lane;
                lane.send_if_clear(&self.log, Target::Link(link), sink)?;
            }
            Lanes::Other => return None,
        }
        self.tail.plan_first_probe(now);
        Some(())
    }

    pub fn send(&mut self, now: Time, sink: &mut impl Sink<B>) -> Progress {
        let (mut progress, mut needs_links) = (Progress::Done, false);
        let (mut floor, mut credit) = (u64::MAX, u64::MAX);
        let (acknowledge_every, flush_to) = (self.send_buffer / 4, self.flush_to);
        let requests = Requests { acknowledge_every, flush_to, allowed: self.allowed() };
        for Member { received, service, .. } in &mut self.members {
            let Some(service) = service else { continue };
            if service.uses_its_link() {
                progress = progress.max(service.send(
                    *received,
                    &self.log,
                    &self.group_lane,
                    requests,
                    sink,
                ));
                needs_links |= service.needs_its_lane();
            }
            if service.is_in_group() {
                (floor, credit) = (floor.min(*received), credit.min(service.limit));
            }
        }
        if self.extras.is_some() {
            (floor, credit) = self.group_pacers().unwrap_or((floor, credit));
        }
        let by_link = sink.taken();
        if floor != u64::MAX {
            progress = progress.max(self.send_to_group(floor, credit, sink));
        }
        if sink.taken() > by_link {
            self.tail.nudge_soon(now);
        }
        if sink.taken() > 0 {
            self.tail.plan_first_probe(now);
        }
        // Queue groups are dealt to only in a turn.
        let has_queues = self.extras.as_ref().is_some_and(|it| !it.queues.is_empty());
        self.lanes = match (&self.members[..], floor != u64::MAX) {
            _ if progress != Progress::Done || has_queues => Lanes::Other,
            (_, true) if !needs_links => Lanes::Group,
            ([Member { service: Some(first), .. }, rest @ ..], false)
                if rest.iter().all(|it| it.service.is_none()) =>
            {
                first.link.map_or(Lanes::Other, Lanes::Link)
            }
            _ => Lanes::Other,
        };
        progress
    }

    /// A group keeps the pace of the slowest that is waited for or, with none, of the fastest.
    #[inline(never)]
    fn group_pacers(&self) -> Option<(u64, u64)> {
        let bounds = |it: &Member| Some((it.received, it.in_group()?.limit));
        let waited_for = self.members.iter().filter(|it| it.is_waited_for()).filter_map(bounds);
        let slowest = waited_for.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)));
        let all = self.members.iter().filter_map(bounds);
        slowest.or_else(|| all.reduce(|a, b| (a.0.max(b.0), a.1.max(b.1))))
    }

    fn send_to_group(&mut self, floor: u64, credit: u64, sink: &mut impl Sink<B>) -> Progress {
        self.window.acknowledged(floor.saturating_sub(self.group_floor));
        self.group_floor = floor;
        self.group_lane.skip_to(&self.log, floor);
        let (size, flush_to) = (self.window.size(), self.flush_to);
        let (received, acknowledge_every, allowed) = (floor, size / 4, self.allowed());
        let (window, credit) = (allowed.min(floor + size), allowed.min(credit));
        let bounds = Bounds { received, credit, window, acknowledge_every, flush_to };
        self.group_lane.send(&self.log, &bounds, Target::Group(self.group), sink)
    }

    /// The only timer that [`send_if_clear`](Self::send_if_clear) moves.
    #[inline]
    pub fn tail_deadline(&self) -> Time {
        self.tail.deadline()
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.extras.iter().map(|it| it.wake_at).fold(self.tail.deadline(), Ord::min)
    }

    pub fn handle_timeout(&mut self, now: Time) {
        let Some(due) = self.tail.take_due(now) else { return };
        // A switch may drop a group in mid-flow. Unicast can wait for the nudge that ends the flow.
        let is_pressing = !is_group_of_one(self.group) || !self.tail.will_nudge();
        for member in &mut self.members {
            let Some(service) = &mut member.service else { continue };
            if member.received >= service.sent(&self.group_lane) {
                continue;
            }
            let answered = std::mem::take(&mut service.answered);
            match due {
                Due::Nudge => self.group_lane.nudge |= service.is_in_group(),
                Due::Probe if !answered => service.probe(),
                Due::Probe => {}
            }
            self.tail.plan_next_probe(now, service.is_in_group() && is_pressing);
        }
    }
}
