//! Time, injected so that a simulation can own it.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

pub trait Clock {
    fn now(&self) -> Instant;
    fn alarm(&self) -> Box<dyn Alarm>;
}

/// A timer that can be moved without allocating.
pub trait Alarm {
    fn poll_until(&mut self, deadline: Instant, cx: &mut Context<'_>) -> Poll<()>;
}

/// The monotonic clock, with tokio's timers. Those are good to a millisecond.
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn alarm(&self) -> Box<dyn Alarm> {
        Box::new(Box::pin(tokio::time::sleep_until(self.now().into())))
    }
}

impl Alarm for Pin<Box<tokio::time::Sleep>> {
    fn poll_until(&mut self, deadline: Instant, cx: &mut Context<'_>) -> Poll<()> {
        if self.deadline() != deadline.into() {
            self.as_mut().reset(deadline.into());
        }
        self.as_mut().poll(cx)
    }
}
