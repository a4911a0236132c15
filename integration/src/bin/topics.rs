//! Many topics between two processes, for the benchmark. Each carries one message, and falls idle.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use fabricast::{Broker, Config, Schema};
use rkyv::{Archive, Serialize};

/// Long enough for the broker to take back what the messages used.
const SETTLING: Duration = Duration::from_secs(4);

#[derive(Archive, Serialize, Schema)]
struct Quote {
    bid: f64,
    ask: f64,
}

#[derive(Parser)]
enum Role {
    Publish { count: usize },
    Subscribe { count: usize },
}

/// Without what the allocator merely keeps for later.
#[allow(unsafe_code)]
fn resident() -> Result<usize> {
    // SAFETY: it takes no pointer, and frees only pages that hold no allocation.
    unsafe { libc::malloc_trim(0) };
    let status = std::fs::read_to_string("/proc/self/status")?;
    let size = status.lines().find_map(|it| it.strip_prefix("RssAnon:")?.split_whitespace().next());
    Ok(size.context("no RssAnon")?.parse::<usize>()? << 10)
}

fn main() -> Result<()> {
    let broker = Broker::start(Config::builder().environment().prefault(true).build()?)?;
    let topics = |count| (0..count).map(|number| format!("quotes.{number}.bid"));
    let (before, count, _handles): (_, _, Box<dyn std::any::Any>) = match Role::parse() {
        Role::Publish { count } => {
            let mut go = broker.publisher::<[u8]>("go")?;
            go.wait_for_subscribers_blocking(1)?;
            let (before, start) = (resident()?, Instant::now());
            go.publish_blocking(b"")?;
            let mut all =
                topics(count).map(|it| broker.publisher(&it)).collect::<Result<Vec<_>, _>>()?;
            all.iter_mut().try_for_each(|it| it.wait_for_subscribers_blocking(1))?;
            println!("microseconds {}", start.elapsed().as_micros());
            all.iter_mut().try_for_each(|it| it.publish_blocking(&Quote { bid: 1.0, ask: 2.0 }))?;
            (before, count, Box::new(all))
        }
        Role::Subscribe { count } => {
            broker.subscribe::<[u8]>("go")?.recv_blocking()?;
            let before = resident()?;
            let mut all = topics(count)
                .map(|it| broker.subscribe::<Quote>(&it))
                .collect::<Result<Vec<_>, _>>()?;
            all.iter_mut()
                .try_for_each(|it| it.recv_blocking().and_then(|_| it.try_recv()).map(drop))?;
            (before, count, Box::new(all))
        }
    };
    std::thread::sleep(SETTLING);
    println!("bytes-each {}", resident()?.saturating_sub(before) / count);
    // The benchmark watches the network, and then ends the process.
    std::thread::sleep(Duration::from_secs(120));
    Ok(())
}
