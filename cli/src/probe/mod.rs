//! `mckey` and `rping`, on the fabric layer itself, with no broker.

pub mod mckey;
mod ping;
pub mod rping;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::IpAddr;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use fabricast::Config;
use fabricast_fabric::memory::{Buffer, Bytes, Carver, Pool};
use fabricast_fabric::{Completion, Device, Event, EventKind, Fabric, SendRequest, Token};

use crate::signals::Interruption;

/// It fits an ordinary user's lockable memory twice.
const POOL: usize = 3 << 20;

/// Gives `None` if a signal ends the work.
fn run<T>(work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    let interruption = Interruption::catch()?;
    let interrupted = async {
        while !interruption.has_come() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        tokio::select! {
            outcome = work => outcome.map(Some),
            () = interrupted => Ok(None),
        }
    })
}

/// The one given, or else that of `--bind`, unless that is loopback and so has no device.
fn local_address(
    given: Option<IpAddr>,
    config: &Config,
    choose: impl FnOnce() -> Result<IpAddr>,
) -> Result<IpAddr> {
    let bound = Some(config.address())
        .filter(|it| !it.is_loopback() || config.fabric() == fabricast::Fabric::Socket);
    given.filter(|it| !it.is_unspecified()).or(bound).map_or_else(choose, Ok)
}

enum News {
    /// A failed completion comes as a fault.
    Event(Event),
    Done(Completion),
}

/// An open device, with its events and completions in one line.
struct Station {
    device: Rc<dyn Device>,
    fabric: Rc<dyn Fabric>,
    pool: Pool,
    carver: Carver,
    waiting: VecDeque<Completion>,
}

impl Station {
    fn open(fabric: &Rc<dyn Fabric>) -> Result<Self> {
        let pool = Pool::new(POOL, Default::default())?;
        let (device, (carver, waiting)) = (fabric.open(Token(0), &pool)?, Default::default());
        Ok(Self { device, fabric: fabric.clone(), pool, carver, waiting })
    }

    async fn next(&mut self) -> News {
        let mut has_yielded = false;
        poll_fn(|cx| {
            loop {
                match self.waiting.pop_front() {
                    Some(Completion::Failed { token, fault }) => {
                        return Poll::Ready(News::Event(Event {
                            token,
                            kind: EventKind::Fault(fault),
                        }));
                    }
                    Some(completion) => return Poll::Ready(News::Done(completion)),
                    // Under traffic, events and timers would otherwise never have a turn.
                    None if !std::mem::replace(&mut has_yielded, true) => {
                        cx.waker().wake_by_ref();
                        return Poll::Pending;
                    }
                    None => {}
                }
                if let Poll::Ready(event) = self.fabric.poll_event(cx) {
                    return Poll::Ready(News::Event(event));
                }
                let mut polled = Vec::new();
                self.device.poll(&mut polled);
                self.waiting.extend(polled);
                if self.waiting.is_empty() && self.device.poll_ready(cx).is_pending() {
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    /// These come next, before all that waits.
    fn put_back(&mut self, completions: Vec<Completion>) {
        completions.into_iter().rev().for_each(|it| self.waiting.push_front(it));
    }

    fn buffer(&mut self, len: usize) -> Result<Buffer> {
        self.carver.cut(len, || self.pool.registered()).context("the pool is empty")
    }

    fn registered(&mut self, contents: &[u8]) -> Result<Bytes> {
        let mut buffer = self.buffer(contents.len())?;
        buffer[..contents.len()].copy_from_slice(contents);
        Ok(buffer.freeze(0..contents.len()))
    }

    fn signalled(&mut self, contents: &[u8]) -> Result<SendRequest> {
        Ok(SendRequest {
            head: self.registered(contents)?,
            body: None,
            to: None,
            inline: false,
            signal: true,
        })
    }
}
