//! Lets go of a device that is being removed.
//!
//! librdmacm keeps a process's last device open for ever, and a driver that cannot revoke its
//! users, as Soft-RoCE cannot, makes the removal wait until it is closed.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};

use super::sys;

/// The context's address, once for each lease.
static LEASES: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub struct Lease {
    context: *mut sys::ibv_context,
    pub is_removed: Cell<bool>,
}

impl Lease {
    /// # Safety
    /// The context outlives the lease, which outlives all that its holder makes on the context.
    pub(super) unsafe fn new(context: *mut sys::ibv_context) -> Self {
        LEASES.lock().unwrap_or_else(PoisonError::into_inner).push(context.addr());
        Self { context, is_removed: false.into() }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut leases = LEASES.lock().unwrap_or_else(PoisonError::into_inner);
        leases.extract_if(.., |context| *context == self.context.addr()).next();
        if self.is_removed.get()
            && !leases.contains(&self.context.addr())
            && let Ok(null) = std::fs::File::open("/dev/null")
        {
            // SAFETY: the context is live. Its descriptors stay open, for the library to close.
            unsafe {
                libc::dup3(null.as_raw_fd(), (*self.context).cmd_fd, libc::O_CLOEXEC);
                libc::dup3(null.as_raw_fd(), (*self.context).async_fd, libc::O_CLOEXEC);
            }
        }
    }
}
