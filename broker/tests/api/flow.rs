//! Backpressure, flushing, and nodes that go.

use fabricast::{Driver, PublishError, Publisher, RecvError};

use crate::*;

/// Publishes until a subscriber that does not read stops it for good, and gives the count.
fn fill(publisher: &mut Publisher<[u8]>) -> u64 {
    let mut count = 0;
    while block_for(Duration::from_millis(200), publisher.publish(&[1; 1000])).is_some() {
        count += 1;
        assert!(count < 50_000, "nothing holds the publisher back");
    }
    count
}

#[test]
fn a_stalled_subscriber_holds_back_its_own_topic_alone_and_is_named() {
    let cluster = Cluster::new().with("pool_size", "1MiB");
    let [a, b] = ["a", "b"].map(|name| cluster.start(name));
    let [mut slow, mut other] = ["slow", "other"].map(|topic| b.subscribe::<[u8]>(topic).unwrap());
    let [mut stalled, mut flowing] =
        ["slow", "other"].map(|topic| a.publisher::<[u8]>(topic).unwrap());
    wait(stalled.wait_for_subscribers(1)).unwrap();
    wait(flowing.wait_for_subscribers(1)).unwrap();

    let count = fill(&mut stalled);
    wait_until(|| stalled.audience().iter().any(|it| it.node == "b" && it.behind > 0));
    assert!(!stalled.try_flush().unwrap());
    for sequence in 0..300 {
        wait(flowing.publish(&[2; 20_000])).unwrap();
        assert_eq!(wait(other.recv()).unwrap().sequence(), sequence);
    }

    (0..count).for_each(|sequence| assert_eq!(wait(slow.recv()).unwrap().sequence(), sequence));
    wait(stalled.flush()).unwrap();
}

#[test]
fn held_samples_do_not_stop_delivery_and_outlive_the_broker() {
    let cluster = Cluster::new().with("pool_size", "1MiB").with("route", "multicast");
    let mut subscriber = cluster.start("b").subscribe::<Quote>("quotes").unwrap();
    let mut publisher = cluster.start("a").publisher::<Quote>("quotes").unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();
    let held = (0..2000).map(|size| {
        wait(publisher.publish(&quote(size))).unwrap();
        wait(subscriber.recv()).unwrap()
    });
    let held: Vec<_> = held.collect();
    drop((publisher, subscriber));
    assert!(held.iter().map(|quote| quote.deserialize().unwrap()).eq((0..2000).map(quote)));
}

#[test]
fn a_subscriber_that_leaves_lets_the_publisher_go_on() {
    let cluster = Cluster::new();
    let subscriber = cluster.start("b").subscribe::<[u8]>("slow").unwrap();
    let mut publisher = cluster.start("a").publisher::<[u8]>("slow").unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();
    fill(&mut publisher);
    drop(subscriber);
    wait(publisher.close()).unwrap();
}

#[test]
fn dropping_everything_straight_after_publishing_loses_nothing() {
    let cluster = Cluster::new();
    let mut subscriber = cluster.start("b").subscribe::<Quote>("quotes").unwrap();
    let mut publisher = cluster.start("a").publisher::<Quote>("quotes").unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();
    (0..500).for_each(|size| publisher.try_publish(&quote(size)).unwrap());
    drop(publisher);
    (0..500).for_each(|size| assert_eq!(wait(subscriber.recv()).unwrap().size, size));
    assert!(subscriber.try_recv().unwrap().is_none());
}

#[test]
fn a_publisher_that_gives_up_at_shutdown_is_reported_lost() {
    let cluster = Cluster::new();
    let mut subscriber = cluster.start("b").subscribe::<[u8]>("slow").unwrap();
    let broker = cluster.start("a");
    let mut publisher = broker.publisher::<[u8]>("slow").unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();
    fill(&mut publisher);
    let _heard_by_nobody = broker.publisher::<[u8]>("other").unwrap();
    let error = broker.shutdown_blocking(Duration::from_millis(500)).unwrap_err();
    assert_eq!(error.to_string(), "not all was delivered: slow to b");
    assert!(matches!(wait(publisher.close()), Err(PublishError::Stopped)));

    let mut received = 0;
    let lost = loop {
        match wait(subscriber.recv()) {
            Ok(_) => received += 1,
            Err(error) => break error,
        }
    };
    assert!(matches!(lost, RecvError::PublisherLost(lost) if lost.next_sequence == received));
}

fn drive<T>(driver: &mut Driver, future: impl Future<Output = T>) -> T {
    driver.block_on(async { tokio::time::timeout(Duration::from_secs(60), future).await.unwrap() })
}

#[test]
fn a_silent_node_is_evicted_and_named_and_finds_an_exact_gap_when_it_returns() {
    let cluster = Cluster::new().with("peer_timeout", "1s");
    let (b, mut driver) = Broker::inline(cluster.node("b").build().unwrap()).unwrap();
    let mut subscriber = b.subscribe::<Quote>("quotes").unwrap();
    let a = cluster.start("a");
    let mut publisher = a.publisher::<Quote>("quotes").unwrap();
    drive(&mut driver, publisher.wait_for_subscribers(1)).unwrap();

    // The driver is not called, so the node is frozen.
    wait_for_event(&mut a.events(), |it| matches!(it, Event::PeerEvicted { node } if *node == "b"));
    (0..10).for_each(|size| publisher.try_publish(&quote(size)).unwrap());
    let failure = wait(publisher.flush()).unwrap_err();
    assert!(
        matches!(&failure, PublishError::Undelivered { nodes, .. } if *nodes == ["b"]),
        "{failure}"
    );

    drive(&mut driver, publisher.wait_for_subscribers(1)).unwrap();
    publisher.try_publish(&quote(10)).unwrap();
    let gap = drive(&mut driver, subscriber.recv());
    assert!(matches!(&gap, Err(RecvError::Gap(gap)) if gap.sequences == (0..10)), "{gap:?}");
    assert_eq!(drive(&mut driver, subscriber.recv()).unwrap().size, 10);
    drive(&mut driver, publisher.close()).unwrap();
    drop(driver);
}

#[test]
fn flush_and_close_do_not_wait_for_a_subscriber_to_ask_for_more() {
    let cluster = Cluster::new();
    let [a, b] = ["a", "b"].map(|name| cluster.start(name));
    for subscribing in [&a, &b] {
        let topic = subscribing.name();
        let mut subscriber = subscribing.subscribe::<[u8]>(topic).unwrap();
        let mut publisher = a.publisher::<[u8]>(topic).unwrap();
        wait(publisher.wait_for_subscribers(1)).unwrap();
        // Each is more than the credit.
        wait(publisher.publish(&[1; 1 << 20])).unwrap();
        wait(subscriber.recv()).unwrap();
        wait(publisher.publish(&[2; 1 << 20])).unwrap();
        wait(publisher.flush()).unwrap();
        wait(publisher.close()).unwrap();
        assert_eq!(wait(subscriber.recv()).unwrap()[0], 2);
    }
}
