//! `fabricast bench serve`.

use anyhow::Result;
use clap::Args;
use fabricast::{ConfigBuilder, RecvError};
use fabricast_workload::Plan;

use super::ends::{PATIENCE, play};
use super::node::Node;
use super::{ORDERS, Order};
use crate::signals::{self, Ending};
use crate::tell;

#[derive(Args)]
pub struct Options {
    /// Run the broker on the measuring thread, for the lowest latency
    #[arg(long)]
    inline: bool,
    /// Exit when standard input ends
    #[arg(long, hide = true)]
    tethered: bool,
}

pub fn run(options: &Options, config: ConfigBuilder) -> Result<()> {
    let config = config.build()?;
    let (longest, timeout) = (config.max_message_size(), config.shutdown_timeout());
    let mut node = Node::start(config, options.inline)?;
    signals::say_goodbye_on(signals::catch()?, node.broker.clone(), timeout, Ending::ByTheCommand);
    if options.tethered {
        let broker = node.broker.clone();
        std::thread::spawn(move || {
            std::io::stdin().lines().for_each(drop);
            signals::shut_down(&broker, timeout);
        });
    } else {
        tell(format_args!(
            "{} is serving benchmarks, on {}",
            node.broker.name(),
            node.broker.fabric()
        ));
    }
    let mut orders = node.broker.subscribe::<[u8]>(ORDERS)?;
    loop {
        let served = match node.wait(orders.recv()) {
            Ok(order) => serve(&mut node, &order, longest),
            Err(RecvError::Stopped) => return Ok(()),
            Err(error) => Err(error.into()),
        };
        if let (Err(error), None) = (served, signals::status()) {
            tell(format_args!("a benchmark failed: {error:#}"));
        }
    }
}

fn serve(node: &mut Node, order: &[u8], longest: usize) -> Result<()> {
    let Order { run, plan, typed, servers } = serde_json::from_slice(order)?;
    let server = node.broker.name().to_string();
    let Some((index, _)) = (0..=u8::MAX).zip(servers).find(|(_, name)| *name == server) else {
        return Ok(());
    };
    anyhow::ensure!(plan.size <= longest, "its messages are larger than `max_message_size`");
    let outcome = play(node, &run, &Plan { index, ..plan }, typed)?;
    let mut answers = node.broker.publisher::<[u8]>(&run)?;
    node.wait_for(PATIENCE, answers.wait_for_subscribers(1)).transpose()?;
    answers.try_publish(&serde_json::to_vec(&outcome)?)?;
    Ok(node.wait(answers.close())?)
}
