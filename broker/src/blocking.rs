//! Waiting for a future on an ordinary thread.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

use fabricast_actors::UNWAKEABLE;

use crate::Idle;

/// How one broker's blocking forms wait.
#[derive(Clone, Copy)]
pub(crate) struct Waiting {
    pub idle: Idle,
    pub brokers_thread: ThreadId,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static WAKER: Waker = Arc::new(Unpark(thread::current())).into();
}

/// Blocks on any of this crate's async operations, and gives up with `None` after `timeout`.
///
/// ```
/// # use std::time::Duration;
/// # let broker = fabricast::Broker::start(Default::default())?;
/// let mut alarms = broker.subscribe::<[u8]>("alarms")?;
/// assert!(fabricast::block_for(Duration::from_millis(5), alarms.recv()).is_none());
/// # Ok::<(), fabricast::Error>(())
/// ```
#[inline]
pub fn block_for<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
    wait(Idle::Adaptive, timeout, future)
}

#[inline]
fn wait<T>(idle: Idle, timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut start) = (pin!(future), None);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(UNWAKEABLE)) {
            return Some(output);
        }
        let start = *start.get_or_insert_with(Instant::now);
        let waited = start.elapsed();
        if waited >= timeout {
            return None;
        } else if idle.sleeps_after(waited) {
            return sleep(start, timeout, future);
        }
        idle.give_way();
    }
}

fn sleep<F: Future>(
    start: Instant,
    timeout: Duration,
    mut future: Pin<&mut F>,
) -> Option<F::Output> {
    let waker = WAKER.with(Waker::clone);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(timeout.checked_sub(start.elapsed())?);
    }
}

/// `None` on the broker's own thread, unless the future is ready at once.
pub(crate) fn block_on<T>(how: Waiting, future: impl Future<Output = T>) -> Option<T> {
    let is_own_thread = thread::current().id() == how.brokers_thread;
    wait(how.idle, if is_own_thread { Duration::ZERO } else { Duration::MAX }, future)
}
