//! The only memory that is ever open to remote writes. It is never part of a pool.

use std::rc::Rc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::domain::{Domain, register};
use super::{Owned, sys};
use crate::{Exposed, RemoteBytes, Result, Target};

pub struct WritableRegion {
    raw: Owned<sys::ibv_mr>,
    /// Atomic, because the device may write at any time.
    bytes: Box<[AtomicU8]>,
    _domain: Rc<Domain>,
}

impl WritableRegion {
    pub fn new(domain: &Rc<Domain>, len: u32) -> Result<Self> {
        use sys::ibv_access_flags as Access;
        let bytes: Box<[_]> = (0..len).map(|_| AtomicU8::new(0)).collect();
        let access = Access::IBV_ACCESS_LOCAL_WRITE | Access::IBV_ACCESS_REMOTE_WRITE;
        // SAFETY: `bytes` is kept, and dropped after the registration.
        let raw = unsafe {
            register(&domain.protection, bytes.as_ptr().expose_provenance(), bytes.len(), access)
        }?;
        Ok(Self { raw, bytes, _domain: domain.clone() })
    }
}

impl Exposed for WritableRegion {
    fn remote(&self) -> RemoteBytes {
        // SAFETY: the registration is live.
        let key = unsafe { (*self.raw.get()).rkey };
        RemoteBytes {
            address: self.bytes.as_ptr().addr() as u64,
            len: self.bytes.len() as u32,
            key,
        }
    }
}

impl Target for WritableRegion {
    fn contents(&self) -> Vec<u8> {
        self.bytes.iter().map(|byte| byte.load(Ordering::Acquire)).collect()
    }
}
