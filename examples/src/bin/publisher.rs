//! Publishes typed quotes: `publisher [SUBSCRIBERS] [QUOTES]`.
//!
//! To reach other hosts, set `FABRICAST_BIND` to this host's address, and `FABRICAST_KEY_FILE`
//! to the cluster's key.

use std::error::Error;
use std::time::Instant;

use fabricast::{Broker, Config, Schema};
use rkyv::{Archive, Serialize};

/// Both sides need the same fields. In a real program, put the type in a crate that they share.
#[derive(Archive, Serialize, Schema)]
struct Quote {
    symbol: String,
    bid: f64,
    ask: f64,
    size: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let subscribers = arguments.next().map_or(Ok(1), |text| text.parse())?;
    let count: u32 = arguments.next().map_or(Ok(100_000), |text| text.parse())?;

    let broker = Broker::start(Config::load()?)?;
    let mut quotes = broker.publisher::<Quote>("quotes.eurusd")?;

    // Subscribers get only what is published after they are matched.
    println!("waiting for {subscribers} subscribers, on {}", broker.fabric());
    quotes.wait_for_subscribers(subscribers).await?;

    let start = Instant::now();
    let mut quote = Quote { symbol: "EURUSD".into(), bid: 0.0, ask: 0.0, size: 0 };
    for number in 0..count {
        quote.bid = 1.08 + f64::from(number % 100) / 10_000.0;
        quote.ask = quote.bid + 0.0002;
        quote.size = number;
        // It is serialized straight into the memory that it is sent from.
        quotes.publish(&quote).await?;
    }

    // This succeeds only if every subscriber's node has every quote.
    quotes.close().await?;
    println!("{count} quotes reached everyone in {:.1?}", start.elapsed());
    Ok(())
}
