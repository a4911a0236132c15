//! The `socket` back end: UDP for datagrams, TCP for links.

#[allow(unsafe_code)]
mod batch;
mod device;
mod favourite;
mod handshake;
mod inlet;
mod link;
mod multicast;
pub(crate) mod packets;
mod progress;
pub(crate) mod trains;
mod udp;
mod unicast;

use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use tokio::sync::mpsc;

use crate::ids::IdTable;
use crate::memory::Pool;
use crate::{Device, Event, EventKind, Fabric, Result, Token, Tuning};

pub struct SocketFabric {
    address: IpAddr,
    tuning: Tuning,
    ids: IdTable,
    sender: Events,
    receiver: RefCell<mpsc::UnboundedReceiver<Event>>,
}

impl SocketFabric {
    pub fn new(address: IpAddr, tuning: Tuning) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self {
            address,
            tuning,
            ids: IdTable::at(address),
            sender: Events(sender),
            receiver: receiver.into(),
        }
    }
}

impl Fabric for SocketFabric {
    fn name(&self) -> &'static str {
        "socket"
    }

    fn multicast_port(&self) -> Option<u16> {
        Some(self.tuning.multicast_port)
    }

    fn has_unicast(&self) -> bool {
        true
    }

    fn lockable(&self) -> Option<usize> {
        None
    }

    fn open(&self, _: Token, pool: &Pool) -> Result<Rc<dyn Device>> {
        Ok(Rc::new(device::SocketDevice::open(self, pool)?))
    }

    fn ids(&self) -> IdTable {
        self.ids.clone()
    }

    fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Event> {
        match self.receiver.borrow_mut().poll_recv(cx) {
            Poll::Ready(Some(event)) => Poll::Ready(event),
            _ => Poll::Pending,
        }
    }
}

#[derive(Clone)]
struct Events(mpsc::UnboundedSender<Event>);

impl Events {
    fn raise(&self, token: Token, kind: EventKind) {
        // Nobody listens once the fabric is gone.
        let _ = self.0.send(Event { token, kind });
    }
}
