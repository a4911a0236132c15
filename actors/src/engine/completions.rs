//! Polls the device, and takes what has finished to the node and the send queues.

use fabricast_fabric::memory::Bytes;
use fabricast_fabric::{Backlog, Completion};

use super::State;
use super::transfers::Transfers;
use crate::owners::Owner;

impl State {
    #[inline]
    pub(super) fn poll_device(&mut self) -> Backlog {
        let device = self.queues.device();
        device.map_or(Backlog::None, |device| device.poll(&mut self.completions))
    }

    /// True if there were any.
    #[inline]
    pub(super) fn take_completions(&mut self) -> bool {
        if self.completions.is_empty() {
            return false;
        }
        // The last is the first to be popped.
        self.completions.reverse();
        while let Some(completion) = self.completions.pop() {
            match completion {
                Completion::Packet { token, bytes } => {
                    if let Owner::Link(link) = token.into() {
                        self.node.receive_packet(link, &bytes.into_bytes());
                    }
                }
                Completion::Datagrams { bytes, stride } => {
                    self.receive_datagrams(&bytes.into_bytes(), stride)
                }
                Completion::Sent { token, slots } => self.free_slots(token.into(), slots),
                Completion::Read { token, bytes, slots } => {
                    self.receive_read(token.into(), &bytes, slots);
                }
                Completion::Failed { token, fault } => self.failed(token.into(), fault),
            }
        }
        // Subscribers should not wait for what this node has to send.
        self.node.subscribers.announce();
        true
    }

    #[inline(never)]
    fn receive_datagrams(&mut self, bytes: &Bytes, stride: usize) {
        // An empty one is counted too.
        for start in (0..bytes.len().max(1)).step_by(stride.max(1)) {
            self.node.receive_datagram(bytes, start..bytes.len().min(start + stride));
        }
    }

    #[inline(never)]
    fn receive_read(&mut self, owner: Owner, bytes: &Bytes, slots: usize) {
        let piece = self.queues.transfers(owner).and_then(Transfers::finish_read);
        if let (Owner::Link(link), Some(piece)) = (owner, piece) {
            self.node.receive_read(link, piece, bytes);
        }
        self.free_slots(owner, slots);
    }

    #[inline(never)]
    fn free_slots(&mut self, owner: Owner, slots: usize) {
        if let Some(outlet) = self.queues.get(owner) {
            outlet.completed(slots);
            self.node.unblock();
        }
    }
}
