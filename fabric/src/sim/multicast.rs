//! Simulated UD: joins, address handles, and datagrams that may be lost, doubled or late.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use super::Transport;
use super::device::{CmId, Domain};
use super::send_queue::{Posted, QueueState};
use super::world::{Id, World};
use crate::*;

struct Join {
    membership: Membership,
    handle: AddressHandle,
    state: JoinState,
}

#[derive(PartialEq)]
enum JoinState {
    Pending,
    Working,
    /// Its handle may still be used until it is left, but nothing passes.
    Dead,
}

pub struct DatagramState {
    pub queue: QueueState,
    joins: BTreeMap<Ipv4Addr, Join>,
}

impl World {
    fn datagram_queues_of(&self, host: usize) -> Vec<Id> {
        let queues = self.datagram_queues.iter().filter(|(_, it)| it.queue.host == host);
        queues.map(|(id, _)| *id).collect()
    }

    pub fn forget_groups(&mut self, host: usize) {
        let queues = self.datagram_queues.values_mut().filter(|it| it.queue.host == host);
        queues
            .flat_map(|it| it.joins.values_mut())
            .for_each(|it| it.membership = Membership::SendOnly);
    }

    pub fn fail_groups(&mut self, host: usize) {
        let mut events = Vec::new();
        for DatagramState { queue, joins } in self.datagram_queues.values_mut() {
            let working = joins.iter_mut().filter(|(_, join)| join.state == JoinState::Working);
            for (&group, join) in working.filter(|_| queue.host == host) {
                join.state = JoinState::Dead;
                events.push((queue.token, Fault::MulticastError(group)));
            }
        }
        events
            .into_iter()
            .for_each(|(token, fault)| self.raise(host, token, EventKind::Fault(fault)));
    }

    pub fn fail_datagram_queues(&mut self, host: usize) {
        for id in self.datagram_queues_of(host) {
            let Some(DatagramState { queue, .. }) = self.datagram_queues.get_mut(&id) else {
                continue;
            };
            if !std::mem::replace(&mut queue.failed, true) {
                let (device, token) = (queue.device, queue.token);
                self.complete(
                    device,
                    id,
                    Completion::Failed { token, fault: Fault::QueuePairError },
                );
            }
        }
    }

    fn answer_join(&mut self, id: Id, group: Ipv4Addr, handle: AddressHandle) {
        let Some(host) = self.datagram_queues.get(&id).map(|it| it.queue.host) else { return };
        let state = &self.hosts[host];
        let refused =
            self.lacks_manager(host) || state.conditions.refuses_joins || !state.nic.multicast;
        let Some(DatagramState { queue, joins }) = self.datagram_queues.get_mut(&id) else {
            return;
        };
        let Some(join) = joins.get_mut(&group).filter(|join| join.handle == handle) else { return };
        let mut kind = EventKind::Fault(Fault::MulticastError(group));
        if !refused {
            (join.state, kind) = (JoinState::Working, EventKind::Joined { group });
        }
        let token = queue.token;
        self.raise(host, token, kind);
    }

    /// The datagram has left its host. With no group, it was sent by a dead handle.
    fn depart(&mut self, id: Id, group: Option<Ipv4Addr>, posted: Posted) {
        let Some(DatagramState { queue, .. }) = self.datagram_queues.get_mut(&id) else { return };
        let (host, device) = (queue.host, queue.device);
        if queue.failed {
            return;
        }
        match queue.finish(&posted) {
            Ok(completion) => completion.into_iter().for_each(|it| self.complete(device, id, it)),
            Err(rule) => self.violate(host, rule),
        }
        // One above a lowered MTU completes, and never leaves.
        let Some(group) = group.filter(|_| posted.bytes.len() <= self.hosts[host].nic.mtu) else {
            return;
        };
        let bytes: Rc<[u8]> = posted.bytes.into();
        let members = self.datagram_queues.iter().filter(|(member, it)| {
            it.hears(group) && (**member != id || self.hosts[host].nic.loops_back)
        });
        let members = members.filter(|(_, it)| self.reaches(device, it.queue.device));
        for (member, host) in members.map(|(id, it)| (*id, it.queue.host)).collect::<Vec<_>>() {
            for _ in 0..self.copies_for(host) {
                let jitter = self.hosts[host].conditions.jitter.mul_f32(self.random.f32());
                let bytes = bytes.clone();
                self.after(self.latency + jitter, move |world| world.arrive(member, group, &bytes));
            }
        }
    }

    fn copies_for(&mut self, host: usize) -> usize {
        let host = &mut self.hosts[host];
        let chance = if host.in_burst { host.conditions.burstiness } else { 0.0 };
        host.in_burst = self.random.f32() < chance.max(host.conditions.loss);
        if host.in_burst {
            0
        } else {
            1 + usize::from(self.random.f32() < host.conditions.duplication)
        }
    }

