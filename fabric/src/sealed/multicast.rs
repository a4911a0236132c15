//! A datagram queue that seals what it is given.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::rc::Rc;

use super::copier::{limits_within, signal_if_held};
use super::datagrams::OVERHEAD;
use super::device::Shared;
use crate::*;

pub struct SealedMulticast {
    inner: Rc<dyn Multicast>,
    token: Token,
    shared: Rc<Shared>,
    inner_limits: Cell<SendLimits>,
    /// A datagram was dropped, and a signal may have gone with it.
    owes_signal: Cell<bool>,
}

impl SealedMulticast {
    pub fn new(inner: Rc<dyn Multicast>, token: Token, shared: &Rc<Shared>) -> Self {
        Self {
            inner_limits: inner.limits().into(),
            inner,
            token,
            shared: shared.clone(),
            owes_signal: false.into(),
        }
    }
}

impl SendQueue for SealedMulticast {
    fn limits(&self) -> SendLimits {
        self.inner_limits.set(self.inner.limits());
        limits_within(self.inner_limits.get(), OVERHEAD)
    }

    /// One that finds no memory is lost, as on any network, and is repaired.
    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
        let Shared { seals, copier, chain, .. } = &*self.shared;
        let (datagrams, copier, chain) = (
            &mut *seals.datagrams.borrow_mut(),
            &mut *copier.borrow_mut(),
            &mut *chain.borrow_mut(),
        );
        let (limits, count) = (self.inner_limits.get(), sends.len());
        chain.extend(
            sends
                .drain(..)
                .filter_map(|send| copier.copy(&send, &limits, OVERHEAD, |it| datagrams.seal(it))),
        );
        if chain.len() < count {
            self.shared
                .complete(Completion::Sent { token: self.token, slots: count - chain.len() });
            self.owes_signal.set(true);
        }
        if chain.is_empty() {
            return Ok(());
        }
        signal_if_held(chain, self.owes_signal.take());
        self.inner.post(chain).inspect_err(|_| chain.clear())
    }
}

impl Multicast for SealedMulticast {
    fn join(&self, group: Ipv4Addr, membership: Membership) -> Result<()> {
        self.inner.join(group, membership)
    }

    fn handle(&self, group: Ipv4Addr) -> Option<AddressHandle> {
        self.inner.handle(group)
    }

    fn leave(&self, group: Ipv4Addr) {
        self.inner.leave(group);
    }

    fn capacity(&self) -> usize {
        let packet = self.inner_limits.get().packet;
        self.inner.capacity() / packet * (packet - OVERHEAD)
    }
}
