//! All groups on one UDP socket, save that each group of one has its own.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use fabricast_wire::is_group_of_one;
use rustc_hash::FxHashMap;
use socket2::Socket;

use super::device::{Endpoint, Sockets};
use super::inlet::Inlet;
use super::progress::Progress;
use super::trains::{MAX_SEGMENTS, MAX_TRAIN, PREFIX, Train};
use super::udp::{self, Udp};
use super::unicast::UdpUnicast;
use crate::error::Doing;
use crate::ids::{IdEntry, IdState, PortSpace};
use crate::{
    AddressHandle, Backlog, Completion, Error, EventKind, Fault, Membership, Multicast, Result,
    SendLimits, SendQueue, SendRequest, Token,
};

const DEPTH: usize = 256;

pub struct UdpMulticast {
    sockets: Rc<Sockets>,
    token: Token,
    udp: Udp,
    segmenting: Cell<bool>,
    queue: RefCell<Vec<SendRequest>>,
    progress: Progress,
    inlet: Inlet,
    /// The way to each group of one.
    nodes: RefCell<FxHashMap<Ipv4Addr, (Socket, IdEntry)>>,
    /// This node's own such group.
    own: RefCell<Option<(Ipv4Addr, Rc<UdpUnicast>, IdEntry)>>,
    entry: IdEntry,
}

fn enter(
    sockets: &Sockets,
    token: Token,
    from: Option<SocketAddr>,
    to: Option<SocketAddr>,
) -> IdEntry {
    let entry = sockets.ids.enter(token, PortSpace::Udp, IdState::AddrBound);
    entry.update(|id| (id.source, id.destination) = (from, to));
    entry
}

impl UdpMulticast {
    pub fn open(sockets: &Rc<Sockets>, token: Token) -> Result<Rc<Self>> {
        if sockets.address == Ipv6Addr::LOCALHOST {
            return Err(Error::Unsupported("multicast on IPv6's loopback"));
        }
        let port = sockets.tuning.multicast_port;
        let udp = match Udp::open(sockets, &crate::interface_of(sockets.address)?) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                return Err(Error::MulticastPortInUse(port));
            }
            opened => opened.doing("open a UDP socket on `multicast_port`")?,
        };
        let entry = enter(sockets, token, Some((sockets.address, port).into()), None);
        let multicast = Rc::new(Self {
            sockets: sockets.clone(),
            token,
            udp,
            segmenting: true.into(),
            queue: Vec::with_capacity(DEPTH).into(),
            progress: Progress::new(token),
            inlet: Inlet::default(),
            nodes: RefCell::default(),
            own: RefCell::default(),
            entry,
        });
        sockets.watch(token, &multicast.udp.socket, Rc::<Self>::downgrade(&multicast))?;
        Ok(multicast)
    }

    /// Looping back makes a member of the group read all that it sends.
    fn may_be_wanted_here(&self, group: Ipv4Addr) -> bool {
        let Sockets { local_links, tuning, .. } = &*self.sockets;
        local_links.get() > 0 || tuning.discovery_group.is_none_or(|it| it == group)
    }

    fn send_queued(&self) -> io::Result<()> {
        let queue = &mut *self.queue.borrow_mut();
        let mut rest = &queue[..];
        let result = self.send_from(&mut rest);
        match rest.len() {
            0 => queue.clear(),
            left => drop(queue.drain(..queue.len() - left)),
        }
        result
    }

    #[inline]
    fn send_from(&self, queue: &mut &[SendRequest]) -> io::Result<()> {
        while let Some(first) = queue.first() {
            let group = Ipv4Addr::from_bits(first.to.map_or(0, |handle| handle.0 as u32));
            let most = if self.segmenting.get() { MAX_SEGMENTS } else { 1 };
            let train = Train::at_front(queue.iter().take(most).map(|it| (it.to, it.size())));
            let nodes = self.nodes.borrow();
            let own_socket = nodes.get(&group).map(|(socket, _)| socket);
            let sent = match own_socket {
                Some(socket) => train.send(socket, None, queue.iter()),
                None if !is_group_of_one(group) => {
                    self.udp.loop_back(self.may_be_wanted_here(group))?;
                    train.send(&self.udp.socket, Some(self.udp.address_of(group)), queue.iter())
                }
                None => Ok(()),
            };
            match sent {
                // The interface cannot checksum, which segmentation needs.
                Err(error) if train.count > 1 && error.raw_os_error() == Some(libc::EIO) => {
                    self.segmenting.set(false);
                    continue;
                }
                // A full interface queue or a firewall loses datagrams, as any network may.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EPERM)) => {
                }
                Err(error) if let Some(socket) = own_socket => {
                    // Any other error is that node's trouble, and a loss too.
                    if error.kind() == io::ErrorKind::WouldBlock {
                        return self.sockets.watch_once_for_room(self.token, socket.as_fd());
                    }
                }
                other => other?,
            }
            let (sent, rest) = queue.split_at(train.count);
            sent.iter().for_each(|send| self.progress.count(send));
            *queue = rest;
        }
        Ok(())
    }
}

