//! A node's publishers.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::Node;
use super::schedule::Standing;
use super::sides::Side;
use crate::control::{Control, Status};
use crate::outgoing::{Extras, Member, Notice, Outgoing};
use crate::record::{self, END, Header};
use crate::unicast::{group_of_one, is_group_of_one};
use crate::{
    Audience, Event, Memory, Name, NodeId, Output, Position, Roll, Route, Routing, StreamId,
    Subscribers, Terms, Topic, TypeTag,
};

pub struct Stream<B> {
    pub outgoing: Outgoing<B>,
    pub standing: Standing,
    pub side: Option<Box<Side<B>>>,
    /// The peers that it would reach through its group.
    paths: BTreeSet<NodeId>,
}

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    pub fn add_publisher(&mut self, stream: StreamId, topic: Topic, tag: TypeTag, terms: Terms) {
        let (max_history, now) = (self.settings.max_history, self.now);
        let tag = self.tags.share(tag.into());
        let outgoing = &mut self.add_stream(stream, topic.clone(), tag).outgoing;
        if terms != Terms::default() {
            outgoing.extras = Some(Extras::for_terms(terms, max_history, now));
        }
        self.directory.add_publisher(&topic, stream);
        for (node, subscription) in self.directory.subscribers(&topic) {
            self.offer(stream, node, subscription);
        }
        self.report_audience(stream);
    }

    pub(super) fn add_stream(
        &mut self,
        id: StreamId,
        topic: Topic,
        tag: Arc<TypeTag>,
    ) -> &mut Stream<M::Bytes> {
        let group = self.settings.group_of(&topic);
        let outgoing = Outgoing::new(topic, tag, group, self.settings.send_buffer);
        let stream =
            Stream { outgoing, standing: Standing::new(), side: None, paths: BTreeSet::new() };
        self.outgoing.entry(id).or_insert_with(|| stream.into())
    }

    /// Whether anything has yet to be sent.
    pub fn has_streams(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// `records` holds `count` whole messages.
    pub fn append(&mut self, stream: StreamId, records: M::Bytes, count: u64) {
        if let Some(outgoing) = self.wake(stream).filter(|outgoing| !outgoing.closing) {
            let size = records.len();
            outgoing.log.append(records, count);
            self.stats.count_published(size, count);
        }
    }

    /// Has all that is published acknowledged without delay.
    pub fn flush(&mut self, stream: StreamId) {
        if let Some(outgoing) = self.wake(stream) {
            outgoing.flush();
        }
    }

    /// Has the audience say when it has consumed all before the sequence `until`.
    pub fn await_consumption(&mut self, stream: StreamId, until: u64) {
        self.report_audience(stream);
        let Some(outgoing) = self.wake(stream).filter(|_| until > 0) else { return };
        outgoing.extras().awaited = outgoing.extras().awaited.max(until);
        let nodes: Vec<_> = outgoing.members.iter().map(|member| member.node).collect();
        nodes.into_iter().for_each(|node| self.ask_if_awaited(stream, node));
    }

    pub(super) fn ask_if_awaited(&mut self, stream: StreamId, node: NodeId) {
        let Some(Stream { outgoing, .. }) = self.stream(stream) else { return };
        let until = outgoing.extras.as_ref().map_or(0, |it| it.awaited);
        if outgoing.member(node).is_some_and(|it| it.untaken() < until) {
            self.send(node, Control::AskTaken { stream, until });
        }
    }

    pub(super) fn taken(&mut self, node: NodeId, id: StreamId, taken: u64) {
        let Some(Stream { outgoing, side, .. }) = self.stream(id) else { return };
        let Some(member) = outgoing.member(node) else { return };
        match side.as_ref().map(|side| side.of) {
            Some(main) => self.share_taken(main, id, taken),
            None => {
                member.taken = member.taken.max(taken);
                self.report_audience(id);
            }
        }
    }

    /// Ends the stream. `Finished` follows once every matched node has all of it.
    pub fn close(&mut self, stream: StreamId) {
        // With no memory for the last record, `Withdraw` tells subscribers where it ended.
        let place = record::START..record::START + record::size(0);
        let last = self.memory.allocate(record::START + record::OVERHEAD);
        let Some(outgoing) = self.wake(stream).filter(|it| !it.closing) else { return };
        if let Some(mut buffer) = last {
            Header { len: 0, kind: END }.enclose(&mut buffer[place.start..]);
            outgoing.log.append(M::freeze(buffer, place), 0);
        }
        outgoing.closing = true;
        outgoing.flush();
    }

    /// `AudienceChanged` follows.
    pub fn report_audience(&mut self, stream: StreamId) {
        let publisher = self.outgoing.get(&stream).filter(|it| it.side.is_none());
        let roll = publisher.map(|it| self.roll(&it.outgoing));
        self.outputs.extend(roll.map(|roll| Output::AudienceChanged { stream, roll }));
    }

    pub(super) fn roll(&self, outgoing: &Outgoing<M::Bytes>) -> Roll {
        let counted = |member: &Member, only_confirmed: bool| {
            member
                .matches
                .iter()
                .filter(|it| !it.is_tap && (it.confirmed || !only_confirmed))
                .count()
        };
        let members = outgoing.members.iter().filter(|it| !it.is_tap()).map(|member| Audience {
            node: self.mesh.name_of(member.node).clone(),
            subscribers: counted(member, true),
            queue: None,
            route: member.in_group().map_or(Route::Link, |_| Route::through(outgoing.group)),
            behind: outgoing.log.end().offset - member.received,
            skips: member.lossless().next().is_none(),
            is_overtaken: member.overtaken_until.is_some(),
            taken: member.untaken(),
        });
        let queues = outgoing.extras.as_ref().map_or(&[][..], |it| &it.queues);
        let workers = queues.iter().flat_map(|queue| {
            queue.workers.iter().map(|worker| Audience {
                node: self.mesh.name_of(worker.node).clone(),
                subscribers: worker.is_confirmed.into(),
                queue: Some(queue.name.clone()),
                route: Route::Link,
                behind: worker.bytes_waiting,
                skips: false,
                is_overtaken: queue.is_overtaken,
                taken: queue.first_owed(worker).sequence,
            })
        });
        let recipients = outgoing.members.iter().map(|it| counted(it, false)).sum::<usize>();
        let mut audience = Vec::with_capacity(outgoing.members.len());
        audience.extend(members.chain(workers));
        Roll { audience, recipients: recipients + queues.len() }
    }

    /// Lets the caller move what the stream holds to other memory.
    pub fn relocate(&mut self, stream: StreamId, mut relocate: impl FnMut(&mut M, &mut M::Bytes)) {
        if let Some(stream) = self.outgoing.find(stream) {
            stream
                .outgoing
                .log
                .segments_mut()
                .for_each(|records| relocate(&mut self.memory, records));
        }
    }

    #[inline]
    pub(super) fn stream(&mut self, id: StreamId) -> Option<&mut Stream<M::Bytes>> {
        self.outgoing.find(id).map(|stream| &mut **stream)
    }

    /// Gives the stream a turn at sending.
    #[inline]
    pub(super) fn wake(&mut self, id: StreamId) -> Option<&mut Outgoing<M::Bytes>> {
        let stream = self.outgoing.find(id)?;
        self.schedule.wake(id, &mut stream.standing);
        Some(&mut stream.outgoing)
    }

    #[inline]
    pub(super) fn status(&mut self, node: NodeId, status: &Status) {
        let (stream, round_trip) = (status.stream, self.mesh.round_trip(node));
        if self.wake(stream).is_some_and(|outgoing| outgoing.status(node, status, round_trip)) {
            self.report_skipped(node, status);
        }
    }

    #[cold]
    fn report_skipped(&mut self, node: NodeId, &Status { stream, skipped, .. }: &Status) {
        let Some(Stream { outgoing, side, .. }) = self.stream(stream) else { return };
        if outgoing.member(node).is_some_and(|it| it.lossless().next().is_some())
            && !outgoing.is_replay
        {
            let (stream, from) = side.as_ref().map_or((stream, skipped - 1), |side| (side.of, 0));
            self.report_gap(stream, node, from);
        }
    }

    /// The publisher's next flush is to name the node, which lacks a message from this offset on.
    pub(super) fn report_gap(&mut self, stream: StreamId, node: NodeId, received: u64) {
        let name = self.mesh.name_of(node).clone();
        self.write_off(stream, node, name, Position { offset: received, sequence: 0 });
    }

    /// The node will never have the message at this position.
    pub(super) fn write_off(&mut self, stream: StreamId, node: NodeId, name: Name, at: Position) {
        let (received, taken) = (at.offset, at.sequence);
        self.outputs.push_back(Output::Abandoned { stream, node, name, received, taken });
        self.outputs.push_back(Output::WrittenOff { stream, node });
    }

    pub(super) fn repair(&mut self, node: NodeId, stream: StreamId, hole: Range<u64>) {
        let Some(outgoing) = self.wake(stream) else { return };
        if outgoing.repair(node, hole) {
            let group = outgoing.group;
            self.groups.doubt(node, group, self.now);
        }
    }

    #[inline(never)]
    pub(super) fn act_on_stream(&mut self, stream: StreamId) {
        let Some(Stream { outgoing, .. }) = self.stream(stream) else { return };
        let (topic, notices) =
            (outgoing.topic.clone(), std::mem::take(&mut outgoing.extras().notices));
        // A node may have several members of queue groups.
        for notice in BTreeSet::from_iter(notices) {
            match notice {
                Notice::Lapsed(node) => self.send(node, Control::Lapsed { stream }),
                Notice::Missed(node, from) => self.report_gap(stream, node, from),
                Notice::CaughtUp => self.reroute(stream),
                Notice::Overtaken(node) => {
                    let (node, topic) = (self.mesh.name_of(node).clone(), topic.clone());
                    self.outputs.push_back(Event::Overtaken { node, topic }.into());
                    self.reroute(stream);
                }
            }
        }
    }

    /// Decides, after a change of members, whether the stream is worth sending through a group.
    pub(super) fn regroup(&mut self, id: StreamId) {
        let Some(stream) = self.outgoing.find(id) else { return };
        let Stream { outgoing, paths, side, .. } = &mut **stream;
        let routing = if side.is_some() { Routing::Link } else { self.settings.routing };
        let remote = outgoing.members.iter().filter(|member| member.node != self.settings.node);
        let skips = |member: &Member| member.lossless().next().is_none();
        let lossless = remote.clone().filter(|it| !skips(it)).count();
        let skipping = remote.clone().filter(|it| !it.is_tap()).count() - lossless;
        // Those that skip never change the route of one that does not.
        let is_one = routing == Routing::Unicast && matches!((lossless, skipping), (1, _) | (0, 1));
        let is_worth_it = |member: &&Member| match routing {
            _ if is_one => !member.is_tap() && (lossless == 0 || !skips(member)),
            Routing::Auto | Routing::Unicast => lossless >= 2 || (skipping >= 2 && skips(member)),
            Routing::Multicast => true,
            Routing::Link => false,
        };
        let wanted: BTreeSet<_> = remote.filter(is_worth_it).map(|member| member.node).collect();
        let one = wanted.first().filter(|_| is_one).and_then(|&node| self.mesh.address_of(node));
        let group = match one {
            Some(address) => group_of_one(address),
            None if is_group_of_one(outgoing.group) => self.settings.group_of(&outgoing.topic),
            None => outgoing.group,
        };
        if group != outgoing.group {
            std::mem::take(paths)
                .into_iter()
                .for_each(|node| self.groups.unwant(node, outgoing.group, id));
            outgoing.group = group;
        }
        wanted.difference(paths).for_each(|&node| self.groups.want(node, group, id, self.now));
        paths.difference(&wanted).for_each(|&node| self.groups.unwant(node, group, id));
        *paths = wanted;
        self.reroute(id);
    }

    pub(super) fn reroute(&mut self, id: StreamId) {
        let Some(stream) = self.outgoing.find(id) else { return };
        let Stream { outgoing, paths, standing, .. } = &mut **stream;
        let group = outgoing.group;
        outgoing.route(|node| {
            let capacity = self.groups.hears(node, group).filter(|_| paths.contains(&node))?;
            Some((capacity, self.mesh.round_trip(node)))
        });
        self.schedule.wake(id, standing);
        self.report_audience(id);
    }

    pub(super) fn finish(&mut self, stream: StreamId) {
        self.end_shares(stream, true);
        let Some(Stream { outgoing, paths, side, .. }) =
            self.outgoing.swap_remove(&stream).map(|it| *it)
        else {
            return;
        };
        self.directory.remove_publisher(&outgoing.topic, stream);
        paths.into_iter().for_each(|node| self.groups.unwant(node, outgoing.group, stream));
        let end = side.is_none().then(|| outgoing.log.end());
        outgoing
            .members
            .iter()
            .for_each(|member| self.send(member.node, Control::Withdraw { stream, end }));
        match side {
            Some(side) => self.forget_side(stream, *side),
            None => self.outputs.push_back(Output::Finished { stream }),
        }
    }
}