    fn arrive(&mut self, id: Id, group: Ipv4Addr, bytes: &[u8]) {
        let Some(member) = self.datagram_queues.get(&id).filter(|it| it.hears(group)) else {
            return;
        };
        let (device, mtu) = (member.queue.device, self.hosts[member.queue.host].nic.mtu);
        let state = self.devices.get_mut(&device).filter(|_| bytes.len() <= mtu);
        if let Some(bytes) = state.and_then(|state| state.receive(bytes, true, &mut self.tamper)) {
            self.record((id, &bytes[..bytes.len().min(64)]));
            self.complete(device, id, Completion::Datagrams { stride: bytes.len(), bytes });
        }
    }
}

impl DatagramState {
    fn hears(&self, group: Ipv4Addr) -> bool {
        let is_attached = |join: &Join| {
            join.state == JoinState::Working
                && matches!(join.membership, Membership::Full | Membership::ListenAt(_))
        };
        !self.queue.failed && self.joins.get(&group).is_some_and(is_attached)
    }
}

pub struct SimMulticast {
    id: Id,
    cm_id: CmId,
}

impl SimMulticast {
    pub fn open(cm_id: CmId) -> Self {
        let domain = cm_id.domain.clone();
        let world = &mut *domain.world.borrow_mut();
        let (id, nic) = (world.new_id(), &world.hosts[domain.host].nic);
        let depth = world.devices[&domain.id].sizes.datagram_sends;
        let limits = SendLimits {
            depth,
            packet: nic.mtu,
            longest: nic.mtu,
            inline: nic.inline,
            registered: true,
        };
        let queue = QueueState::new(&cm_id, limits);
        world.datagram_queues.insert(id, DatagramState { queue, joins: BTreeMap::new() });
        Self { id, cm_id }
    }

    fn with_state<T>(&self, action: impl FnOnce(&mut DatagramState) -> T) -> T {
        let queues = &mut self.cm_id.domain.world.borrow_mut().datagram_queues;
        action(queues.get_mut(&self.id).expect("it is there until the drop"))
    }
}

impl SendQueue for SimMulticast {
    fn limits(&self) -> SendLimits {
        let packet = self.cm_id.domain.world.borrow().hosts[self.cm_id.domain.host].nic.mtu;
        self.with_state(|state| {
            (state.queue.limits.packet, state.queue.limits.longest) = (packet, packet);
            state.queue.limits
        })
    }

    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
        let Domain { world, host, id: device } = &*self.cm_id.domain;
        let (world, id) = (&mut *world.borrow_mut(), self.id);
        for send in sends.drain(..) {
            let Some(DatagramState { queue, joins }) = world.datagram_queues.get_mut(&id) else {
                break;
            };
            let mut usable = joins.iter().filter(|(_, join)| join.state != JoinState::Pending);
            let join = usable.find(|(_, join)| Some(join.handle) == send.to);
            let group =
                join.map(|(&group, join)| (join.state == JoinState::Working).then_some(group));
            let group = group.ok_or_else(|| String::from("used a stale address handle"));
            match group
                .and_then(|group| Ok((group, queue.post(send, &world.devices[device].pool)?)))
            {
                Ok((group, posted)) => {
                    let wait = world.transmit_time(*host, posted.bytes.len());
                    world.after(wait, move |world| world.depart(id, group, posted));
                }
                Err(rule) => world.violate(*host, rule),
            }
        }
        Ok(())
    }
}

impl Multicast for SimMulticast {
    fn join(&self, group: Ipv4Addr, membership: Membership) -> Result<()> {
        self.leave(group);
        let Domain { world, host, .. } = &*self.cm_id.domain;
        let (world, id) = (&mut *world.borrow_mut(), self.id);
        let (nic, handle) = (world.hosts[*host].nic.clone(), AddressHandle(world.new_id()));
        // On InfiniBand a join can also fail at once.
        if world.lacks_manager(*host) && world.random.bool() {
            return Err(Error::Os {
                action: "join a group",
                cause: std::io::ErrorKind::AddrNotAvailable.into(),
            });
        }
        let join = Join { membership, handle, state: JoinState::Pending };
        world.datagram_queues.entry(id).and_modify(|state| _ = state.joins.insert(group, join));
        let wait = match nic.transport {
            Transport::InfiniBand => nic.join_time.mul_f32(0.5 + world.random.f32()),
            Transport::Roce => Duration::ZERO,
        };
        world.after(wait, move |world| world.answer_join(id, group, handle));
        Ok(())
    }

    fn handle(&self, group: Ipv4Addr) -> Option<AddressHandle> {
        self.with_state(|state| {
            state
                .joins
                .get(&group)
                .filter(|join| join.state != JoinState::Pending)
                .map(|it| it.handle)
        })
    }

    fn leave(&self, group: Ipv4Addr) {
        self.with_state(|state| state.joins.remove(&group));
    }

    fn capacity(&self) -> usize {
        let (world, domain) = (self.cm_id.domain.world.borrow(), &self.cm_id.domain);
        world.devices[&domain.id].sizes.datagram_receives * 3 / 4 * world.hosts[domain.host].nic.mtu
    }
}

impl Drop for SimMulticast {
    fn drop(&mut self) {
        self.cm_id.domain.world.borrow_mut().datagram_queues.remove(&self.id);
    }
}
