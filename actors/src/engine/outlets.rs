//! The send queues that the owning actors have lent to the data path.

use std::net::Ipv4Addr;
use std::ops::Range;

use fabricast_fabric::memory::{Bytes, Pool};
use fabricast_fabric::{AddressHandle, Fault};
use fabricast_wire::{Destination, Outlets, Way};
use rustc_hash::FxHashMap;

use super::outlet::{Outlet, Staging};
use crate::owners::Owner;

pub struct SendQueues {
    outlets: FxHashMap<Owner, Outlet>,
    groups: FxHashMap<Ipv4Addr, (Owner, AddressHandle)>,
    /// Those with something to post.
    loaded: Vec<Owner>,
    staging: Staging,
}

impl SendQueues {
    pub fn new(pool: Pool) -> Self {
        let (outlets, groups, loaded) = Default::default();
        Self { outlets, groups, loaded, staging: Staging::new(pool) }
    }

    /// A repeated event may lend a queue again. Its waiting sends and its count of slots stay.
    pub fn insert(&mut self, owner: Owner, outlet: Outlet) {
        self.outlets.entry(owner).or_insert(outlet);
    }

    #[inline]
    pub fn get(&mut self, owner: Owner) -> Option<&mut Outlet> {
        self.outlets.get_mut(&owner)
    }

    /// Gives the groups that it served.
    pub fn remove(&mut self, owner: Owner) -> Vec<Ipv4Addr> {
        self.outlets.remove(&owner);
        self.groups.extract_if(|_, (by, _)| *by == owner).map(|(group, _)| group).collect()
    }

    pub fn set_handle(&mut self, owner: Owner, group: Ipv4Addr, handle: Option<AddressHandle>) {
        if let (Some((_, stale)), Some(outlet)) = (self.groups.remove(&group), self.get(owner)) {
            outlet.discard(stale);
        }
        self.groups.extend(handle.map(|handle| (group, (owner, handle))));
    }

    #[inline]
    fn resolve(&self, to: Destination) -> Option<(Owner, Option<AddressHandle>)> {
        match to {
            Destination::Link(link) => Some((Owner::Link(link), None)),
            Destination::Group(group) => self.groups.get(&group).map(|&(by, to)| (by, Some(to))),
        }
    }

    #[inline]
    pub fn post(&mut self, mut failed: impl FnMut(Owner, Fault)) {
        self.loaded.retain(|&owner| {
            let Some(outlet) = self.outlets.get_mut(&owner) else { return false };
            outlet.post(&mut self.staging).inspect_err(|&fault| failed(owner, fault)).is_ok()
                && !outlet.is_empty()
        });
    }

    /// Whether something has yet to be posted.
    #[inline]
    pub fn is_loaded(&self) -> bool {
        !self.loaded.is_empty()
    }
}

impl Outlets<Bytes> for SendQueues {
    #[inline(always)]
    fn open(&mut self, to: Destination) -> Option<impl Way<Bytes>> {
        let (owner, handle) = self.resolve(to)?;
        let Self { outlets, loaded, staging, .. } = self;
        Some(Opened { outlet: outlets.get_mut(&owner)?, owner, handle, loaded, staging })
    }
}

struct Opened<'a> {
    outlet: &'a mut Outlet,
    owner: Owner,
    handle: Option<AddressHandle>,
    loaded: &'a mut Vec<Owner>,
    staging: &'a mut Staging,
}

impl Way<Bytes> for Opened<'_> {
    #[inline]
    fn room(&self) -> Option<usize> {
        self.outlet.room()
    }

    #[inline(always)]
    fn send(&mut self, head: &[u8], body: Option<(&Bytes, Range<usize>)>) {
        if self.outlet.is_empty() {
            self.loaded.push(self.owner);
        }
        self.outlet.push(self.handle, head, body, self.staging);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;

    use fabricast_fabric::{Result, SendLimits, SendQueue, SendRequest};
    use fabricast_wire::LinkId;

    use super::*;

    #[derive(Default)]
    struct Posted(RefCell<Vec<SendRequest>>);

    impl SendQueue for Posted {
        fn limits(&self) -> SendLimits {
            SendLimits { depth: 8, packet: 1024, inline: 0, registered: true }
        }

        fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
            self.0.borrow_mut().append(sends);
            Ok(())
        }
    }

    #[test]
    fn a_send_that_waits_for_memory_survives_a_second_established_event() {
        let (pool, link) = (Pool::new(0, Default::default()).unwrap(), LinkId(1));
        let (mut queues, posted) = (SendQueues::new(pool.clone()), Rc::<Posted>::default());
        let queue: Rc<dyn SendQueue> = posted.clone();
        let outlet = || Outlet::new(&queue, queue.limits(), None);
        let all_memory: Vec<_> = std::iter::from_fn(|| pool.registered()).collect();

        queues.insert(Owner::Link(link), outlet());
        queues.open(Destination::Link(link)).unwrap().send(b"frame", None);
        queues.post(|_, fault| panic!("{fault}"));
        assert!(posted.0.borrow().is_empty());

        queues.insert(Owner::Link(link), outlet());
        drop(all_memory);
        queues.post(|_, fault| panic!("{fault}"));
        assert!(posted.0.borrow().iter().map(|send| &*send.head).eq([b"frame"]));
    }
}
