//! The source and the sink of one cell.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use actix::{Actor, AsyncContext, Context, StreamHandler};
use anyhow::{Result, ensure};
use fabricast::{
    Broker, Decode, Encode, History, Publisher, PublisherOptions, RecvError, Sample, Schema,
    Subscriber, SubscriberOptions,
};
use rkyv::{Archive, Serialize};
use tokio::sync::oneshot;

use crate::interface::Interface;
use crate::{Case, Feature, TIME};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Archive, Serialize, Schema)]
pub struct Typed {
    bytes: Vec<u8>,
}

pub trait Body: Encode + Decode + 'static {
    fn of_size(size: usize) -> Box<Self>;
    fn size(message: &Self::Archived) -> usize;
}

impl Body for [u8] {
    fn of_size(size: usize) -> Box<Self> {
        vec![1; size].into()
    }

    fn size(message: &[u8]) -> usize {
        message.len()
    }
}

impl Body for Typed {
    fn of_size(size: usize) -> Box<Self> {
        Self { bytes: vec![1; size] }.into()
    }

    fn size(message: &ArchivedTyped) -> usize {
        message.bytes.len()
    }
}

pub struct Run {
    case: Case,
    interface: Interface,
    /// The source sets it before its last message.
    total: Arc<AtomicU64>,
}

struct Tally {
    size: usize,
    total: Arc<AtomicU64>,
    received: u64,
    missed: u64,
}

impl Tally {
    /// True after the last.
    #[inline]
    fn count<T: Body + ?Sized>(&mut self, received: &Result<Sample<T>, RecvError>) -> Result<bool> {
        match received {
            Ok(sample) => {
                ensure!(T::size(sample) == self.size, "a message has the wrong size");
                self.received += 1;
            }
            Err(RecvError::Gap(gap)) => self.missed += gap.sequences.end - gap.sequences.start,
            Err(other) => anyhow::bail!("{other}"),
        }
        Ok(self.received + self.missed == self.total.load(Relaxed))
    }
}

struct Counter(Tally, Option<oneshot::Sender<Result<u64>>>);

impl Actor for Counter {
    type Context = Context<Self>;
}

impl<T: Body + ?Sized> StreamHandler<Result<Sample<T>, RecvError>> for Counter {
    fn handle(&mut self, received: Result<Sample<T>, RecvError>, _: &mut Context<Self>) {
        let counted = self.0.count(&received);
        if let Some(done) = self.1.take_if(|_| !matches!(counted, Ok(false))) {
            let _ = done.send(counted.map(|_| self.0.received));
        }
    }
}

impl Run {
    pub fn new(case: Case, interface: Interface) -> Self {
        Self { case, interface, total: Arc::new(u64::MAX.into()) }
    }

    /// Gives when the first message was sent.
    pub async fn source<T: Body + ?Sized>(&self, broker: &Broker) -> Result<Instant> {
        let message = T::of_size(self.case.size);
        if self.case.feature == Feature::Requests {
            let requester = broker.requester::<T, u8>("wide.0")?;
            requester.wait_for_responders(1).await?;
            let request = async |_| {
                match self.interface.blocks() {
                    true => requester.request_blocking(&message, PATIENCE)?,
                    false => requester.request(&message, PATIENCE).await?,
                };
                Ok(())
            };
            return self.repeat(request).await;
        }
        let mut publishers = self.publishers::<T>(broker).await?;
        let (keys, mut next) =
            (if let Feature::Keys(keys) = self.case.feature { keys } else { 0 }, 0);
        let publish = async |number: u64| {
            next = if next + 1 < publishers.len() { next + 1 } else { 0 };
            let publisher = &mut publishers[next];
            let key = (number as u32).checked_rem(keys).map(u32::to_le_bytes);
            Ok(match (key, self.interface.blocks()) {
                (None, true) => publisher.publish_blocking(&message),
                (None, false) => publisher.publish(&message).await,
                (Some(key), true) => publisher.publish_keyed_blocking(key, &message),
                (Some(key), false) => publisher.publish_keyed(key, &message).await,
            }?)
        };
        let start = self.repeat(publish).await?;
        for publisher in &mut publishers {
            publisher.flush().await?;
        }
        Ok(start)
    }

