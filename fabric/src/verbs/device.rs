//! One device: sizes its queues, and takes events and completions to their endpoints.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::VerbsFabric;
use super::link::VerbsLink;
use super::listener::VerbsListener;
use super::multicast::VerbsMulticast;
use super::raw::{
    Anchor, AsyncEvent, Channel, CmEvent, CmId, Domain, PortSpace, QueuePair, Region, Work,
    WorkCompletion, WritableRegion,
};
use crate::error::Doing;
use crate::memory::{Bytes, Pool};
use crate::notifications::Trap;
use crate::sizes::Sizes;
use crate::{
    Backlog, Completion, Device, Error, Event, EventKind, Exposed, Fault, Link, Listener,
    Multicast, RemoteBytes, Result, Target, Token, Tuning,
};

/// Destroying a QP discards its completions, and with them any shared receive that it had taken.
/// So a closed link's QP is kept this long in the error state, and until the queue is polled empty.
const DRAIN_TIME: Duration = Duration::from_millis(1);

/// The ids of links that were closed while the cable was out. Destroying one sends a message.
pub type Parked = Rc<RefCell<Vec<Rc<CmId>>>>;

/// The owner of an id.
pub trait Endpoint {
    fn on_cm_event(&self, event: CmEvent) -> Option<EventKind>;
    fn on_trap(&self, _: &Trap) -> Option<EventKind> {
        None
    }
}

pub struct Resources {
    pub address: IpAddr,
    pub tuning: Tuning,
    token: Token,
    channel: Rc<Channel>,
    parked: Parked,
    interface: String,
    endpoints: RefCell<FxHashMap<Token, Weak<dyn Endpoint>>>,
    queue_pairs: RefCell<FxHashMap<u32, (Token, Rc<QueuePair>)>>,
    draining: RefCell<VecDeque<(Instant, Rc<QueuePair>)>>,
    /// Entries of the completion queue that no QP can fill.
    spare_completions: Cell<usize>,
    /// The QP of the last datagram, which needs receives again.
    refill: Cell<Option<u32>>,
    pub domain: Rc<Domain>,
}

impl Resources {
    pub fn open(
        fabric: &VerbsFabric,
        anchor: Rc<Anchor>,
        token: Token,
        pool: &Pool,
    ) -> Result<Rc<Self>> {
        let domain = Domain::open(anchor, pool, Sizes::for_pool(pool))?;
        domain.post_link_receives().doing("post receives")?;
        Ok(Rc::new(Self {
            address: fabric.address,
            tuning: fabric.tuning,
            token,
            channel: fabric.channel.clone(),
            parked: fabric.parked.clone(),
            interface: crate::interface_of(fabric.address)?,
            endpoints: RefCell::default(),
            queue_pairs: RefCell::default(),
            draining: RefCell::default(),
            spare_completions: domain.sizes.completions_for_links().into(),
            refill: None.into(),
            domain,
        }))
    }

    pub fn new_id(&self, token: Token, space: PortSpace) -> Result<CmId> {
        let id = CmId::new(&self.channel, token, space).doing("create an rdma_cm id")?;
        // The ids of requests get the listener's.
        self.tuning
            .traffic_class()
            .map_or(Ok(()), |class| id.set_traffic_class(class))
            .doing("set the `dscp`")?;
        Ok(id)
    }

    pub fn add_endpoint(&self, token: Token, endpoint: Weak<dyn Endpoint>) {
        self.endpoints.borrow_mut().insert(token, endpoint);
    }

    pub fn new_queue_pair(
        &self,
        token: Token,
        id: &Rc<CmId>,
        space: PortSpace,
    ) -> Result<Rc<QueuePair>> {
        // A failing QP completes every send, so each link needs its whole depth in entries.
        let needed = if space == PortSpace::Reliable { self.domain.sizes.link_sends } else { 0 };
        let spare = self.spare_completions.get().checked_sub(needed);
        let spare = spare.ok_or(Error::TooManyLinks)?;
        let queue_pair = Rc::new(QueuePair::new(&self.domain, id, space).doing("create a QP")?);
        self.spare_completions.set(spare);
        self.queue_pairs.borrow_mut().insert(queue_pair.number(), (token, queue_pair.clone()));
        Ok(queue_pair)
    }

    pub fn remove(&self, token: Token, queue_pair: Option<&QueuePair>) {
        self.endpoints.borrow_mut().remove(&token);
        if let Some(queue_pair) = queue_pair {
            self.queue_pairs.borrow_mut().remove(&queue_pair.number());
        }
    }

    /// Without it, no connection may be made or ended: on Soft-RoCE, a message of the connection
    /// manager that cannot be sent kills the kernel's own QP for good.
    pub fn has_carrier(&self) -> bool {
        crate::host::has_carrier(&self.interface)
    }

    pub fn close(&self, id: &Rc<CmId>, link: Rc<QueuePair>) {
        if !self.has_carrier() {
            self.parked.borrow_mut().push(id.clone());
        } else {
            // It fails on a link that never connected, which has nothing to flush.
            let _ = id.disconnect();
        }
        self.draining.borrow_mut().push_back((Instant::now() + DRAIN_TIME, link));
    }

    pub fn on_cm_event(&self, token: Token, event: CmEvent) -> Option<EventKind> {
        let endpoint = self.endpoints.borrow().get(&token).and_then(Weak::upgrade);
        match (endpoint, event) {
            (Some(endpoint), event) => endpoint.on_cm_event(event),
            (None, CmEvent::Fault(fault)) if token == self.token => Some(EventKind::Fault(fault)),
            (None, _) => None,
        }
    }

