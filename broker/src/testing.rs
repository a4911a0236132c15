//! For tests of programs that use Fabricast: a deterministic simulator, and faults on demand.
//!
//! ```
//! use std::time::Duration;
//! use fabricast::Config;
//! use fabricast::testing::{self, Nic, Simulation};
//!
//! let simulation = Simulation::new(7);
//! let [a, b] = [(); 2].map(|()| simulation.add_host(Nic::default()));
//! let mut publisher = testing::simulate(&a, &Config::default())?.publisher::<[u8]>("news")?;
//! let mut subscriber = testing::simulate(&b, &Config::default())?.subscribe::<[u8]>("news")?;
//! simulation.run_until(Duration::from_secs(1), || publisher.subscribers() == 1);
//!
//! b.set_port_up(false);
//! publisher.try_publish(b"kept for you")?;
//! simulation.run_for(Duration::from_secs(5));
//! b.set_port_up(true);
//! simulation.run_for(Duration::from_secs(1));
//! assert_eq!(subscriber.try_recv()?.as_deref(), Some(&b"kept for you"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::ops::Range;
use std::rc::Rc;

pub use fabricast_fabric::Saboteur;
pub use fabricast_fabric::sim::{Conditions, Host, Nic, Simulation, Transport};
use fabricast_fabric::{Clock, Fabric};

use crate::runner::{self, Running};
use crate::{Broker, Config, Driver, Error, Idle, Name};

/// Starts a broker on a simulated host, in place of `bind` and `fabric`. A host runs one at a time.
///
/// Use the `try_` forms, or the async forms in tasks of the host.
pub fn simulate(host: &Host, config: &Config) -> Result<Broker, Error> {
    let entropy = std::array::from_fn(|_| host.random() as u8);
    let mut setup = config.setup(entropy.into(), &config.seeds(), host.fabric(), host.clock());
    setup.pump = Some(Idle::Sleep);
    setup.settings.name = config.name.clone().unwrap_or(Name::lossy(&host.address().to_string()));
    let engine = host.enter(|| fabricast_actors::start(&setup))?;
    Ok(Broker::new(Running::here(&engine, config)))
}

/// Like [`Broker::start`], on the real fabric, but with a way to break it.
pub fn start_with_saboteur(config: Config) -> Result<(Broker, Saboteur), Error> {
    let saboteur = Saboteur::default();
    let wrapper = saboteur.clone();
    let running = runner::on_own_thread(config, move |fabric| wrapper.wrap(fabric))?;
    Ok((Broker::new(running), saboteur))
}

/// Like [`Broker::inline`], on a back end and a clock of the caller's.
#[doc(hidden)]
pub fn inline_on(
    config: &Config,
    fabric: Rc<dyn Fabric>,
    clock: Rc<dyn Clock>,
) -> Result<(Broker, Driver), Error> {
    let setup = config.setup(runner::entropy()?, &config.seeds(), fabric, clock);
    let driver = Driver::start(config, || Ok(fabricast_actors::start(&setup)?))?;
    Ok((Broker::new(Running::here(&driver.engine, config)), driver))
}

/// Where the broker's registered memory lies. A message that was copied lies elsewhere.
pub fn registered_addresses(broker: &Broker) -> Range<usize> {
    broker.0.hub.pool.addresses()
}
