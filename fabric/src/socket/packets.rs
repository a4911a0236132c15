//! Packets on a byte stream: a 16-byte prefix that holds the length, then the packet, padded to
//! 16 bytes so that the next one is aligned too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::rc::{Rc, Weak};

use socket2::SockRef;

use crate::SendRequest;
use crate::memory::{Block, Buffer, Bytes};

const PREFIX: usize = 16;
/// With its prefix, a packet fits the smallest block.
pub const MAX_PACKET: usize = (64 << 10) - PREFIX;
const PACKETS_PER_WRITE: usize = 16;

fn size_on_stream(packet: usize) -> usize {
    PREFIX + packet.next_multiple_of(16)
}

/// The start of a link's next packet, kept while another link uses the reader.
pub type Stash = Rc<RefCell<Vec<u8>>>;

/// One receive buffer for all links, as a shared receive queue would be.
#[derive(Default)]
pub struct Reader {
    buffer: Option<Buffer>,
    /// How much of `buffer` is the start of a packet, and whose.
    filled: usize,
    owner: Weak<RefCell<Vec<u8>>>,
}

impl Reader {
    /// Reads once, and hands over each packet that is then whole.
    pub fn read(
        &mut self,
        mut stream: &TcpStream,
        stash: &Stash,
        next_block: impl FnOnce() -> Option<Block>,
        mut packet: impl FnMut(Bytes),
    ) -> io::Result<()> {
        self.prepare(stash, next_block);
        let buffer = self.buffer.as_mut().ok_or(io::ErrorKind::OutOfMemory)?;
        match stream.read(&mut buffer[self.filled..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => self.filled += count,
        }
        while let Some(prefix) = buffer[..self.filled].first_chunk() {
            let len = u32::from_le_bytes(*prefix) as usize;
            if len > MAX_PACKET {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let Some(rest) = self.filled.checked_sub(size_on_stream(len)) else { break };
            packet(buffer.split_to(size_on_stream(len)).freeze(PREFIX..PREFIX + len));
            self.filled = rest;
        }
        Ok(())
    }

    /// Leaves this link's partial packet at the front of a buffer with room for all of it.
    fn prepare(&mut self, stash: &Stash, next_block: impl FnOnce() -> Option<Block>) {
        let roomy = self.buffer.as_ref().is_some_and(|it| it.len() >= size_on_stream(MAX_PACKET));
        if roomy && self.owner.as_ptr() == Rc::as_ptr(stash) {
            return;
        }
        if let (Some(owner), Some(buffer)) = (self.owner.upgrade(), &self.buffer) {
            owner.borrow_mut().extend_from_slice(&buffer[..self.filled]);
        }
        if !roomy {
            self.buffer = next_block().map(Block::into_buffer);
        }
        let mut partial = stash.borrow_mut();
        if let Some(buffer) = &mut self.buffer {
            buffer[..partial.len()].copy_from_slice(&partial);
        }
        (self.filled, self.owner) = (partial.len(), Rc::downgrade(stash));
        partial.clear();
    }
}

/// The packets of one link that the kernel has not yet taken.
#[derive(Default)]
pub struct Writer {
    pub queue: VecDeque<SendRequest>,
    /// How much of the first packet has gone.
    written: usize,
}

impl Writer {
    /// Writes until all has gone or the socket is full.
    pub fn write(
        &mut self,
        stream: &TcpStream,
        mut sent: impl FnMut(&SendRequest),
    ) -> io::Result<()> {
        while !self.queue.is_empty() {
            self.written += self.write_once(stream)?;
            while let Some(send) = self.queue.front()
                && let Some(rest) = self.written.checked_sub(size_on_stream(send.size()))
            {
                sent(send);
                self.written = rest;
                self.queue.pop_front();
            }
        }
        Ok(())
    }

    fn write_once(&self, stream: &TcpStream) -> io::Result<usize> {
        let mut prefixes = [[0; PREFIX]; PACKETS_PER_WRITE];
        let mut slices = [IoSlice::new(&[]); 4 * PACKETS_PER_WRITE];
        let mut count = 0;
        for (send, prefix) in self.queue.iter().zip(&mut prefixes) {
            let size = send.size();
            *prefix = (size as u128).to_le_bytes();
            let body = send.body.as_deref().unwrap_or_default();
            let padding = &[0; 16][..size.next_multiple_of(16) - size];
            for part in [&prefix[..], &send.head, body, padding] {
                slices[count] = IoSlice::new(part);
                count += usize::from(!part.is_empty());
            }
        }
        let mut unsent = &mut slices[..count];
        IoSlice::advance_slices(&mut unsent, self.written);
        SockRef::from(stream).send_vectored_with_flags(unsent, libc::MSG_NOSIGNAL)
    }
}
