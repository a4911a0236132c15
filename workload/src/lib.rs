//! The loads of a benchmark, written once for Fabricast, its peers and the bare sockets.

#![forbid(unsafe_code)]

mod latency;
mod seat;
#[cfg(test)]
mod tests;
mod throughput;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use latency::Latency;
pub use seat::Seat;
use serde::{Deserialize, Serialize};
pub use throughput::Throughput;

pub const WARM_UP: Duration = Duration::from_millis(200);

/// One end of the system under test. It sends messages of the plan's size.
pub trait Transport {
    /// Sends a message that starts with the stamp, first waiting for room if it must.
    fn send(&mut self, stamp: Stamp) -> Result<()>;
    /// Follows each lone message and each burst, for systems that hold messages back until told.
    fn flush(&mut self) -> Result<()>;
    /// Gives the stamp and the size of each message that has come. Only with `may_wait` may it
    /// wait for the first.
    fn receive(&mut self, may_wait: bool, each: impl FnMut(Stamp, usize)) -> Result<()>;
    /// Returns once what was sent no longer needs this process.
    fn finish(&mut self) -> Result<()>;
}

/// The first eight bytes of a message: who sent it, its number, and whether it is the last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp(pub u64);

impl Stamp {
    pub const SIZE: usize = 8;
    const LAST: u64 = 1 << 55;

    fn first_of(sender: u8) -> Self {
        Self(u64::from(sender) << 56)
    }

    fn sender(self) -> usize {
        (self.0 >> 56) as usize
    }

    fn number(self) -> u64 {
        self.0 % Self::LAST
    }

    fn as_last(self) -> Self {
        Self(self.0 | Self::LAST)
    }

    fn is_last(self) -> bool {
        self.0 & Self::LAST != 0
    }

    /// A message too short to have one gets a stamp that no check accepts.
    #[inline]
    pub fn read(message: &[u8]) -> Self {
        Self(message.first_chunk().map_or(u64::MAX, |bytes| u64::from_le_bytes(*bytes)))
    }

    #[inline]
    pub fn write(self, message: &mut [u8]) {
        message[..Self::SIZE].copy_from_slice(&self.0.to_le_bytes());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Sends to every sink.
    Source,
    Sink,
    /// Sends to every echo, and times the answers.
    Ping,
    Echo,
}

impl Role {
    /// The role at the other end.
    pub fn opposite(self) -> Self {
        match self {
            Self::Source => Self::Sink,
            Self::Sink => Self::Source,
            Self::Ping => Self::Echo,
            Self::Echo => Self::Ping,
        }
    }
}

/// One process's part in one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub role: Role,
    /// Tells the processes of one role apart, from 0.
    pub index: u8,
    /// How many processes have the opposite role.
    pub others: usize,
    pub size: usize,
    /// What happens before this has passed is not counted.
    pub warm_up: Duration,
    pub duration: Duration,
    /// A ping that sends one at a time goes on until it has timed so many.
    pub least_round_trips: u64,
    /// Messages a second. Without it a source sends all that it can, and a ping one at a time.
    pub rate: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Throughput(Throughput),
    Latency(Latency),
    /// Of the process, in bytes.
    PeakMemory(u64),
}

impl Plan {
    /// Plays the part, and checks the order and size of each message. Sinks and pings measure.
    pub fn run(&self, transport: &mut impl Transport) -> Result<Option<Outcome>> {
        ensure!(self.size >= Stamp::SIZE, "a message needs {} bytes or more", Stamp::SIZE);
        let outcome = match self.role {
            Role::Source => throughput::source(self, transport).map(|()| None),
            Role::Sink => throughput::sink(self, transport).map(Outcome::Throughput).map(Some),
            Role::Ping => latency::ping(self, transport).map(Outcome::Latency).map(Some),
            Role::Echo => latency::echo(self, transport).map(|()| None),
        }?;
        transport.finish().map(|()| outcome)
    }
}

/// Checks that each sender's messages come whole, in order and once.
struct Checker {
    size: usize,
    next: [u64; 256],
    ended: usize,
    wrong: Option<(Stamp, usize, u64)>,
}

impl Checker {
    fn new(plan: &Plan) -> Self {
        Self { size: plan.size, next: [0; 256], ended: 0, wrong: None }
    }

    #[inline]
    fn check(&mut self, stamp: Stamp, size: usize) {
        let next = &mut self.next[stamp.sender()];
        if stamp.number() != *next || size != self.size {
            self.wrong.get_or_insert((stamp, size, *next));
        }
        *next += 1;
        self.ended += usize::from(stamp.is_last());
    }

    #[inline]
    fn verdict(&self) -> Result<()> {
        let Some((stamp, size, next)) = self.wrong else { return Ok(()) };
        let (number, wanted) = (stamp.number(), self.size);
        anyhow::bail!("message {number} of {size} bytes came in place of {next} of {wanted}")
    }
}

/// This process's figure of that name in `/proc/self/status`, such as `VmRSS`, in bytes.
pub fn own_memory(name: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kibibytes = status.lines().find_map(|it| it.strip_prefix(name)?.split_whitespace().nth(1));
    Ok(kibibytes.with_context(|| format!("no {name}"))?.parse::<u64>()? << 10)
}
