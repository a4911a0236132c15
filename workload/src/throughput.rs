//! Sources send for a while, and sinks count what arrives.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{Checker, Plan, Stamp, Transport};

/// A source looks at the clock, and flushes, after this many bytes.
const BURST: usize = 256 << 10;

/// What one sink received, from the end of the warm-up until the first source ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Throughput {
    pub messages_by_source: Vec<u64>,
    pub seconds: f64,
}

impl Throughput {
    pub fn per_second(&self) -> f64 {
        self.messages_by_source.iter().sum::<u64>() as f64 / self.seconds
    }
}

pub fn source(plan: &Plan, transport: &mut impl Transport) -> Result<()> {
    let (start, mut stamp) = (Instant::now(), Stamp::first_of(plan.index));
    let burst = (BURST / plan.size).max(1) as u64;
    while let Some(elapsed) = Some(start.elapsed()).filter(|it| *it < plan.warm_up + plan.duration)
    {
        let due = plan.rate.map_or(u64::MAX, |rate| (elapsed.as_secs_f64() * rate) as u64 + 1);
        let count = burst.min(due - stamp.number());
        for _ in 0..count {
            transport.send(stamp)?;
            stamp.0 += 1;
        }
        transport.flush()?;
        if count == 0 {
            std::thread::sleep(Duration::from_micros(50));
        }
    }
    transport.send(stamp.as_last())?;
    transport.flush()
}

pub fn sink(plan: &Plan, transport: &mut impl Transport) -> Result<Throughput> {
    let mut checker = Checker::new(plan);
    let mut receive_until = |done: &dyn Fn(&Checker) -> bool| {
        while !done(&checker) {
            transport.receive(true, |stamp, size| checker.check(stamp, size))?;
            checker.verdict()?;
        }
        anyhow::Ok((Instant::now(), checker.next))
    };
    let (all_began, _) = receive_until(&|it| it.next.iter().take(plan.others).all(|&n| n > 0))?;
    let (start, before) = receive_until(&|it| it.ended > 0 || all_began.elapsed() >= plan.warm_up)?;
    let (end, after) = receive_until(&|it| it.ended > 0)?;
    receive_until(&|it| it.ended == plan.others)?;
    let counts = after.iter().zip(before).take(plan.others).map(|(after, before)| after - before);
    Ok(Throughput { messages_by_source: counts.collect(), seconds: (end - start).as_secs_f64() })
}
