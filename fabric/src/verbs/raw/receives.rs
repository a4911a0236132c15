//! Receive queues, kept filled from the pool.

use std::cell::RefCell;
use std::ffi::c_int;
use std::io;
use std::ptr;

use super::completion_queue::{Work, WorkCompletion};
use super::{Owned, checked, sys};
use crate::memory::{Buffer, Carver, Pool};
use crate::os::Plain;
use crate::sizes::{DATAGRAM_SLOT, LINK_PACKET};

/// A datagram lands 40 bytes into its receive, after the routing header. The receive starts 24
/// bytes into a slot, which puts the datagram on a cache line.
const DATAGRAM_SKIP: usize = 24;
const ROUTING_HEADER: usize = 40;

const CHAIN: usize = 32;

/// The buffers that one queue has been given. Its owner drops it after the queue.
pub(super) struct Receives {
    work: Work,
    serial: u32,
    posted: Vec<Option<Buffer>>,
    vacant: Vec<u32>,
    carver: Carver,
}

impl Receives {
    pub fn new(work: Work, serial: u32, depth: usize) -> Self {
        let (posted, vacant) = (0..depth as u32).map(|slot| (None, slot)).unzip();
        Self { work, serial, posted, vacant, carver: Carver::default() }
    }

    /// A slot's size, where its receive starts, and how far into that the payload does.
    fn layout(&self) -> (usize, usize, usize) {
        match self.work {
            Work::DatagramReceive => (DATAGRAM_SLOT, DATAGRAM_SKIP, ROUTING_HEADER),
            _ => (LINK_PACKET, 0, 0),
        }
    }

    /// Once an eighth of the queue or a whole chain is vacant.
    #[inline]
    fn is_low(&self) -> bool {
        self.vacant.len() >= self.posted.len().div_ceil(8).clamp(1, CHAIN)
    }

    #[inline]
    pub fn refill(
        &mut self,
        pool: &Pool,
        key: u32,
        post: impl Fn(*mut sys::ibv_recv_wr) -> c_int,
    ) -> io::Result<()> {
        if self.is_low() { self.post_chains(pool, key, post) } else { Ok(()) }
    }

    #[inline(never)]
    fn post_chains(
        &mut self,
        pool: &Pool,
        key: u32,
        post: impl Fn(*mut sys::ibv_recv_wr) -> c_int,
    ) -> io::Result<()> {
        let (size, skip, _) = self.layout();
        while self.is_low() {
            let mut entries: [sys::ibv_sge; CHAIN] = Plain::zeroed();
            let mut requests: [sys::ibv_recv_wr; CHAIN] = Plain::zeroed();
            let mut chain = ptr::null_mut();
            for (request, entry) in requests.iter_mut().zip(&mut entries) {
                let Some(&slot) = self.vacant.last() else { break };
                let Some(mut buffer) = self.carver.cut(size, || pool.registered()) else { break };
                let addr = buffer[skip..].as_mut_ptr().expose_provenance() as u64;
                *entry = sys::ibv_sge { addr, length: (size - skip) as u32, lkey: key };
                let wr_id = self.work.id(self.serial, slot);
                *request = sys::ibv_recv_wr { wr_id, next: chain, sg_list: entry, num_sge: 1 };
                chain = request;
                self.posted[slot as usize] = Some(buffer);
                self.vacant.pop();
            }
            if chain.is_null() {
                break;
            }
            checked(post(chain))?;
        }
        Ok(())
    }

    /// Frees the slot, and gives what was received if the receive succeeded.
    pub fn take(&mut self, completion: &WorkCompletion) -> Option<Buffer> {
        let slot = completion.number();
        let posted = self.posted.get_mut(slot as usize)?;
        let buffer = posted.take_if(|_| completion.is(self.work, self.serial))?;
        self.vacant.push(slot);
        let (size, skip, header) = self.layout();
        (completion.succeeded() && (header..=size - skip).contains(&completion.len()))
            .then(|| buffer.narrow(skip + header..skip + completion.len()))
    }
}

/// The receive queue of all links.
pub struct SharedReceives {
    pub(super) raw: Owned<sys::ibv_srq>,
    receives: RefCell<Receives>,
}

impl SharedReceives {
    pub(super) fn new(protection: &Owned<sys::ibv_pd>, depth: usize) -> io::Result<Self> {
        let mut attributes = sys::ibv_srq_init_attr::zeroed();
        attributes.attr.max_wr = depth as u32;
        attributes.attr.max_sge = 1;
        // SAFETY: the domain drops this before its protection domain.
        let raw = unsafe {
            Owned::new(sys::ibv_create_srq(protection.get(), &mut attributes), sys::ibv_destroy_srq)
        }?;
        Ok(Self { raw, receives: Receives::new(Work::LinkReceive, 0, depth).into() })
    }

    pub fn is_at(&self, address: usize) -> bool {
        self.raw.get().addr() == address
    }

    #[inline]
    pub(super) fn refill(&self, pool: &Pool, key: u32) -> io::Result<()> {
        self.receives.borrow_mut().refill(pool, key, |chain| {
            // SAFETY: the chain is whole, and its buffers are kept until they complete.
            unsafe { sys::ibv_post_srq_recv(self.raw.get(), chain, &mut ptr::null_mut()) }
        })
    }

    pub fn take(&self, completion: &WorkCompletion) -> Option<Buffer> {
        self.receives.borrow_mut().take(completion)
    }
}
