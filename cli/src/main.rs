//! The `fabricast` command.

mod bench;
mod folder;
mod inspect;
mod options;
mod output;
mod probe;
mod progress;
mod publish;
mod request;
mod setup;
mod signals;
mod subscribe;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use clap::{Parser, Subcommand};
use fabricast::{Broker, Config, Event};
use tracing_subscriber::EnvFilter;

/// Reliable publish and subscribe over RDMA multicast, or sockets.
#[derive(Parser)]
#[command(name = "fabricast", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    node: options::Node,
}

const AFTER_A_GAP: u8 = 3;

const EXAMPLES: &str = "\
Examples:
  fabricast sub logs.web
  tail -f access.log | fabricast pub logs.web --wait-for 1
  fabricast tap 'logs.>'
  fabricast top

Between hosts:
  fabricast keygen cluster.key     (and copy it to each)
  fabricast --bind eth0 --key-file cluster.key sub logs.web
  fabricast --bind eth0 --key-file cluster.key doctor --peer 10.0.0.6

Exit status: 0 on success, 1 on an error, 2 on bad usage, 3 after a gap,
128 plus the number of a signal that cut the work short.";

#[derive(Subcommand)]
enum Command {
    /// Publish each line of standard input, and exit once every subscriber has them all
    Pub(publish::Options),
    /// Print each message as a line; events and gaps go to standard error
    Sub(subscribe::Options),
    /// Show the topic, publisher, sequence and type of messages, without slowing anyone
    Tap(subscribe::Selection),
    /// Send a request, and print the reply
    Request(request::Request),
    /// Answer each request with its own text, until a signal
    Reply(request::Reply),
    /// Write a new cluster key to a file that only its owner can read
    Keygen {
        /// It must not exist yet
        file: std::path::PathBuf,
    },
    /// Print every setting that is in effect, and where it came from
    Config(output::Format),
    #[command(flatten)]
    Inspect(inspect::Command),
    /// Test multicast as the stock mckey does, but show events, rejoin, and count what is lost
    Mckey(probe::mckey::Options),
    /// Test RC with RDMA reads and writes, as the stock rping does
    Rping(probe::rping::Options),
    /// Measure round trips and rates, on this host or between hosts
    #[command(subcommand, after_help = bench::EXAMPLES)]
    Bench(bench::Command),
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Ok(filter) = EnvFilter::try_from_default_env() {
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    }
    run(arguments).unwrap_or_else(|error| {
        // That a signal stopped the broker is no news. Output that was lost is.
        signals::status().filter(|_| !error.is::<std::io::Error>()).unwrap_or_else(|| {
            tell(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        })
    })
}

fn run(Arguments { command, node }: Arguments) -> Result<ExitCode> {
    match command {
        Command::Pub(options) => {
            let config = node.config().build()?;
            let longest = config.max_message_size();
            with_broker(config, false, |broker| publish::run(broker, &options, longest))
        }
        Command::Sub(options) => {
            with_broker(node.config().build()?, true, |broker| subscribe::run(broker, &options))
        }
        Command::Tap(options) => {
            with_broker(node.config().build()?, true, |it| subscribe::tap(it, &options))
        }
        Command::Request(options) => {
            with_broker(node.config().build()?, false, |it| request::request(it, &options))
        }
        Command::Reply(options) => {
            with_broker(node.config().build()?, true, |it| request::reply(it, &options))
        }
        Command::Keygen { file } => setup::keygen(&file).map(|()| ExitCode::SUCCESS),
        Command::Config(format) => setup::config(node.config(), format).map(|()| ExitCode::SUCCESS),
        Command::Inspect(command) => inspect::run(command, node.config().build()?),
        Command::Mckey(options) => probe::mckey::run(&node.config().build()?, &options),
        Command::Rping(options) => {
            probe::rping::run(&node.config().build()?, &options).map(|()| ExitCode::SUCCESS)
        }
        Command::Bench(command) => bench::run(command, node.config()),
    }
}

fn with_broker(
    config: Config,
    is_subscriber: bool,
    command: impl FnOnce(&Broker) -> Result<ExitCode>,
) -> Result<ExitCode> {
    let (caught, timeout) = (signals::catch()?, config.shutdown_timeout());
    let broker = Broker::start(config)?;
    let reporter = report_events(&broker, move |event| is_subscriber || event.is_trouble());
    signals::say_goodbye_on(caught, (broker.clone(), timeout), is_subscriber);
    let outcome = command(&broker);
    signals::shut_down(&broker, timeout);
    // A subscriber has shown the events, and may have only been passed by a stranger.
    let is_shut_out = reporter.join().unwrap_or(false) && !is_subscriber;
    outcome.and_then(|status| {
        if is_shut_out {
            Err(anyhow!("the only nodes that were found have another key or other settings"))
        } else {
            Ok(status)
        }
    })
}

/// Writes a line to standard error. Unlike `eprintln!` it does not panic if that is closed.
fn tell(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("fabricast: {line}\n").as_bytes());
}

/// The thread ends with whether other nodes refused this one, and none took it.
fn report_events(
    broker: &Broker,
    wanted: impl Fn(&Event) -> bool + Send + 'static,
) -> JoinHandle<bool> {
    let mut events = broker.events();
    thread::spawn(move || {
        let (mut was_refused, mut has_met) = (false, false);
        while let Some(event) = events.recv_blocking() {
            was_refused |= matches!(event, Event::OtherKey | Event::Refused { .. });
            has_met |= matches!(event, Event::PeerJoined { .. });
            if wanted(&event) {
                tell(event);
            }
        }
        was_refused && !has_met
    })
}
