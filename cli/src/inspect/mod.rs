//! The commands that look at a host or a cluster.

mod ids;
mod overview;
mod screen;
mod top;
mod watch;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use fabricast::doctor::{self, Verdict};
use fabricast::{Config, Observer, Pattern};
use overview::{NodeLine, Overview, Surveyor};

use crate::output::{Format, table};
use crate::tell;

/// Between the two looks that give a listing its rates.
const RATE_TIME: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Command {
    /// Show the cluster live: nodes, topics, rates, lag, who holds whom back, and faults
    Top(top::Options),
    /// List the cluster's nodes
    #[command(after_help = "\
Example:
  fabricast nodes --config node.toml --json")]
    Nodes(Format),
    /// List each publisher with its subscribers, and the subscribers that have none
    #[command(after_help = "\
Example:
  fabricast topics 'quotes.>'")]
    Topics(Selection),
    /// List every cm_id on this host, or those of one broker
    #[command(after_help = "\
Examples:
  fabricast ids
  fabricast ids --node recorder")]
    Ids(ids::Options),
    /// Print events of ports, devices and routes, and the subnet administrator's traps
    #[command(after_help = "\
Examples:
  fabricast watch --kind port,route
  fabricast watch --trap 65 --gid fe80::10:5")]
    Watch(watch::Options),
    /// Check this host and, with --peer, the way to a running broker; say how to fix what is wrong
    #[command(after_help = "\
Example:
  fabricast doctor --bind 10.0.0.5 --key-file cluster.key --peer 10.0.0.6")]
    Doctor(Format),
}

#[derive(Args)]
pub struct Selection {
    /// Only the topics that match this: 'quotes.>'
    #[arg(value_parser = Pattern::new)]
    pattern: Option<Pattern>,
    #[command(flatten)]
    format: Format,
}

pub fn run(command: Command, config: Config) -> Result<ExitCode> {
    match command {
        Command::Top(options) => top::run(config, options)?,
        Command::Nodes(format) => {
            let Overview { nodes, .. } = look_twice(Surveyor::of_nodes(Observer::start(config)?))?;
            format.print(&nodes, || table(NodeLine::HEADS, nodes.iter().map(NodeLine::cells)))?;
        }
        Command::Topics(Selection { pattern, format }) => {
            let Overview { topics, .. } =
                look_twice(Surveyor::of_topics(Observer::start(config)?, pattern))?;
            format.print(&topics, || {
                table(overview::Topics::HEADS, topics.rows().map(|it| it.cells))
            })?;
        }
        Command::Ids(options) => ids::run(config, &options)?,
        Command::Watch(options) => watch::run(config, options)?,
        Command::Doctor(format) => {
            let findings = doctor::examine(&config);
            format.print(&findings, || {
                findings.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
            })?;
            if findings.iter().any(|it| it.verdict == Verdict::Failed) {
                return Ok(ExitCode::FAILURE);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn look_twice(mut surveyor: Surveyor) -> Result<Overview> {
    surveyor.look()?;
    std::thread::sleep(RATE_TIME);
    let overview = surveyor.look()?;
    for node in overview.nodes.iter().filter(|it| !it.is_complete) {
        tell(format_args!("{} did not answer", node.name));
    }
    if overview.nodes.is_empty() {
        surveyor.troubles().for_each(tell);
        tell(overview::NOBODY);
    }
    Ok(overview)
}
