//! What a stream has only if somebody asked for it, and which nodes it then waits for.

use std::collections::BTreeMap;
use std::time::Duration;

use super::history::{Keeper, Snapshot};
use super::pace::Pace;
use super::queue::{Queue, Worker};
use super::{Member, Outgoing};
use crate::{Name, NodeId, Payload, Release, StreamId, SubscriptionId, Terms, Time, record};

/// How long a closed stream stays for nodes that are not waited for, while they make no progress.
const LINGER: Duration = Duration::from_millis(500);

/// A node that has fallen behind once goes on from the newest messages.
const KEPT_FOR_THE_LAPSED: u64 = 64 << 10;

/// How often one node may be getting one history at the same time. Past that it gets a gap.
const MAX_REPLAYS: usize = 64;

/// What the rest of the node must act on.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    /// What it needs next is no longer held.
    Lapsed(NodeId),
    Overtaken(NodeId),
    /// One that was overtaken has all that it was not waited for with.
    CaughtUp,
    /// A queue group with a member there has missed messages, from this offset.
    Missed(NodeId, u64),
}

/// History that is on its way.
pub struct Replay {
    pub node: NodeId,
    pub stream: StreamId,
    /// Whether closing waits for it.
    pub is_awaited: bool,
}

pub struct Extras<B> {
    pub keeper: Option<Keeper<B>>,
    /// For offers that have not been answered.
    pub snapshots: BTreeMap<(NodeId, SubscriptionId), Snapshot<B>>,
    pub replays: Vec<Replay>,
    pub queues: Vec<Queue<B>>,
    pub pace: Option<Pace>,
    pub notices: Vec<Notice>,
    /// Nodes have been asked to say when they have taken all before this sequence.
    pub awaited: u64,
    pub wake_at: Time,
    hold_limit: Option<Box<HoldLimit>>,
    /// How far the nodes that are not waited for had come, and until when the closed stream stays.
    linger: Option<(u64, Time)>,
}

struct HoldLimit {
    longest: Duration,
    exempt: Vec<Name>,
    hold: Option<Hold>,
}

/// The stream as it was when the publisher began to wait.
#[derive(Clone, Copy)]
struct Hold {
    until: Time,
    end: u64,
    group_sent: u64,
}

impl<B: Payload> Extras<B> {
    pub fn new() -> Box<Self> {
        Self {
            keeper: None,
            snapshots: BTreeMap::new(),
            replays: Vec::new(),
            queues: Vec::new(),
            pace: None,
            notices: Vec::new(),
            awaited: 0,
            wake_at: Time::NEVER,
            hold_limit: None,
            linger: None,
        }
        .into()
    }

    pub fn for_terms(terms: Terms, max_history: usize, now: Time) -> Box<Self> {
        let mut extras = Self::new();
        extras.keeper = terms.history.map(|history| Keeper::new(history, max_history));
        extras.pace = terms.has_rate().then(|| Pace::new(&terms, now));
        let exempt = terms.always_wait_for;
        extras.hold_limit =
            terms.max_hold.map(|longest| HoldLimit { longest, exempt, hold: None }.into());
        extras
    }

    /// Whether the node may hold the publisher back for ever.
    pub fn may_hold(&self, node: &Name) -> bool {
        self.hold_limit.as_ref().is_none_or(|limit| limit.exempt.contains(node))
    }

    pub fn worker(&mut self, stream: StreamId) -> Option<&mut Worker<B>> {
        self.queues.iter_mut().flat_map(|it| &mut it.workers).find(|it| it.stream == stream)
    }

    pub fn wake_by(&mut self, time: Option<Time>) {
        self.wake_at = time.into_iter().fold(self.wake_at, Ord::min);
    }

    pub fn is_lingering(&self, now: Time) -> bool {
        self.linger.is_some_and(|(_, until)| now < until)
    }
}

impl<B: Payload> Outgoing<B> {
    pub fn extras(&mut self) -> &mut Extras<B> {
        self.extras.get_or_insert_with(Extras::new)
    }

    /// Of the history, if it keeps any, for a subscription that is about to be added.
    pub fn take_snapshot(&mut self, node: NodeId, subscription: SubscriptionId) {
        if let Some(Extras { keeper: Some(keeper), snapshots, replays, .. }) =
            self.extras.as_deref_mut()
        {
            let offered =
                snapshots.range((node, SubscriptionId(0))..=(node, SubscriptionId(u64::MAX)));
            let open = offered.count() + replays.iter().filter(|it| it.node == node).count();
            let snapshot = if open < MAX_REPLAYS {
                keeper.snapshot(&self.log)
            } else {
                Snapshot::missed(self.log.end())
            };
            snapshots.insert((node, subscription), snapshot);
        }
    }

    /// The nodes that are waited for, and have yet to get all of their history.
    pub fn owed_history(&self) -> impl Iterator<Item = NodeId> {
        let replays = self.extras.iter().flat_map(|it| &it.replays);
        replays.filter(|it| it.is_awaited).map(|it| it.node)
    }

    /// What lies before this offset may be sent.
    #[inline]
    pub fn allowed(&self) -> u64 {
        self.extras.as_ref().and_then(|it| it.pace.as_ref()).map_or(u64::MAX, |it| it.allowed)
    }

    /// Comes first in each turn.
    pub fn prepare(&mut self, now: Time) {
        let Some(extras) = &mut self.extras else { return };
        extras.keeper.iter_mut().for_each(|keeper| keeper.record(&self.log));
        extras.pace.iter_mut().for_each(|pace| pace.advance(&self.log, now));
        extras.wake_at = extras.pace.as_ref().and_then(Pace::ready_at).unwrap_or(Time::NEVER);
    }

