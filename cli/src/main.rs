//! The `fabricast` command.

mod bench;
mod folder;
mod inspect;
mod node;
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

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// Reliable publish and subscribe over RDMA multicast, or sockets.
#[derive(Parser)]
#[command(name = "fabricast", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: options::Node,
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
    #[command(after_help = "\
Examples:
  seq 1000 | fabricast pub numbers --wait-for 1
  fabricast pub models --file weights.bin --wait-for 4
  tail -f app.log | fabricast pub logs.app --history 1000")]
    Pub(publish::Options),
    /// Print each message as a line; events and gaps go to standard error
    #[command(after_help = "\
Examples:
  fabricast sub numbers --count 1000
  fabricast sub 'logs.>' --history --skip
  fabricast sub models --output incoming")]
    Sub(subscribe::Options),
    /// Show the topic, publisher, sequence and type of messages, without slowing anyone
    #[command(after_help = "\
Example:
  fabricast tap 'quotes.>' --count 20")]
    Tap(subscribe::Selection),
    /// Send a request, and print the reply
    #[command(after_help = "\
Example:
  fabricast request services.echo hello --timeout 1s")]
    Request(request::Request),
    /// Answer each request with its own text, until a signal
    #[command(after_help = "\
Example:
  fabricast reply 'services.*' --queue echoes")]
    Reply(request::Reply),
    /// Write a new cluster key to a file that only its owner can read
    #[command(after_help = "\
Example:
  fabricast keygen cluster.key")]
    Keygen {
        /// It must not exist yet
        file: std::path::PathBuf,
    },
    /// Print every setting that is in effect, and where it came from
    #[command(after_help = "\
Example:
  fabricast config --config node.toml")]
    Config(output::Format),
    /// Print a script that makes a shell complete this command
    #[command(after_help = "Example:\n  source <(fabricast completions bash)")]
    Completions { shell: clap_complete::Shell },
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

fn run(Arguments { command, flags }: Arguments) -> Result<ExitCode> {
    let settings = flags.config();
    let config = || settings.clone().build();
    let done = |()| ExitCode::SUCCESS;
    match command {
        Command::Pub(options) => {
            let config = config()?;
            let longest = config.max_message_size();
            node::send(config, |broker| publish::run(broker, &options, longest))
        }
        Command::Sub(options) => node::listen(config()?, |it| subscribe::run(it, &options)),
        Command::Tap(options) => node::listen(config()?, |it| subscribe::tap(it, &options)),
        Command::Request(options) => node::send(config()?, |it| request::request(it, &options)),
        Command::Reply(options) => node::listen(config()?, |it| request::reply(it, &options)),
        Command::Keygen { file } => setup::keygen(&file).map(done),
        Command::Config(format) => setup::config(settings, format).map(done),
        Command::Completions { shell } => setup::completions(shell, Arguments::command()).map(done),
        Command::Inspect(command) => inspect::run(command, config()?),
        Command::Mckey(options) => probe::mckey::run(&config()?, &options),
        Command::Rping(options) => probe::rping::run(&config()?, &options).map(done),
        Command::Bench(command) => bench::run(command, settings),
    }
}

/// Writes a line to standard error. Unlike `eprintln!` it does not panic if that is closed.
fn tell(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("fabricast: {line}\n").as_bytes());
}
