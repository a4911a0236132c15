//! Receives typed quotes: `subscriber [QUOTES]`.
//!
//! To hear other hosts, set `FABRICAST_BIND` to this host's address, and `FABRICAST_KEY_FILE`
//! to the cluster's key.

use std::error::Error;

use fabricast::{Broker, Config, RecvError, Schema};
use rkyv::Archive;

/// Both sides need the same fields. In a real program, put the type in a crate that they share.
#[derive(Archive, Schema)]
struct Quote {
    symbol: String,
    bid: f64,
    ask: f64,
    size: u32,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let count: u64 = std::env::args().nth(1).map_or(Ok(100_000), |text| text.parse())?;

    let broker = Broker::start(Config::load()?)?;
    let mut quotes = broker.subscribe::<Quote>("quotes.eurusd")?;
    println!("waiting for {count} quotes, on {}", broker.fabric());

    let (mut received, mut missed, mut volume) = (0, 0, 0);
    while received + missed < count {
        match quotes.recv().await {
            // An `ArchivedQuote`, read in the buffer where it arrived.
            Ok(quote) => {
                received += 1;
                volume += u64::from(quote.size.to_native());
                if quote.sequence() % 20_000 == 0 {
                    let (number, from) = (quote.sequence(), quote.publisher());
                    println!(
                        "#{number} from {from}: {} {:.4}/{:.4}",
                        quote.symbol, quote.bid, quote.ask
                    );
                }
            }
            // Nothing is lost silently: what cannot be delivered is named, in its place.
            Err(RecvError::Gap(gap)) => {
                missed += gap.sequences.end - gap.sequences.start;
                eprintln!("{gap}");
            }
            Err(RecvError::PublisherLost(lost)) => eprintln!("{lost}"),
            Err(other) => return Err(other.into()),
        }
    }
    println!("received {received} quotes, missed {missed}, volume {volume}");
    Ok(())
}
