//! `fabricast pub`.

use std::io::{BufRead, BufReader, Read};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use fabricast::{Broker, Publisher, block_for};

use crate::tell;

/// After a longer delay the pace starts afresh, so that no burst makes up for it.
const LONGEST_CATCH_UP: Duration = Duration::from_millis(20);
const SILENT_WAIT: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Options {
    /// Words joined by dots, such as logs.web
    topic: String,
    /// First wait until this many subscribers are matched
    #[arg(long, value_name = "N")]
    wait_for: Option<usize>,
    /// Publish no more than this many lines a second
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_rate)]
    rate: Option<f64>,
}

pub fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.001..=1e9).contains(rate));
    rate.ok_or("it must be a number from 0.001 to 1000000000")
}

struct Pace {
    interval: f64,
    start: Instant,
    count: u64,
}

impl Pace {
    fn wait(&mut self) {
        let due = self.start + Duration::from_secs_f64(self.interval * self.count as f64);
        let now = Instant::now();
        if now > due + LONGEST_CATCH_UP {
            (self.start, self.count) = (now, 0);
        } else if now < due {
            std::thread::sleep(due - now);
        }
        self.count += 1;
    }
}

pub fn run(broker: &Broker, options: &Options, longest: usize) -> Result<ExitCode> {
    let mut publisher = broker.publisher::<[u8]>(&options.topic)?;
    match options.wait_for {
        Some(count) => wait_for(&mut publisher, count)?,
        None => drop(block_for(Duration::MAX, broker.discovered())),
    }
    let copied = publish_lines(&mut publisher, options.rate, longest);
    // What came before a bad line still reaches everyone.
    let closed = publisher.close_blocking();
    copied?;
    closed?;
    Ok(ExitCode::SUCCESS)
}

fn wait_for(publisher: &mut Publisher<[u8]>, count: usize) -> Result<()> {
    if block_for(SILENT_WAIT, publisher.wait_for_subscribers(count)).transpose()?.is_none() {
        let (matched, topic) = (publisher.subscribers(), publisher.topic());
        tell(format_args!("waiting for subscribers to {topic}: {matched} of {count} so far"));
    }
    Ok(publisher.wait_for_subscribers_blocking(count)?)
}

fn publish_lines(publisher: &mut Publisher<[u8]>, rate: Option<f64>, longest: usize) -> Result<()> {
    let mut input = BufReader::with_capacity(256 << 10, std::io::stdin().lock());
    let mut pace = rate.map(|rate| Pace { interval: 1.0 / rate, start: Instant::now(), count: 0 });
    let mut line = Vec::new();
    for number in 1u64.. {
        line.clear();
        let read = input.by_ref().take(longest as u64 + 1).read_until(b'\n', &mut line);
        if read.context("cannot read standard input")? == 0 {
            break;
        }
        pace.iter_mut().for_each(Pace::wait);
        let message = line.strip_suffix(b"\n").unwrap_or(&line);
        publisher.publish_blocking(message).with_context(|| format!("line {number}"))?;
    }
    Ok(())
}
