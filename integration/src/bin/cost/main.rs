//! Work for callgrind to count: all that runs inside `counted`. It prints how many messages that was.

mod cable;

use std::cell::Cell;
use std::hint::black_box;
use std::rc::Rc;
use std::time::Duration;

use cable::{End, cable};
use clap::Parser;
use fabricast::testing::{self, Nic, Simulation};
use fabricast::{Config, Driver, Publisher, Route, Schema, Subscriber};
use fabricast_fabric::{Alarm, Clock, SystemClock, Time};
use fabricast_integration::cost::Job;
use rkyv::{Archive, Serialize};

/// Messages.
const WARM_UP: u64 = 20_000;
const COUNTED: u64 = 50_000;
const BURST: u64 = 1000;

/// It is archived in 64 bytes.
#[derive(Archive, Serialize, Schema, Default)]
struct Quote {
    symbol: String,
    number: u64,
    time: u64,
    bid: f64,
    ask: f64,
    bid_size: u64,
    ask_size: u64,
    venue: u32,
    is_firm: bool,
}

const _: () = assert!(size_of::<ArchivedQuote>() == 64);

thread_local! {
    static IS_WARM: Cell<bool> = const { Cell::new(false) };
}

#[inline(never)]
fn counted(work: &mut dyn FnMut()) {
    work();
    // Or the call above would be a jump.
    black_box(());
}

fn counted_if(wanted: bool, work: &mut dyn FnMut()) {
    if wanted && IS_WARM.get() { counted(work) } else { work() }
}

/// Gives how many messages were counted.
fn in_rounds(burst: u64, mut round: impl FnMut()) -> u64 {
    (0..WARM_UP / burst).for_each(|_| round());
    IS_WARM.set(true);
    (0..COUNTED / burst).for_each(|_| round());
    IS_WARM.set(false);
    COUNTED
}

/// Callgrind is so slow that timers would fire for each message. This clock is read, and ignored.
struct SlowClock(Cell<Time>);

impl Clock for SlowClock {
    fn now(&self) -> Time {
        black_box(SystemClock.now());
        self.0.get()
    }

    fn alarm(&self) -> Box<dyn Alarm> {
        SystemClock.alarm()
    }
}

struct Stream {
    publisher: Publisher<Quote>,
    quote: Quote,
}

impl Stream {
    fn new(publisher: Publisher<Quote>) -> Self {
        Self { publisher, quote: Quote { symbol: "EURUSD".into(), ..Quote::default() } }
    }

    #[inline(never)]
    fn publish(&mut self, count: u64) {
        let end = self.quote.number + count;
        while self.quote.number < end {
            self.publisher.try_publish(black_box(&self.quote)).unwrap();
            self.quote.number += 1;
        }
    }
}

fn read_batches(subscriber: &mut Subscriber<Quote>, next: &mut u64) {
    while let Some(batch) = subscriber.try_recv_batch().unwrap() {
        for quote in batch {
            assert!(quote.unwrap().number == *next);
            *next += 1;
        }
    }
}

fn read_samples(subscriber: &mut Subscriber<Quote>, next: &mut u64) {
    while let Some(quote) = subscriber.try_recv().unwrap() {
        assert!(quote.number == *next);
        *next += 1;
    }
}

fn read_one(subscriber: &mut Subscriber<Quote>, next: &mut u64) {
    if let Some(quote) = subscriber.try_recv().unwrap() {
        assert!(quote.number == *next);
        *next += 1;
    }
}

fn over_a_cable(job: Job) -> u64 {
    let addresses = ["127.0.0.1:1", "127.0.0.1:2"].map(|it| it.parse().unwrap());
    let (ends, clock) = (cable(addresses), Rc::new(SlowClock(SystemClock.now().into())));
    let start = |config: Config, end: &End| {
        testing::inline_on(&config, Rc::new(end.clone()), clock.clone()).unwrap()
    };
    let (b, mut receiver) = start(Config::default(), &ends[1]);
    let (a, mut sender) = start(Config::builder().peer(addresses[1]).build().unwrap(), &ends[0]);
    let (mut stream, mut subscriber) =
        (Stream::new(a.publisher("q").unwrap()), b.subscribe("q").unwrap());
    let (others, job) = if job == Job::LoneAmongMany { (10_000, Job::Lone) } else { (0, job) };
    let other = |number| {
        (
            a.publisher::<Quote>(&format!("{number}.q")).unwrap(),
            b.subscribe::<Quote>(&format!("{number}.*")).unwrap(),
        )
    };
    let others: Vec<_> = (0..others).map(other).collect();
    while stream.publisher.subscribers() == 0
        || others.last().is_some_and(|(it, _)| it.subscribers() == 0)
    {
        clock.0.update(|now| now + Duration::from_millis(1));
        [&mut sender, &mut receiver]
            .map(Driver::poll)
            .iter()
            .zip(&ends)
            .for_each(|(_, end)| _ = end.carry());
    }
    // Until the broker has stopped looking at the quiet ones.
    for _ in 0..others.len().min(300) {
        clock.0.update(|now| now + Duration::from_micros(10));
        sender.poll();
    }
    clock.0.update(|now| now + Duration::from_millis(20));
    sender.poll();
    let (burst, mut next) = (if job == Job::Lone { 1 } else { BURST }, 0);
    let messages = in_rounds(burst, || {
        let mut unpublished = burst;
        while unpublished > 0 || next < stream.quote.number {
            counted_if(matches!(job, Job::Publish | Job::Lone), &mut || {
                stream.publish(std::mem::take(&mut unpublished));
                sender.poll();
            });
            ends[0].carry();
            counted_if(job != Job::Publish, &mut || {
                receiver.poll();
                match job {
                    Job::ReceiveBatches => read_batches(&mut subscriber, &mut next),
                    Job::Lone => read_one(&mut subscriber, &mut next),
                    _ => read_samples(&mut subscriber, &mut next),
                }
            });
            ends[1].carry();
        }
    });
    // A shutdown would wait for a clock that stands still.
    std::mem::forget((sender, receiver));
    messages
}

fn simulated(subscribers: usize) -> u64 {
    let simulation = Simulation::new(1);
    let hosts: Vec<_> = (0..=subscribers).map(|_| simulation.add_host(Nic::default())).collect();
    hosts[0].run_tasks_through(|tasks| counted_if(true, tasks));
    let mut brokers = hosts.iter().map(|it| testing::simulate(it, &Config::default()).unwrap());
    let mut stream = Stream::new(brokers.next().unwrap().publisher("q").unwrap());
    let mut readers: Vec<_> = brokers.map(|it| (it.subscribe("q").unwrap(), 0)).collect();
    simulation.run_for(Duration::from_millis(400));
    let routes = stream.publisher.audience().into_iter().map(|it| it.route);
    assert!(routes.eq(vec![Route::Multicast; subscribers]));
    let messages = in_rounds(BURST, || {
        counted_if(true, &mut || stream.publish(BURST));
        // About 100 Gbit/s.
        simulation.run_for(Duration::from_micros(10));
        readers.iter_mut().for_each(|(subscriber, next)| read_batches(subscriber, next));
    });
    assert!(readers.iter().all(|(_, next)| next + 10 * BURST > stream.quote.number));
    std::mem::forget((simulation, hosts));
    messages
}

#[derive(Parser)]
struct Arguments {
    job: Job,
}

fn main() {
    let messages = match Arguments::parse().job {
        Job::ServeTwo => simulated(2),
        Job::ServeSixtyFour => simulated(64),
        job => over_a_cable(job),
    };
    println!("{messages}");
}
