//! A node's subscribers.

use super::Node;
use super::reading::sources_of;
use crate::control::Control;
use crate::{
    Event, Interest, Memory, Mismatch, NodeId, Source, Subscribers, SubscriptionId, Topic, TypeTag,
};

impl<M: Memory, S: Subscribers<M::Bytes>> Node<M, S> {
    pub fn subscribe(&mut self, subscription: SubscriptionId, interest: Interest) {
        self.tell_peers(&Control::Subscribe { subscription, interest: interest.clone() });
        self.add_subscriber(self.settings.node, subscription, interest);
    }

    pub fn unsubscribe(&mut self, subscription: SubscriptionId) {
        let (first, last) = sources_of(NodeId(0)..=NodeId(u64::MAX)).into_inner();
        let read = self.readings.extract_if((subscription, first)..=(subscription, last), |_| true);
        for (_, source) in read.collect::<Vec<_>>() {
            self.stop_reading(subscription, source);
            self.histories.remove(&(source, subscription));
            let Some(incoming) = self.incoming.find(source) else { continue };
            incoming.subscriptions.retain(|each| *each != subscription);
            S::detach(&mut incoming.readers, subscription);
            if incoming.subscriptions.is_empty() {
                self.close_incoming(source);
            } else {
                self.consumed(source);
            }
        }
        self.tell_peers(&Control::Unsubscribe { subscription });
        self.remove_subscriber(self.settings.node, subscription);
    }

    /// The slowest subscriber may have read further.
    pub fn consumed(&mut self, source: Source) {
        if let Some(incoming) = self.incoming.find(source) {
            incoming.check_credit();
            incoming.list_news(&mut self.news);
        }
    }

    fn tell_peers(&mut self, control: &Control) {
        for node in self.mesh.linked() {
            if !self.mesh.is_observer(node) {
                self.mesh.send(node, control.clone());
            }
        }
    }

    pub(super) fn name_subscriptions(&mut self, node: NodeId) {
        let most = if self.mesh.is_observer(node) { 0 } else { usize::MAX };
        for (&subscription, interest) in self.directory.interests(self.settings.node).take(most) {
            self.mesh.send(node, Control::Subscribe { subscription, interest: interest.clone() });
        }
        self.mesh.send(node, Control::AllSubscribed);
    }

    pub(super) fn mismatched(
        &mut self,
        node: NodeId,
        subscription: SubscriptionId,
        topic: Topic,
        published: TypeTag,
    ) {
        let Some(interest) = self.directory.interest(self.settings.node, subscription) else {
            return;
        };
        let mismatch = Mismatch {
            topic,
            publisher: self.mesh.name_of(node).clone(),
            published,
            subscriber: self.settings.name.clone(),
            subscribed: interest.wish.tag.clone(),
        };
        if node != self.settings.node {
            self.outputs.push_back(Event::Mismatch(mismatch.clone()).into());
        }
        self.subscribers.mismatch(subscription, mismatch);
    }
}
