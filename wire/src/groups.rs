//! The groups that a node is in, and which peers are known to hear it on each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use crate::control::{Control, PathState};
use crate::unicast::is_group_of_one;
use crate::{Backoff, MAX_GROUPS, Membership, NodeId, Order, Route, StreamId, Time};

const SLOWEST_BEACON: Duration = Duration::from_secs(1);
/// A peer that asks for repairs must answer one of this many beacons, or it is deaf.
const DOUBT_BEACONS: u8 = 8;
const DOUBT_INTERVAL: Duration = Duration::from_millis(15);
/// How long a deaf peer stays on its link, so that a bad network does not make routes flap.
const HOLD_DOWN: Duration = Duration::from_secs(1);
const FIRST_COMPLAINT: Duration = Duration::from_millis(500);
const LATER_COMPLAINTS: Duration = Duration::from_secs(8);

/// What the rest of the node must act on.
#[derive(Debug)]
pub enum Notice {
    Order(Order),
    Join(Ipv4Addr, Option<Membership>),
    Send(NodeId, Control),
    /// An answer will show that the peer is alive, and has had time to hear the beacons.
    Ping(NodeId),
    Reroute(StreamId),
    RouteChanged(NodeId, Ipv4Addr, Route),
}

/// The way from this node to one peer through one group.
struct Path {
    /// Those that would use it.
    streams: BTreeSet<StreamId>,
    state: Hearing,
    reported: Option<Route>,
}

#[derive(Clone, Copy)]
enum Hearing {
    /// The peer has no link, so it cannot say.
    Unlinked,
    Unproven {
        not_before: Time,
        complain_at: Time,
    },
    Proven {
        capacity: u64,
        doubt: Option<Doubt>,
    },
}

#[derive(Clone, Copy)]
struct Doubt {
    beacons: u8,
    last_beacon: Time,
}

impl Hearing {
    fn unproven(now: Time) -> Self {
        Self::Unproven { not_before: now, complain_at: now + FIRST_COMPLAINT }
    }
}

impl Path {
    fn set(&mut self, state: Hearing, notices: &mut VecDeque<Notice>) {
        let is_proven = |state| matches!(state, Hearing::Proven { .. });
        if is_proven(std::mem::replace(&mut self.state, state)) != is_proven(state) {
            notices.extend(self.streams.iter().copied().map(Notice::Reroute));
        }
    }

    fn report(&mut self, node: NodeId, group: Ipv4Addr, route: Route) -> Option<Notice> {
        (self.reported.replace(route) != Some(route))
            .then_some(Notice::RouteChanged(node, group, route))
    }
}

struct Group {
    paths: BTreeMap<NodeId, Path>,
    /// Nodes that want this one to listen, and whether they have said so on their present link.
    hosts: BTreeMap<NodeId, bool>,
    membership: Option<Membership>,
    /// The bytes that can wait to be received, while the group is joined.
    capacity: Option<u64>,
    beacon_at: Option<Time>,
    backoff: Backoff,
    rejoined_at: Option<Time>,
}

impl Group {
    fn new() -> Self {
        Self {
            paths: BTreeMap::new(),
            hosts: BTreeMap::new(),
            membership: None,
            capacity: None,
            beacon_at: None,
            backoff: Backoff::new(Duration::from_millis(1), SLOWEST_BEACON),
            rejoined_at: None,
        }
    }

    fn beacon_by(&mut self, time: Time) {
        if self.capacity.is_some() {
            self.beacon_at = Some(self.beacon_at.map_or(time, |at| at.min(time)));
        }
    }

    fn call_roll(&mut self, now: Time) {
        self.backoff.reset();
        self.beacon_by(now);
    }

    fn rejoin(&mut self, group: Ipv4Addr, now: Time) -> Option<Notice> {
        let rested = self.rejoined_at.is_none_or(|at| now - at >= HOLD_DOWN);
        (rested && self.capacity.is_some()).then(|| {
            self.rejoined_at = Some(now);
            Notice::Order(Order::Rejoin { group })
        })
    }
}

pub struct Groups {
    pub notices: VecDeque<Notice>,
    groups: BTreeMap<Ipv4Addr, Group>,
    /// No beacon is due before this. Whatever may bring one forward sets it to the present.
    deadline: Time,
}

impl Groups {
    pub fn new() -> Self {
        Self { notices: VecDeque::new(), groups: BTreeMap::new(), deadline: Time::NEVER }
    }

