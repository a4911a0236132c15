//! A broker that runs when it is called.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use fabricast_actors::{Couch, Engine, Patience, UNWAKEABLE};
use fabricast_wire::Time;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::LocalSet;

use crate::{Config, Error, Idle};

/// How often a driver that does not sleep lets the actors handle control work. On a slow processor
/// it is less often, so that they take a hundredth of the time.
const CONTROL_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_CONTROL_INTERVAL: Duration = Duration::from_millis(50);
/// Control work that is due waits this long for the first idle turn after a busy one. That follows
/// a send, and no answer can have come yet.
const LONGEST_WAIT_FOR_A_LULL: Duration = Duration::from_micros(250);

/// Runs an [inline](crate::Broker::inline) broker on the caller's thread. Dropping it shuts the
/// broker down.
///
/// ```
/// let (broker, mut driver) = fabricast::Broker::inline(Default::default())?;
/// let mut subscriber = broker.subscribe::<[u8]>("orders")?;
/// broker.publisher::<[u8]>("orders")?.try_publish(b"buy")?;
/// let order = loop {
///     driver.poll();
///     if let Some(order) = subscriber.try_recv()? {
///         break order;
///     }
/// };
/// assert_eq!(&*order, b"buy");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Driver {
    pub(crate) engine: Engine,
    idle: Idle,
    patience: Patience,
    control_at: Time,
    control_interval: Duration,
    /// Of the last turn, while control work is due.
    was_busy: bool,
    /// Whether work has been coming so often that it is worth waiting for with no runtime.
    naps: bool,
    couch: Couch,
    actors: LocalSet,
    runtime: Runtime,
}

impl Driver {
    pub(crate) fn start(
        config: &Config,
        start_engine: impl FnOnce() -> Result<Engine, Error>,
    ) -> Result<Self, Error> {
        if Handle::try_current().is_ok() {
            return Err(Error::InRuntime);
        }
        let runtime = Builder::new_current_thread().enable_all().build().map_err(Error::Thread)?;
        let (actors, couch) = (LocalSet::new(), Couch::new().map_err(Error::Thread)?);
        let engine = actors.block_on(&runtime, async { start_engine() })?;
        let (control_at, idle) = (engine.last_turn(), config.idle);
        Ok(Self {
            engine,
            idle,
            patience: Patience::Idle(config.shutdown_timeout),
            control_at,
            control_interval: CONTROL_INTERVAL,
            was_busy: false,
            naps: false,
            couch,
            actors,
            runtime,
        })
    }

    /// Sends what has been published and receives what has come, without waiting. True if there was
    /// any work. A node that is not polled for the peer timeout is evicted.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let (busy, now) = self.engine.turn();
        if now >= self.control_at {
            self.run_actors_in_a_lull(busy, now);
        }
        busy
    }

    #[cold]
    fn run_actors_in_a_lull(&mut self, busy: bool, now: Time) {
        let is_lull = std::mem::replace(&mut self.was_busy, busy) && !busy;
        if !is_lull && now - self.control_at < LONGEST_WAIT_FOR_A_LULL {
            return;
        }
        let start = Instant::now();
        // Either yield has the runtime poll for I/O, but tokio's own would allocate.
        self.actors.block_on(&self.runtime, futures_lite::future::yield_now());
        self.control_interval = next_quiet_interval(self.control_interval, start.elapsed());
        self.heed_news();
        (self.control_at, self.was_busy) = (now + self.control_interval, false);
    }

    /// News is often one step of a recovery, with more to follow.
    fn heed_news(&mut self) {
        if self.engine.take_was_told() {
            (self.control_interval, self.naps) = (CONTROL_INTERVAL, false);
        }
    }

    /// Runs the broker until the future is done. With no work, it does what `idle` says.
    #[inline]
    pub fn block_on<T>(&mut self, future: impl Future<Output = T>) -> T {
        self.block_for(Duration::MAX, future).expect("there is no timeout")
    }

    /// Like [`block_on`](Self::block_on), but gives up with `None` after `timeout`.
    #[inline]
    pub fn block_for<T>(
        &mut self,
        timeout: Duration,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let runtime = self.runtime.handle().clone();
        let _for_the_futures_timers = runtime.enter();
        let (mut future, mut times) = (pin!(future), None);
        loop {
            let mut unwakeable = Context::from_waker(UNWAKEABLE);
            if let Poll::Ready(output) = future.as_mut().poll(&mut unwakeable) {
                return Some(output);
            }
            let (busy, now) = (self.poll(), self.engine.last_turn());
            let (start, last_busy) = times.get_or_insert((now, now));
            let left = timeout.checked_sub(now - *start)?;
            if busy {
                *last_busy = now;
            } else if !self.idle.sleeps_after(now - *last_busy) {
                self.idle.give_way();
            } else if let Some(output) = self.rest(left, last_busy, future.as_mut()) {
                return Some(output);
            }
        }
    }

    /// Naps for up to a control interval after the last work, and after that sleeps.
    #[inline(never)]
    fn rest<F: Future>(
        &mut self,
        most: Duration,
        last_busy: &mut Time,
        mut future: Pin<&mut F>,
    ) -> Option<F::Output> {
        let (now, naps_end) = (self.engine.last_turn(), *last_busy + self.control_interval);
        if self.naps && now < naps_end {
            self.couch.prepare();
            let mut cx = Context::from_waker(self.couch.waker());
            if let Poll::Ready(output) = future.as_mut().poll(&mut cx) {
                return Some(output);
            } else if let Some(was_busy) = self.engine.nap(&self.couch, most.min(naps_end - now)) {
                *last_busy = if was_busy { now } else { *last_busy };
                return None;
            }
        }
        let output = self.sleep(most, future);
        self.engine.stay_awake();
        *last_busy = self.engine.last_turn();
        self.naps = *last_busy < naps_end;
        self.heed_news();
        output
    }

    /// Until the future is done, the broker has had work, or the time is up.
    fn sleep<F: Future>(&mut self, most: Duration, mut future: Pin<&mut F>) -> Option<F::Output> {
        let woken = poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => self.engine.poll_work(cx).map(|()| None),
        });
        self.actors.block_on(&self.runtime, tokio::time::timeout(most, woken)).ok()?
    }
}

/// It grows slowly, so that a few runs that were preempted do not delay the next.
fn next_quiet_interval(last: Duration, run_took: Duration) -> Duration {
    (run_took * 100).min(last * 9 / 8).clamp(CONTROL_INTERVAL, LONGEST_CONTROL_INTERVAL)
}

impl Drop for Driver {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.engine.hub.shut_down(self.patience);
            self.block_on(self.engine.hub.stopped());
        }
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interval_after(runs: impl IntoIterator<Item = u64>) -> Duration {
        runs.into_iter().map(Duration::from_micros).fold(CONTROL_INTERVAL, next_quiet_interval)
    }

    #[test]
    fn only_control_work_that_is_always_slow_is_put_off() {
        assert!(interval_after([5000; 4]) < 2 * CONTROL_INTERVAL);
        assert_eq!(interval_after([300; 100]), Duration::from_millis(30));
        assert_eq!(interval_after([5000; 100]), LONGEST_CONTROL_INTERVAL);
        assert_eq!(interval_after([5000; 100].into_iter().chain([5])), CONTROL_INTERVAL);
    }
}
