//! The nodes that a stream is sent to: how they join and leave, what they say, and their routes.

use std::ops::Range;
use std::time::Duration;

use super::lane::Lane;
use super::member::{Match, Service};
use super::{Member, Notice, Outgoing};
use crate::control::{Accept, Status, Uptake};
use crate::id::Position;
use crate::incoming::SMALLEST_WINDOW;
use crate::{LinkId, Name, NodeId, Payload, Role, SubscriptionId};

/// How a node took a stream up on a new link, or after a lapse.
#[derive(Debug, PartialEq)]
pub enum Resumption {
    Whole,
    /// What it needs before this is no longer held.
    From(Position),
}

impl<B: Payload> Outgoing<B> {
    fn index_of(&self, node: NodeId) -> Option<usize> {
        self.members.iter().position(|member| member.node == node)
    }

    pub fn member(&mut self, node: NodeId) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.node == node)
    }

    pub fn start_of(&mut self, node: NodeId, id: SubscriptionId) -> Option<Position> {
        Some(self.member(node)?.matches.iter().find(|each| each.subscription == id)?.start)
    }

    /// Matches a new subscription from the next record on, and gives its start.
    pub fn add(&mut self, node: NodeId, name: &Name, id: SubscriptionId, role: &Role) -> Position {
        let (start, skips) = (self.log.end(), role.skips());
        if skips {
            self.extras();
        }
        let index = self.index_of(node).unwrap_or(self.members.len());
        if index == self.members.len() {
            let may_hold = self.extras.as_ref().is_none_or(|it| it.may_hold(name));
            self.members.reserve_exact(1);
            self.members.push(Member::new(node, start.offset, may_hold));
        }
        let (member, is_tap) = (&mut self.members[index], *role == Role::Tap);
        member.matches.push(Match {
            subscription: id,
            start,
            confirmed: false,
            skips,
            is_tap,
            has_returned: false,
        });
        member.review();
        // Those who are waited for are sent to first.
        self.members.sort_by_key(|it| it.lossless().next().is_none());
        start
    }

    pub fn remove(&mut self, node: NodeId, subscription: SubscriptionId) {
        self.extras.iter_mut().for_each(|it| drop(it.snapshots.remove(&(node, subscription))));
        let Some(index) = self.index_of(node) else { return };
        self.members[index].matches.retain(|each| each.subscription != subscription);
        self.members[index].review();
        if self.members[index].matches.is_empty() {
            self.members.remove(index);
        }
    }

    /// Counts the subscription. On a new link, also serves the node from what it says it has.
    pub fn accept(
        &mut self,
        node: NodeId,
        link: Option<LinkId>,
        Accept { subscription, status, uptake, .. }: &Accept,
    ) -> Option<Resumption> {
        let (held, end) = (self.log.start(), self.log.end().offset);
        let index = self.index_of(node).filter(|_| status.received <= end)?;
        let member = &mut self.members[index];
        let is_stranger = member.matches.iter().all(|each| !each.confirmed);
        member.matches.iter_mut().find(|each| each.subscription == *subscription)?.confirmed = true;
        if is_stranger && *uptake == Uptake::Resumed {
            member.matches.iter_mut().for_each(|each| each.has_returned = true);
            member.review();
        }
        if member.service.is_some() {
            return None;
        }
        member.received = status.received.min(member.offered_from()).max(held.offset);
        let is_whole = status.received >= held.offset;
        // Credit comes with a gap, or the next might begin before the node had asked for more.
        let limit = status.limit.max(if is_whole { 0 } else { held.offset + SMALLEST_WINDOW });
        let stale_until = match (uptake, std::mem::take(&mut member.is_lapsed)) {
            _ if self.is_replay => u64::MAX,
            (Uptake::Resumed, false) => end,
            _ => 0,
        };
        member.service =
            Some(Service::by_link(link, &self.log, member.received, limit, stale_until));
        Some(if is_whole { Resumption::Whole } else { Resumption::From(held) })
    }

    /// Sends the node nothing until it accepts the stream again.
    pub fn suspend(&mut self, node: NodeId) {
        if let Some(member) = self.member(node) {
            member.service = None;
        }
    }

    /// True if the node has skipped another message.
    pub fn status(&mut self, node: NodeId, status: &Status, round_trip: Duration) -> bool {
        let Some(index) = self.index_of(node) else { return false };
        let (member, end) = (&mut self.members[index], self.log.end().offset);
        let most = member.offered_from().min(end);
        let Some(service) = &mut member.service else { return false };
        member.received = member.received.max(status.received.min(most));
        (service.limit, service.answered) = (status.limit, true);
        if status.answers_probe {
            service.probe_answered();
        }
        if service.needs_its_lane() {
            service.lane.skip_to(&self.log, member.received);
        }
        if service.is_in_group() {
            self.tail.observe(round_trip);
        }
        if let Some(extras) = &mut self.extras
            && member.catch_up(status.limit, end)
        {
            extras.notices.push(Notice::CaughtUp);
        }
        std::mem::replace(&mut member.skipped, status.skipped) < status.skipped
    }

    /// True if the group lost some of the hole.
    pub fn repair(&mut self, node: NodeId, hole: Range<u64>) -> bool {
        let Some(index) = self.index_of(node) else { return false };
        let sharers = self.members.iter().filter_map(Member::in_group).count().max(1) as u64;
        let sets_pace = self.members[index].is_waited_for() || !self.has_pacers();
        let Member { service: Some(service), received, .. } = &mut self.members[index] else {
            return false;
        };
        let lost =
            service.repair(hole.start.max(*received)..hole.end.min(self.group_lane.cursor.offset));
        if lost > 0 && sets_pace {
            // Averaged, or a large audience would close the window with loss that each can bear.
            self.window.lost(lost / sharers);
        }
        lost > 0
    }

    /// Whether any node is waited for. Only those then have a say in the window.
    fn has_pacers(&self) -> bool {
        self.members.iter().any(Member::is_waited_for)
    }

    /// Chooses each node's route. `hears` gives the capacity of one that the group may serve.
    pub fn route(&mut self, hears: impl Fn(NodeId) -> Option<(u64, Duration)>) {
        let mut in_use = self.members.iter().any(|member| member.in_group().is_some());
        let (mut ceiling, has_pacers) = (self.send_buffer, self.has_pacers());
        for member in &mut self.members {
            let sets_pace = member.is_waited_for() || !has_pacers;
            let Some(service) = &mut member.service else { continue };
            let Some((capacity, round_trip)) = hears(member.node) else {
                if service.is_in_group() {
                    let (link, limit, sent) =
                        (service.link, service.limit, service.sent(&self.group_lane));
                    *service = Service::by_link(link, &self.log, member.received, limit, sent);
                }
                continue;
            };
            if sets_pace {
                ceiling = ceiling.min(capacity);
            }
            if !std::mem::replace(&mut in_use, true) {
                self.group_lane = Lane::starting_at(service.lane.cursor);
            }
            if !service.is_in_group() {
                service.move_to_group(&self.group_lane);
                self.tail.observe(round_trip);
            }
        }
        self.window.set_ceiling(ceiling);
    }
}
