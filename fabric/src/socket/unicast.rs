//! Receives the datagrams for this node alone. The nodes of a host share the port of the groups, and
//! the kernel would give such a datagram to only one of them.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use socket2::Socket;

use super::device::{Endpoint, Sockets};
use super::inlet::Inlet;
use super::udp;
use crate::error::Doing;
use crate::{Backlog, Completion, Result, Token};

pub struct UdpUnicast {
    sockets: Rc<Sockets>,
    token: Token,
    socket: Socket,
    inlet: Inlet,
}

impl UdpUnicast {
    pub fn open(sockets: &Rc<Sockets>, token: Token, address: SocketAddr) -> Result<Rc<Self>> {
        let socket = udp::roomy_socket(address.ip()).doing("open a UDP socket")?;
        let is_shared = address.port() == sockets.tuning.multicast_port;
        socket
            .set_reuse_address(is_shared)
            .and(socket.bind(&address.into()))
            .doing("take the UDP port with the number of the TCP port")?;
        let inlet = Inlet::default();
        let unicast = Rc::new(Self { sockets: sockets.clone(), token, socket, inlet });
        sockets.watch(token, &unicast.socket, Rc::<Self>::downgrade(&unicast))?;
        Ok(unicast)
    }
}

impl Endpoint for UdpUnicast {
    fn has_datagrams(&self) -> bool {
        true
    }

    fn receive(&self, completions: &mut Vec<Completion>, on_chance: bool) -> Backlog {
        self.inlet.receive((&self.sockets, &self.socket), completions, on_chance)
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
