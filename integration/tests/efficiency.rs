//! No copy and no allocation for each message. It runs on sockets, or on whatever the
//! `FABRICAST_*` variables say, as it does in the lab.

use std::alloc::System;
use std::sync::Mutex;

use fabricast::{Broker, Config, Publisher, Route, Routing, Schema, Subscriber, testing};
use fabricast_integration::lab::{Kind, Lab, wait_until};
use rkyv::{Archive, Serialize};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;
/// The allocator counts for the whole process.
static ALONE: Mutex<()> = Mutex::new(());

#[derive(Archive, Serialize, Schema)]
struct Quote {
    symbol: String,
    sizes: Vec<u32>,
}

fn on_each_route(test: impl Fn(&mut Publisher<Quote>, &mut Subscriber<Quote>, &Broker, &Quote)) {
    let _alone = ALONE.lock();
    for (routing, route) in [(Routing::Link, Route::Link), (Routing::Multicast, Route::Multicast)] {
        let config =
            Config::builder().environment().cluster(format!("efficiency-{}", std::process::id()));
        let config = config.route(routing).pool_size(2 << 20).build().unwrap();
        let [a, b] = [(); 2].map(|()| Broker::start(config.clone()).unwrap());
        let (mut publisher, mut subscriber) =
            (a.publisher("quotes").unwrap(), b.subscribe("quotes").unwrap());
        publisher.wait_for_subscribers_blocking(1).unwrap();
        wait_until(|| (publisher.audience()[0].route == route).then_some(())).unwrap();
        test(
            &mut publisher,
            &mut subscriber,
            &b,
            &Quote { symbol: "EUR/USD, spot".into(), sizes: vec![1, 2] },
        );
    }
}

#[test]
fn a_small_typed_message_is_read_inside_the_receive_buffer() {
    on_each_route(|publisher, subscriber, receiver, quote| {
        // That broker publishes nothing and makes its copies on the heap, so what lies in its
        // registered memory was put there by the device.
        let receive_buffers = testing::registered_addresses(receiver);
        for _ in 0..1000 {
            publisher.publish_blocking(quote).unwrap();
            let sample = subscriber.recv_blocking().unwrap();
            assert!(receive_buffers.contains(&std::ptr::from_ref(&*sample).addr()));
            assert!(receive_buffers.contains(&sample.symbol.as_ptr().addr()));
        }
    });
}

#[test]
fn steady_publishing_and_receiving_allocate_nothing() {
    on_each_route(|publisher, subscriber, _, quote| {
        let mut allocations_in_a_spell = || {
            let region = Region::new(ALLOCATOR);
            // More than the pool holds, so every buffer is used again.
            for _ in 0..100 {
                (0..500).for_each(|_| publisher.publish_blocking(quote).unwrap());
                (0..500)
                    .for_each(|_| assert_eq!(subscriber.recv_blocking().unwrap().sizes.len(), 2));
            }
            region.change().allocations + region.change().reallocations
        };
        // Queues grow to their working size at first, and heartbeats may allocate.
        let mut counts = Vec::new();
        while counts.last() != Some(&0) {
            assert!(counts.len() < 50, "allocations for each 50,000 messages: {counts:?}");
            counts.push(allocations_in_a_spell());
        }
    });
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn verbs_passes_these_too() {
    let _alone = ALONE.lock();
    Lab::start(Kind::SoftRoce, 1).hosts[0].pass_these_tests("");
}
