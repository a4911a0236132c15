//! The real actors and protocol, on the simulator.

mod field_cases;
mod keys;
mod limits;
mod recovery;
mod rules;

use std::time::Duration;

use fabricast::testing::{self, Host, Nic, Simulation};
use fabricast::{Broker, Config, Event, Events, Publisher, RecvError, Route, Routing, Subscriber};
use fabricast_integration::scenario;

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);

/// The first host publishes, and every other subscribes.
struct Cluster {
    simulation: Simulation,
    hosts: Vec<Host>,
    brokers: Vec<Broker>,
    publisher: Publisher<[u8]>,
    /// Each with the sequence that it expects next.
    subscribers: Vec<(Subscriber<[u8]>, u64)>,
    published: u64,
    missed: u64,
}

fn config() -> fabricast::ConfigBuilder {
    Config::builder().route(Routing::Multicast)
}

fn drain(events: &mut Events) -> Vec<Event> {
    std::iter::from_fn(|| events.try_recv()).collect()
}

impl Cluster {
    fn start(seed: u64, hosts: usize, nic: &Nic) -> Self {
        Self::start_with(seed, hosts, nic, config())
    }

    fn start_with(seed: u64, hosts: usize, nic: &Nic, config: fabricast::ConfigBuilder) -> Self {
        let simulation = Simulation::new(seed);
        let hosts: Vec<_> = (0..hosts).map(|_| simulation.add_host(nic.clone())).collect();
        let start = |host| testing::simulate(host, &config.clone().build().unwrap()).unwrap();
        let brokers: Vec<_> = hosts.iter().map(start).collect();
        let publisher = brokers[0].publisher("numbers").unwrap();
        let subscribers =
            brokers[1..].iter().map(|it| (it.subscribe("numbers").unwrap(), 0)).collect();
        let cluster =
            Self { simulation, hosts, brokers, publisher, subscribers, published: 0, missed: 0 };
        cluster.wait_for_multicast();
        cluster.simulation.run_for(SECOND / 4);
        // Later readers get only what is new.
        cluster.brokers.iter().for_each(|broker| drop(broker.events()));
        cluster
    }

    #[track_caller]
    fn wait_for_multicast(&self) {
        let served = |_| {
            self.simulation.run_for(10 * MILLISECOND);
            let audience = self.publisher.audience();
            audience.iter().filter(|it| it.route == Route::Multicast).count()
                == self.subscribers.len()
        };
        assert!((0..1500).any(served), "{:?}", self.publisher.audience());
    }

    fn publish(&mut self, len: usize) {
        self.publisher.try_publish(&vec![self.published as u8; len]).unwrap();
        self.published += 1;
    }

    /// Reads what has come, and gives how far the slowest subscriber is.
    fn receive(&mut self) -> u64 {
        for (subscriber, next) in &mut self.subscribers {
            while let Some(received) = subscriber.try_recv().transpose() {
                let sequences = match received {
                    Ok(sample) => {
                        assert!(sample.iter().all(|&byte| byte == sample.sequence() as u8));
                        sample.sequence()..sample.sequence() + 1
                    }
                    Err(RecvError::Gap(gap)) => {
                        self.missed += gap.sequences.end - gap.sequences.start;
                        gap.sequences
                    }
                    Err(RecvError::PublisherLost(_)) => continue,
                    Err(other) => panic!("{other}"),
                };
                assert_eq!(std::mem::replace(next, sequences.end), sequences.start);
            }
        }
        self.subscribers.iter().map(|(_, next)| *next).min().unwrap()
    }

    /// Publishes a message, and gives the time until everyone has it and all before.
    #[track_caller]
    fn time_delivery(&mut self, len: usize) -> Duration {
        let (simulation, start) = (self.simulation.clone(), self.simulation.now());
        self.publish(len);
        assert!(
            simulation.run_until(30 * SECOND, || self.receive() == self.published),
            "it never came"
        );
        simulation.now() - start
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.hosts.iter().for_each(Host::kill);
    }
}

#[test]
fn random_faults_keep_the_promise() {
    (0..500).for_each(|seed| _ = scenario::run(seed, false).unwrap());
}

#[test]
fn one_seed_gives_one_trace() {
    let traces = || (0..20).map(|seed| scenario::run(seed, false).unwrap()).collect::<Vec<_>>();
    let (first, second) = (traces(), std::thread::spawn(traces).join().unwrap());
    assert_eq!(first, second);
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
}
