//! The public API, between brokers of one process, on loopback.

mod config;
mod delivery;
mod flow;
mod history;
mod insight;
mod latest;
mod queues;
mod requests;
mod runners;
mod slow;
mod types;
mod wildcards;
mod witnesses;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use fabricast::{
    Broker, Config, ConfigBuilder, Event, Events, PublisherOptions, Schema, SubscriberOptions,
    block_for,
};
use rkyv::{Archive, Deserialize, Serialize};

#[derive(Archive, Serialize, Deserialize, Schema, Debug, PartialEq)]
struct Quote {
    symbol: String,
    bid: f64,
    size: u32,
}

fn quote(size: u32) -> Quote {
    Quote { symbol: "a symbol too long to lie inline".into(), bid: 1.5, size }
}

const MINUTE: Duration = Duration::from_secs(60);

/// Nodes that meet each other, and no other test's.
struct Cluster(ConfigBuilder);

impl Cluster {
    fn new() -> Self {
        static CLUSTERS: AtomicUsize = AtomicUsize::new(0);
        let number = CLUSTERS.fetch_add(1, Ordering::Relaxed);
        let builder = Config::builder().cluster(format!("test-{}-{number}", std::process::id()));
        Self(builder.bind("127.0.0.1:0").set("multicast_port", 20_000 + number))
    }

    fn with(self, key: &str, value: &str) -> Self {
        Self(self.0.set(key, value))
    }

    fn node(&self, name: &str) -> ConfigBuilder {
        self.0.clone().name(name)
    }

    fn start(&self, name: &str) -> Broker {
        Broker::start(self.node(name).build().unwrap()).unwrap()
    }
}

#[track_caller]
fn wait<T>(future: impl Future<Output = T>) -> T {
    block_for(MINUTE, future).expect("the test is stuck")
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let holds = (0..60_000).any(|_| {
        std::thread::sleep(Duration::from_millis(1));
        condition()
    });
    assert!(holds, "the test is stuck");
}

fn wait_for_event(events: &mut Events, wanted: impl Fn(&Event) -> bool) -> Event {
    std::iter::from_fn(|| wait(events.recv())).find(wanted).unwrap()
}