    /// The peer's capacity, if it is known to hear the group.
    pub fn hears(&self, node: NodeId, group: Ipv4Addr) -> Option<u64> {
        match self.groups.get(&group)?.paths.get(&node)?.state {
            Hearing::Proven { capacity, .. } => Some(capacity),
            _ => None,
        }
    }

    /// The stream would reach the peer by multicast.
    pub fn want(&mut self, node: NodeId, address: Ipv4Addr, stream: StreamId, now: Time) {
        let group = self.groups.entry(address).or_insert_with(Group::new);
        let new = || Path { streams: BTreeSet::new(), state: Hearing::Unlinked, reported: None };
        let path = group.paths.entry(node).or_insert_with(new);
        path.streams.insert(stream);
        if matches!(path.state, Hearing::Unlinked) {
            path.state = Hearing::unproven(now);
            group.call_roll(now);
            self.deadline = now;
            self.tell(node, address, PathState::Wanted);
            self.update_membership(address);
        }
    }

    pub fn unwant(&mut self, node: NodeId, address: Ipv4Addr, stream: StreamId) {
        let Some(Group { paths, .. }) = self.groups.get_mut(&address) else { return };
        let Some(path) = paths.get_mut(&node) else { return };
        path.streams.remove(&stream);
        if path.streams.is_empty() {
            paths.remove(&node);
            self.tell(node, address, PathState::Unwanted);
            self.update_membership(address);
        }
    }

    fn tell(&mut self, node: NodeId, group: Ipv4Addr, state: PathState) {
        self.notices.push_back(Notice::Send(node, Control::Path { group, state }));
    }

    fn update_membership(&mut self, address: Ipv4Addr) {
        let Some(group) = self.groups.get_mut(&address) else { return };
        let membership = match (group.hosts.is_empty(), group.paths.is_empty()) {
            (false, _) => Some(Membership::Full),
            (true, false) => Some(Membership::SendOnly),
            (true, true) => None,
        };
        if std::mem::replace(&mut group.membership, membership) != membership {
            self.notices.push_back(Notice::Join(address, membership));
        }
        if membership.is_none() {
            self.groups.remove(&address);
        }
    }

    /// A publisher's node says what it wants of this one.
    pub fn asked(&mut self, host: NodeId, address: Ipv4Addr, state: PathState, now: Time) {
        let others = self.groups.iter().filter(|(at, it)| **at != address && !it.hosts.is_empty());
        let alike = others.filter(|(at, _)| is_group_of_one(**at) == is_group_of_one(address));
        let has_room = alike.count() < MAX_GROUPS.into();
        let group = self.groups.entry(address).or_insert_with(Group::new);
        match state {
            PathState::Unwanted => drop(group.hosts.remove(&host)),
            _ if !has_room => {}
            PathState::Wanted => drop(group.hosts.insert(host, true)),
            PathState::Silent => {
                group.hosts.insert(host, true);
                self.notices.extend(group.rejoin(address, now));
            }
        }
        self.update_membership(address);
    }

    pub fn beacon(&mut self, host: NodeId, address: Ipv4Addr) {
        if let Some(Group { hosts, capacity: Some(capacity), .. }) = self.groups.get(&address)
            && hosts.contains_key(&host)
        {
            let heard = Control::Heard { group: address, capacity: *capacity };
            self.notices.push_back(Notice::Send(host, heard));
        }
    }

    pub fn heard(&mut self, node: NodeId, address: Ipv4Addr, capacity: u64, now: Time) {
        let Some(group) = self.groups.get_mut(&address).filter(|it| it.capacity.is_some()) else {
            return;
        };
        let Some(path) = group.paths.get_mut(&node) else { return };
        match path.state {
            Hearing::Unproven { not_before, .. } if now < not_before => {
                group.beacon_by(not_before);
                self.deadline = now;
            }
            _ => {
                path.set(Hearing::Proven { capacity, doubt: None }, &mut self.notices);
                self.notices.extend(path.report(node, address, Route::through(address)));
            }
        }
    }

    /// The peer has missed some datagrams, and may be missing all.
    pub fn doubt(&mut self, node: NodeId, address: Ipv4Addr, now: Time) {
        let Some(group) = self.groups.get_mut(&address) else { return };
        if let Some(Path { state: Hearing::Proven { doubt, .. }, .. }) = group.paths.get_mut(&node)
        {
            doubt.get_or_insert(Doubt { beacons: 0, last_beacon: now });
            group.beacon_by(now + DOUBT_INTERVAL);
            self.deadline = now;
        }
    }

