//! The handoffs under many thread schedules. A lost wake-up shows as a deadlock.

use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use fabricast_fabric::memory::{Pool, Warden};
use fabricast_wire::*;
use shuttle::future::block_on;
use shuttle::scheduler::RandomScheduler;
use shuttle::{Runner, thread};

use super::{Command, Hub, Notice, Run, inbox, outbox, ring};

fn in_many_orders(test: fn()) {
    Runner::new(RandomScheduler::new_from_seed(1, 3000), Default::default()).run(test);
}

fn hub() -> Arc<Hub> {
    let settings = Settings {
        node: NodeId(1),
        name: Name::lossy("a"),
        cluster: Name::lossy("a"),
        seeds: Vec::new(),
        discovery_group: Ipv4Addr::BROADCAST,
        groups: 1,
        routing: Routing::Auto,
        peer_timeout: Duration::MAX,
        max_message: 1 << 20,
        send_buffer: 4000,
        receive_window: 0,
        receive_budget: 0,
    };
    Hub::new(settings, Pool::new(0, Default::default()).unwrap(), "none")
}

#[test]
fn a_ring_keeps_its_order_while_it_grows_under_a_reader() {
    in_many_orders(|| {
        let (mut sender, mut receiver) = ring::ring();
        thread::spawn(move || (0..25).for_each(|item| sender.push(item)));
        assert!(std::iter::repeat_with(|| receiver.pop()).flatten().take(25).eq(0..25));
    });
}

#[test]
fn a_subscriber_gets_every_run_and_then_the_stop() {
    in_many_orders(|| {
        let hub = hub();
        let (mut inbox, mut chute) = inbox::pair(&hub, SubscriptionId(0));
        let records = hub.pool.heap(1).unwrap().into_buffer().freeze(0..1);
        let source = Source { node: NodeId(1), stream: StreamId(1) };
        let origin = Origin { source, node: Name::lossy("a"), topic: Topic::new("a").unwrap() };
        let feed = Arc::new(super::Feed { origin, consumed: 0.into() });
        let (read, wait_until_read) = shuttle::sync::mpsc::channel();
        thread::spawn(move || {
            for first_sequence in 0..6 {
                chute.move_to(first_sequence as usize / 2);
                chute.push(Run { records: records.clone(), feed: feed.clone(), first_sequence });
                if chute.owe_announcement() {
                    chute.announce();
                }
                // So that no later wake-up hides a lost one.
                while first_sequence == 2 && wait_until_read.try_recv().is_err() {
                    if let Some(Command::Announce(_)) = hub.take_command() {
                        chute.announce();
                    }
                    thread::yield_now();
                }
            }
        });
        for sequence in 0..6 {
            let run = block_on(poll_fn(|cx| inbox.poll_take(cx))).unwrap();
            assert_eq!(run.first_sequence, sequence);
            (sequence == 2).then(|| read.send(()));
        }
        assert_eq!(block_on(poll_fn(|cx| inbox.poll_take(cx))).err(), Some(Notice::Stopped.into()));
    });
}

#[test]
fn an_engine_that_sleeps_and_reclaims_blocks_collects_every_message_before_the_close() {
    const SIZES: [usize; 5] = [0, 3000, 3000, 10, 9000];
    in_many_orders(|| {
        let hub = hub();
        let (mut outbox, mut collector) = outbox::pair(&hub, StreamId(0));
        thread::spawn(move || {
            for (number, len) in SIZES.into_iter().enumerate() {
                block_on(poll_fn(|cx| {
                    outbox.wake_on_change(cx.waker());
                    if outbox.has_room() { Poll::Ready(()) } else { Poll::Pending }
                }));
                let mut draft = outbox.draft(len).unwrap();
                draft.room()[..len].fill(number as u8);
                draft.commit(len);
            }
        });
        let mut collected = Vec::new();
        block_on(poll_fn(|cx| {
            loop {
                hub.open_mail();
                while hub.take_bell().is_some() {}
                // Shuttle delays no store, so one more look is enough.
                collector.unwatch();
                let (_, close) = collector.take_requests();
                while let Some((records, _)) = collector.take() {
                    collected.extend_from_slice(&records);
                    collector.release(collected.len() as u64);
                }
                let idle = collector.idle_block().or_else(|| collector.idle_block());
                Warden::close_all(idle.map(|(_, warden)| warden).as_slice());
                if close {
                    return Poll::Ready(());
                } else if hub.wake_on_work(cx.waker()) {
                    return Poll::Pending;
                }
            }
        }));
        let mut rest = &collected[..];
        for (number, len) in SIZES.into_iter().enumerate() {
            assert!(rest[record::HEADER..][..len].iter().all(|&byte| byte == number as u8));
            rest = &rest[record::size(len)..];
        }
        assert!(rest.is_empty());
    });
}
