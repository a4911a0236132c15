//! A node's subscribers, and the streams that they read.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use super::Node;
use crate::control::Control;
use crate::directory::Interest;
use crate::id::Position;
use crate::incoming::Incoming;
use crate::{
    Event, MAX_HANDLES, Memory, Mismatch, NodeId, Origin, Source, StreamId, Subscribers,
    SubscriptionId, Topic, TypeTag,
};

/// Pairs of a subscriber here and a publisher anywhere.
const MAX_READINGS: usize = 4 * MAX_HANDLES;

fn sources_of(nodes: RangeInclusive<NodeId>) -> RangeInclusive<Source> {
    let (first, last) = nodes.into_inner();
    Source { node: first, stream: StreamId(0) }..=Source { node: last, stream: StreamId(u64::MAX) }
}

/// How far streams had come when they were given up on. A publisher that was only out of reach may
/// offer them again from their start.
#[derive(Default)]
pub struct Bookmarks {
    positions: BTreeMap<Source, Position>,
    oldest_first: VecDeque<Source>,
}

impl Bookmarks {
    fn insert(&mut self, source: Source, position: Position) {
        if self.positions.insert(source, position).is_none() {
            self.oldest_first.push_back(source);
        }
        if self.oldest_first.len() > MAX_HANDLES {
            self.oldest_first.pop_front().and_then(|oldest| self.positions.remove(&oldest));
        }
    }
}

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    pub fn subscribe(&mut self, subscription: SubscriptionId, topic: Topic, tag: TypeTag) {
        self.tell_peers(&Control::Subscribe {
            subscription,
            topic: topic.clone(),
            tag: tag.clone(),
        });
        self.add_subscriber(self.settings.node, subscription, Interest { topic, tag });
    }

    pub fn unsubscribe(&mut self, subscription: SubscriptionId) {
        self.tell_peers(&Control::Unsubscribe { subscription });
        self.remove_subscriber(self.settings.node, subscription);
        let (first, last) = sources_of(NodeId(0)..=NodeId(u64::MAX)).into_inner();
        let read = self.readings.extract_if((subscription, first)..=(subscription, last), |_| true);
        for (_, source) in read.collect::<Vec<_>>() {
            let Some(incoming) = self.incoming.find(source) else { continue };
            incoming.subscriptions.retain(|each| *each != subscription);
            S::detach(&mut incoming.readers, subscription);
            if incoming.subscriptions.is_empty() {
                self.close_incoming(source);
            } else {
                self.consumed(source);
            }
        }
    }

    /// The slowest subscriber may have read further.
    pub fn consumed(&mut self, source: Source) {
        if let Some(incoming) = self.incoming.find(source) {
            incoming.check_credit();
            incoming.list_news(&mut self.news);
        }
    }

    fn tell_peers(&mut self, control: &Control) {
        self.mesh.linked().into_iter().for_each(|node| self.mesh.send(node, control.clone()));
    }

    pub(super) fn name_subscriptions(&mut self, node: NodeId) {
        for (&subscription, interest) in self.directory.interests(self.settings.node) {
            let Interest { topic, tag } = interest.clone();
            self.mesh.send(node, Control::Subscribe { subscription, topic, tag });
        }
        self.mesh.send(node, Control::AllSubscribed);
    }

    /// False if there are too many.
    pub(super) fn offered(&mut self, source: Source, id: SubscriptionId, start: Position) -> bool {
        let Some(interest) = self.directory.interest(self.settings.node, id) else { return true };
        if self.readings.len() >= MAX_READINGS && !self.readings.contains(&(id, source)) {
            return false;
        }
        let incoming = self.incoming.entry(source).or_insert_with(|| {
            let start = self.bookmarks.positions.get(&source).map_or(start, |it| start.max(*it));
            self.sources.insert(source);
            Incoming::new(source, start, self.settings.max_message)
        });
        let uptake = incoming.offer();
        if self.readings.insert((id, source)) {
            incoming.subscriptions.push(id);
            if !incoming.has_ended() {
                let (node, topic) =
                    (self.mesh.name_of(source.node).clone(), interest.topic.clone());
                // Multicast may have overtaken the offer. The match counts from its acceptance.
                let start = start.max(incoming.delivered());
                let origin = Origin { source, node, topic };
                self.subscribers.attach(&mut incoming.readers, id, origin, start);
            }
        }
        let status = incoming.take_status();
        self.send(source.node, Control::Accept { subscription: id, status, uptake });
        true
    }

    pub(super) fn mismatched(
        &mut self,
        node: NodeId,
        subscription: SubscriptionId,
        published: TypeTag,
    ) {
        let Some(interest) = self.directory.interest(self.settings.node, subscription) else {
            return;
        };
        let mismatch = Mismatch {
            topic: interest.topic.clone(),
            publisher: self.mesh.name_of(node).clone(),
            published,
            subscriber: self.settings.name.clone(),
            subscribed: interest.tag.clone(),
        };
        if node != self.settings.node {
            self.outputs.push_back(Event::Mismatch(mismatch.clone()).into());
        }
        self.subscribers.mismatch(subscription, mismatch);
    }

    pub(super) fn gone(&mut self, source: Source, resume: Position) {
        if let Some(incoming) = self.incoming.find(source) {
            incoming.gone(resume, &mut self.memory, &mut self.subscribers);
            incoming.list_news(&mut self.news);
        }
    }

    /// The publisher has forgotten the stream. If it did not end, subscribers are told.
    pub(super) fn withdrawn(&mut self, source: Source) {
        if let Some(incoming) = self.incoming.find(source) {
            incoming.lose(&mut self.subscribers);
            self.close_incoming(source);
        }
    }

    fn close_incoming(&mut self, source: Source) {
        let Some(incoming) = self.incoming.swap_remove(&source) else { return };
        self.sources.remove(&source);
        for &subscription in &incoming.subscriptions {
            self.readings.remove(&(subscription, source));
        }
        incoming.close(&mut self.budget);
    }

    fn for_streams_of(
        &mut self,
        node: NodeId,
        mut each: impl FnMut(Source, &mut Incoming<M, S>, &mut S),
    ) {
        for &source in self.sources.range(sources_of(node..=node)) {
            if let Some(incoming) = self.incoming.find(source) {
                each(source, incoming, &mut self.subscribers);
            }
        }
    }

    pub(super) fn suspend_publishers(&mut self, node: NodeId) {
        self.for_streams_of(node, |_, incoming, _| incoming.offered = false);
    }

    /// The streams are kept, so that if the node comes back their gaps are exact.
    pub(super) fn lose_publishers(&mut self, node: NodeId) {
        self.for_streams_of(node, |_, incoming, subscribers| incoming.lose(subscribers));
    }

    /// Gives up on what the node has not offered since its link broke.
    pub(super) fn sweep_publishers(&mut self, node: NodeId) {
        let mut stale = Vec::new();
        self.for_streams_of(node, |source, incoming, _| {
            stale.extend((!incoming.offered).then(|| (source, incoming.delivered())));
        });
        for (source, delivered) in stale {
            self.bookmarks.insert(source, delivered);
            self.withdrawn(source);
        }
        self.groups.sweep(node, self.now);
    }

    pub(super) fn reclaim_credit(&mut self) {
        if self.budget.is_short() {
            for incoming in self.incoming.values_mut() {
                incoming.shrink_if_idle(&mut self.budget);
                incoming.list_news(&mut self.news);
            }
        }
    }
}
