//! The `socket` back end: UDP multicast for datagrams, TCP for links.

#[allow(unsafe_code)]
mod batch;
mod device;
mod favourite;
mod handshake;
mod link;
mod multicast;
mod packets;
mod progress;

use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use tokio::sync::mpsc;

use crate::error::Doing;
use crate::memory::Pool;
use crate::{Device, Error, Event, EventKind, Fabric, Result, Token};

pub struct SocketFabric {
    address: IpAddr,
    multicast_port: u16,
    sender: Events,
    receiver: RefCell<mpsc::UnboundedReceiver<Event>>,
}

impl SocketFabric {
    pub fn new(address: IpAddr, multicast_port: u16) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { address, multicast_port, sender: Events(sender), receiver: receiver.into() }
    }
}

impl Fabric for SocketFabric {
    fn name(&self) -> &'static str {
        "socket"
    }

    fn lockable(&self) -> Option<usize> {
        None
    }

    fn open(&self, _: Token, pool: &Pool) -> Result<Rc<dyn Device>> {
        let events = self.sender.clone();
        Ok(Rc::new(device::SocketDevice::open(self.address, self.multicast_port, pool, events)?))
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

/// The name of the interface that has `address`.
pub fn interface_of(address: IpAddr) -> Result<String> {
    let interfaces = if_addrs::get_if_addrs().doing("list this host's addresses")?;
    let has_it = |interface: &&if_addrs::Interface| {
        // All of 127.0.0.0/8 is local, though only one address is listed.
        interface.ip() == address
            || (address.is_ipv4() && address.is_loopback() && interface.is_loopback())
    };
    interfaces.iter().find(has_it).map(|interface| interface.name.clone()).ok_or_else(|| {
        let local: Vec<_> = interfaces.iter().map(|each| each.ip().to_string()).collect();
        Error::NotLocal { address, local: local.join(", ") }
    })
}
