//! What the engine has learnt for a publisher.

use fabricast_wire::{Audience, MAX_PEERS, Mismatch, Name, NodeId};

/// A matched node that was evicted, or that missed a message.
pub struct Abandoned {
    pub node: NodeId,
    pub name: Name,
    /// The offset that it had reached, and the first sequence not known to be consumed.
    pub received: u64,
    pub taken: u64,
    pub(crate) has_gap: bool,
}

#[derive(Default)]
pub struct Progress {
    pub audience: Box<[Audience]>,
    /// How many get each message.
    pub recipients: usize,
    pub is_matched: bool,
    pub(crate) roll_calls: u32,
    pub held_by: Option<Name>,
    pub was_ever_heard: bool,
    pub mismatch: Option<Box<Mismatch>>,
    pub abandoned: Vec<Abandoned>,
    /// The stream is closed, and every matched node has all of it.
    pub finished: bool,
    /// What was published after this offset came too late for the broker's shutdown.
    pub closed_at: Option<u64>,
    /// The engine has let go of the stream, finished or not.
    pub stopped: bool,
}

impl Progress {
    pub fn subscribers(&self) -> usize {
        self.audience.iter().map(|node| node.subscribers).sum()
    }

    /// The nodes that were evicted or overtaken without all before this offset.
    pub fn passed_by(&self, offset: u64) -> impl Iterator<Item = Name> {
        let evicted =
            self.abandoned.iter().filter(move |it| it.received < offset).map(|it| &it.name);
        evicted.chain(self.audience.iter().filter(|it| it.is_overtaken).map(|it| &it.node)).cloned()
    }

    pub fn has_called(&self, roll_call: u32) -> bool {
        self.roll_calls.wrapping_sub(roll_call).cast_signed() >= 0
    }

    pub(crate) fn abandon(&mut self, abandoned: Abandoned) {
        // An earlier eviction that was never made good says more. So do the first thousand nodes.
        let known = self.abandoned.iter().any(|each| each.node == abandoned.node);
        if !known && self.abandoned.len() < MAX_PEERS {
            self.abandoned.push(abandoned);
        }
    }

    /// The node is back. A gap, once it has one, is never made good.
    pub(crate) fn resume(&mut self, node: NodeId, with_gap: bool) {
        self.abandoned.retain_mut(|each| {
            each.has_gap |= each.node == node && with_gap;
            each.node != node || each.has_gap
        });
    }
}
