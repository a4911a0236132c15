//! What owning actors tell the engine: what they lend it, what broke, and what is mended.

use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use fabricast_fabric::{AddressHandle, Device, Fault, Link, SendQueue};
use fabricast_wire::{DATAGRAM_HEADER, Event, Resource};

use super::outlet::Outlet;
use super::transfers::Transfers;
use super::{Engine, State};
use crate::handoff::lock;
use crate::owners::{Owner, Recovery, Signal, recovery_for};

impl Engine {
    pub(crate) fn lend_multicast(&self, owner: Owner, queue: Rc<dyn SendQueue>) {
        self.lend(owner, &queue, Some(self.tell(|state| state.node.datagram_header())), None);
    }

    pub(crate) fn lend_link(&self, owner: Owner, link: Rc<dyn Link>) {
        let transfers = link.can_read().then(|| Transfers::new(&link));
        self.lend(owner, &(link as _), None, transfers);
    }

    fn lend(
        &self,
        owner: Owner,
        queue: &Rc<dyn SendQueue>,
        prefix: Option<[u8; DATAGRAM_HEADER]>,
        transfers: Option<Transfers>,
    ) {
        // Outside `tell`, where a panic of the back end would stop the broker and not only the actor.
        let outlet = Outlet::new(queue, prefix, transfers, self.hub.pool.clone());
        self.tell(|state| match outlet {
            Some(outlet) => state.queues.insert(owner, outlet),
            None => state.failed(owner, Fault::OutOfMemory),
        });
    }
}

impl State {
    pub fn set_device(&mut self, device: Option<&Rc<dyn Device>>) {
        self.queues.set_device(device);
    }

    pub fn set_address(&mut self, address: Option<SocketAddr>) {
        self.node.set_address(address);
        *lock(&self.hub.address) = address;
    }

    pub fn revoke(&mut self, owner: Owner) {
        self.queues.remove(owner).into_iter().for_each(|group| self.node.set_joined(group, None));
    }

    /// With the group's handle and capacity; or `None`, before the handle goes.
    pub fn set_joined(
        &mut self,
        owner: Owner,
        group: Ipv4Addr,
        way: Option<(AddressHandle, usize)>,
    ) {
        // A revoked owner may have had this in its mailbox.
        if self.queues.get(owner).is_some() {
            let (handle, capacity) = way.unzip();
            self.queues.set_handle(owner, group, handle);
            self.node.set_joined(group, capacity);
        }
    }

    pub fn remeasure(&mut self, owner: Owner) {
        if let Some(outlet) = self.queues.get(owner) {
            outlet.remeasure();
        }
    }

    /// Stops using the resource at once, ahead of the supervisor, which mends it.
    #[cold]
    pub fn failed(&mut self, owner: Owner, fault: Fault) {
        match (recovery_for(owner, fault), owner) {
            (Recovery::Reconnect, Owner::Link(link)) => self.node.link_failed(link, fault),
            (Recovery::Rejoin(_), _) => self.supervisor.do_send(Signal::Fault(owner, fault)),
            _ => {
                self.revoke(owner);
                self.supervisor.do_send(Signal::Fault(owner, fault));
            }
        }
    }

    /// Reported once for each outage, and not at all while the whole device is out.
    pub fn report_fault(&mut self, resource: Resource, cause: Fault) {
        let is_out = |it| lock(&self.hub.journal).outage(it).is_some();
        if !is_out(&resource) && !is_out(&Resource::Device) {
            self.hub.report(Event::Fault { resource, cause });
        }
    }

    pub fn report_recovery(&mut self, resource: Resource) {
        let outage = lock(&self.hub.journal).outage(&resource);
        if let Some((cause, since)) = outage {
            self.hub.report(Event::Recovered { resource, cause, after: self.now - since });
        }
    }
}
