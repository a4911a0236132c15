//! Encrypts and authenticates all that crosses any back end. Those above it see a fabric whose
//! packets are a little smaller, and whose links come up only between holders of the key.

#[cfg(feature = "testing")]
pub(crate) mod audit;
mod cipher;
mod copier;
pub(crate) mod datagrams;
mod device;
mod handshake;
mod keys;
mod link;
mod multicast;
mod replay;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};

use datagrams::Datagrams;
use device::SealedDevice;
pub use keys::{InvalidKeys, Keyring, Keys, Secret};
use link::SealedLink;
use rustc_hash::FxHashMap;

use crate::ids::IdTable;
use crate::memory::Pool;
use crate::{Device, Event, EventKind, Fabric, Result, Token};

/// What lasts through every rebuild of the device, as counters must.
pub(crate) struct Seals {
    keyring: Keyring,
    keys: RefCell<Keys>,
    changes_seen: Cell<u64>,
    entropy: RefCell<Secret>,
    datagrams: RefCell<Datagrams>,
    links: RefCell<FxHashMap<Token, Weak<SealedLink>>>,
    /// Links whose handshakes have ended.
    established: RefCell<VecDeque<Event>>,
    reader: Cell<Option<Waker>>,
}

struct SealedFabric {
    inner: Rc<dyn Fabric>,
    seals: Rc<Seals>,
}

/// `entropy` must be new for each call, and known to nobody.
pub fn seal(
    inner: Rc<dyn Fabric>,
    cluster: u32,
    keyring: Keyring,
    mut entropy: Secret,
) -> Rc<dyn Fabric> {
    let (changes_seen, keys) = (keyring.changes().into(), keyring.get());
    let datagrams = Datagrams::new(cluster, &keys, &entropy.draw()).into();
    let seals = Seals {
        keyring,
        keys: keys.into(),
        changes_seen,
        entropy: entropy.into(),
        datagrams,
        links: RefCell::default(),
        established: RefCell::default(),
        reader: None.into(),
    };
    Rc::new(SealedFabric { inner, seals: seals.into() })
}

impl Seals {
    fn draw(&self) -> Secret {
        self.entropy.borrow_mut().draw()
    }

    #[inline]
    fn link(&self, token: Token) -> Option<Rc<SealedLink>> {
        self.links.borrow().get(&token)?.upgrade()
    }

    fn establish(&self, token: Token, private_data: Vec<u8>) {
        self.established
            .borrow_mut()
            .push_back(Event { token, kind: EventKind::Established { private_data } });
        self.reader.take().into_iter().for_each(Waker::wake);
    }

    /// Links that were made with a key that has gone are made again.
    #[cold]
    fn change_keys(&self) {
        self.changes_seen.set(self.keyring.changes());
        let keys = self.keyring.get();
        self.datagrams.borrow_mut().change_keys(&keys, &self.draw());
        let links: Vec<_> = self.links.borrow().values().filter_map(Weak::upgrade).collect();
        links.iter().for_each(|link| link.end_unless_made_with(&keys));
        self.keys.replace(keys);
    }
}

impl Fabric for SealedFabric {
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

    fn ids(&self) -> IdTable {
        self.inner.ids()
    }

    fn open(&self, token: Token, pool: &Pool) -> Result<Rc<dyn Device>> {
        Ok(Rc::new(SealedDevice::new(self.inner.open(token, pool)?, &self.seals, pool)))
    }

    fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Event> {
        if let Some(event) = self.seals.established.borrow_mut().pop_front() {
            return Poll::Ready(event);
        }
        self.seals.reader.set(Some(cx.waker().clone()));
        loop {
            match ready!(self.inner.poll_event(cx)) {
                Event { token, kind: EventKind::Established { private_data } } => {
                    self.seals.link(token).inspect(|link| link.speak_first(private_data));
                }
                other => return Poll::Ready(other),
            }
        }
    }
}
