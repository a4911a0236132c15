use std::collections::VecDeque;

use super::*;

/// Echoes at once, except as the test says.
struct Mirror<F> {
    waiting: VecDeque<Stamp>,
    lets_through: F,
}

impl<F: FnMut(Stamp) -> bool> Transport for Mirror<F> {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        self.waiting.extend((self.lets_through)(stamp).then_some(stamp));
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn receive(&mut self, _: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        self.waiting.drain(..).for_each(|stamp| each(stamp, 64));
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Messages 200 to 299 are counted.
fn ping(lets_through: impl FnMut(Stamp) -> bool) -> Result<Option<Outcome>> {
    let (duration, rate) = (Duration::from_millis(100), Some(1000.0));
    let plan = Plan {
        role: Role::Ping,
        index: 0,
        others: 1,
        size: 64,
        warm_up: WARM_UP,
        duration,
        least_round_trips: 0,
        rate,
    };
    plan.run(&mut Mirror { waiting: VecDeque::new(), lets_through })
}

#[test]
fn a_lost_message_fails_the_run() {
    let error = ping(|stamp| stamp.number() != 7).unwrap_err();
    assert!(error.to_string().contains("message 8 of 64 bytes came in place of 7"), "{error}");
}

#[test]
fn one_stall_counts_against_every_message_that_it_delays() {
    let stall_once = |stamp: Stamp| {
        (stamp.number() == 200).then(|| std::thread::sleep(Duration::from_millis(100)));
        true
    };
    let Ok(Some(Outcome::Latency(times))) = ping(stall_once) else { panic!() };
    assert!(times.count == 100 && times.p50 > 45_000.0, "{times:?}");
}
