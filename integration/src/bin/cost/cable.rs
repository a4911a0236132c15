//! A back end that does nearly nothing: one link between two nodes, with the limits of verbs.
//! Packets move only in [`End::carry`], which stands for the work of the NICs.

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use fabricast_fabric::memory::{Buffer, Bytes, Carver, Pool};
use fabricast_fabric::*;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

struct State {
    address: SocketAddr,
    events: (UnboundedSender<Event>, RefCell<UnboundedReceiver<Event>>),
    pool: OnceCell<Pool>,
    receives: RefCell<Carver>,
    listener: Cell<Token>,
    link: Cell<Token>,
    request: Cell<Option<Vec<u8>>>,
    posted: RefCell<Vec<SendRequest>>,
    unsignalled: Cell<usize>,
    completions: RefCell<Vec<Completion>>,
}

/// It is every resource of its node at once.
#[derive(Clone)]
pub struct End {
    here: Rc<State>,
    there: Rc<State>,
}

pub fn cable(addresses: [SocketAddr; 2]) -> [End; 2] {
    let [a, b] = addresses.map(|address| {
        let (sender, receiver) = unbounded_channel();
        Rc::new(State {
            address,
            events: (sender, receiver.into()),
            pool: OnceCell::new(),
            receives: RefCell::default(),
            listener: Token(0).into(),
            link: Token(0).into(),
            request: None.into(),
            posted: RefCell::default(),
            unsignalled: 0.into(),
            completions: RefCell::default(),
        })
    });
    [End { here: a.clone(), there: b.clone() }, End { here: b, there: a }]
}

impl End {
    /// Takes what was posted to the other end. True if there was anything.
    pub fn carry(&self) -> bool {
        let Self { here, there } = self;
        let sends = here.posted.borrow_mut().drain(..).fold(0, |count, send| {
            let block = || there.pool.get()?.registered();
            let mut buffer = there.receives.borrow_mut().cut(send.size(), block).unwrap();
            let end = send.parts().fold(0, |start, part| {
                buffer[start..][..part.len()].copy_from_slice(part);
                start + part.len()
            });
            let packet =
                Completion::Packet { token: there.link.get(), bytes: buffer.narrow(0..end) };
            there.completions.borrow_mut().push(packet);
            here.unsignalled.update(|slots| slots + 1);
            if send.signal {
                let (token, slots) = (here.link.get(), here.unsignalled.take());
                here.completions.borrow_mut().push(Completion::Sent { token, slots });
            }
            count + 1
        });
        sends > 0
    }

    fn raise_there(&self, token: Token, kind: EventKind) {
        self.there.events.0.send(Event { token, kind }).unwrap();
    }
}

impl Fabric for End {
    fn name(&self) -> &'static str {
        "cable"
    }

    fn lockable(&self) -> Option<usize> {
        None
    }

    fn open(&self, _: Token, pool: &Pool) -> Result<Rc<dyn Device>> {
        self.here.pool.get_or_init(|| pool.clone());
        Ok(Rc::new(self.clone()))
    }

    fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Event> {
        self.here.events.1.borrow_mut().poll_recv(cx).map(Option::unwrap)
    }
}

impl Device for End {
    fn listen(&self, token: Token, _: u16) -> Result<Box<dyn Listener>> {
        self.here.listener.set(token);
        Ok(Box::new(self.clone()))
    }

    fn connect(&self, token: Token, _: SocketAddr, private_data: &[u8]) -> Result<Rc<dyn Link>> {
        self.here.link.set(token);
        self.there.request.set(Some(private_data.into()));
        self.raise_there(self.there.listener.get(), EventKind::ConnectRequest);
        Ok(Rc::new(self.clone()))
    }

    fn multicast(&self, _: Token) -> Result<Rc<dyn Multicast>> {
        Err(Error::Unsupported("multicast"))
    }

    fn expose(&self, _: Bytes) -> Result<Box<dyn Exposed>> {
        Err(Error::Unsupported("RDMA READ"))
    }

    fn poll(&self, completions: &mut Vec<Completion>) -> Backlog {
        let mut waiting = self.here.completions.borrow_mut();
        if !waiting.is_empty() {
            std::mem::swap(completions, &mut waiting);
        }
        Backlog::None
    }

    fn poll_ready(&self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

impl Listener for End {
    fn address(&self) -> SocketAddr {
        self.here.address
    }

    fn take_request(&self) -> Option<Box<dyn Request>> {
        Some(Box::new(Call(self.clone(), self.here.request.take()?)))
    }
}

struct Call(End, Vec<u8>);

impl Request for Call {
    fn private_data(&self) -> &[u8] {
        &self.1
    }

    fn accept(self: Box<Self>, token: Token, answer: &[u8]) -> Result<Rc<dyn Link>> {
        let (end, private_data) = (self.0, answer.into());
        end.here.link.set(token);
        end.raise_there(end.there.link.get(), EventKind::Established { private_data });
        Ok(Rc::new(end))
    }

    fn reject(self: Box<Self>, _: &[u8]) {
        panic!("the nodes refuse each other");
    }
}

impl SendQueue for End {
    fn limits(&self) -> SendLimits {
        SendLimits { depth: 32, packet: 16 << 10, longest: 16 << 10, inline: 220, registered: true }
    }

    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
        match &mut *self.here.posted.borrow_mut() {
            posted if posted.is_empty() => std::mem::swap(posted, sends),
            posted => queue_behind(posted, sends),
        }
        Ok(())
    }
}

impl Link for End {
    fn can_read(&self) -> bool {
        false
    }

    fn read(&self, _: RemoteBytes, _: Buffer) -> Result<()> {
        Err(Error::Unsupported("RDMA READ"))
    }
}

#[cold]
#[inline(never)]
fn queue_behind(posted: &mut Vec<SendRequest>, sends: &mut Vec<SendRequest>) {
    posted.append(sends);
}
