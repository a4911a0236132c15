//! One broker's whole protocol state.
//!
//! The caller sets the time, hands in what has happened, calls [`Node::check_timers`] and
//! [`Node::transmit`], and carries out what [`Node::take_output`] gives.
//! A node is a peer of itself, over a link that is a queue.

mod answer;
mod matching;
mod publish;
mod reading;
mod receive;
mod router;
mod schedule;
mod sharing;
mod sides;
mod subscribe;
mod survey;
mod transmit;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

pub use answer::{Asked, ROWS_PER_PAGE};
use publish::Stream;
use reading::{AwaitedHistory, Bookmarks};
use schedule::Schedule;
use sharing::Sharing;
use sides::Sides;
use survey::Survey;
pub use survey::Surveyed;

use crate::bucket::Bucket;
use crate::control::{Content, Control};
use crate::directory::Directory;
use crate::frame::{DATAGRAM_HEADER, Data, DatagramHeader, cluster_hash};
use crate::groups::{self, Groups};
use crate::handshake::Greeting;
use crate::incoming::{Budget, Incoming};
use crate::interner::Interner;
use crate::mesh::{self, Mesh, USUAL_QUEUE};
use crate::unicast::{group_of_one, is_group_of_one};
use crate::{
    Backoff, Event, Fault, LinkId, Membership, Memory, NodeId, Order, Output, Refusal, Settings,
    Source, Stats, StreamId, Subscribers, SubscriptionId, Table, Time, TypeTag,
};

/// Running nodes get this long to answer a new one's announcement, and longer if some are slow.
const DISCOVERY_TIME: Duration = Duration::from_millis(250);
const LONGEST_DISCOVERY: Duration = Duration::from_secs(3);
const DISCOVERY_SILENCE: Duration = Duration::from_secs(8);

pub(crate) enum ToSelf<B> {
    Control(Control),
    Data(Data, Option<B>),
}

/// A question on a link that may have overtaken datagrams, and is answered after them.
enum Question {
    Ping { node: NodeId, stamp: u64 },
    Probe { source: Source, sent: u64 },
}

pub struct Node<M: Memory, S: Subscribers<M::Bytes>> {
    pub subscribers: S,
    settings: Settings,
    memory: M,
    now: Time,
    started: Time,
    random: fastrand::Rng,
    header: DatagramHeader,
    stats: Stats,
    outputs: VecDeque<Output>,
    scratch: Vec<u8>,

    mesh: Mesh,
    groups: Groups,
    directory: Directory,
    tags: Interner<TypeTag>,
    to_self: VecDeque<ToSelf<M::Bytes>>,
    questions: Vec<Question>,
    turns_questions_waited: u32,
    /// Never, while the discovery group is not joined.
    announce_at: Time,
    announcements: Backoff,
    /// When another node was last heard on the discovery group, or that was joined.
    discovery_heard: Time,
    discovered_at: Time,
    /// Before this, a node with another key is no news.
    other_key_quiet_until: Time,
    alarm_at: Time,
    /// No later than `discovered_at`, `alarm_at` and the watches, so that a turn checks only this.
    rare_timer: Time,
    surveys: BTreeMap<u64, Survey>,
    to_sound: BTreeSet<NodeId>,

    outgoing: Table<StreamId, Box<Stream<M::Bytes>>>,
    sides: Sides,
    /// What each evicted node was waited for with, until it says which subscribers it still has.
    absentees: BTreeMap<NodeId, Vec<(StreamId, SubscriptionId)>>,
    schedule: Schedule,
    sharing: Sharing,
    repair_limit: Option<Bucket>,

