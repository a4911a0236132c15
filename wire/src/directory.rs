//! Who publishes here, and who subscribes anywhere.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::interner::Interner;
use crate::name::Shape;
use crate::{Interest, MAX_HANDLES, NodeId, Pattern, StreamId, SubscriptionId, Topic, Wish};

#[derive(Default)]
struct Subscriptions {
    interests: BTreeMap<SubscriptionId, Interest>,
    /// Known from an earlier link, and not yet named on this one.
    doubted: BTreeSet<SubscriptionId>,
}

/// A new topic costs one lookup for each shape of pattern, and a new pattern one look at each topic
/// that starts as it does.
#[derive(Default)]
pub struct Directory {
    nodes: FxHashMap<NodeId, Subscriptions>,
    publishers: BTreeSet<(Topic, StreamId)>,
    subscribers: BTreeSet<(Pattern, NodeId, SubscriptionId)>,
    /// With how many subscribers have each.
    shapes: BTreeMap<Shape, usize>,
    wishes: Interner<Wish>,
}

impl Directory {
    pub fn add_publisher(&mut self, topic: &Topic, stream: StreamId) {
        self.publishers.insert((topic.clone(), stream));
    }

    pub fn remove_publisher(&mut self, topic: &Topic, stream: StreamId) {
        self.publishers.remove(&(topic.clone(), stream));
    }

    /// False if the node has too many.
    pub fn subscribe(&mut self, node: NodeId, id: SubscriptionId, interest: Interest) -> bool {
        let known = self.nodes.entry(node).or_default();
        known.doubted.remove(&id);
        if !known.interests.contains_key(&id) {
            if known.interests.len() - known.doubted.len() >= MAX_HANDLES {
                return false;
            }
            self.subscribers.insert((interest.pattern.clone(), node, id));
            *self.shapes.entry(interest.pattern.shape()).or_default() += 1;
            known
                .interests
                .insert(id, Interest { wish: self.wishes.share(interest.wish), ..interest });
        }
        true
    }

    pub fn unsubscribe(&mut self, node: NodeId, id: SubscriptionId) -> Option<Interest> {
        let known = self.nodes.get_mut(&node)?;
        known.doubted.remove(&id);
        let interest = known.interests.remove(&id)?;
        if known.interests.is_empty() {
            self.nodes.remove(&node);
        }
        self.subscribers.remove(&(interest.pattern.clone(), node, id));
        let shape = interest.pattern.shape();
        if *self.shapes.entry(shape).and_modify(|count| *count -= 1).or_default() == 0 {
            self.shapes.remove(&shape);
        }
        Some(interest)
    }

    /// Marks all of a node's subscriptions, until each is named again.
    pub fn doubt(&mut self, node: NodeId) {
        if let Some(known) = self.nodes.get_mut(&node) {
            known.doubted = known.interests.keys().copied().collect();
        }
    }

    pub fn doubted(&self, node: NodeId) -> Vec<SubscriptionId> {
        self.nodes.get(&node).map_or(Vec::new(), |known| known.doubted.iter().copied().collect())
    }

    pub fn interest(&self, node: NodeId, id: SubscriptionId) -> Option<&Interest> {
        self.nodes.get(&node)?.interests.get(&id)
    }

    pub fn interests(&self, node: NodeId) -> impl Iterator<Item = (&SubscriptionId, &Interest)> {
        self.interests_from(node, SubscriptionId(0))
    }

    pub fn interests_from(
        &self,
        node: NodeId,
        first: SubscriptionId,
    ) -> impl Iterator<Item = (&SubscriptionId, &Interest)> {
        self.nodes.get(&node).into_iter().flat_map(move |known| known.interests.range(first..))
    }

    /// The streams on topics that the node subscribes to.
    pub fn streams_for(&self, node: NodeId) -> BTreeSet<StreamId> {
        self.interests(node).flat_map(|(_, interest)| self.publishers(&interest.pattern)).collect()
    }

    pub fn publishers(&self, pattern: &Pattern) -> Vec<StreamId> {
        let (prefix, is_exact) = (pattern.prefix(), pattern.is_exact());
        let later = self.publishers.range((prefix.clone(), StreamId(0))..);
        let near = later.take_while(|(topic, _)| {
            topic.starts_with(&*prefix) && (!is_exact || topic.len() == prefix.len())
        });
        near.filter(|(topic, _)| pattern.matches(topic)).map(|(_, stream)| *stream).collect()
    }

    pub fn subscribers(&self, topic: &Topic) -> Vec<(NodeId, SubscriptionId)> {
        let patterns = self.shapes.keys().filter_map(|shape| shape.pattern_for(topic));
        let found = patterns.flat_map(|pattern| {
            let later = self.subscribers.range((pattern.clone(), NodeId(0), SubscriptionId(0))..);
            later.take_while(move |(each, ..)| *each == pattern)
        });
        found.map(|&(_, node, id)| (node, id)).collect()
    }
}
