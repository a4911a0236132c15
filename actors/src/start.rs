//! Sizes the pool and opens the device, so that a bad set-up is an error and not an event.

use std::rc::Rc;

use fabricast_fabric::memory::{Paging, Pool};
use fabricast_fabric::sealed::Keyring;
use fabricast_fabric::{Clock, Error, Fabric, Result};
use fabricast_wire::Settings;

use crate::owners::SupervisorActor;
use crate::{Engine, Idle};

pub const DEFAULT_POOL: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Port {
    Fixed(u16),
    /// Any other will do if this one is taken.
    Preferred(u16),
}

#[derive(Clone)]
pub struct Setup {
    pub settings: Settings,
    pub fabric: Rc<dyn Fabric>,
    /// What the fabric was sealed with, if it was.
    pub keyring: Option<Keyring>,
    pub clock: Rc<dyn Clock>,
    pub port: Port,
    /// `None` fits the pool to what can be locked.
    pub pool_size: Option<usize>,
    /// For the pool and the heap blocks beside it.
    pub memory_limit: usize,
    pub paging: Paging,
    /// How the device actor runs the engine. `None` leaves that to the caller.
    pub pump: Option<Idle>,
}

/// The largest pool for this much lockable memory. Queues are locked too.
pub fn pool_within(lockable: usize) -> usize {
    lockable / 4 * 3
}

/// Starts a broker's actors on the current `LocalSet` or arbiter.
pub fn start(setup: &Setup) -> Result<Engine> {
    let fitting = DEFAULT_POOL
        .min(setup.memory_limit / 4)
        .min(setup.fabric.lockable().map_or(usize::MAX, pool_within));
    let mut size = setup.pool_size.unwrap_or(fitting);
    loop {
        let pool = Pool::within(setup.memory_limit, size, setup.paging)?;
        let mut setup = setup.clone();
        setup.settings.send_buffer = setup.settings.send_buffer.min(pool.size() / 4);
        let may_shrink = setup.pool_size.is_none() && size > Pool::MIN_SIZE;
        match SupervisorActor::launch(setup, pool) {
            // Other brokers, or the application, have some of the allowance.
            Err(Error::Memlock { .. }) if may_shrink => size /= 2,
            launched => return launched,
        }
    }
}
