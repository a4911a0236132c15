//! `nodes COUNT` runs that many brokers, and keeps printing all their ids as one line of JSON.
//!
//! `SIGUSR1` passes on a trap that this host's port is gone, and `SIGUSR2` one that the discovery
//! group was deleted.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use fabricast::{Broker, Config};
use fabricast_fabric::notifications::{Notification, Trap, announce};
use signal_hook::consts::{SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

fn main() -> Result<()> {
    let count: usize = std::env::args().nth(1).context("usage: nodes COUNT")?.parse()?;
    let config =
        Config::builder().environment().pool_size(1 << 20).peer_timeout(Duration::from_secs(120));
    let start =
        |number| anyhow::Ok(Broker::start(config.clone().name(format!("node{number}")).build()?)?);
    let brokers = (0..count).map(start).collect::<Result<Vec<_>>>()?;
    let own: Ipv4Addr = config.build()?.address().to_string().parse()?;
    let mut signals = Signals::new([SIGUSR1, SIGUSR2])?;
    loop {
        for signal in signals.pending() {
            let (number, about) =
                if signal == SIGUSR1 { (65, own) } else { (67, Ipv4Addr::new(239, 192, 76, 0)) };
            announce(Notification::Trap(
                Trap::about(number, about.to_ipv6_mapped()).context("no trap")?,
            ));
        }
        let ids: Vec<_> = brokers.iter().flat_map(Broker::ids).collect();
        println!("{}", serde_json::to_string(&ids)?);
        std::thread::sleep(Duration::from_millis(500));
    }
}
