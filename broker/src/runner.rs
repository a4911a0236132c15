//! The ways to give a broker's actors a thread.

use std::fmt;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fabricast_actors::{Engine, Hub};
use fabricast_fabric::{self as fabric, SystemClock};
use fabricast_wire::NodeId;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::LocalSet;

use crate::{Config, Error, Fabric};

/// How often [`Driver::poll`] lets the actors handle control work.
const CONTROL_INTERVAL: Duration = Duration::from_micros(250);

/// Keeps a broker running.
pub(crate) struct Running {
    pub hub: Arc<Hub>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    pub fn borrowing_thread(engine: &Engine) -> Self {
        Self { hub: engine.hub.clone(), thread: None }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.hub.shut_down();
        if let Some(thread) =
            self.thread.take().filter(|_| thread::current().id() != self.hub.thread)
        {
            // A panic there has been printed, and every handle told.
            let _ = thread.join();
        }
    }
}

/// Stands between the back end and the actors. Only tests put anything there.
pub(crate) trait Wrap: FnOnce(Rc<dyn fabric::Fabric>) -> Rc<dyn fabric::Fabric> {}
impl<F: FnOnce(Rc<dyn fabric::Fabric>) -> Rc<dyn fabric::Fabric>> Wrap for F {}

pub(crate) fn on_own_thread(
    config: Config,
    wrap: impl Wrap + Send + 'static,
) -> Result<Running, Error> {
    let (sender, receiver) = mpsc::channel();
    let run = move || match Driver::start(&config, wrap) {
        Ok(mut driver) => {
            let hub = driver.engine.hub.clone();
            let _ = sender.send(Ok(hub.clone()));
            driver.block_on(hub.stopped());
        }
        Err(error) => drop(sender.send(Err(error))),
    };
    let thread =
        thread::Builder::new().name("fabricast".into()).spawn(run).map_err(Error::Thread)?;
    let hub = receiver.recv().map_err(|_| Error::Stopped)??;
    Ok(Running { hub, thread: Some(thread) })
}

/// Starts the actors on the current `LocalSet`.
pub(crate) fn start_engine(config: &Config, wrap: impl Wrap) -> Result<Engine, Error> {
    let sockets = || fabric::socket(config.address, config.multicast_port);
    let fabric = match config.fabric {
        Fabric::Socket => sockets()?,
        Fabric::Rdma => fabric::verbs(config.address)?,
        Fabric::Auto if config.address.is_loopback() => sockets()?,
        Fabric::Auto => match fabric::verbs(config.address) {
            Err(fabric::Error::NoDevice { reason, .. }) => {
                tracing::info!(
                    "using sockets, because {} has no RDMA device: {reason}",
                    config.address
                );
                sockets()?
            }
            verbs => verbs?,
        },
    };
    // From the system, because a forked process would repeat a generator's numbers.
    let mut random = [0; 8];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
        .map_err(|error| Error::Thread(error.into()))?;
    let node = NodeId(u64::from_ne_bytes(random).max(1));
    let engine = fabricast_actors::start(&config.setup(node, wrap(fabric), Rc::new(SystemClock)))?;
    let hub = &engine.hub;
    tracing::info!(node = %hub.settings.name, fabric = hub.fabric, address = ?hub.address(), "started");
    Ok(engine)
}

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
    spin: Duration,
    control_at: Instant,
    actors: LocalSet,
    runtime: Runtime,
}

impl Driver {
    pub(crate) fn start(config: &Config, wrap: impl Wrap) -> Result<Self, Error> {
        if Handle::try_current().is_ok() {
            return Err(Error::InRuntime);
        }
        let runtime = Builder::new_current_thread().enable_all().build().map_err(Error::Thread)?;
        let actors = LocalSet::new();
        let engine = actors.block_on(&runtime, async { start_engine(config, wrap) })?;
        Ok(Self { engine, spin: config.spin, control_at: Instant::now(), actors, runtime })
    }

    /// Sends what has been published and receives what has come, without waiting. True if there was
    /// any work. A node that is not polled for the peer timeout is evicted.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let busy = self.engine.turn();
        if self.engine.last_turn() >= self.control_at {
            self.engine.set_spin(Duration::ZERO);
            self.actors.block_on(&self.runtime, tokio::task::yield_now());
            self.control_at = Instant::now() + CONTROL_INTERVAL;
        }
        busy
    }

    /// Runs the broker until the future is done, sleeping when there is no work.
    pub fn block_on<T>(&mut self, future: impl Future<Output = T>) -> T {
        self.engine.set_spin(self.spin);
        self.actors.block_on(&self.runtime, future)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.engine.hub.shut_down();
            self.block_on(self.engine.hub.stopped());
        }
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}
