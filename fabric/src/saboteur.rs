//! Faults on demand, around a real back end.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use atomic_waker::AtomicWaker;

use crate::memory::{Bytes, Pool};
use crate::*;

/// Nobody listens here. What is sent with a dead address handle goes to it.
const VOID: Ipv4Addr = Ipv4Addr::new(239, 255, 255, 1);

/// Breaks things under a broker, from any thread.
#[derive(Clone, Default)]
pub struct Saboteur(Arc<Orders>);

#[derive(Default)]
struct Orders {
    fail_groups: AtomicBool,
    break_links: AtomicBool,
    reader: AtomicWaker,
}

impl Saboteur {
    /// Does what a subnet manager's restart does on InfiniBand: each group raises
    /// `MULTICAST_ERROR`, and carries nothing either way until it is joined again.
    pub fn fail_groups(&self) {
        self.0.fail_groups.store(true, Ordering::Release);
        self.0.reader.wake();
    }

    /// Fails every link that this node dialled or accepted.
    pub fn break_links(&self) {
        self.0.break_links.store(true, Ordering::Release);
        self.0.reader.wake();
    }

    #[doc(hidden)]
    pub fn wrap(&self, inner: Rc<dyn Fabric>) -> Rc<dyn Fabric> {
        Rc::new(Wrapper {
            inner,
            orders: self.0.clone(),
            victims: Rc::default(),
            events: RefCell::default(),
        })
    }
}

#[derive(Default)]
struct Victims {
    multicast: RefCell<Weak<WrappedMulticast>>,
    /// Those on which a packet has come.
    links: RefCell<Vec<Token>>,
}

struct Wrapper {
    inner: Rc<dyn Fabric>,
    orders: Arc<Orders>,
    victims: Rc<Victims>,
    events: RefCell<VecDeque<Event>>,
}

impl Fabric for Wrapper {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn multicast_port(&self) -> Option<u16> {
        self.inner.multicast_port()
    }

    fn has_unicast(&self) -> bool {
        self.inner.has_unicast()
    }

    fn lockable(&self) -> Option<usize> {
        self.inner.lockable()
    }

    fn ids(&self) -> ids::IdTable {
        self.inner.ids()
    }

    fn open(&self, token: Token, pool: &Pool) -> Result<Rc<dyn Device>> {
        Ok(Rc::new(WrappedDevice {
            inner: self.inner.open(token, pool)?,
            victims: self.victims.clone(),
        }))
    }

    fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Event> {
        self.orders.reader.register(cx.waker());
        let mut events = self.events.borrow_mut();
        let mut raise =
            |token, fault| events.push_back(Event { token, kind: EventKind::Fault(fault) });
        if self.orders.fail_groups.swap(false, Ordering::Acquire)
            && let Some(multicast) = self.victims.multicast.borrow().upgrade()
        {
            multicast
                .detach()
                .for_each(|group| raise(multicast.token, Fault::MulticastError(group)));
        }
        if self.orders.break_links.swap(false, Ordering::Acquire) {
            self.victims
                .links
                .take()
                .into_iter()
                .for_each(|token| raise(token, Fault::QueuePairError));
        }
        while events.is_empty() {
            let event = ready!(self.inner.poll_event(cx));
            events.extend((event.kind != EventKind::Joined { group: VOID }).then_some(event));
        }
        events.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

struct WrappedDevice {
    inner: Rc<dyn Device>,
    victims: Rc<Victims>,
}

impl Device for WrappedDevice {
    fn listen(&self, token: Token, port: u16) -> Result<Box<dyn Listener>> {
        self.inner.listen(token, port)
    }

    fn connect(&self, token: Token, to: SocketAddr, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        self.inner.connect(token, to, private_data)
    }

    fn multicast(&self, token: Token) -> Result<Rc<dyn Multicast>> {
        let inner = self.inner.multicast(token)?;
        inner.join(VOID, Membership::SendOnly)?;
        let multicast = Rc::new(WrappedMulticast { inner, token, groups: RefCell::default() });
        self.victims.multicast.replace(Rc::downgrade(&multicast));
        Ok(multicast)
    }

    fn expose(&self, bytes: Bytes) -> Result<Box<dyn Exposed>> {
        self.inner.expose(bytes)
    }

    fn poll(&self, completions: &mut Vec<Completion>) -> Backlog {
        let more = self.inner.poll(completions);
        let mut links = self.victims.links.borrow_mut();
        for completion in completions {
            if let Completion::Packet { token, .. } = completion
                && !links.contains(token)
            {
                links.push(*token);
            }
        }
        more
    }

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.inner.poll_ready(cx)
    }

    fn arm(&self) {
        self.inner.arm();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inner.descriptor()
    }
}

struct WrappedMulticast {
    inner: Rc<dyn Multicast>,
    token: Token,
    /// Each group joined, and its handle if that has been killed.
    groups: RefCell<BTreeMap<Ipv4Addr, Cell<Option<AddressHandle>>>>,
}

impl WrappedMulticast {
    fn detach(&self) -> impl Iterator<Item = Ipv4Addr> {
        let groups = self.groups.borrow();
        for (&group, dead) in &*groups {
            dead.set(dead.get().or(self.inner.handle(group)));
            self.inner.leave(group);
        }
        groups.keys().copied().collect::<Vec<_>>().into_iter()
    }
}

impl SendQueue for WrappedMulticast {
    fn limits(&self) -> SendLimits {
        self.inner.limits()
    }

    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
        for dead in self.groups.borrow().values().filter_map(Cell::get) {
            let lost = sends.iter_mut().filter(|send| send.to == Some(dead));
            lost.for_each(|send| send.to = self.inner.handle(VOID));
        }
        self.inner.post(sends)
    }
}

impl Multicast for WrappedMulticast {
    fn join(&self, group: Ipv4Addr, membership: Membership) -> Result<()> {
        self.groups.borrow_mut().insert(group, None.into());
        self.inner.join(group, membership)
    }

    fn handle(&self, group: Ipv4Addr) -> Option<AddressHandle> {
        self.inner.handle(group)
    }

    fn leave(&self, group: Ipv4Addr) {
        self.groups.borrow_mut().remove(&group);
        self.inner.leave(group);
    }

    fn capacity(&self) -> usize {
        self.inner.capacity()
    }
}
