//! A node's publishers, and the matching of subscribers to them.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Node;
use super::schedule::Standing;
use crate::control::{Control, Status, Uptake};
use crate::directory::Interest;
use crate::outgoing::{Outgoing, Resumption};
use crate::record::{self, END, Header};
use crate::{
    Audience, Event, Memory, Mismatch, Name, NodeId, Output, Route, Routing, StreamId, Subscribers,
    SubscriptionId, Topic, TypeTag,
};

pub struct Stream<B> {
    pub outgoing: Outgoing<B>,
    pub standing: Standing,
    /// The peers that it would reach by multicast.
    paths: BTreeSet<NodeId>,
}

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    pub fn add_publisher(&mut self, stream: StreamId, topic: Topic, tag: TypeTag) {
        let group = self.settings.group_of(&topic);
        let outgoing = Outgoing::new(topic.clone(), tag, group, self.settings.send_buffer);
        let (standing, paths) = (Standing::new(), BTreeSet::new());
        self.outgoing.insert(stream, Stream { outgoing, standing, paths });
        self.directory.add_publisher(&topic, stream);
        for (node, subscription) in self.directory.subscribers(&topic) {
            self.offer(stream, node, subscription);
        }
    }

    /// `records` holds `count` whole messages.
    pub fn append(&mut self, stream: StreamId, records: M::Bytes, count: u64) {
        if let Some(outgoing) = self.wake(stream).filter(|outgoing| !outgoing.closing) {
            outgoing.log.append(records, count);
        }
    }

    /// Has all that is published acknowledged without delay.
    pub fn flush(&mut self, stream: StreamId) {
        if let Some(outgoing) = self.wake(stream) {
            outgoing.flush();
        }
    }

    /// Ends the stream. `Finished` follows once every matched node has all of it.
    pub fn close(&mut self, stream: StreamId) {
        // With no memory for the last record, subscribers are told that the publisher was lost.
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

    pub fn audience(&self, stream: StreamId) -> Vec<Audience> {
        let Some(Stream { outgoing, .. }) = self.outgoing.get(&stream) else { return Vec::new() };
        let audience = outgoing.members.iter().map(|member| Audience {
            node: self.mesh.name_of(member.node).clone(),
            subscribers: member.confirmed(),
            route: if member.on_multicast().is_some() { Route::Multicast } else { Route::Link },
            behind: outgoing.log.end().offset - member.received,
        });
        audience.collect()
    }

    /// Lets the caller move what the stream holds to other memory.
    pub fn relocate(&mut self, stream: StreamId, mut relocate: impl FnMut(&mut M, &mut M::Bytes)) {
        if let Some(Stream { outgoing, .. }) = self.outgoing.find(stream) {
            outgoing.log.segments_mut().for_each(|records| relocate(&mut self.memory, records));
        }
    }

    /// Gives the stream a turn at sending.
    #[inline]
    fn wake(&mut self, id: StreamId) -> Option<&mut Outgoing<M::Bytes>> {
        let stream = self.outgoing.find(id)?;
        self.schedule.wake(id, &mut stream.standing);
        Some(&mut stream.outgoing)
    }

    /// False if the node has too many.
    pub(super) fn add_subscriber(
        &mut self,
        node: NodeId,
        id: SubscriptionId,
        interest: Interest,
    ) -> bool {
        let streams = self.directory.publishers(&interest.topic);
        let added = self.directory.subscribe(node, id, interest);
        streams.into_iter().for_each(|stream| self.offer(stream, node, id));
        added
    }

    fn offer(&mut self, stream: StreamId, node: NodeId, subscription: SubscriptionId) {
        let Some(Stream { outgoing, .. }) = self.outgoing.find(stream) else { return };
        let Some(interest) = self.directory.interest(node, subscription) else { return };
        if interest.topic != outgoing.topic {
            return;
        } else if interest.tag.fingerprint != outgoing.tag.fingerprint {
            let published = outgoing.tag.clone();
            let mismatch = Mismatch {
                topic: outgoing.topic.clone(),
                publisher: self.settings.name.clone(),
                published: published.clone(),
                subscriber: self.mesh.name_of(node).clone(),
                subscribed: interest.tag.clone(),
            };
            self.outputs.push_back(Event::Mismatch(mismatch.clone()).into());
            self.outputs.push_back(Output::PublisherMismatch { stream, mismatch: mismatch.into() });
            return self.send(node, Control::Mismatch { subscription, published });
        }
        if let Some(start) = outgoing.add(node, subscription) {
            self.send(node, Control::Offer { stream, subscription, start });
            self.regroup(stream);
        }
    }

    pub(super) fn accepted(
        &mut self,
        node: NodeId,
        id: SubscriptionId,
        status: &Status,
        uptake: Uptake,
    ) {
        let (stream, link) = (status.stream, self.mesh.link_to(node));
        let is_reachable = link.is_some() || node == self.settings.node;
        let Some(outgoing) = self.wake(stream).filter(|_| is_reachable) else { return };
        if uptake != Uptake::Shared {
            outgoing.suspend(node);
        }
        if let Some(resumption) = outgoing.accept((node, link), id, status) {
            // A node that had forgotten the stream starts afresh, without what it missed.
            let with_gap = resumption != Resumption::Whole || uptake == Uptake::New;
            self.outputs.push_back(Output::Resumed { stream, node, with_gap });
            if let Resumption::From(resume) = resumption {
                self.send(node, Control::Gone { stream, resume });
            }
        }
        self.reroute(stream);
        self.status(node, status);
    }

    #[inline]
    pub(super) fn status(&mut self, node: NodeId, status: &Status) {
        let (stream, round_trip) = (status.stream, self.mesh.round_trip(node));
        if self.wake(stream).is_some_and(|outgoing| outgoing.status(node, status, round_trip)) {
            let (name, received) = (self.mesh.name_of(node).clone(), status.skipped - 1);
            self.outputs.push_back(Output::Abandoned { stream, node, name, received });
            self.outputs.push_back(Output::Resumed { stream, node, with_gap: true });
        }
    }

    pub(super) fn repair(&mut self, node: NodeId, stream: StreamId, hole: Range<u64>) {
        let Some(outgoing) = self.wake(stream) else { return };
        if outgoing.repair(node, hole) {
            let group = outgoing.group;
            self.groups.doubt(node, group, self.now);
        }
    }

    pub(super) fn remove_subscriber(&mut self, node: NodeId, id: SubscriptionId) {
        let Some(interest) = self.directory.unsubscribe(node, id) else { return };
        for stream in self.directory.publishers(&interest.topic) {
            self.unmatch(stream, node, id);
        }
    }

    pub(super) fn unmatch(&mut self, stream: StreamId, node: NodeId, id: SubscriptionId) {
        if let Some(outgoing) = self.wake(stream) {
            outgoing.remove(node, id);
        }
        self.regroup(stream);
    }

    /// The node's link is down. It stays matched, and holds its publishers back.
    pub(super) fn suspend_subscribers(&mut self, node: NodeId) {
        self.directory.doubt(node);
        for stream in self.directory.streams_for(node) {
            if let Some(outgoing) = self.wake(stream) {
                outgoing.suspend(node);
            }
            self.reroute(stream);
        }
    }

    /// Removes the subscriptions that the node has not named since its link broke.
    pub(super) fn sweep_subscribers(&mut self, node: NodeId) {
        self.directory.doubted(node).into_iter().for_each(|id| self.remove_subscriber(node, id));
    }

    pub(super) fn abandon_subscribers(&mut self, node: NodeId, name: &Name) {
        for stream in self.directory.streams_for(node) {
            let members =
                self.outgoing.get(&stream).into_iter().flat_map(|it| &it.outgoing.members);
            let abandoned = members.filter(|member| member.node == node && member.confirmed() > 0);
            self.outputs.extend(abandoned.map(|member| Output::Abandoned {
                stream,
                node,
                name: name.clone(),
                received: member.received,
            }));
        }
        self.sweep_subscribers(node);
    }

    /// Decides, after a change of members, whether the stream is worth multicasting.
    fn regroup(&mut self, id: StreamId) {
        let Some(Stream { outgoing, paths, .. }) = self.outgoing.find(id) else { return };
        let members = outgoing.members.iter().map(|member| member.node);
        let mut wanted: BTreeSet<_> = members.filter(|node| *node != self.settings.node).collect();
        match self.settings.routing {
            Routing::Auto if wanted.len() >= 2 => {}
            Routing::Multicast => {}
            Routing::Auto | Routing::Link => wanted.clear(),
        }
        wanted
            .difference(paths)
            .for_each(|&node| self.groups.want(node, outgoing.group, id, self.now));
        paths.difference(&wanted).for_each(|&node| self.groups.unwant(node, outgoing.group, id));
        *paths = wanted;
        self.reroute(id);
    }

    pub(super) fn reroute(&mut self, id: StreamId) {
        let Some(Stream { outgoing, paths, standing }) = self.outgoing.find(id) else { return };
        let group = outgoing.group;
        outgoing.route(|node| {
            let capacity = self.groups.hears(node, group).filter(|_| paths.contains(&node))?;
            Some((capacity, self.mesh.round_trip(node)))
        });
        self.schedule.wake(id, standing);
        self.outputs.push_back(Output::AudienceChanged { stream: id });
    }

    pub(super) fn finish(&mut self, stream: StreamId) {
        let Some(Stream { outgoing, paths, .. }) = self.outgoing.swap_remove(&stream) else {
            return;
        };
        self.directory.remove_publisher(&outgoing.topic, stream);
        paths.into_iter().for_each(|node| self.groups.unwant(node, outgoing.group, stream));
        outgoing
            .members
            .iter()
            .for_each(|member| self.send(member.node, Control::Withdraw { stream }));
        self.outputs.push_back(Output::Finished { stream });
    }
}
