//! Fabricast's seat in the side-by-side benchmark. The system's name says how it runs.

use std::time::Duration;

use anyhow::{Result, anyhow};
use fabricast::{ConfigBuilder, Idle, Routing};
use fabricast_workload::{Plan, Role, Seat};

use super::ends::play;
use super::node::Node;
use super::{beside, requests};

const RUN: &str = "bench";

pub fn run(seat: &Seat, config: ConfigBuilder) -> Result<()> {
    let is = |word| seat.system.split('-').any(|each| each == word);
    let (inline, typed) = (is("inline"), is("typed"));
    let config = if is("multicast") { config.route(Routing::Multicast) } else { config };
    let config = if is("unicast") { config.route(Routing::Unicast) } else { config };
    // A thread that gives way to one that is copying a long message waits out its whole time slice.
    let idle = match (is("long"), inline && !seat.crowded) {
        (true, _) => Idle::Sleep,
        (false, true) => Idle::Spin,
        (false, false) => Idle::Adaptive,
    };
    let config = if is("long") { config.core(beside::core_of(seat.plan.role)) } else { config };
    let config = if is("scraped") { config.metrics_bind(beside::scrape_metrics()) } else { config };
    let config =
        if is("keyed") { config.keys(fabricast::Keys::parse("1".repeat(64))?) } else { config };
    let mut node = Node::start(config.idle(idle).build()?, inline)?;
    let _stalled =
        is("stalled").then(|| beside::stalled_topic(&mut node, seat.plan.role)).transpose()?;
    let other_thread = if is("local") {
        let (sink, broker) = (Plan { role: Role::Sink, ..seat.plan.clone() }, node.broker.clone());
        Some(std::thread::spawn(move || {
            play(&mut Node { broker, driver: None }, RUN, &sink, typed)
        }))
    } else {
        is("long").then(|| beside::long_messages(&mut node, &seat.plan))
    };
    Seat::report(if is("requests") {
        requests::play(&mut node, RUN, &seat.plan)?
    } else {
        play(&mut node, RUN, &seat.plan, typed)?
    })?;
    if let Some(thread) = other_thread {
        while !thread.is_finished() {
            node.wait_for(Duration::from_millis(1), std::future::pending::<()>());
        }
        Seat::report(thread.join().map_err(|_| anyhow!("a thread panicked"))??)?;
    }
    Seat::report(
        (is("long") && seat.plan.role == Role::Echo).then(beside::peak_memory).transpose()?,
    )
}
