use std::convert::identity;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use fabricast_actors::Stopped;
use fabricast_wire::MAX_HANDLES;
use fabricast_wire::record::ALIGN;

use crate::blocking::block_on;
use crate::runner::{self, Running};
use crate::{
    Config, Counters, Decode, Driver, Encode, Error, Events, Message, Name, Publisher, Subscriber,
    Topic,
};

/// One node of a cluster. Clones share it.
///
/// It runs until [`shutdown`](Self::shutdown), or until its clones, publishers and subscribers have
/// all been dropped. If it has a thread of its own, the last drop waits for the shutdown.
#[derive(Clone)]
pub struct Broker(pub(crate) Arc<Running>);

impl Broker {
    /// Starts a broker on a thread of its own. Call it from anywhere, async or not.
    pub fn start(config: Config) -> Result<Self, Error> {
        runner::on_own_thread(config, identity).map(Self::new)
    }

    /// Starts a broker on the current actix arbiter, so that messages for actors there cross no
    /// thread. Await [`shutdown`](Self::shutdown) before the arbiter stops.
    pub fn start_here(config: Config) -> Result<Self, Error> {
        actix::Arbiter::try_current().ok_or(Error::NoArbiter)?;
        let engine = runner::start_engine(&config, Some(config.idle), identity)?;
        Ok(Self::new(Running::here(&engine, &config)))
    }

    /// Starts a broker that runs only when its [`Driver`] is called, for the lowest latency.
    pub fn inline(config: Config) -> Result<(Self, Driver), Error> {
        let driver = Driver::start(&config, || runner::start_engine(&config, None, identity))?;
        Ok((Self::new(Running::here(&driver.engine, &config)), driver))
    }

    pub(crate) fn new(running: Running) -> Self {
        Self(Arc::new(running))
    }

    /// A new publisher of `T`, or of raw bytes with `[u8]`.
    pub fn publisher<T: Encode + ?Sized>(&self, topic: &str) -> Result<Publisher<T>, Error> {
        let topic = self.admit::<T>(topic)?;
        let outbox =
            self.0.hub.publisher(topic.clone(), T::tag()).map_err(|Stopped| Error::Stopped)?;
        Ok(Publisher::new(outbox, topic, self.0.clone()))
    }

    /// A new subscriber to `T`, or to raw bytes with `[u8]`.
    pub fn subscribe<T: Decode + ?Sized>(&self, topic: &str) -> Result<Subscriber<T>, Error> {
        let topic = self.admit::<T>(topic)?;
        let inbox =
            self.0.hub.subscriber(topic.clone(), T::tag()).map_err(|Stopped| Error::Stopped)?;
        Ok(Subscriber::new(inbox, topic, self.0.clone()))
    }

    fn admit<T: Message + ?Sized>(&self, topic: &str) -> Result<Topic, Error> {
        if T::ALIGN > ALIGN {
            return Err(Error::Alignment { name: T::tag().name, align: T::ALIGN });
        } else if Arc::strong_count(&self.0) > MAX_HANDLES {
            return Err(Error::TooManyHandles);
        }
        Ok(Topic::new(topic)?)
    }

    /// The events from now on. The first call also gets those since the start.
    pub fn events(&self) -> Events {
        Events(self.0.hub.events())
    }

    /// Waits until the nodes that were running at the start have had time to say what they
    /// subscribe to: a quarter of a second, or up to three if some are slow.
    pub async fn discovered(&self) {
        self.0.hub.discovered().await;
    }

    /// This node's name.
    pub fn name(&self) -> &Name {
        &self.0.hub.settings.name
    }

    /// Where it listens, for other nodes' `peers`. `None` while its device is down.
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.hub.address()
    }

    /// The back end in use: `"rdma"` or `"socket"`.
    pub fn fabric(&self) -> &'static str {
        self.0.hub.fabric
    }

    /// Totals since the start, at most half a second old.
    pub fn counters(&self) -> Counters {
        self.0.hub.counters()
    }

    /// Closes every publisher, says goodbye to the cluster, and stops.
    ///
    /// It gives up on subscribers that take nothing for two seconds. They are told that the
    /// publisher was lost. To wait for them, close each publisher first.
    pub async fn shutdown(&self) {
        self.0.hub.shut_down();
        self.0.hub.stopped().await;
    }

    /// Like [`shutdown`](Self::shutdown), but blocks the thread, unless that is the broker's own.
    pub fn shutdown_blocking(&self) {
        block_on(self.0.waiting, self.shutdown());
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("name", self.name()).finish_non_exhaustive()
    }
}
