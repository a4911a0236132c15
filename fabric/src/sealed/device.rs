//! Opens what a device receives, where it lies.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use super::Seals;
use super::copier::Copier;
use super::datagrams::Opened;
use super::link::SealedLink;
use super::multicast::SealedMulticast;
use crate::memory::{Buffer, Bytes, Pool};
use crate::*;

/// What the queues of one device share.
pub struct Shared {
    pub seals: Rc<Seals>,
    pub copier: RefCell<Copier>,
    pub chain: RefCell<Vec<SendRequest>>,
    /// Links whose packets wait for memory.
    pub starved: RefCell<Vec<Token>>,
    finished: RefCell<Vec<Completion>>,
    poller: Cell<Option<Waker>>,
}

impl Shared {
    pub fn complete(&self, completion: Completion) {
        self.finished.borrow_mut().push(completion);
        self.poller.take().into_iter().for_each(Waker::wake);
    }
}

pub struct SealedDevice {
    inner: Rc<dyn Device>,
    shared: Rc<Shared>,
    polled: RefCell<Vec<Completion>>,
}

impl SealedDevice {
    pub fn new(inner: Rc<dyn Device>, seals: &Rc<Seals>, pool: &Pool) -> Self {
        let shared = Shared {
            seals: seals.clone(),
            copier: Copier::new(pool).into(),
            chain: RefCell::default(),
            starved: RefCell::default(),
            finished: RefCell::default(),
            poller: None.into(),
        };
        Self { inner, shared: shared.into(), polled: RefCell::default() }
    }

    fn open_train(&self, mut train: Buffer, stride: usize, completions: &mut Vec<Completion>) {
        let (mut datagrams, keys) =
            (self.shared.seals.datagrams.borrow_mut(), self.shared.seals.keys.borrow());
        while !train.is_empty() {
            let datagram = train.split_to(stride.clamp(1, train.len()));
            if let Opened::Text(bytes) | Opened::Refused(bytes) = datagrams.open(&keys, datagram) {
                completions.push(Completion::Datagrams { stride: bytes.len(), bytes });
            }
        }
    }
}

impl Device for SealedDevice {
    fn listen(&self, token: Token, port: u16) -> Result<Box<dyn Listener>> {
        Ok(Box::new(Sealing(self.inner.listen(token, port)?, self.shared.clone())))
    }

    fn connect(&self, token: Token, to: SocketAddr, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        Ok(SealedLink::dialled(
            self.inner.connect(token, to, private_data)?,
            token,
            &self.shared,
            private_data,
        ))
    }

    fn multicast(&self, token: Token) -> Result<Rc<dyn Multicast>> {
        Ok(Rc::new(SealedMulticast::new(self.inner.multicast(token)?, token, &self.shared)))
    }

    fn expose(&self, _: Bytes) -> Result<Box<dyn Exposed>> {
        Err(Error::Unsupported("RDMA READ with a key"))
    }

    fn poll(&self, completions: &mut Vec<Completion>) -> Backlog {
        let (Shared { seals, starved, finished, .. }, polled) =
            (&*self.shared, &mut *self.polled.borrow_mut());
        if seals.keyring.changes() != seals.changes_seen.get() {
            seals.change_keys();
        }
        let backlog = self.inner.poll(polled);
        for completion in polled.drain(..) {
            match completion {
                Completion::Datagrams { bytes, stride } => {
                    self.open_train(bytes, stride, completions)
                }
                Completion::Packet { token, bytes } => {
                    let text = seals.link(token).and_then(|link| link.open(bytes));
                    completions.extend(text.map(|bytes| Completion::Packet { token, bytes }));
                }
                Completion::Sent { token, .. }
                    if seals.link(token).is_some_and(|it| it.was_handshake()) => {}
                other => completions.push(other),
            }
        }
        starved
            .take()
            .into_iter()
            .filter_map(|token| seals.link(token))
            .for_each(|link| link.resume());
        completions.append(&mut finished.borrow_mut());
        backlog
    }

    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.shared.finished.borrow().is_empty() {
            return Poll::Ready(());
        }
        self.shared.poller.set(Some(cx.waker().clone()));
        self.inner.poll_ready(cx)
    }

    fn arm(&self) {
        self.inner.arm();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inner.descriptor().filter(|_| self.shared.finished.borrow().is_empty())
    }
}

/// A listener or a request, whose link is to be sealed.
struct Sealing<T>(T, Rc<Shared>);

impl Listener for Sealing<Box<dyn Listener>> {
    fn address(&self) -> SocketAddr {
        self.0.address()
    }

    fn take_request(&self) -> Option<Box<dyn Request>> {
        Some(Box::new(Sealing(self.0.take_request()?, self.1.clone())))
    }
}

impl Request for Sealing<Box<dyn Request>> {
    fn private_data(&self) -> &[u8] {
        self.0.private_data()
    }

    fn accept(self: Box<Self>, token: Token, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        let prologue = super::handshake::Prologue::new(self.0.private_data(), private_data);
        Ok(SealedLink::accepted(self.0.accept(token, private_data)?, token, &self.1, prologue))
    }

    fn reject(self: Box<Self>, private_data: &[u8]) {
        self.0.reject(private_data);
    }
}
