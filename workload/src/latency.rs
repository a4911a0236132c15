//! A ping times round trips to echoes.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::{Checker, Plan, Stamp, Transport};

/// At a fixed rate, a ping that is late sends no more than this before it listens again.
const CATCH_UP: u64 = 64;

/// Round trips, in microseconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latency {
    pub count: u64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub p99_99: f64,
    pub max: f64,
}

pub fn ping(plan: &Plan, transport: &mut impl Transport) -> Result<Latency> {
    let (mut checker, mut times) = (Checker::new(plan), Histogram::<u64>::new(3)?);
    let sent = match plan.rate {
        None => one_at_a_time(plan, transport, &mut checker, &mut times)?,
        Some(rate) => at_a_fixed_rate(plan, rate, transport, &mut checker, &mut times)?,
    };
    transport.send(Stamp(sent).as_last())?;
    transport.flush()?;
    while checker.ended < plan.others {
        transport.receive(true, |stamp, size| checker.check(stamp, size))?;
        checker.verdict()?;
    }
    let [p50, p90, p99, p99_9, p99_99, max] = [0.5, 0.9, 0.99, 0.999, 0.9999, 1.0]
        .map(|quantile| times.value_at_quantile(quantile) as f64 / 1000.0);
    Ok(Latency { count: times.len(), p50, p90, p99, p99_9, p99_99, max })
}

/// Each round trip lasts until the last echo answers.
fn one_at_a_time(
    plan: &Plan,
    transport: &mut impl Transport,
    checker: &mut Checker,
    times: &mut Histogram<u64>,
) -> Result<u64> {
    let (counted_from, mut sent) = (Instant::now() + plan.warm_up, 0);
    while times.len() < plan.least_round_trips.max(1)
        || Instant::now() < counted_from + plan.duration
    {
        let (start, mut answers) = (Instant::now(), 0);
        transport.send(Stamp(sent))?;
        transport.flush()?;
        while answers < plan.others {
            transport.receive(true, |stamp, size| {
                checker.check(stamp, size);
                answers += 1;
            })?;
        }
        if start >= counted_from {
            times.record(start.elapsed().as_nanos() as u64)?;
        }
        checker.verdict()?;
        sent += 1;
    }
    Ok(sent)
}

/// Each answer is timed from when its message was due, so a stall counts for all that it delays.
fn at_a_fixed_rate(
    plan: &Plan,
    rate: f64,
    transport: &mut impl Transport,
    checker: &mut Checker,
    times: &mut Histogram<u64>,
) -> Result<u64> {
    let [uncounted, total] =
        [plan.warm_up, plan.warm_up + plan.duration].map(|time| (time.as_secs_f64() * rate) as u64);
    let total = total.max(uncounted + 1);
    // An echo that cannot answer stops reading, so a ping must not send without bound.
    let most_unanswered = ((1 << 20) / plan.size).max(1) as u64;
    let (start, mut sent) = (Instant::now(), 0);
    while let Some(&answered) = checker.next.iter().take(plan.others).min()
        && answered < total
    {
        let due = (start.elapsed().as_secs_f64() * rate) as u64 + 1;
        let until = due.min(total).min(sent + CATCH_UP).min(answered + most_unanswered);
        if sent < until {
            (sent..until).try_for_each(|number| transport.send(Stamp(number)))?;
            transport.flush()?;
            sent = until;
        }
        transport.receive(false, |stamp, size| {
            checker.check(stamp, size);
            if (uncounted..total).contains(&stamp.number()) {
                let due = Duration::from_secs_f64(stamp.number() as f64 / rate);
                // It grows as needed, up to centuries.
                let _ = times.record(start.elapsed().saturating_sub(due).as_nanos() as u64);
            }
        })?;
        checker.verdict()?;
    }
    Ok(sent)
}

pub fn echo(plan: &Plan, transport: &mut impl Transport) -> Result<()> {
    let (mut checker, mut unanswered) = (Checker::new(plan), Vec::new());
    let ours = Stamp::first_of(plan.index);
    while checker.ended == 0 {
        transport.receive(true, |stamp, size| {
            checker.check(stamp, size);
            unanswered.push(Stamp(stamp.0 | ours.0));
        })?;
        if !unanswered.is_empty() {
            unanswered.drain(..).try_for_each(|stamp| transport.send(stamp))?;
            transport.flush()?;
        }
        checker.verdict()?;
    }
    Ok(())
}
