//! Where a thread naps: it blocks on its device itself, which wakes it sooner than a runtime would.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Wake, Waker};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

const AWAKE: u8 = 0;
const NAPPING: u8 = 1;
const CALLED: u8 = 2;

struct Caller {
    state: AtomicU8,
    event: OwnedFd,
}

impl Wake for Caller {
    fn wake(self: Arc<Self>) {
        if self.state.swap(CALLED, Ordering::AcqRel) == NAPPING {
            // It fails only if the count is full, and then it is readable.
            let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
        }
    }
}

pub struct Couch {
    caller: Arc<Caller>,
    waker: Waker,
}

impl Couch {
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let caller = Arc::new(Caller { state: AWAKE.into(), event });
        Ok(Self { waker: caller.clone().into(), caller })
    }

    /// Forgets earlier calls, so look for work after this.
    pub fn prepare(&self) {
        self.caller.state.swap(AWAKE, Ordering::AcqRel);
    }

    /// It ends or prevents the next nap, and costs a system call only during one.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    pub(crate) fn nap(&self, device: BorrowedFd<'_>, most: Duration) {
        let Caller { state, event } = &*self.caller;
        if state.swap(NAPPING, Ordering::AcqRel) != CALLED {
            let mut both = [PollFd::new(&device, PollFlags::IN), PollFd::new(event, PollFlags::IN)];
            // After an interruption, as after any nap, the caller looks for work.
            let _ = poll(&mut both, Some(&most.try_into().unwrap_or_default()));
            if !both[1].revents().is_empty() {
                let _ = rustix::io::read(event, &mut [0; 8]);
            }
        }
        self.prepare();
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    #[test]
    fn a_call_ends_the_nap_that_it_meets_or_precedes() {
        let (wakers, (done, finished)) = (mpsc::channel::<Waker>(), mpsc::channel());
        thread::spawn(move || wakers.1.into_iter().for_each(Waker::wake));
        thread::spawn(move || {
            let (couch, silent) = (Couch::new().unwrap(), io::pipe().unwrap());
            for round in 0..1000 {
                couch.prepare();
                if round % 2 == 0 {
                    couch.waker().wake_by_ref();
                } else {
                    wakers.0.send(couch.waker().clone()).unwrap();
                }
                couch.nap(silent.0.as_fd(), Duration::from_secs(3600));
            }
            done.send(())
        });
        finished.recv_timeout(Duration::from_secs(60)).expect("a call was lost");
    }
}
