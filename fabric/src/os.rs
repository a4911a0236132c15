//! What both back ends need of the system: the time, watched descriptors, and blank C structs.

use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Time;

/// rustix would find the vDSO by itself, which crashes under valgrind.
#[inline]
pub fn monotonic_time() -> Time {
    let mut now = libc::timespec::zeroed();
    // SAFETY: it writes only `now`. With this clock it cannot fail.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    Time(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
}

pub fn watch_readable(fd: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// # Safety
/// All zeros must be a valid value: the type holds only integers and nullable pointers.
pub unsafe trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: the implementer's promise.
        unsafe { std::mem::zeroed() }
    }
}

// SAFETY: each element is `Plain`.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// Declares C structs of integers and pointers to be [`Plain`].
macro_rules! plain {
    ($($name:ty),+ $(,)?) => {$(
        // SAFETY: only such structs are listed.
        unsafe impl $crate::os::Plain for $name {}
    )+};
}
pub(crate) use plain;

plain!(libc::timespec);
