//! What the two sides of a handoff synchronize with. Under test, shuttle's stand-ins let it try
//! each thread's steps in many orders.

#[cfg(not(test))]
pub use real::*;
#[cfg(test)]
pub use shuffled::*;

#[cfg(not(test))]
mod real {
    pub use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

    pub use atomic_waker::AtomicWaker;

    #[inline(always)]
    pub fn step() {}
}

#[cfg(test)]
mod shuffled {
    pub use shuttle::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

    /// Comes before an operation of another crate, which shuttle cannot see into.
    pub fn step() {
        shuttle::thread::sleep(std::time::Duration::ZERO);
    }

    #[derive(Default)]
    pub struct AtomicWaker(atomic_waker::AtomicWaker);

    impl AtomicWaker {
        pub fn register(&self, waker: &std::task::Waker) {
            step();
            self.0.register(waker);
        }

        pub fn wake(&self) {
            step();
            self.0.wake();
        }
    }
}