impl SendQueue for UdpMulticast {
    fn limits(&self) -> SendLimits {
        // With the interface down there is no route to ask, and nothing will go anyway.
        let possible = self.udp.largest().unwrap_or(1232).clamp(256, MAX_TRAIN);
        let packet = self.sockets.tuning.largest_datagram(possible) - PREFIX;
        SendLimits { depth: DEPTH, packet, longest: packet, inline: packet, registered: false }
    }

    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
        self.queue.borrow_mut().append(sends);
        if !self.progress.is_blocked() {
            self.resume_sending();
        }
        Ok(())
    }
}

impl Multicast for UdpMulticast {
    fn join(&self, group: Ipv4Addr, membership: Membership) -> Result<()> {
        self.leave(group);
        match membership {
            Membership::Full => self.udp.set_member(group, true).doing("join a group")?,
            Membership::SendOnly => {}
            Membership::SendTo(node) => {
                let socket =
                    udp::connect(&self.sockets, node).doing("open a UDP socket to a node")?;
                let source = socket.local_addr().ok().and_then(|it| it.as_socket());
                let entry = enter(&self.sockets, self.token, source, Some(node));
                self.nodes.borrow_mut().insert(group, (socket, entry));
            }
            Membership::ListenAt(address) => {
                // First, because the new one takes over its token.
                self.own.take();
                let unicast = UdpUnicast::open(&self.sockets, Token(!self.token.0), address)?;
                let entry = enter(&self.sockets, self.token, Some(address), None);
                self.own.replace(Some((group, unicast, entry)));
            }
        }
        self.entry.update(|id| id.groups.extend((!is_group_of_one(group)).then_some(group)));
        self.sockets.events.raise(self.token, EventKind::Joined { group });
        Ok(())
    }

    fn handle(&self, group: Ipv4Addr) -> Option<AddressHandle> {
        Some(AddressHandle(group.to_bits().into()))
    }

    fn leave(&self, group: Ipv4Addr) {
        self.entry.update(|id| id.groups.retain(|each| *each != group));
        if self.nodes.borrow_mut().remove(&group).is_some() {
            // The queue may have been waiting for room in that socket.
            self.resume_sending();
        }
        self.own.borrow_mut().take_if(|(own, ..)| *own == group);
        // It fails if we were no member, which is what the caller wants.
        let _ = self.udp.set_member(group, false);
    }

    fn capacity(&self) -> usize {
        // The kernel charges a datagram for its whole buffer and its bookkeeping.
        self.udp.socket.recv_buffer_size().unwrap_or_default() / 3
    }
}

impl Endpoint for UdpMulticast {
    fn has_datagrams(&self) -> bool {
        true
    }

    fn receive(&self, completions: &mut Vec<Completion>, on_chance: bool) -> Backlog {
        self.inlet.receive((&self.sockets, &self.udp.socket), completions, on_chance)
    }

    fn unblocked_socket(&self) -> Option<BorrowedFd<'_>> {
        (!self.progress.is_blocked()).then(|| self.udp.socket.as_fd())
    }

    fn resume_sending(&self) {
        if let Err(error) =
            self.progress.report(&self.sockets, &self.udp.socket, self.send_queued())
        {
            tracing::debug!(%error, "cannot send to a group");
            self.queue.borrow_mut().clear();
            let fault = Fault::QueuePairError;
            self.sockets.complete(Completion::Failed { token: self.token, fault });
        }
    }
}

impl Drop for UdpMulticast {
    fn drop(&mut self) {
        self.sockets.forget(self.token, &self.udp.socket);
    }
}
