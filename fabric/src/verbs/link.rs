//! A link over one RC QP.

use std::cell::OnceCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use super::device::{Endpoint, Resources};
use super::raw::{CmEvent, CmId, PortSpace, QueuePair, ReadDepth};
use crate::error::Doing;
use crate::memory::{Buffer, Bytes};
use crate::notifications::Trap;
use crate::sizes::LINK_PACKET;
use crate::{
    Error, EventKind, Fault, Link, RemoteBytes, Result, SendLimits, SendQueue, SendRequest, Token,
};

pub struct VerbsLink {
    token: Token,
    /// The private data to connect with, on the side that connects.
    request: Option<Vec<u8>>,
    queue_pair: OnceCell<Rc<QueuePair>>,
    id: Rc<CmId>,
    resources: Rc<Resources>,
}

impl VerbsLink {
    fn new(
        resources: &Rc<Resources>,
        token: Token,
        id: CmId,
        request: Option<Vec<u8>>,
    ) -> Rc<Self> {
        let (id, resources) = (Rc::new(id), resources.clone());
        let link = Rc::new(Self { token, request, queue_pair: OnceCell::new(), id, resources });
        link.resources.add_endpoint(token, Rc::<Self>::downgrade(&link));
        link
    }

    pub fn connect(
        resources: &Rc<Resources>,
        token: Token,
        to: SocketAddr,
        private_data: &[u8],
    ) -> Result<Rc<Self>> {
        let id = resources.new_id(token, PortSpace::Reliable)?;
        id.resolve_address((resources.address, 0).into(), to).doing("resolve a peer's address")?;
        Ok(Self::new(resources, token, id, Some(private_data.into())))
    }

    pub fn accept(
        resources: &Rc<Resources>,
        token: Token,
        id: CmId,
        asked: ReadDepth,
        private_data: &[u8],
    ) -> Result<Rc<Self>> {
        // The kernel would accept, and each large packet would then fail. Our own dial will work.
        if id.path_mtu().is_some_and(|mtu| mtu > resources.domain.mtu()) {
            return Err(Error::Unsupported("a connection with a larger MTU than this port's"));
        }
        id.set_token(token);
        let link = Self::new(resources, token, id, None);
        let ours = resources.domain.read_depth;
        let depth = ReadDepth {
            responder: asked.responder.min(ours.responder),
            initiator: asked.initiator.min(ours.initiator),
        };
        link.create_queue_pair()?;
        link.id.accept(private_data, depth).doing("accept a connection")?;
        link.tune();
        Ok(link)
    }

    fn create_queue_pair(&self) -> Result<()> {
        let created = self.resources.new_queue_pair(self.token, &self.id, PortSpace::Reliable)?;
        self.queue_pair.get_or_init(|| created);
        Ok(())
    }

    fn send_request(&self, private_data: &[u8]) -> Result<()> {
        self.create_queue_pair()?;
        self.resources.has_carrier().then_some(()).ok_or(Error::PortDown)?;
        self.id.connect(private_data, self.resources.domain.read_depth).doing("connect")
    }

    fn tune(&self) {
        if let Err(error) = self.queue_pair().and_then(QueuePair::shorten_not_ready_timer) {
            tracing::debug!(%error, "cannot shorten the receiver-not-ready timer");
        }
    }

    fn queue_pair(&self) -> io::Result<&QueuePair> {
        Ok(self.queue_pair.get().ok_or(io::ErrorKind::NotConnected)?)
    }
}

impl Endpoint for VerbsLink {
    fn on_cm_event(&self, event: CmEvent) -> Option<EventKind> {
        let step = match (event, &self.request) {
            (CmEvent::AddressResolved, _) => self.id.resolve_route().doing("resolve a route"),
            (CmEvent::RouteResolved, Some(private_data)) => self.send_request(private_data),
            (CmEvent::Established { private_data }, Some(_)) => {
                self.tune();
                return Some(EventKind::Established { private_data });
            }
            (CmEvent::Established { .. }, None) => return Some(EventKind::Confirmed),
            (CmEvent::Rejected { private_data }, _) => {
                return Some(EventKind::Rejected { private_data });
            }
            (CmEvent::Fault(fault), _) => return Some(EventKind::Fault(fault)),
            _ => Ok(()),
        };
        let error = step.err()?;
        tracing::debug!(%error, "a connection attempt failed");
        Some(EventKind::Fault(Fault::ConnectError))
    }

    fn on_trap(&self, trap: &Trap) -> Option<EventKind> {
        (trap.number == Trap::PORT_GONE && trap.gid == self.id.peers_gid())
            .then_some(EventKind::Fault(Fault::PortGone))
    }
}

impl SendQueue for VerbsLink {
    fn limits(&self) -> SendLimits {
        SendLimits {
            depth: self.resources.domain.sizes.link_sends,
            packet: LINK_PACKET,
            longest: LINK_PACKET,
            inline: self.queue_pair().map_or(0, QueuePair::inline),
            registered: true,
        }
    }

    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
        let sends = sends.drain(..);
        self.queue_pair().and_then(|it| it.send(sends, |_| Ok(None))).doing("post a send")
    }
}

impl Link for VerbsLink {
    fn can_read(&self) -> bool {
        true
    }

    fn read(&self, from: RemoteBytes, into: Buffer) -> Result<()> {
        self.queue_pair().and_then(|it| it.read(from, into)).doing("post an RDMA READ")
    }

    fn write(&self, to: RemoteBytes, from: Bytes) -> Result<()> {
        self.queue_pair().and_then(|it| it.write(to, from)).doing("post an RDMA WRITE")
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        self.resources.remove(self.token, self.queue_pair().ok());
        if let Some(queue_pair) = self.queue_pair.take() {
            self.resources.close(&self.id, queue_pair);
        }
    }
}