    pub fn on_trap(&self, trap: &Trap) -> Vec<Event> {
        let event = |(&token, it): (_, &Weak<dyn Endpoint>)| {
            Some(Event { token, kind: it.upgrade()?.on_trap(trap)? })
        };
        self.endpoints.borrow().iter().filter_map(event).collect()
    }

    pub fn poll_async_event(&self, cx: &mut Context<'_>) -> Poll<Event> {
        let (domain, port) = (&self.domain, self.domain.port());
        loop {
            let mut token = self.token;
            let fault = match ready!(domain.events.poll(cx)) {
                AsyncEvent::QueuePairError { number } => {
                    let Some(&(owner, _)) = self.queue_pairs.borrow().get(&number) else {
                        continue;
                    };
                    token = owner;
                    Fault::QueuePairError
                }
                AsyncEvent::QueueError(at)
                    if domain.completions.is_at(at) || domain.link_receives.is_at(at) =>
                {
                    Fault::CompletionQueueError
                }
                AsyncEvent::DeviceFatal => Fault::DeviceRemoval,
                AsyncEvent::PortDown(on) if on == port => Fault::PortDown,
                AsyncEvent::PortActive(on) if on == port => Fault::PortActive,
                AsyncEvent::LidChange(on) if on == port => Fault::LidChange,
                AsyncEvent::GidChange(on) if on == port && !domain.gid_is_unchanged() => {
                    Fault::GidChange
                }
                _ => continue,
            };
            return Poll::Ready(Event { token, kind: EventKind::Fault(fault) });
        }
    }

    fn complete(&self, done: &WorkCompletion) -> Option<Completion> {
        // A shared receive's slot is freed even if its link has gone.
        let packet = self.domain.link_receives.take(done);
        let queue_pairs = self.queue_pairs.borrow();
        let &(token, ref queue_pair) = queue_pairs.get(&done.queue_pair())?;
        if !queue_pair.did(done) {
            return None;
        }
        if !done.succeeded() {
            // The first is the cause. The rest of its work is flushed.
            (!queue_pair.has_failed.replace(true)).then_some(())?;
            tracing::debug!(status = done.status(), work = ?done.work(), "work failed");
            return Some(Completion::Failed { token, fault: Fault::QueuePairError });
        }
        Some(match done.work() {
            Work::LinkReceive => Completion::Packet { token, bytes: packet? },
            Work::DatagramReceive => {
                self.refill.set(Some(done.queue_pair()));
                let bytes = queue_pair.take_datagram(done)?;
                Completion::Datagrams { stride: bytes.len().max(1), bytes }
            }
            Work::Send => match queue_pair.retire(done) {
                (slots, Some(bytes)) => Completion::Read { token, bytes, slots },
                (slots, None) => Completion::Sent { token, slots },
            },
        })
    }

    fn poll(&self, completions: &mut Vec<Completion>) -> std::io::Result<bool> {
        // First, because the last poll's buffers have come back to the pool by now.
        self.domain.post_link_receives()?;
        if let Some(number) = self.refill.get()
            && let Some((token, queue_pair)) = self.queue_pairs.borrow().get(&number)
            && queue_pair.post_receives().is_err()
        {
            completions.push(Completion::Failed { token: *token, fault: Fault::QueuePairError });
        }
        let more = self.domain.completions.poll(|done| completions.extend(self.complete(done)))?;
        let mut draining = self.draining.borrow_mut();
        while !more && draining.pop_front_if(|(until, _)| *until <= Instant::now()).is_some() {
            self.spare_completions.update(|spare| spare + self.domain.sizes.link_sends);
        }
        Ok(more)
    }
}

pub struct VerbsDevice(pub Rc<Resources>);

impl Device for VerbsDevice {
    fn listen(&self, token: Token, port: u16) -> Result<Box<dyn Listener>> {
        Ok(Box::new(VerbsListener::open(&self.0, token, port)?))
    }

    fn connect(&self, token: Token, to: SocketAddr, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        Ok(VerbsLink::connect(&self.0, token, to, private_data)?)
    }

    fn multicast(&self, token: Token) -> Result<Rc<dyn Multicast>> {
        Ok(VerbsMulticast::open(&self.0, token)?)
    }

    fn expose(&self, bytes: Bytes) -> Result<Box<dyn Exposed>> {
        Ok(Box::new(Region::new(&self.0.domain, bytes)?))
    }

    fn open_target(&self, len: u32) -> Result<Box<dyn Target>> {
        Ok(Box::new(WritableRegion::new(&self.0.domain, len)?))
    }

    fn poll(&self, completions: &mut Vec<Completion>) -> Backlog {
        self.0.poll(completions).map(Backlog::from).unwrap_or_else(|_| {
            let fault = Fault::CompletionQueueError;
            completions.push(Completion::Failed { token: self.0.token, fault });
            Backlog::None
        })
    }

    fn arm(&self) {
        // It fails only on a device that is going, which an event will report.
        let _ = self.0.domain.completions.arm();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.domain.completions.descriptor())
    }

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        match self.0.domain.completions.poll_ready(cx) {
            Poll::Ready(Ok(())) => Poll::Ready(()),
            _ => Poll::Pending,
        }
    }
}

impl Exposed for Region {
    fn remote(&self) -> RemoteBytes {
        Region::remote(self)
    }
}
