//! The way down: timers, then control, then each stream in turn.

use std::time::Instant;

use super::Node;
use super::router::Router;
use crate::control::Control;
use crate::outgoing::Progress;
use crate::{Destination, Memory, Outlets, Output, Source, Way};

/// So that thousands of busy streams do not keep the node from receiving.
const STREAMS_PER_TURN: usize = 256;

/// False if there is no room. A beacon is padded to the full size of a datagram.
fn send_control<B>(
    outlets: &mut impl Outlets<B>,
    to: Destination,
    control: &Control,
    frame: &mut Vec<u8>,
) -> bool {
    let Some(mut way) = outlets.open(to) else { return false };
    let Some(room) = way.room() else { return false };
    frame.clear();
    control.write(frame);
    if matches!(control, Control::Beacon { .. }) {
        frame.resize(room, 0);
    }
    way.send(frame, None);
    true
}

impl<M: Memory> Node<M> {
    #[inline(always)]
    fn timers(&self) -> [Option<Instant>; 4] {
        [self.schedule.deadline(), self.groups.deadline(), self.announce_at, self.discovered_at]
    }

    /// When [`check_timers`](Self::check_timers) must be called even if nothing happens.
    pub fn deadline(&self) -> Instant {
        self.timers().into_iter().flatten().fold(self.mesh.deadline(), Ord::min)
    }

    #[inline]
    pub fn check_timers(&mut self, outlets: &mut impl Outlets<M::Bytes>) {
        let is_due = |timer: &Option<Instant>| timer.is_some_and(|at| at <= self.now);
        if self.mesh.deadline() <= self.now || self.timers().iter().any(is_due) {
            self.handle_timeouts(outlets);
        }
    }

    /// Whether [`transmit`](Self::transmit) has anything to do, or there is an output to take.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_more() || self.mesh.has_backlog() || !self.to_self.is_empty() || self.has_output()
    }

    #[inline]
    fn has_more(&self) -> bool {
        self.schedule.ready() > 0
            || !self.news.is_empty()
            || !self.questions.is_empty()
            || self.has_notices()
            || self.mesh.has_new_backlog()
    }

    /// A send queue has room again.
    #[inline]
    pub fn unblock(&mut self) {
        self.schedule
            .retry_blocked(|id| self.outgoing.get_mut(&id).is_some_and(|it| it.standing.unblock()));
    }

    /// Does one bounded turn of sending. True if it should be called again at once.
    #[inline]
    pub fn transmit(
        &mut self,
        outlets: &mut impl Outlets<M::Bytes>,
        datagrams_waiting: bool,
    ) -> bool {
        self.answer_if_caught_up(datagrams_waiting);
        if !self.news.is_empty() {
            self.report_news();
        }
        self.receive_from_self();
        self.act_on_notices();
        if self.mesh.has_backlog() {
            self.send_backlogs(outlets);
        }
        for _ in 0..self.schedule.ready().min(STREAMS_PER_TURN) {
            self.send_next_stream(outlets);
        }
        self.receive_from_self();
        self.has_more()
    }

    #[inline(never)]
    fn send_backlogs(&mut self, outlets: &mut impl Outlets<M::Bytes>) {
        let (scratch, now) = (&mut self.scratch, self.now);
        self.mesh
            .transmit(|link, it| send_control(outlets, Destination::Link(link), it, scratch), now);
    }

    #[inline(never)]
    fn handle_timeouts(&mut self, outlets: &mut impl Outlets<M::Bytes>) {
        let (now, scratch) = (self.now, &mut self.scratch);
        let mut to_group =
            |group, control| send_control(outlets, Destination::Group(group), &control, scratch);
        if self.announce_at.is_some_and(|at| at <= now) {
            self.announce_at = Some(now + self.announcements.wait(&mut self.random));
            if let Some(address) = self.mesh.address() {
                to_group(self.settings.discovery_group, Control::Announce { address });
            }
        }
        self.groups
            .transmit(now, &mut self.random, |group| to_group(group, Control::Beacon { group }));
        if self.mesh.deadline() <= now {
            self.mesh.handle_timeout(now);
        }
        if self.discovered_at.is_some_and(|at| at <= now) {
            self.check_discovery();
        }
        while let Some(id) = self.schedule.take_due(now) {
            if let Some(stream) = self.outgoing.get_mut(&id)
                && stream.standing.fire(now)
            {
                stream.outgoing.handle_timeout(now);
                self.schedule.wake(id, &mut stream.standing);
            }
        }
    }

    #[inline(never)]
    fn report_news(&mut self) {
        while let Some(source) = self.news.pop() {
            let Some(incoming) = self.incoming.get_mut(&source) else { continue };
            incoming.listed = false;
            if !incoming.offered {
                continue;
            }
            while let Some(hole) = incoming.take_hole() {
                self.counters.repairs_asked += 1;
                let (stream, start, end) = (source.stream, hole.start, hole.end);
                self.mesh.send(source.node, Control::Repair { stream, start, end });
            }
            if let Some(status) = incoming.take_owed_status() {
                self.send(source.node, Control::Status(status));
            }
        }
    }

    #[inline]
    fn send_next_stream(&mut self, outlets: &mut impl Outlets<M::Bytes>) {
        let Some(id) = self.schedule.next() else { return };
        let Some(stream) = self.outgoing.get_mut(&id) else { return };
        let (outgoing, standing) = (&mut stream.outgoing, &mut stream.standing);
        standing.start_turn();
        let mut router = Router {
            source: Source { node: self.settings.node, stream: id },
            mesh: &self.mesh,
            outlets,
            to_self: &mut self.to_self,
            counters: &mut self.counters,
            taken: 0,
        };
        match outgoing.send(self.now, &mut router) {
            Progress::Done => {}
            Progress::Blocked => self.schedule.block(id, standing, router.taken > 0),
            Progress::More => self.schedule.wake(id, standing),
        }
        self.schedule.arm(id, standing, outgoing.deadline());
        if let Some(offset) = outgoing.release() {
            self.outputs.push_back(Output::Released { stream: id, offset });
        }
        if outgoing.is_finished() {
            self.finish(id);
        }
    }
}