    /// The peer answered a ping of that time.
    pub fn alive(&mut self, node: NodeId, pinged: Time, now: Time) {
        for (&address, group) in &mut self.groups {
            let Some(path) = group.paths.get_mut(&node) else { continue };
            let not_before = match path.state {
                Hearing::Proven { doubt: Some(Doubt { beacons, last_beacon }), .. }
                    if beacons >= DOUBT_BEACONS && last_beacon <= pinged =>
                {
                    now + HOLD_DOWN
                }
                Hearing::Unproven { not_before, complain_at }
                    if complain_at <= pinged && group.capacity.is_some() =>
                {
                    not_before
                }
                _ => continue,
            };
            let complain_at = now + LATER_COMPLAINTS;
            path.set(Hearing::Unproven { not_before, complain_at }, &mut self.notices);
            self.notices.extend(path.report(node, address, Route::Link));
            let silent = Control::Path { group: address, state: PathState::Silent };
            self.notices.extend([Notice::Send(node, silent), Notice::Order(Order::Remeasure)]);
            // If nobody hears this node, the fault may be its own.
            if !group.paths.values().any(|path| matches!(path.state, Hearing::Proven { .. })) {
                self.notices.extend(group.rejoin(address, now));
            }
        }
    }

    /// `None` while the group is not joined.
    pub fn set_capacity(&mut self, address: Ipv4Addr, capacity: Option<u64>, now: Time) {
        let Some(group) = self.groups.get_mut(&address) else { return };
        (group.capacity, group.beacon_at) = (capacity, None);
        group.call_roll(now);
        self.deadline = now;
        for path in group.paths.values_mut() {
            match &mut path.state {
                Hearing::Unlinked => {}
                Hearing::Proven { .. } => path.set(Hearing::unproven(now), &mut self.notices),
                Hearing::Unproven { complain_at, .. } => {
                    *complain_at = (now + FIRST_COMPLAINT).max(*complain_at);
                }
            }
        }
    }

    pub fn link_down(&mut self, node: NodeId) {
        for group in self.groups.values_mut() {
            group.hosts.entry(node).and_modify(|confirmed| *confirmed = false);
            group
                .paths
                .entry(node)
                .and_modify(|path| path.set(Hearing::Unlinked, &mut self.notices));
        }
    }

    pub fn link_up(&mut self, node: NodeId, now: Time) {
        for (&address, group) in &mut self.groups {
            let Some(path) = group.paths.get_mut(&node) else { continue };
            path.set(Hearing::unproven(now), &mut self.notices);
            group.call_roll(now);
            self.deadline = now;
            let wanted = Control::Path { group: address, state: PathState::Wanted };
            self.notices.push_back(Notice::Send(node, wanted));
        }
    }

    /// Stops listening where the node has not asked again since its link broke.
    pub fn sweep(&mut self, host: NodeId, now: Time) {
        let stale = self.groups.iter().filter(|(_, group)| group.hosts.get(&host) == Some(&false));
        for address in stale.map(|(address, _)| *address).collect::<Vec<_>>() {
            self.asked(host, address, PathState::Unwanted, now);
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    /// Has `send` put a beacon on each group that is due one. It returns false for want of room.
    pub fn transmit(
        &mut self,
        now: Time,
        random: &mut fastrand::Rng,
        mut send: impl FnMut(Ipv4Addr) -> bool,
    ) {
        for (&address, group) in &mut self.groups {
            if group.beacon_at.take_if(|at| *at <= now).is_none() {
                continue;
            }
            let has = |test: fn(&Path) -> bool| group.paths.values().any(test);
            let unproven = has(|path| matches!(path.state, Hearing::Unproven { .. }));
            let doubted = has(|path| matches!(path.state, Hearing::Proven { doubt: Some(_), .. }));
            if !unproven && !doubted {
                continue;
            } else if !send(address) {
                group.beacon_by(now + Duration::from_millis(1));
                continue;
            }
            for (&node, path) in &mut group.paths {
                if let Hearing::Proven { doubt: Some(doubt), .. } = &mut path.state
                    && doubt.beacons < DOUBT_BEACONS
                {
                    *doubt = Doubt { beacons: doubt.beacons + 1, last_beacon: now };
                    self.notices
                        .extend((doubt.beacons == DOUBT_BEACONS).then_some(Notice::Ping(node)));
                }
            }
            let wait = if doubted { DOUBT_INTERVAL } else { group.backoff.wait(random) };
            group.beacon_by(now + wait);
        }
        self.deadline =
            self.groups.values().filter_map(|it| it.beacon_at).fold(Time::NEVER, Ord::min);
    }
}
