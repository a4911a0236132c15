//! Who publishes here, and who subscribes anywhere, by topic.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::{MAX_HANDLES, NodeId, StreamId, SubscriptionId, Topic, TypeTag};

#[derive(Clone, Debug)]
pub struct Interest {
    pub topic: Topic,
    pub tag: TypeTag,
}

#[derive(Default)]
struct Subscriptions {
    interests: BTreeMap<SubscriptionId, Interest>,
    /// Known from an earlier link, and not yet named on this one.
    doubted: BTreeSet<SubscriptionId>,
}

#[derive(Default)]
struct Parties {
    publishers: Vec<StreamId>,
    subscribers: Vec<(NodeId, SubscriptionId)>,
}

/// Topics come from the network, so they get the keyed hasher. Nothing iterates over them.
#[derive(Default)]
pub struct Directory {
    nodes: FxHashMap<NodeId, Subscriptions>,
    topics: std::collections::HashMap<Topic, Parties>,
}

impl Directory {
    pub fn add_publisher(&mut self, topic: &Topic, stream: StreamId) {
        self.topics.entry(topic.clone()).or_default().publishers.push(stream);
    }

    pub fn remove_publisher(&mut self, topic: &Topic, stream: StreamId) {
        self.edit(topic, |parties| parties.publishers.retain(|each| *each != stream));
    }

    /// False if the node has too many.
    pub fn subscribe(&mut self, node: NodeId, id: SubscriptionId, interest: Interest) -> bool {
        let known = self.nodes.entry(node).or_default();
        known.doubted.remove(&id);
        if !known.interests.contains_key(&id) {
            if known.interests.len() - known.doubted.len() >= MAX_HANDLES {
                return false;
            }
            self.topics.entry(interest.topic.clone()).or_default().subscribers.push((node, id));
            known.interests.insert(id, interest);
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
        self.edit(&interest.topic, |parties| {
            parties.subscribers.retain(|each| *each != (node, id))
        });
        Some(interest)
    }

    fn edit(&mut self, topic: &Topic, edit: impl FnOnce(&mut Parties)) {
        let Some(parties) = self.topics.get_mut(topic) else { return };
        edit(parties);
        if parties.publishers.is_empty() && parties.subscribers.is_empty() {
            self.topics.remove(topic);
        }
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
        self.nodes.get(&node).into_iter().flat_map(|known| &known.interests)
    }

    /// The streams on topics that the node subscribes to.
    pub fn streams_for(&self, node: NodeId) -> BTreeSet<StreamId> {
        self.interests(node).flat_map(|(_, interest)| self.publishers(&interest.topic)).collect()
    }

    pub fn publishers(&self, topic: &Topic) -> Vec<StreamId> {
        self.topics.get(topic).map_or(Vec::new(), |parties| parties.publishers.clone())
    }

    pub fn subscribers(&self, topic: &Topic) -> Vec<(NodeId, SubscriptionId)> {
        self.topics.get(topic).map_or(Vec::new(), |parties| parties.subscribers.clone())
    }
}
