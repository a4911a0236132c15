//! The one completion queue of a device, and its channel.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::task::{Context, Poll};

use tokio::io::unix::AsyncFd;

use super::{Owned, checked, sys, watch};
use crate::os::Plain;

const BATCH: usize = 64;

/// What a work request was. An error completion says so only through its id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Send,
    DatagramReceive,
    LinkReceive,
}

impl Work {
    /// Two bits of kind, thirty of the QP's serial, and a number.
    pub(super) fn id(self, serial: u32, number: u32) -> u64 {
        ((self as u64) << 62) | ((u64::from(serial) << 34) >> 2) | u64::from(number)
    }
}

/// Proof that the device is done with a work request.
#[repr(transparent)]
pub struct WorkCompletion(sys::ibv_wc);

impl WorkCompletion {
    pub fn work(&self) -> Work {
        match self.0.wr_id >> 62 {
            0 => Work::Send,
            1 => Work::DatagramReceive,
            _ => Work::LinkReceive,
        }
    }

    pub fn succeeded(&self) -> bool {
        self.0.status == sys::ibv_wc_status::IBV_WC_SUCCESS
    }

    pub fn status(&self) -> u32 {
        self.0.status
    }

    pub fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    pub(super) fn is(&self, work: Work, serial: u32) -> bool {
        self.0.wr_id == work.id(serial, self.number())
    }

    pub(super) fn number(&self) -> u32 {
        self.0.wr_id as u32
    }

    pub(super) fn len(&self) -> usize {
        self.0.byte_len as usize
    }
}

pub struct CompletionQueue {
    batch: RefCell<Box<[WorkCompletion; BATCH]>>,
    armed: Cell<bool>,
    readable: AsyncFd<OwnedFd>,
    pub(super) raw: Owned<sys::ibv_cq>,
    channel: Owned<sys::ibv_comp_channel>,
}

impl CompletionQueue {
    /// # Safety
    /// The context outlives the result.
    pub(super) unsafe fn new(context: *mut sys::ibv_context, entries: usize) -> io::Result<Self> {
        // SAFETY: the caller's promise, and the queue is dropped before its channel.
        let (channel, raw, readable) = unsafe {
            let channel =
                Owned::new(sys::ibv_create_comp_channel(context), sys::ibv_destroy_comp_channel)?;
            let created =
                sys::ibv_create_cq(context, entries as _, ptr::null_mut(), channel.get(), 0);
            let raw = Owned::new(created, sys::ibv_destroy_cq)?;
            let readable = watch((*channel.get()).fd)?;
            (channel, raw, readable)
        };
        let batch = Box::new(std::array::from_fn(|_| WorkCompletion(Plain::zeroed())));
        Ok(Self { batch: batch.into(), armed: false.into(), readable, raw, channel })
    }

    pub fn is_at(&self, address: usize) -> bool {
        self.raw.get().addr() == address
    }

    /// Hands over one batch. True if it was full.
    pub fn poll(&self, each: impl FnMut(&WorkCompletion)) -> io::Result<bool> {
        let mut batch = self.batch.borrow_mut();
        // SAFETY: the queue is live, and the batch has room for that many.
        let count =
            unsafe { sys::ibv_poll_cq(self.raw.get(), BATCH as _, batch.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(io::Error::other)?;
        batch[..count].iter().for_each(each);
        Ok(count == BATCH)
    }

    /// Arming covers only later completions, so it returns `Ready` to have the caller poll again.
    pub fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Poll::Ready(readable) = self.readable.poll_read_ready(cx) {
            readable?.clear_ready();
            while self.take_event() {}
            self.armed.set(false);
        }
        if self.armed.get() { Poll::Pending } else { Poll::Ready(self.ask_for_event()) }
    }

    /// Later completions make the descriptor readable.
    pub fn arm(&self) -> io::Result<()> {
        if self.take_event() || !self.armed.get() { self.ask_for_event() } else { Ok(()) }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.readable.as_fd()
    }

    fn take_event(&self) -> bool {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and does not block. An unacknowledged event would block the
        // queue's destruction.
        unsafe {
            let has_one = sys::ibv_get_cq_event(self.channel.get(), &mut queue, &mut context) == 0;
            if has_one {
                sys::ibv_ack_cq_events(queue, 1);
            }
            has_one
        }
    }

    fn ask_for_event(&self) -> io::Result<()> {
        self.armed.set(true);
        // SAFETY: the queue is live.
        checked(unsafe { sys::ibv_req_notify_cq(self.raw.get(), 0) })
    }
}
