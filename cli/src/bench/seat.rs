//! Fabricast's seat in the side-by-side benchmark. The system's name says how it runs.

use anyhow::{Result, anyhow};
use fabricast::{ConfigBuilder, Idle};
use fabricast_workload::{Plan, Role, Seat};

use super::ends::play;
use super::node::Node;

const RUN: &str = "bench";

pub fn run(seat: &Seat, config: ConfigBuilder) -> Result<()> {
    let is = |word| seat.system.split('-').any(|each| each == word);
    let (inline, typed) = (is("inline"), is("typed"));
    let config = if is("multicast") { config.route(fabricast::Routing::Multicast) } else { config };
    let config = if inline && !seat.crowded { config.idle(Idle::Spin) } else { config };
    let mut node = Node::start(config.build()?, inline)?;
    let outcome = if is("local") {
        let sink = Plan { role: Role::Sink, ..seat.plan.clone() };
        let broker = node.broker.clone();
        let sink =
            std::thread::spawn(move || play(&mut Node { broker, driver: None }, RUN, &sink, typed));
        play(&mut node, RUN, &seat.plan, typed)?;
        sink.join().map_err(|_| anyhow!("the sink panicked"))??
    } else {
        play(&mut node, RUN, &seat.plan, typed)?
    };
    Seat::report(outcome)
}
