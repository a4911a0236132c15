//! A QP, and the work that it has been given.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::ptr;
use std::rc::Rc;

use sys::ibv_send_flags as Flags;

use super::completion_queue::{Work, WorkCompletion};
use super::connection_manager::{CmId, PortSpace};
use super::domain::{Domain, GroupAddress};
use super::receives::Receives;
use super::{checked, sys};
use crate::memory::{Buffer, Bytes};
use crate::os::Plain;
use crate::{AddressHandle, Membership, RemoteBytes, SendRequest};

/// No verb tells the inline limit, so these are tried in turn. 220 fills a 256-byte ConnectX entry.
const INLINE_SIZES: [u32; 4] = [220, 96, 48, 0];
/// 80 us, in place of the 655 ms that rdma_cm sets.
const RECEIVER_NOT_READY_TIMER: u8 = 6;

/// What the device may touch until a send completes.
enum Held {
    Send { _memory: Option<SendRequest>, _address: Option<Rc<GroupAddress>> },
    Read { into: Buffer, len: usize },
    Write { _from: Bytes },
}

#[derive(Default)]
struct Sends {
    held: VecDeque<Held>,
    /// The number of the first in `held`.
    oldest: u32,
    chain: Vec<(sys::ibv_send_wr, [sys::ibv_sge; 2])>,
}

pub struct QueuePair {
    pub has_failed: Cell<bool>,
    number: u32,
    inline: usize,
    serial: u32,
    groups: RefCell<Vec<Ipv4Addr>>,
    sends: RefCell<Sends>,
    receives: RefCell<Receives>,
    id: Rc<CmId>,
    domain: Rc<Domain>,
}

impl QueuePair {
    pub fn new(domain: &Rc<Domain>, id: &Rc<CmId>, space: PortSpace) -> io::Result<Self> {
        if !domain.is_device_of(id) || !id.fields().qp.is_null() {
            return Err(io::Error::other("the address has moved to another device"));
        }
        let mut attributes = sys::ibv_qp_init_attr::zeroed();
        attributes.send_cq = domain.completions.raw.get();
        attributes.recv_cq = domain.completions.raw.get();
        attributes.cap.max_send_sge = 2;
        let mut receives = 0;
        if space == PortSpace::Reliable {
            attributes.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            attributes.srq = domain.link_receives.raw.get();
            attributes.cap.max_send_wr = domain.sizes.link_sends as u32;
        } else {
            receives = domain.sizes.datagram_receives;
            attributes.qp_type = sys::ibv_qp_type::IBV_QPT_UD;
            attributes.cap.max_send_wr = domain.sizes.datagram_sends as u32;
            attributes.cap.max_recv_wr = receives as u32;
            attributes.cap.max_recv_sge = 1;
        }
        let granted = INLINE_SIZES.into_iter().find_map(|inline| {
            let mut attributes = attributes;
            attributes.cap.max_inline_data = inline;
            // SAFETY: the id and the domain are kept, and dropped after the QP.
            let result =
                unsafe { sys::rdma_create_qp(id.get(), domain.protection.get(), &mut attributes) };
            (result == 0).then_some(attributes.cap.max_inline_data)
        });
        let inline = granted.ok_or_else(io::Error::last_os_error)? as usize;
        let serial = domain.next_serial();
        id.note(None);
        Ok(Self {
            // SAFETY: the QP was just created.
            number: unsafe { (*id.fields().qp).qp_num },
            has_failed: false.into(),
            inline,
            serial,
            groups: RefCell::default(),
            sends: RefCell::default(),
            receives: Receives::new(Work::DatagramReceive, serial, receives).into(),
            id: id.clone(),
            domain: domain.clone(),
        })
    }

