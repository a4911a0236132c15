//! The `verbs` back end, for InfiniBand and RoCE.

mod device;
mod link;
mod listener;
mod multicast;
#[allow(unsafe_code)]
mod raw;

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};

use device::{Parked, Resources, VerbsDevice};
use raw::{Channel, CmId, PortSpace};

use crate::memory::Pool;
use crate::{Device, Error, Event, Fabric, Result, Token};

pub struct VerbsFabric {
    address: IpAddr,
    channel: Rc<Channel>,
    device: RefCell<Weak<Resources>>,
    parked: Parked,
    /// Who asked for events last. It must come back when there is a new device to watch.
    reader: Cell<Option<Waker>>,
}

impl VerbsFabric {
    pub fn new(address: IpAddr) -> Result<Self> {
        let channel = Channel::new().map_err(|error| Error::NoDevice {
            address,
            reason: format!("rdma_cm cannot be opened ({error})"),
        })?;
        let (device, parked, reader) = Default::default();
        let fabric = Self { address, channel, device, parked, reader };
        fabric.bind(Token(0))?;
        Ok(fabric)
    }

    /// A new id on whichever device has the address now.
    fn bind(&self, token: Token) -> Result<CmId> {
        let address = self.address;
        let bound = CmId::new(&self.channel, token, PortSpace::Datagram)
            .and_then(|id| id.bind((address, 0).into()).map(|()| id));
        let reason = match bound {
            Ok(id) if id.has_device() => return Ok(id),
            Ok(_) => "it is a loopback address".into(),
            Err(error) => format!("rdma_cm cannot bind to it ({error})"),
        };
        Err(Error::NoDevice { address, reason })
    }
}

impl Fabric for VerbsFabric {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn lockable(&self) -> Option<usize> {
        use rustix::thread::{CapabilitySet, capabilities};
        if capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)) {
            return None;
        }
        let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current?;
        usize::try_from(limit).ok()
    }

    fn open(&self, token: Token, pool: &Pool) -> Result<Rc<dyn Device>> {
        let opened = self.bind(token).and_then(|anchor| Resources::open(self, anchor, token, pool));
        if !matches!(opened, Err(Error::PortDown)) {
            self.parked.take();
        }
        let resources = opened?;
        self.device.replace(Rc::downgrade(&resources));
        self.reader.take().into_iter().for_each(Waker::wake);
        Ok(Rc::new(VerbsDevice(resources)))
    }

    fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Event> {
        self.reader.set(Some(cx.waker().clone()));
        // Ids die with their device, and their events with them.
        let Some(device) = self.device.borrow().upgrade() else { return Poll::Pending };
        while let Poll::Ready((token, event)) = self.channel.poll(cx) {
            if let Some(kind) = device.on_cm_event(token, event) {
                return Poll::Ready(Event { token, kind });
            }
        }
        device.poll_async_event(cx)
    }
}