    async fn publishers<T: Body + ?Sized>(&self, broker: &Broker) -> Result<Vec<Publisher<T>>> {
        let (options, topics) = match (PublisherOptions::new(), self.case.feature) {
            (options, Feature::Timestamps) => (options.timestamps(), 1),
            (options, Feature::History) => (options.history(History::Bytes(64 << 20)), 1),
            (options, Feature::Keys(_)) => (options.history(History::LastPerKey), 1),
            (options, Feature::Topics(topics)) => (options, topics),
            (options, _) => (options, 1),
        };
        let open = |topic| broker.publisher_with(&format!("wide.{topic}"), options.clone());
        let mut publishers = (0..topics).map(open).collect::<Result<Vec<_>, _>>()?;
        for publisher in &mut publishers {
            publisher.wait_for_subscribers(1).await?;
        }
        let is_burst = matches!(self.case.feature, Feature::Burst(_));
        tokio::time::sleep(Duration::from_millis(if is_burst { 1000 } else { 20 })).await;
        Ok(publishers)
    }

    async fn repeat(&self, mut send: impl AsyncFnMut(u64) -> Result<()>) -> Result<Instant> {
        let (start, mut sent) = (Instant::now(), 0);
        let (step, last) = match self.case.feature {
            Feature::Burst(count) => (count - 1, count - 1),
            _ => (1 + (64 << 10) / self.case.size as u64, u64::MAX),
        };
        while sent < last && start.elapsed() < TIME {
            for number in sent..sent + step {
                send(number).await?;
            }
            sent += step;
        }
        self.total.store(sent + 1, Relaxed);
        send(sent).await.map(|()| start)
    }

    /// Gives when the last message came, and how many did.
    pub async fn sink<T: Body + ?Sized>(&self, broker: &Broker) -> Result<(Instant, u64)> {
        let tally =
            Tally { size: self.case.size, total: self.total.clone(), received: 0, missed: 0 };
        let options = match self.case.feature {
            Feature::Requests => return self.respond::<T>(broker, tally).await,
            Feature::Skipping => SubscriberOptions::new().skipping(),
            Feature::Queue => SubscriberOptions::new().queue("workers"),
            _ => SubscriberOptions::new(),
        };
        let received = self.read(broker.subscribe_with::<T>("wide.*", options)?, tally).await?;
        Ok((Instant::now(), received))
    }

    async fn next<T: Body + ?Sized>(
        &self,
        from: &mut Subscriber<T>,
    ) -> Result<Sample<T>, RecvError> {
        if self.interface.blocks() { from.recv_blocking() } else { from.recv().await }
    }

    async fn read<T: Body + ?Sized>(
        &self,
        mut subscriber: Subscriber<T>,
        mut tally: Tally,
    ) -> Result<u64> {
        if self.interface == Interface::Actor {
            let (done, outcome) = oneshot::channel();
            Counter::create(|ctx| {
                ctx.add_stream(subscriber);
                Counter(tally, Some(done))
            });
            return outcome.await?;
        }
        while !tally.count(&self.next(&mut subscriber).await)? {}
        Ok(tally.received)
    }

    async fn respond<T: Body + ?Sized>(
        &self,
        broker: &Broker,
        mut tally: Tally,
    ) -> Result<(Instant, u64)> {
        let (mut requests, mut replier) = broker.responder::<T, u8>("wide.*")?.split();
        loop {
            let request = self.next(&mut requests).await;
            let is_last = tally.count(&request)?;
            replier.reply(&request?, &1).await?;
            if is_last {
                return Ok((Instant::now(), tally.received));
            }
        }
    }
}
