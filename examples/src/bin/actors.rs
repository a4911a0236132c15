//! An actix actor that is fed trades and broker events, on the broker's own arbiter.

use std::error::Error;

use actix::{Actor, AsyncContext, Context, StreamHandler, System};
use fabricast::{Broker, Config, Event, RecvError, Sample, Schema};
use rkyv::{Archive, Serialize};
use tokio::sync::oneshot;

const TRADES: u32 = 1000;

#[derive(Archive, Serialize, Schema)]
struct Trade {
    price: f64,
    size: u32,
}

struct Ledger {
    trades: u32,
    turnover: f64,
    done: Option<oneshot::Sender<f64>>,
}

impl Actor for Ledger {
    type Context = Context<Self>;
}

// A subscriber is a stream, so no mailbox is involved, and a slow actor slows the publisher.
impl StreamHandler<Result<Sample<Trade>, RecvError>> for Ledger {
    fn handle(&mut self, trade: Result<Sample<Trade>, RecvError>, _: &mut Context<Self>) {
        let Ok(trade) = trade.inspect_err(|error| eprintln!("{error}")) else { return };
        self.trades += 1;
        self.turnover += trade.price.to_native() * f64::from(trade.size.to_native());
        if let Some(done) = self.done.take_if(|_| self.trades == TRADES) {
            let _ = done.send(self.turnover);
        }
    }
}

impl StreamHandler<Event> for Ledger {
    fn handle(&mut self, event: Event, _: &mut Context<Self>) {
        println!("{event}");
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    System::new().block_on(async {
        // Messages cross no thread. `Broker::start` would work here too.
        let broker = Broker::start_here(Config::load()?)?;
        let subscriber = broker.subscribe::<Trade>("trades")?;
        let (done, turnover) = oneshot::channel();
        Ledger::create(|ctx| {
            ctx.add_stream(subscriber);
            ctx.add_stream(broker.events());
            Ledger { trades: 0, turnover: 0.0, done: Some(done) }
        });

        let mut trades = broker.publisher::<Trade>("trades")?;
        for size in 1..=TRADES {
            trades.publish(&Trade { price: 2.0, size }).await?;
        }
        trades.close().await?;

        println!("turnover of {TRADES} trades: {}", turnover.await?);
        broker.shutdown(std::time::Duration::from_secs(5)).await?;
        Ok(())
    })
}
