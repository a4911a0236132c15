//! What both back ends need of the system: watched descriptors, and blank C structs.

use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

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
