//! Send completions for a socket.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;

use super::device::Sockets;
use crate::{Completion, SendRequest, Token};

pub struct Progress {
    token: Token,
    unsignalled: Cell<usize>,
    signalled: Cell<usize>,
    blocked: Cell<bool>,
}

impl Progress {
    pub fn new(token: Token) -> Self {
        Self { token, unsignalled: 0.into(), signalled: 0.into(), blocked: false.into() }
    }

    /// Whether the socket is full, and will say when it has room.
    pub fn is_blocked(&self) -> bool {
        self.blocked.get()
    }

    /// Counts a send that the kernel has taken.
    pub fn count(&self, send: &SendRequest) {
        self.unsignalled.update(|count| count + 1);
        if send.signal {
            self.signalled.update(|count| count + self.unsignalled.take());
        }
    }

    /// Completes what was counted, and waits for room if the writing ended for want of it.
    pub fn report(
        &self,
        sockets: &Sockets,
        fd: impl AsFd,
        written: io::Result<()>,
    ) -> io::Result<()> {
        if let slots @ 1.. = self.signalled.take() {
            sockets.complete(Completion::Sent { token: self.token, slots });
        }
        let blocked = matches!(&written, Err(error) if error.kind() == io::ErrorKind::WouldBlock);
        if self.blocked.replace(blocked) != blocked {
            sockets.watch_for_room(self.token, fd, blocked)?;
        }
        if blocked { Ok(()) } else { written }
    }
}
