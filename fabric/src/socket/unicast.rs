//! Receives the datagrams for this node alone. The nodes of a host share the port of the groups, and
//! the kernel would give such a datagram to only one of them.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use socket2::Socket;

use super::device::{Endpoint, Sockets};
use super::inlet::Inlet;
use super::udp;
use crate::error::Doing;
use crate::{Backlog, Completion, Result, Token};

/// The sender of one in so many lone datagrams is looked up. It is prime, so that senders who
/// take turns are all seen.
const LOOK_EVERY: u32 = 61;
/// A sender that is seen so often in a row gets the shortcut.
const SIGHTINGS: u32 = 8;

pub struct UdpUnicast {
    sockets: Rc<Sockets>,
    token: Token,
    socket: Socket,
    inlet: Rc<Inlet>,
    /// `None` in a shortcut.
    lookout: Option<Lookout>,
}

#[derive(Default)]
struct Lookout {
    lone_datagrams: Cell<u32>,
    sightings: Cell<(Option<SocketAddr>, u32)>,
    /// A second socket on the same port, connected to the usual sender. For it the kernel looks up
    /// no route, which saves a quarter of a microsecond on each datagram.
    shortcut: RefCell<Option<Rc<UdpUnicast>>>,
}

fn bind(sockets: &Sockets, address: SocketAddr) -> io::Result<Socket> {
    let socket = udp::roomy_socket(address.ip())?;
    socket.set_reuse_address(address.port() == sockets.tuning.multicast_port)?;
    // For the shortcut. Unlike the option above, it lets no other user in.
    socket.set_reuse_port(true)?;
    socket.bind(&address.into()).map(|()| socket)
}

impl UdpUnicast {
    pub fn open(sockets: &Rc<Sockets>, token: Token, address: SocketAddr) -> Result<Rc<Self>> {
        let socket =
            bind(sockets, address).doing("take the UDP port with the number of the TCP port")?;
        let (inlet, lookout) = (Rc::default(), Some(Lookout::default()));
        Self { sockets: sockets.clone(), token, socket, inlet, lookout }.watched()
    }

    fn watched(self) -> Result<Rc<Self>> {
        let this = Rc::new(self);
        this.sockets.watch(this.token, &this.socket, Rc::<Self>::downgrade(&this)).map(|()| this)
    }

    fn open_shortcut(&self, sender: SocketAddr) -> Option<Rc<Self>> {
        let socket = bind(&self.sockets, self.socket.local_addr().ok()?.as_socket()?).ok()?;
        socket.connect(&sender.into()).ok()?;
        let (sockets, inlet) = (self.sockets.clone(), self.inlet.clone());
        let token = Token(self.token.0 ^ (1 << 62));
        Self { sockets, token, socket, inlet, lookout: None }.watched().ok()
    }

    /// Notes who sent the next datagram. `None` if none has come.
    #[cold]
    fn look(&self, lookout: &Lookout, completions: &mut Vec<Completion>) -> Option<()> {
        let sender = self.socket.peek_sender().ok()?.as_socket()?;
        let (last, count) = lookout.sightings.get();
        let count = if last == Some(sender) { count + 1 } else { 1 };
        lookout.sightings.set((Some(sender), count % SIGHTINGS));
        lookout.lone_datagrams.set(0);
        if count == SIGHTINGS {
            // With two busy senders, one socket is quicker than two.
            match lookout.shortcut.take() {
                Some(old) => _ = old.receive(completions, false),
                None => _ = lookout.shortcut.replace(self.open_shortcut(sender)),
            }
        }
        Some(())
    }
}

impl Endpoint for UdpUnicast {
    fn has_datagrams(&self) -> bool {
        true
    }

    fn receive(&self, completions: &mut Vec<Completion>, on_chance: bool) -> Backlog {
        let lookout = self.lookout.as_ref().filter(|_| on_chance);
        if let Some(lookout) = lookout.filter(|it| it.lone_datagrams.get() >= LOOK_EVERY)
            && self.look(lookout, completions).is_none()
        {
            return Backlog::None;
        }
        let before = completions.len();
        let backlog = self.inlet.receive((&self.sockets, &self.socket), completions, on_chance);
        if let Some(Lookout { lone_datagrams, .. }) = lookout {
            // A change of sockets would reorder a stream, which gains little by it.
            match completions.len() - before {
                0 => {}
                1 => lone_datagrams.update(|count| count + 1),
                _ => lone_datagrams.set(0),
            }
        }
        backlog
    }

    fn resume_sending(&self) {}

    fn unblocked_socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }
}

impl Drop for UdpUnicast {
    fn drop(&mut self) {
        self.sockets.forget(self.token, &self.socket);
    }
}