    /// The offset before which nothing is owed to those who are waited for, and that before which
    /// they hold nobody back.
    fn floors(&self, extras: &Extras<B>) -> (u64, u64) {
        let floor = self.members.iter().map(Member::needs).fold(self.log.end().offset, Ord::min);
        let floor = extras.pace.iter().map(|it| it.allowed).fold(floor, Ord::min);
        let is_replaying = self.closing && extras.replays.iter().any(|it| it.is_awaited);
        let last_record = if is_replaying { record::size(0) as u64 } else { 0 };
        let floor = floor.min(self.log.end().offset.saturating_sub(last_record));
        // The end of the stream is never dealt, so it is owed until each share has ended.
        let queues = extras.queues.iter().filter(|it| !it.is_overtaken);
        queues.fold((floor, floor), |(settled, free), queue| {
            (settled.min(queue.first_untaken().offset), free.min(queue.next.offset))
        })
    }

    #[inline(never)]
    pub(super) fn release_with(&mut self, extras: &mut Extras<B>, now: Time) -> Release {
        self.limit_hold(extras, now);
        let ((settled, free), end) = (self.floors(extras), self.log.end());
        let undealt =
            extras.queues.iter().map(|it| it.next).filter(|it| it.sequence < end.sequence);
        let fresh = end.offset.saturating_sub(KEPT_FOR_THE_LAPSED);
        let received =
            self.members.iter().map(|it| it.received.max(if it.is_lapsed { fresh } else { 0 }));
        let wanted = received.chain(undealt.map(|it| it.offset)).fold(free, Ord::min);
        // Those who are not waited for may be as far behind as those who are.
        self.log.release(wanted.max(free.min(end.offset.saturating_sub(self.send_buffer))));

        let held = self.log.start();
        for member in self.members.iter_mut().filter(|it| it.received < held.offset) {
            if member.service.take().is_some() {
                member.is_lapsed = true;
                extras.notices.push(Notice::Lapsed(member.node));
            }
        }
        for queue in &mut extras.queues {
            let from = queue.next.offset;
            if queue.skip_to(held) {
                extras.notices.extend(queue.workers.iter().map(|it| Notice::Missed(it.node, from)));
            }
        }
        if self.closing && settled == end.offset && wanted < settled {
            let linger = extras.linger.filter(|(before, _)| *before >= wanted);
            let (_, until) = *extras.linger.insert(linger.unwrap_or((wanted, now + LINGER)));
            extras.wake_by(Some(until));
        } else {
            extras.linger = None;
        }
        let room = extras.pace.iter().map(Pace::room).fold(free + self.send_buffer, Ord::min);
        Release { settled, room }
    }

    /// Stops waiting for those who have kept the publisher waiting for too long.
    fn limit_hold(&mut self, extras: &mut Extras<B>, now: Time) {
        if extras.hold_limit.is_none() {
            return;
        }
        let ((settled, free), end) = (self.floors(extras), self.log.end());
        let allowed = extras.pace.iter().map(|it| it.allowed).fold(end.offset, Ord::min);
        for queue in extras.queues.iter_mut().filter(|it| it.is_overtaken) {
            queue.is_overtaken = self.closing || queue.first_untaken().sequence < end.sequence;
            extras.notices.extend((!queue.is_overtaken).then_some(Notice::CaughtUp));
        }
        let Some(limit) = &mut extras.hold_limit else { return };
        let is_flushing = self.flush_to > settled;
        let reached = if is_flushing { settled } else { free };
        let is_waiting =
            (is_flushing || free + self.send_buffer <= end.offset) && reached < allowed;
        match limit.hold.take_if(|hold| reached >= hold.end || hold.until <= now) {
            Some(hold) if is_waiting && reached < hold.end => {
                let late = self.overtake_members(hold);
                extras.notices.extend(late.into_iter().map(Notice::Overtaken));
                for queue in extras.queues.iter_mut().filter(|it| !it.is_overtaken) {
                    let first = if is_flushing { queue.first_untaken() } else { queue.next };
                    if first.offset < hold.end && !queue.workers.iter().any(|it| it.may_hold) {
                        queue.is_overtaken = true;
                        extras
                            .notices
                            .extend(queue.workers.iter().map(|it| Notice::Overtaken(it.node)));
                    }
                }
            }
            _ => {}
        }
        if is_waiting {
            let (until, group_sent) = (now + limit.longest, self.group_lane.cursor.offset);
            limit.hold.get_or_insert(Hold { until, end: allowed, group_sent });
        }
        let until = limit.hold.map(|hold| hold.until);
        extras.wake_by(until);
    }

    fn overtake_members(&mut self, hold: Hold) -> Vec<NodeId> {
        // In a group all wait for the slowest, which has either stopped answering or no credit.
        let standing = |it: &Member| Some((it.received >= hold.group_sent, it.in_group()?.limit));
        let late = || self.members.iter().filter(|it| it.needs() < hold.end);
        let (worst, sent) = (late().filter_map(standing).min(), self.group_lane.cursor.offset);
        let is_to_blame = |it: &&mut Member| {
            let is_slowest =
                |it @ (answers, limit): (bool, u64)| !answers || limit <= sent || Some(it) == worst;
            it.needs() < hold.end && !it.may_hold && standing(it).is_none_or(is_slowest)
        };
        self.members.iter_mut().filter(is_to_blame).map(Member::overtake).collect()
    }
}
