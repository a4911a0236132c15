//! Runs every Rust snippet of the README and the manual, beside a node that plays the other parts.

#![cfg(test)]

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fabricast::notifications::{self, Filter};
use fabricast::{
    Broker, Config, History, PublisherOptions, RecvError, Schema, SubscriberOptions, block_for,
};
use rkyv::{Archive, Serialize};

type Outcome = Result<(), Box<dyn Error>>;

#[derive(Archive, Serialize, Schema, Default)]
struct Quote {
    symbol: String,
    bid: f64,
    ask: f64,
}

mod v1 {
    #[derive(rkyv::Archive, fabricast::Schema)]
    pub struct Quote {
        pub symbol: String,
        pub bid: f64,
    }
}

type Job = u8;
type Order = u16;
type Price = u32;

/// What a snippet may use without making it.
struct Given {
    broker: Broker,
    quote: Quote,
    order: Order,
    price: Price,
}

fn run(page: &str, snippet: impl AsyncFnOnce(Given) -> Outcome) {
    let broker = Broker::start(Config::default()).unwrap();
    broker.discovered_blocking();
    let given = Given { broker, quote: Quote::default(), order: 1, price: 2 };
    let outcome = block_for(Duration::from_secs(60), snippet(given));
    assert!(matches!(outcome, Some(Ok(()))), "a snippet of {page} gave {outcome:?}");
}

fn play_the_other_parts(is_over: &AtomicBool) -> Outcome {
    let broker = Broker::start(Config::default())?;
    let mut quotes = broker.subscribe::<Quote>("quotes.eurusd")?;
    let mut pricer = broker.responder::<Order, Price>("price.eurusd")?;
    let orders = broker.requester::<Order, Price>("price.gold")?;
    while !is_over.load(Relaxed) {
        for topic in ["quotes.eurusd", "quotes.eurusd.bid", "quotes"] {
            broker.publisher(topic)?.try_publish(&Quote::default())?;
        }
        while quotes.try_recv()?.is_some() {}
        if let Some(order) = pricer.try_recv()? {
            pricer.try_reply(&order, &2)?;
        }
        let _maybe_unheard = orders.try_gather(&1, Duration::ZERO);
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

#[test]
#[allow(unused, reason = "a snippet shows how to make a thing, and may leave it at that")]
fn every_snippet_runs() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let others = std::thread::spawn(|| play_the_other_parts(&IS_OVER).unwrap());
    include!(concat!(env!("OUT_DIR"), "/snippets.rs"));
    IS_OVER.store(true, Relaxed);
    others.join().unwrap();
}