    fn raw(&self) -> *mut sys::ibv_qp {
        self.id.fields().qp
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn inline(&self) -> usize {
        self.inline
    }

    /// Whether this QP, and not an earlier one of the same number, was given the work.
    pub fn did(&self, completion: &WorkCompletion) -> bool {
        completion.work() == Work::LinkReceive || completion.is(completion.work(), self.serial)
    }

    /// For a connected QP: asks its peer to try again soon when no receive is posted.
    pub fn shorten_not_ready_timer(&self) -> io::Result<()> {
        let mut attributes = sys::ibv_qp_attr::zeroed();
        attributes.min_rnr_timer = RECEIVER_NOT_READY_TIMER;
        let mask = sys::ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER;
        // SAFETY: the QP is live.
        checked(unsafe { sys::ibv_modify_qp(self.raw(), &mut attributes, mask.0 as _) })
    }

    pub fn join(&self, group: Ipv4Addr, membership: Membership) -> io::Result<()> {
        // A second join would stack on the first, and stay attached under the old address.
        self.leave(group);
        self.id.join(group, membership)?;
        self.groups.borrow_mut().push(group);
        Ok(())
    }

    pub fn leave(&self, group: Ipv4Addr) {
        let mut groups = self.groups.borrow_mut();
        if groups.extract_if(.., |joined| *joined == group).count() > 0
            && let Err(error) = self.id.leave(group)
        {
            tracing::debug!(%error, %group, "cannot leave");
        }
    }

    #[inline]
    pub fn post_receives(&self) -> io::Result<()> {
        self.receives.borrow_mut().refill(&self.domain.pool, self.domain.local_key(), |chain| {
            // SAFETY: the chain is whole, and its buffers are kept until they complete.
            unsafe { sys::ibv_post_recv(self.raw(), chain, &mut ptr::null_mut()) }
        })
    }

    pub fn take_datagram(&self, completion: &WorkCompletion) -> Option<Buffer> {
        self.receives.borrow_mut().take(completion)
    }

    /// Rings the doorbell once for all of `requests`.
    pub fn send(
        &self,
        requests: impl Iterator<Item = SendRequest>,
        address_of: impl Fn(Option<AddressHandle>) -> io::Result<Option<Rc<GroupAddress>>>,
    ) -> io::Result<()> {
        let mut sends = self.sends.borrow_mut();
        sends.chain.clear();
        let first = sends.held.len();
        for request in requests {
            let address = address_of(request.to)?;
            let mut work = sys::ibv_send_wr::zeroed();
            work.opcode = sys::ibv_wr_opcode::IBV_WR_SEND;
            work.send_flags = if request.signal { Flags::IBV_SEND_SIGNALED.0 } else { 0 }
                | if request.inline { Flags::IBV_SEND_INLINE.0 } else { 0 };
            if let Some(address) = &address {
                work.wr.ud = address.destination();
            }
            self.add(&mut sends, work, request.parts().map(|part| part.as_ptr_range()));
            sends.held.push_back(Held::Send { _memory: Some(request), _address: address });
        }
        self.post(&mut sends)?;
        // The device has copied what is inline.
        for held in sends.held.range_mut(first..) {
            if let Held::Send { _memory: memory, .. } = held {
                memory.take_if(|request| request.inline);
            }
        }
        Ok(())
    }

    pub fn read(&self, from: RemoteBytes, mut into: Buffer) -> io::Result<()> {
        let len = from.len as usize;
        let target = into.get_mut(..len).ok_or(io::ErrorKind::InvalidInput)?.as_mut_ptr_range();
        let place = target.start.cast_const()..target.end;
        self.transfer(sys::ibv_wr_opcode::IBV_WR_RDMA_READ, from, place, Held::Read { into, len })
    }

    pub fn write(&self, to: RemoteBytes, from: Bytes) -> io::Result<()> {
        self.transfer(
            sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            to,
            from.as_ptr_range(),
            Held::Write { _from: from },
        )
    }

    fn transfer(
        &self,
        opcode: u32,
        remote: RemoteBytes,
        local: Range<*const u8>,
        held: Held,
    ) -> io::Result<()> {
        let mut work = sys::ibv_send_wr::zeroed();
        (work.opcode, work.send_flags) = (opcode, Flags::IBV_SEND_SIGNALED.0);
        work.wr.rdma = sys::rdma_t { remote_addr: remote.address, rkey: remote.key };
        let mut sends = self.sends.borrow_mut();
        sends.chain.clear();
        self.add(&mut sends, work, std::iter::once(local));
        sends.held.push_back(held);
        self.post(&mut sends)
    }

    fn add(
        &self,
        sends: &mut Sends,
        mut work: sys::ibv_send_wr,
        parts: impl Iterator<Item = Range<*const u8>>,
    ) {
        let mut entries: [sys::ibv_sge; 2] = Plain::zeroed();
        // To a device, an entry of length zero means 2 GiB.
        for (entry, part) in entries.iter_mut().zip(parts.filter(|part| !part.is_empty())) {
            let addr = part.start.expose_provenance();
            let length = (part.end.addr() - addr) as u32;
            *entry = sys::ibv_sge { addr: addr as u64, length, lkey: self.domain.local_key() };
            work.num_sge += 1;
        }
        work.wr_id = Work::Send.id(self.serial, sends.oldest.wrapping_add(sends.held.len() as u32));
        sends.chain.push((work, entries));
    }

    fn post(&self, sends: &mut Sends) -> io::Result<()> {
        let mut chain = ptr::null_mut();
        for (work, entries) in sends.chain.iter_mut().rev() {
            (work.next, work.sg_list) = (chain, entries.as_mut_ptr());
            chain = work;
        }
        if chain.is_null() {
            return Ok(());
        }
        // SAFETY: the chain is whole, and `held` keeps all that it names until it completes.
        checked(unsafe { sys::ibv_post_send(self.raw(), chain, &mut ptr::null_mut()) })
    }

    /// Releases this send and all before it. Gives their count, and the bytes if it was a read.
    pub fn retire(&self, completion: &WorkCompletion) -> (usize, Option<Bytes>) {
        let mut sends = self.sends.borrow_mut();
        let last = completion.number().wrapping_sub(sends.oldest) as usize;
        if !completion.is(Work::Send, self.serial) || last >= sends.held.len() {
            return (0, None);
        }
        sends.oldest = completion.number().wrapping_add(1);
        match sends.held.drain(..=last).next_back() {
            Some(Held::Read { into, len }) => (last + 1, Some(into.freeze(0..len))),
            _ => (last + 1, None),
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // An attached QP would survive its destruction, and go on writing to our buffers.
        let groups = self.groups.borrow().clone();
        groups.into_iter().for_each(|group| self.leave(group));
        // SAFETY: the QP is live, and what it was given is dropped after this.
        unsafe { sys::rdma_destroy_qp(self.id.get()) };
        self.id.note(None);
    }
}
