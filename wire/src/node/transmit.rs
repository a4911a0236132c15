//! The way down: timers, then control, then each stream in turn.

use super::Node;
use super::publish::Stream;
use super::router::Router;
use crate::control::Control;
use crate::outgoing::Progress;
use crate::{Destination, Memory, Outlets, Output, StreamId, Subscribers, Time, Way};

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
    control.write(frame);
    if matches!(control, Control::Beacon { .. } | Control::Sounding { is_full_size: true, .. }) {
        frame.resize(room, 0);
    }
    way.send(frame, None);
    true
}

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    #[inline(always)]
    fn timers(&self) -> [Time; 5] {
        let Self { schedule, groups, mesh, .. } = self;
        [schedule.deadline(), groups.deadline(), mesh.deadline(), self.announce_at, self.rare_timer]
    }

    /// When [`check_timers`](Self::check_timers) must be called even if nothing happens.
    pub fn deadline(&self) -> Time {
        self.timers().into_iter().fold(Time::NEVER, Ord::min)
    }

    #[inline]
    pub fn check_timers(&mut self, outlets: &mut impl Outlets<M::Bytes>) {
        if self.timers().into_iter().any(|at| at <= self.now) {
            self.handle_timeouts(outlets);
        }
    }

    /// Whether [`transmit`](Self::transmit) has anything to do, or there is an output to take.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.chores() | self.mesh.backlogs() | self.to_self.len() | self.outputs.len() != 0
    }

    #[inline]
    pub fn has_streams_waiting(&self) -> bool {
        self.schedule.ready() > 0
    }

    /// Zero if nothing waits for the next call of `transmit`.
    #[inline]
    fn chores(&self) -> usize {
        let notices = self.groups.notices.len() | self.mesh.notices.len();
        self.schedule.ready() | self.news.len() | self.questions.len() | notices
    }

    /// Like [`append`](Self::append), but it sends at once if nothing else is waiting for a turn.
    #[inline(always)]
    pub fn publish(
        &mut self,
        id: StreamId,
        records: M::Bytes,
        count: u64,
        outlets: &mut impl Outlets<M::Bytes>,
    ) {
        let Some(Stream { outgoing, standing, .. }) =
            self.outgoing.find(id).map(|it| &mut **it).filter(|it| !it.outgoing.closing)
        else {
            return;
        };
        self.stats.count_published(records.len(), count);
        outgoing.log.append(records, count);
        let (to_self, stats) = (&mut self.to_self, &mut self.stats);
        let mut router = Router {
            stream: id,
            outlets,
            to_self,
            stats,
            most_repaired: 0,
            is_shared: false,
            taken: 0,
        };
        let is_next = self.schedule.ready() | self.mesh.backlogs() == 0;
        if is_next && outgoing.send_if_clear(self.now, &mut router).is_some() {
            self.schedule.arm(id, standing, outgoing.tail_deadline());
        } else {
            self.schedule.wake(id, standing);
        }
    }

    /// A send queue has room again.
    #[inline]
    pub fn unblock(&mut self) {
        self.schedule
            .retry_blocked(|id| self.outgoing.find(id).is_some_and(|it| it.standing.unblock()));
    }

    /// Does one bounded turn of sending. True if it should be called again at once.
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
        if self.mesh.backlogs() > 0 {
            self.send_backlogs(outlets);
        }
        for _ in 0..self.schedule.ready().min(STREAMS_PER_TURN) {
            self.send_next_stream(outlets);
        }
        self.receive_from_self();
        self.chores() | self.to_self.len() != 0 || self.mesh.has_new_backlog()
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
        if self.announce_at <= now {
            self.announce_at = now + self.announcements.wait(&mut self.random);
            if let Some(address) = self.mesh.address() {
                to_group(self.settings.discovery_group, Control::Announce { address });
            }
            for to in std::mem::take(&mut self.to_sound) {
                for is_full_size in [false, true] {
                    to_group(self.settings.discovery_group, Control::Sounding { to, is_full_size });
                }
            }
        }
        self.groups
            .transmit(now, &mut self.random, |group| to_group(group, Control::Beacon { group }));
        if self.mesh.deadline() <= now {
            self.mesh.handle_timeout(now);
        }
        if self.rare_timer <= now {
            self.handle_rare_timeouts();
        }
        while let Some(id) = self.schedule.take_due(now) {
            if let Some(stream) = self.outgoing.find(id)
                && stream.standing.fire(now)
            {
                match stream.outgoing.deadline() {
                    later if later > now => self.schedule.arm(id, &mut stream.standing, later),
                    _ => {
                        stream.outgoing.handle_timeout(now);
                        self.schedule.wake(id, &mut stream.standing);
                    }
                }
            }
        }
    }

    fn handle_rare_timeouts(&mut self) {
        if self.discovered_at <= self.now {
            self.check_discovery();
        }
        if self.alarm_at <= self.now {
            self.alarm_at = Time::NEVER;
            self.outputs.push_back(Output::Alarm);
        }
        self.check_watches();
        let watch = self.watches.peek().map_or(Time::NEVER, |due| due.0.0);
        self.rare_timer = watch.min(self.discovered_at).min(self.alarm_at);
    }

    #[inline(never)]
    fn report_news(&mut self) {
        while let Some(source) = self.news.pop() {
            let Some(incoming) = self.incoming.find(source) else { continue };
            incoming.listed = false;
            incoming.add_to(&mut self.stats);
            incoming.update_credit(&mut self.budget);
            if !incoming.offered {
                continue;
            } else if incoming.is_lapsed {
                if let Some(&any) =
                    incoming.subscriptions.first().filter(|_| incoming.wants_to_resume())
                {
                    let uptake = incoming.offer();
                    self.accept(source, any, uptake);
                }
                continue;
            }
            while let Some(hole) = incoming.take_hole() {
                self.stats.repairs_asked += 1;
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
        let Some(stream) = self.outgoing.find(id) else { return };
        stream.standing.start_turn();
        if stream.outgoing.extras.is_some() {
            self.prepare_turn(id);
        }
        let Some(Stream { outgoing, standing, .. }) = self.outgoing.find(id).map(|it| &mut **it)
        else {
            return;
        };
        let is_shared = self.sharing.start_turn(&self.stats, self.now);
        let repaired = self.stats.bytes_sent_as_repair;
        let most_repaired =
            self.repair_limit.as_mut().map_or(u64::MAX, |it| repaired + it.fill(self.now));
        let (to_self, stats) = (&mut self.to_self, &mut self.stats);
        let mut router =
            Router { stream: id, outlets, to_self, stats, most_repaired, is_shared, taken: 0 };
        let progress = outgoing.send(self.now, &mut router);
        let sent = router.taken;
        self.sharing.end_turn(id, sent, &self.stats);
        match progress {
            Progress::Done => {}
            Progress::Blocked => self.schedule.block(id, standing, sent > 0),
            Progress::More => self.schedule.wake(id, standing),
        }
        if let Some(limit) = &mut self.repair_limit {
            limit.spend(self.stats.bytes_sent_as_repair - repaired);
            if progress == Progress::Blocked && limit.ready_at().is_some() {
                outgoing.extras().wake_by(limit.ready_at());
            }
        }
        let release = outgoing.release(self.now);
        self.schedule.arm(id, standing, outgoing.deadline());
        let (holder, is_finished) = (outgoing.new_holder(), outgoing.is_finished(self.now));
        if let Some(extras) = &outgoing.extras {
            // A side stream may take in more of its backlog.
            let (has_notices, may_take_in) = (!extras.notices.is_empty(), release.is_some());
            if has_notices {
                self.act_on_stream(id);
            }
            if may_take_in && self.stream(id).is_some_and(|it| it.side.is_some()) {
                self.wake(id);
            }
        }
        if let Some(holder) = holder {
            let by = holder.map(|node| self.mesh.name_of(node).clone());
            self.outputs.push_back(Output::HeldBack { stream: id, by });
        }
        self.outputs.extend(release.map(|release| Output::Released { stream: id, release }));
        if is_finished {
            self.finish(id);
        }
    }
}
