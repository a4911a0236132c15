//! A simulated device: its completion queue, its receives, and what it has registered.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use super::link::{SimLink, SimListener};
use super::multicast::SimMulticast;
use super::world::{Id, Shared, Tamper, World};
use crate::memory::{Buffer, Bytes, Carver, Pool};
use crate::sizes::Sizes;
use crate::*;

const COMPLETIONS_PER_POLL: usize = 32;
/// The address of every exposed region. Keys tell them apart.
pub const EXPOSED_AT: u64 = 0x1000;

pub struct DeviceState {
    pub host: usize,
    /// False once it is removed, or its address has moved to another.
    pub works: bool,
    pub pool: Pool,
    pub sizes: Sizes,
    /// Of itself, and of each id on it.
    pub tokens: Vec<Token>,
    pub links: usize,
    pub exposed: BTreeMap<u32, Bytes>,
    completions: VecDeque<(Id, Completion)>,
    link_receives_taken: usize,
    datagram_receives_taken: usize,
    receives: Carver,
    reader: Option<Waker>,
}

impl DeviceState {
    /// Puts bytes in a posted receive, if there is one. It takes no less memory than on a device.
    pub fn receive(
        &mut self,
        bytes: &[u8],
        is_datagram: bool,
        tamper: &mut Option<Tamper>,
    ) -> Option<Buffer> {
        let (taken, posted, slot) = match is_datagram {
            true => (
                &mut self.datagram_receives_taken,
                self.sizes.datagram_receives,
                sizes::DATAGRAM_SLOT,
            ),
            false => (&mut self.link_receives_taken, self.sizes.link_receives, sizes::LINK_PACKET),
        };
        let mut buffer =
            (*taken < posted).then(|| self.receives.cut(slot, || self.pool.registered()))??;
        *taken += 1;
        let mut bytes = Cow::from(bytes);
        if let Some(tamper) = tamper {
            tamper(self.host, is_datagram, bytes.to_mut());
            bytes.to_mut().truncate(slot);
        }
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Some(buffer.narrow(0..bytes.len()))
    }
}

impl World {
    /// `queue` is the one that did the work.
    pub fn complete(&mut self, device: Id, queue: Id, completion: Completion) {
        let Some(device) = self.devices.get_mut(&device) else { return };
        device.completions.push_back((queue, completion));
        device.reader.take().into_iter().for_each(Waker::wake);
        if device.completions.len() > device.sizes.completions {
            let host = device.host;
            self.violate(host, "overran its completion queue");
        }
    }
}

pub struct SimFabric {
    pub world: Shared,
    pub host: usize,
}

impl Fabric for SimFabric {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn has_unicast(&self) -> bool {
        true
    }

    fn lockable(&self) -> Option<usize> {
        Some(self.world.borrow().hosts[self.host].nic.lockable)
    }

    fn open(&self, token: Token, pool: &Pool) -> Result<Rc<dyn Device>> {
        let mut world = self.world.borrow_mut();
        let (id, host) = (world.new_id(), &mut world.hosts[self.host]);
        if !host.has_device {
            return Err(Error::NoDevice { address: host.address, reason: "it was removed".into() });
        } else if !host.port_is_up {
            return Err(Error::PortDown);
        } else if pool.size() > host.nic.lockable {
            return Err(Error::Memlock {
                needed: pool.size() as u64,
                limit: host.nic.lockable as u64,
            });
        }
        let device = DeviceState {
            host: self.host,
            works: true,
            pool: pool.clone(),
            sizes: Sizes::for_pool(pool),
            tokens: vec![token],
            links: 0,
            exposed: BTreeMap::new(),
            completions: VecDeque::new(),
            link_receives_taken: 0,
            datagram_receives_taken: 0,
            receives: Carver::default(),
            reader: None,
        };
        world.devices.insert(id, device);
        Ok(Rc::new(SimDevice(Rc::new(Domain { world: self.world.clone(), host: self.host, id }))))
    }

    fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Event> {
        let host = &mut self.world.borrow_mut().hosts[self.host];
        host.event_reader = Some(cx.waker().clone());
        host.events.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

/// Keeps a device open, as each resource on it does.
pub struct Domain {
    pub world: Shared,
    pub host: usize,
    pub id: Id,
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.world.borrow_mut().devices.remove(&self.id);
    }
}

/// An rdma_cm id.
pub struct CmId {
    pub domain: Rc<Domain>,
    pub token: Token,
}

impl CmId {
    pub fn new(domain: &Rc<Domain>, token: Token) -> Result<Self> {
        let world = &mut *domain.world.borrow_mut();
        let device = world.devices.get_mut(&domain.id).filter(|device| device.works);
        device.ok_or(Error::PortDown)?.tokens.push(token);
        let recent = &mut world.hosts[domain.host].tokens;
        recent.push_front(token);
        recent.truncate(32);
        Ok(Self { domain: domain.clone(), token })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        let devices = &mut self.domain.world.borrow_mut().devices;
        devices.entry(self.domain.id).and_modify(|it| it.tokens.retain(|each| *each != self.token));
    }
}

struct SimDevice(Rc<Domain>);

impl Device for SimDevice {
    fn listen(&self, token: Token, port: u16) -> Result<Box<dyn Listener>> {
        Ok(Box::new(SimListener::open(CmId::new(&self.0, token)?, port)?))
    }

    fn connect(&self, token: Token, to: SocketAddr, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        Ok(Rc::new(SimLink::connect(CmId::new(&self.0, token)?, to, private_data)?))
    }

    fn multicast(&self, token: Token) -> Result<Rc<dyn Multicast>> {
        Ok(Rc::new(SimMulticast::open(CmId::new(&self.0, token)?)))
    }

    fn expose(&self, bytes: Bytes) -> Result<Box<dyn Exposed>> {
        let mut world = self.0.world.borrow_mut();
        let (address, len, key) = (EXPOSED_AT, bytes.len() as u32, world.new_id() as u32);
        world.devices.entry(self.0.id).and_modify(|device| _ = device.exposed.insert(key, bytes));
        Ok(Box::new(Region(self.0.clone(), RemoteBytes { address, len, key })))
    }

    fn poll(&self, completions: &mut Vec<Completion>) -> Backlog {
        let world = &mut *self.0.world.borrow_mut();
        let Some(device) = world.devices.get_mut(&self.0.id) else { return Backlog::None };
        let count = device.completions.len().min(COMPLETIONS_PER_POLL);
        for (queue, completion) in device.completions.drain(..count) {
            let link = world.links.get_mut(&queue).map(|link| &mut link.queue);
            let queue = link.or(world.datagram_queues.get_mut(&queue).map(|it| &mut it.queue));
            match &completion {
                Completion::Datagrams { .. } => device.datagram_receives_taken -= 1,
                Completion::Packet { .. } => device.link_receives_taken -= 1,
                _ => {}
            }
            // Destroying a QP discards its completions.
            let Some(queue) = queue else { continue };
            if let Completion::Sent { slots, .. } | Completion::Read { slots, .. } = completion {
                queue.occupied -= slots;
            }
            completions.push(completion);
        }
        (!device.completions.is_empty()).into()
    }

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        match self.0.world.borrow_mut().devices.get_mut(&self.0.id) {
            Some(device) if !device.completions.is_empty() => Poll::Ready(()),
            device => {
                device.into_iter().for_each(|device| device.reader = Some(cx.waker().clone()));
                Poll::Pending
            }
        }
    }
}

struct Region(Rc<Domain>, RemoteBytes);

impl Exposed for Region {
    fn remote(&self) -> RemoteBytes {
        self.1
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let devices = &mut self.0.world.borrow_mut().devices;
        devices.entry(self.0.id).and_modify(|device| _ = device.exposed.remove(&self.1.key));
    }
}
