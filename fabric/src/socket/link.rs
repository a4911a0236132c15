//! A link over one TCP connection.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use super::batch::Direct;
use super::device::{Endpoint, Sockets};
use super::handshake::Task;
use super::packets::{LONGEST, PACKET, Partial, Writer};
use super::progress::Progress;
use crate::error::Doing;
use crate::ids::{IdEntry, IdState, PortSpace};
use crate::memory::Buffer;
use crate::{
    Backlog, Completion, Error, Fault, Link, RemoteBytes, Result, SendLimits, SendQueue,
    SendRequest, Token,
};

const DEPTH: usize = 16;

pub struct TcpLink {
    sockets: Rc<Sockets>,
    token: Token,
    handshake: Cell<Option<Task>>,
    stream: OnceCell<TcpStream>,
    partial: RefCell<Partial>,
    writer: RefCell<Writer>,
    progress: Progress,
    is_local: Cell<bool>,
    pub entry: IdEntry,
}

impl TcpLink {
    pub fn new(sockets: &Rc<Sockets>, token: Token) -> Rc<Self> {
        Rc::new(Self {
            sockets: sockets.clone(),
            token,
            handshake: Cell::new(None),
            stream: OnceCell::new(),
            partial: RefCell::default(),
            writer: RefCell::default(),
            progress: Progress::new(token),
            is_local: false.into(),
            entry: sockets.ids.enter(token, PortSpace::Tcp, IdState::Connect),
        })
    }

    pub fn keep(&self, handshake: Task) {
        self.handshake.set(Some(handshake));
    }

    pub fn attach(self: &Rc<Self>, stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true).doing("set TCP_NODELAY")?;
        let peer = stream.peer_addr().ok();
        self.entry.update(|id| (id.source, id.destination) = (stream.local_addr().ok(), peer));
        if peer.is_none_or(|peer| self.may_be_local(peer.ip())) {
            self.is_local.set(true);
            self.sockets.local_links.update(|count| count + 1);
        }
        let stream = self.stream.get_or_init(|| stream);
        self.sockets.watch(self.token, stream, Rc::<Self>::downgrade(self))
    }

    fn may_be_local(&self, peer: IpAddr) -> bool {
        peer == self.sockets.address
            || !matches!(crate::interface_of(peer), Err(Error::NotLocal { .. }))
    }

    fn fail(&self, stream: &TcpStream, error: &io::Error) {
        tracing::debug!(%error, "a TCP link ended");
        self.sockets.forget(self.token, stream);
        self.sockets.complete(Completion::Failed { token: self.token, fault: Fault::Disconnected });
    }
}

impl SendQueue for TcpLink {
    fn limits(&self) -> SendLimits {
        SendLimits {
            depth: DEPTH,
            packet: PACKET,
            longest: LONGEST,
            inline: LONGEST,
            registered: false,
        }
    }

    fn post(&self, sends: &mut Vec<SendRequest>) -> Result<()> {
        self.writer.borrow_mut().queue.extend(sends.drain(..));
        if !self.progress.is_blocked() {
            self.resume_sending();
        }
        Ok(())
    }
}

impl Link for TcpLink {
    fn can_read(&self) -> bool {
        false
    }

    fn read(&self, _: RemoteBytes, _: Buffer) -> Result<()> {
        Err(Error::Unsupported("RDMA READ"))
    }
}

impl Endpoint for TcpLink {
    fn has_datagrams(&self) -> bool {
        false
    }

    fn receive(&self, completions: &mut Vec<Completion>, _: bool) -> Backlog {
        let Some(stream) = self.stream.get() else { return Backlog::Unknown };
        let read = self.sockets.reader.borrow_mut().read(
            &mut Direct(stream),
            &mut self.partial.borrow_mut(),
            |size| self.sockets.receive_block(size),
            |bytes| completions.push(Completion::Packet { token: self.token, bytes }),
        );
        if let Err(error) = read
            && error.kind() != io::ErrorKind::WouldBlock
        {
            self.fail(stream, &error);
        }
        Backlog::Unknown
    }

    fn unblocked_socket(&self) -> Option<BorrowedFd<'_>> {
        self.stream.get().filter(|_| !self.progress.is_blocked()).map(AsFd::as_fd)
    }

    fn resume_sending(&self) {
        let Some(stream) = self.stream.get() else { return };
        let written = self.writer.borrow_mut().write(stream, |send| self.progress.count(send));
        // After an error, reading finds what the peer sent last, and then the end.
        let _ = self.progress.report(&self.sockets, stream, written);
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        self.sockets.local_links.update(|count| count - usize::from(self.is_local.get()));
        if let Some(stream) = self.stream.get() {
            self.sockets.forget(self.token, stream);
        }
    }
}
