//! `fabricast bench`: round trips and rates between this host and others.

mod beside;
mod client;
mod ends;
mod node;
mod requests;
mod seat;
mod server;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use fabricast::ConfigBuilder;
use fabricast_workload::{Plan, Role};
use serde::{Deserialize, Serialize};

/// Where clients say what to run. All else of a run has topics of its own.
const ORDERS: &str = "fabricast.bench.orders";

#[derive(Subcommand)]
pub enum Command {
    /// Time round trips to each server
    Latency(client::Options),
    /// Count the messages that reach each server
    Throughput(client::Options),
    /// Answer other hosts' benchmarks, one at a time, until stopped
    Serve(server::Options),
    /// One process of the side-by-side benchmark
    #[command(hide = true)]
    Seat { seat: String },
}

pub const EXAMPLES: &str = "\
Examples:
  fabricast bench throughput --size 64,1KiB --servers 3     (on this host alone)
  fabricast bench serve --bind 10.0.0.6                     (on each other host, and then:)
  fabricast bench latency --bind 10.0.0.5 --rate 50000 --json";

/// What a client asks of its servers.
#[derive(Serialize, Deserialize)]
struct Order {
    run: String,
    plan: Plan,
    typed: bool,
    /// Each plays the plan with its place here as its index.
    servers: Vec<String>,
}

pub fn run(command: Command, config: ConfigBuilder) -> Result<ExitCode> {
    match command {
        Command::Latency(options) => client::run(Role::Ping, &options, config),
        Command::Throughput(options) => client::run(Role::Source, &options, config),
        Command::Serve(options) => server::run(&options, config),
        Command::Seat { seat } => seat::run(&serde_json::from_str(&seat)?, config),
    }
    .map(|()| ExitCode::SUCCESS)
}