    incoming: Table<Source, Incoming<M, S>>,
    /// The keys of `incoming`, by node.
    sources: BTreeSet<Source>,
    bookmarks: Bookmarks,
    /// What each subscription reads.
    readings: BTreeSet<(SubscriptionId, Source)>,
    histories: BTreeMap<(Source, SubscriptionId), AwaitedHistory>,
    watches: BinaryHeap<Reverse<(Time, Source)>>,
    /// Incoming streams with a status or a hole to report.
    news: Vec<Source>,
    budget: Budget,
}

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    pub fn new(settings: Settings, memory: M, subscribers: S, now: Time) -> Self {
        let discovery =
            Order::Join { group: settings.discovery_group, membership: Some(Membership::Full) };
        Self {
            subscribers,
            memory,
            now,
            started: now,
            random: fastrand::Rng::with_seed(!settings.node.0),
            header: DatagramHeader::new(cluster_hash(&settings.cluster), settings.node),
            stats: Stats::default(),
            outputs: [Output::Order(discovery)].into(),
            scratch: Vec::new(),
            mesh: Mesh::new(&settings, now),
            groups: Groups::new(),
            directory: Directory::default(),
            tags: Interner::default(),
            to_self: VecDeque::new(),
            questions: Vec::new(),
            turns_questions_waited: 0,
            announce_at: Time::NEVER,
            announcements: Backoff::new(Duration::from_millis(10), Duration::from_secs(1)),
            discovery_heard: now,
            discovered_at: now + DISCOVERY_TIME,
            other_key_quiet_until: now,
            alarm_at: Time::NEVER,
            rare_timer: now + DISCOVERY_TIME,
            surveys: BTreeMap::new(),
            to_sound: BTreeSet::new(),
            outgoing: Table::default(),
            sides: Sides::default(),
            absentees: BTreeMap::new(),
            repair_limit: settings.repair_rate.map(|rate| Bucket::new(rate, now)),
            histories: BTreeMap::new(),
            watches: BinaryHeap::new(),
            schedule: Schedule::default(),
            sharing: Sharing::new(),
            incoming: Table::default(),
            sources: BTreeSet::new(),
            bookmarks: Bookmarks::default(),
            readings: BTreeSet::new(),
            news: Vec::new(),
            budget: Budget::new(settings.receive_budget, settings.receive_window),
            settings,
        }
    }

    #[inline]
    pub fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    /// `Output::Alarm` follows at this time, unless another is set first.
    pub fn set_alarm(&mut self, time: Time) {
        (self.alarm_at, self.rare_timer) = (time, self.rare_timer.min(time));
    }

    #[inline]
    pub fn has_output(&self) -> bool {
        !self.outputs.is_empty()
    }

    #[inline]
    pub fn take_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn stats(&self) -> Stats {
        self.stats
    }

    pub fn uptime(&self) -> Duration {
        self.now - self.started
    }

    /// What each datagram starts with.
    pub fn datagram_header(&self) -> [u8; DATAGRAM_HEADER] {
        zerocopy::transmute!(self.header)
    }

    /// `None` while the node has no listener.
    pub fn set_address(&mut self, address: Option<SocketAddr>) {
        self.mesh.set_address(address, self.now);
        self.announcements.reset();
        if self.announce_at != Time::NEVER {
            self.announce_at = self.now;
        }
        self.act_on_notices();
    }

    /// With the bytes that can wait to be received; or `None`, when the group is no longer joined.
    pub fn set_joined(&mut self, group: Ipv4Addr, capacity: Option<usize>) {
        if group == self.settings.discovery_group {
            self.announcements.reset();
            self.announce_at = capacity.map_or(Time::NEVER, |_| self.now);
            self.discovery_heard = self.now;
        }
        self.groups.set_capacity(group, capacity.map(|bytes| bytes as u64), self.now);
        self.act_on_notices();
    }

    /// Answers a connection request. Either way, the bytes are the answer's private data.
    pub fn admit(&mut self, private_data: &[u8]) -> Result<(LinkId, Vec<u8>), Vec<u8>> {
        self.mesh.admit(private_data, self.now)
    }

    pub fn set_seeds(&mut self, addresses: &[SocketAddr]) {
        self.mesh.set_seeds(addresses, self.now);
    }

    pub fn link_established(&mut self, link: LinkId, private_data: &[u8]) {
        self.mesh.established(link, private_data, self.now);
        self.act_on_notices();
    }

    pub fn link_rejected(&mut self, link: LinkId, private_data: &[u8]) {
        self.mesh.refused(link, Greeting::refusal_in(private_data), self.now);
        self.act_on_notices();
    }

    pub fn link_failed(&mut self, link: LinkId, cause: Fault) {
        match cause {
            Fault::KeyRefused => self.mesh.refused(link, Some(Refusal::Key), self.now),
            _ => self.mesh.fail(link, cause, self.now),
        }
        self.act_on_notices();
    }

    /// Says goodbye. Publishers that have not finished are lost to their subscribers.
    pub fn leave(&mut self) {
        self.give_up_on_history();
        for (subscription, source) in self.readings.clone() {
            // Its own publishers have yet to say whom they did not reach.
            let is_live = |it: &mut Incoming<M, S>| matches!(it.content, Content::Live { .. });
            if source.node != self.settings.node || !self.incoming.find(source).is_some_and(is_live)
            {
                self.stop_reading(subscription, source);
            }
        }
        self.mesh.leave();
        self.act_on_notices();
    }

    /// Whether every peer has taken the goodbye.
    pub fn is_gone(&self) -> bool {
        self.mesh.is_gone()
    }

    fn send(&mut self, node: NodeId, control: Control) {
        if node == self.settings.node {
            self.to_self.push_back(ToSelf::Control(control));
        } else {
            self.mesh.send(node, control);
        }
    }

    #[inline]
    fn has_notices(&self) -> bool {
        self.groups.notices.len() | self.mesh.notices.len() != 0
    }

    #[inline]
    fn act_on_notices(&mut self) {
        if self.has_notices() {
            self.act_on_each_notice();
        }
    }

    #[inline(never)]
    fn act_on_each_notice(&mut self) {
        loop {
            // Groups first, so that a new link says which are wanted before all else.
            if let Some(notice) = self.groups.notices.pop_front() {
                self.act_on_groups(notice);
            } else if let Some(notice) = self.mesh.notices.pop_front() {
                self.act_on_mesh(notice);
            } else {
                return;
            }
        }
    }

    fn act_on_mesh(&mut self, notice: mesh::Notice) {
        match notice {
            mesh::Notice::Order(order) => self.outputs.push_back(Output::Order(order)),
            mesh::Notice::Event(event) => self.outputs.push_back(event.into()),
            mesh::Notice::LinkUp(node) => {
                self.groups.link_up(node, self.now);
                self.name_subscriptions(node);
            }
            mesh::Notice::Named(link, name) => self.outputs.push_back(Output::Named { link, name }),
            mesh::Notice::LinkDown(node) => {
                self.groups.link_down(node);
                self.suspend_subscribers(node);
                self.suspend_publishers(node);
            }
            mesh::Notice::Evicted(node, name) => {
                self.abandon_subscribers(node, &name);
                self.lose_publishers(node);
                self.groups.sweep(node, self.now);
            }
            mesh::Notice::Forgotten(node) => {
                self.sweep_subscribers(node);
                self.sweep_publishers(node);
            }
            mesh::Notice::Heartbeat => {
                self.reclaim_credit();
                self.end_surveys();
                self.outputs.shrink_to(USUAL_QUEUE);
                self.to_self.shrink_to(USUAL_QUEUE);
                self.news.shrink_to(USUAL_QUEUE);
                self.schedule.shrink();
                self.rejoin_discovery_if_silent();
                self.outputs.push_back(Output::Tick);
            }
        }
    }

    fn act_on_groups(&mut self, notice: groups::Notice) {
        match notice {
            groups::Notice::Order(order) => self.outputs.push_back(Output::Order(order)),
            groups::Notice::Join(group, membership) => {
                let membership = membership.and_then(|it| self.locate(group, it));
                self.outputs.push_back(Output::Order(Order::Join { group, membership }));
            }
            groups::Notice::Send(node, control) => self.mesh.send(node, control),
            groups::Notice::Ping(node) => self.mesh.ping(node, self.now),
            groups::Notice::Reroute(stream) => self.reroute(stream),
            groups::Notice::RouteChanged(node, group, route) => {
                let node = self.mesh.name_of(node).clone();
                self.outputs.push_back(Event::RouteChanged { node, group, route }.into());
            }
        }
    }

    /// Finds the node behind a group of one.
    fn locate(&self, group: Ipv4Addr, membership: Membership) -> Option<Membership> {
        let is_meant = |node: &SocketAddr| group_of_one(*node) == group;
        match membership {
            _ if !is_group_of_one(group) => Some(membership),
            Membership::Full => self.mesh.address().filter(is_meant).map(Membership::ListenAt),
            _ => self.mesh.addresses().find(is_meant).map(Membership::SendTo),
        }
    }

    /// A switch may forget a membership, and two nodes that it has forgotten would never meet.
    fn rejoin_discovery_if_silent(&mut self) {
        if self.announce_at != Time::NEVER && self.now - self.discovery_heard > DISCOVERY_SILENCE {
            let group = self.settings.discovery_group;
            self.outputs.push_back(Output::Order(Order::Rejoin { group }));
        }
    }

    fn check_discovery(&mut self) {
        // An observer that has met nobody would say that there is nobody, when they are only slow.
        let is_in_the_dark = self.settings.is_observer && self.mesh.members().next().is_none();
        if (self.mesh.is_settled() && !is_in_the_dark)
            || self.now - self.started >= LONGEST_DISCOVERY
        {
            self.discovered_at = Time::NEVER;
            self.outputs.push_back(Output::Discovered);
        } else {
            self.discovered_at = self.now + DISCOVERY_TIME / 10;
        }
    }
}
