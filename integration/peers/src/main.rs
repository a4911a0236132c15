//! Plays one part of a benchmark on one of the systems that Fabricast is compared with.

mod aeron;
mod meeting;
mod nats;
mod zenoh;
mod zeromq;

use anyhow::{Result, bail};
use fabricast_workload::{Role, Seat};

use crate::aeron::{Aeron, Medium, Timers};
use crate::meeting::Meeting;

fn main() -> Result<()> {
    let seat = Seat::from_arguments()?;
    let aeron = |medium| seat.play(Aeron::connect(&seat, medium)?);
    match seat.system.as_str() {
        "aeron-unicast" => aeron(Medium::Unicast),
        "aeron-multicast" => aeron(Medium::Multicast(Timers::Tuned)),
        "aeron-multicast-stock" => aeron(Medium::Multicast(Timers::Stock)),
        "aeron-ipc" => aeron(Medium::Ipc),
        "zenoh" => seat.play(zenoh::Zenoh::connect(&seat)?),
        "zeromq" => seat.play(zeromq::ZeroMq::connect(&seat)?),
        "nats" | "nats-requests" => seat.play(nats::Nats::connect(&seat)?),
        other => bail!("no system is called {other:?}"),
    }
}

#[derive(Clone, Copy)]
enum Topic {
    /// From sources to sinks, or from a ping to its echo.
    Out,
    Back,
}

impl Topic {
    fn sent_by(role: Role) -> Option<Self> {
        match role {
            Role::Source | Role::Ping => Some(Self::Out),
            Role::Echo => Some(Self::Back),
            Role::Sink => None,
        }
    }

    fn received_by(role: Role) -> Option<Self> {
        Self::sent_by(role.opposite())
    }

    fn name(self) -> &'static str {
        match self {
            Self::Out => "out",
            Self::Back => "back",
        }
    }
}

/// Whether the role is on the side that sends first.
fn leads(role: Role) -> bool {
    matches!(role, Role::Source | Role::Ping)
}

/// Whether the role wants settings for latency, and not for throughput.
fn is_timed(role: Role) -> bool {
    matches!(role, Role::Ping | Role::Echo)
}
