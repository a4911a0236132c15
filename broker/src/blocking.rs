//! Waiting for a future on an ordinary thread.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread, ThreadId};
use std::time::{Duration, Instant};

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
pub fn block_for<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, start) = (pin!(future), Instant::now());
    let waker = WAKER.with(Waker::clone);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(timeout.checked_sub(start.elapsed())?);
    }
}

/// `None` on the broker's own thread, unless the future is ready at once.
pub(crate) fn block_on<T>(brokers_thread: ThreadId, future: impl Future<Output = T>) -> Option<T> {
    let is_own_thread = thread::current().id() == brokers_thread;
    block_for(if is_own_thread { Duration::ZERO } else { Duration::MAX }, future)
}
