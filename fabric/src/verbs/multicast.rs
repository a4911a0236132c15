//! All groups on one UD QP.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::device::{Endpoint, Resources};
use super::raw::{CmEvent, GroupAddress, PortSpace, QueuePair};
use crate::error::Doing;
use crate::notifications::Trap;
use crate::{
    AddressHandle, Error, EventKind, Fault, Membership, Multicast, Result, SendLimits, SendQueue,
    SendRequest, Token,
};

pub struct VerbsMulticast {
    token: Token,
    addresses: RefCell<FxHashMap<AddressHandle, (Ipv4Addr, Rc<GroupAddress>)>>,
    handles_made: Cell<u64>,
    /// Send-only joins that have had no answer yet.
    joining_send_only: RefCell<Vec<Ipv4Addr>>,
    /// Older kernels and subnet managers refuse send-only joins.
    send_only_works: Cell<bool>,
    queue_pair: Rc<QueuePair>,
    resources: Rc<Resources>,
}

impl VerbsMulticast {
    pub fn open(resources: &Rc<Resources>, token: Token) -> Result<Rc<Self>> {
        if resources.address.is_ipv6() && resources.domain.infiniband_port().is_none() {
            return Err(Error::Unsupported("IPv6 multicast on RoCE"));
        }
        let id = Rc::new(resources.new_id(token, PortSpace::Datagram)?);
        id.bind((resources.address, 0).into()).doing("bind a multicast id")?;
        let multicast = Rc::new(Self {
            token,
            addresses: RefCell::default(),
            handles_made: 0.into(),
            joining_send_only: RefCell::default(),
            send_only_works: true.into(),
            queue_pair: resources.new_queue_pair(token, &id, PortSpace::Datagram)?,
            resources: resources.clone(),
        });
        resources.add_endpoint(token, Rc::<Self>::downgrade(&multicast));
        multicast.queue_pair.post_receives().doing("post receives")?;
        Ok(multicast)
    }

    /// True if a send-only join of the group was waiting for its answer.
    fn answered(&self, group: Ipv4Addr) -> bool {
        self.joining_send_only.borrow_mut().extract_if(.., |each| *each == group).count() > 0
    }
}

impl Endpoint for VerbsMulticast {
    fn on_cm_event(&self, event: CmEvent) -> Option<EventKind> {
        Some(match event {
            CmEvent::Joined { group, route } => {
                self.answered(group);
                let Ok(address) =
                    GroupAddress::new(&self.resources.domain, route, &self.resources.tuning)
                else {
                    return Some(EventKind::Fault(Fault::MulticastError(group)));
                };
                let handle = AddressHandle(self.handles_made.replace(self.handles_made.get() + 1));
                self.addresses.borrow_mut().insert(handle, (group, Rc::new(address)));
                EventKind::Joined { group }
            }
            CmEvent::Fault(fault) => {
                if matches!(fault, Fault::MulticastError(group) if self.answered(group)) {
                    self.send_only_works.set(false);
                }
                EventKind::Fault(fault)
            }
            _ => return None,
        })
    }

    fn on_trap(&self, trap: &Trap) -> Option<EventKind> {
        let addresses = self.addresses.borrow();
        let &(group, _) = addresses.values().find(|(_, address)| address.gid() == trap.gid)?;
        (trap.number == Trap::GROUP_DELETED).then_some(EventKind::GroupDeleted { group })
    }
}

impl SendQueue for VerbsMulticast {
    fn limits(&self) -> SendLimits {
        let packet = self.resources.tuning.largest_datagram(self.resources.domain.mtu());
        SendLimits {
            depth: self.resources.domain.sizes.datagram_sends,
            packet,
            longest: packet,
            inline: self.queue_pair.inline(),
            registered: true,
        }
    }

    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
        let addresses = self.addresses.borrow();
        let address_of = |handle: Option<_>| match handle.and_then(|it| addresses.get(&it)) {
            Some((_, address)) => Ok(Some(address.clone())),
            None => Err(io::Error::other("the address handle is stale")),
        };
        self.queue_pair.send(sends.drain(..), address_of).doing("post a datagram")
    }
}

impl Multicast for VerbsMulticast {
    fn join(&self, group: Ipv4Addr, membership: Membership) -> Result<()> {
        self.leave(group);
        if membership == Membership::SendOnly
            && self.send_only_works.get()
            && self.queue_pair.join(group, membership).is_ok()
        {
            self.joining_send_only.borrow_mut().push(group);
            return Ok(());
        }
        self.queue_pair.join(group, Membership::Full).doing("join a group")
    }

    fn handle(&self, group: Ipv4Addr) -> Option<AddressHandle> {
        self.addresses
            .borrow()
            .iter()
            .find_map(|(handle, (of, _))| (*of == group).then_some(*handle))
    }

    fn leave(&self, group: Ipv4Addr) {
        self.answered(group);
        self.addresses.borrow_mut().retain(|_, (of, _)| *of != group);
        self.queue_pair.leave(group);
    }

    fn capacity(&self) -> usize {
        // Up to an eighth of the receives may be waiting to be posted again.
        self.resources.domain.sizes.datagram_receives * 3 / 4 * self.limits().packet
    }
}

impl Drop for VerbsMulticast {
    fn drop(&mut self) {
        self.resources.remove(self.token, Some(&self.queue_pair));
    }
}
