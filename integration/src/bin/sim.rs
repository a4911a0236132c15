//! Runs the simulator: `sim SEED` shows one run, and `sim FIRST COUNT` checks many.

use std::process::ExitCode;

use clap::Parser;
use fabricast_integration::scenario;

#[derive(Parser)]
struct Arguments {
    first: u64,
    count: Option<u64>,
}

fn main() -> ExitCode {
    let Arguments { first, count } = Arguments::parse();
    let seeds = first..first + count.unwrap_or(1);
    let failures = seeds.clone().filter_map(|seed| scenario::run(seed, count.is_none()).err());
    let failures = failures.inspect(|failure| eprintln!("{failure}")).take(10).count();
    println!("seeds {seeds:?}: {failures} failed");
    ExitCode::from(u8::from(failures > 0))
}
