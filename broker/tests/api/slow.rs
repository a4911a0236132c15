//! Subscribers that skip, taps, and limits on holding a publisher back.

use fabricast::{PublishError, Publisher, RecvError, Subscriber};

use crate::*;

/// Far more than any buffer.
const COUNT: u64 = 60_000;

fn flood(publisher: &mut Publisher<[u8]>) {
    (0..COUNT).for_each(|number| wait(publisher.publish(&[number as u8; 1000])).unwrap());
}

/// Reads all that was flooded, and gives how many were missed.
fn account(subscriber: &mut Subscriber<[u8]>) -> u64 {
    let (mut next, mut missed) = (0, 0);
    while next < COUNT {
        match wait(subscriber.recv()) {
            Ok(sample) => {
                assert_eq!((sample.sequence(), sample[999]), (next, next as u8));
                next += 1;
            }
            Err(RecvError::Gap(gap)) => {
                assert_eq!(gap.sequences.start, next);
                (next, missed) = (gap.sequences.end, missed + gap.sequences.end - next);
            }
            Err(other) => panic!("{other}"),
        }
    }
    missed
}

#[test]
fn a_stalled_skipping_subscriber_gets_exact_gaps_wherever_it_is_and_the_others_get_all() {
    for route in ["link", "multicast"] {
        let cluster = Cluster::new().with("route", route);
        let brokers = ["a", "b", "c"].map(|name| cluster.start(name));
        let skipping =
            |it: &Broker| it.subscribe_with::<[u8]>("t", SubscriberOptions::new().skipping());
        let mut skippers = brokers.each_ref().map(|it| skipping(it).unwrap());
        let mut lossless = brokers[1].subscribe::<[u8]>("t").unwrap();
        let mut publisher = brokers[0].publisher::<[u8]>("t").unwrap();
        wait(publisher.wait_for_subscribers(4)).unwrap();

        let reader = std::thread::spawn(move || account(&mut lossless));
        flood(&mut publisher);
        wait(publisher.close()).unwrap();
        assert_eq!(reader.join().unwrap(), 0);
        assert!(skippers.iter_mut().all(|it| account(it) > COUNT / 2));
    }
}

#[test]
fn a_tap_shows_any_type_and_is_neither_counted_nor_waited_for() {
    let cluster = Cluster::new();
    let (b, mut driver) = Broker::inline(cluster.node("b").build().unwrap()).unwrap();
    let mut tap = b.tap("quotes.>").unwrap();
    let mut publisher = cluster.start("a").publisher::<Quote>("quotes.eur").unwrap();
    let seen = loop {
        publisher.try_publish(&quote(0)).unwrap();
        if let Some(seen) = driver.block_for(Duration::from_millis(10), tap.recv()) {
            break seen.unwrap();
        }
    };
    assert_eq!(
        [&**seen.topic(), seen.publisher(), &seen.origin().type_name],
        ["quotes.eur", "a", "api::Quote"]
    );
    assert_eq!((publisher.subscribers(), publisher.audience()), (0, Vec::new()));

    // The driver is not called, so the node is frozen.
    (0..500_000).for_each(|size| wait(publisher.publish(&quote(size))).unwrap());
    wait(publisher.close()).unwrap();
    assert_eq!(b.nodes(), ["a"]);
}

#[test]
fn backpressure_names_the_node_that_causes_it_though_all_share_one_multicast() {
    let cluster = Cluster::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| cluster.start(name));
    let [mut healthy, _stalled] = [b, c].map(|it| it.subscribe::<[u8]>("t").unwrap());
    let mut publisher = a.publisher::<[u8]>("t").unwrap();
    wait(publisher.wait_for_nodes(&["b", "c"])).unwrap();
    wait_until(|| publisher.audience().iter().all(|it| it.route == fabricast::Route::Multicast));
    wait_until(|| {
        while healthy.try_recv().unwrap().is_some() {}
        let full =
            std::iter::repeat_with(|| publisher.try_publish(&[0; 1000])).find_map(Result::err);
        matches!(full, Some(PublishError::Full { by: Some(node) }) if node == "c")
            && publisher.held_back_by().is_some_and(|node| node == "c")
    });
}

#[test]
fn a_node_that_holds_a_publisher_back_too_long_is_overtaken_named_and_taken_back() {
    let cluster = Cluster::new();
    let mut stalled = cluster.start("b").subscribe::<[u8]>("t").unwrap();
    let a = cluster.start("a");
    let options = PublisherOptions::new().max_hold(Duration::from_millis(50));
    let mut publisher = a.publisher_with::<[u8]>("t", options).unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();

    flood(&mut publisher);
    wait_for_event(
        &mut a.events(),
        |it| matches!(it, Event::Overtaken { node, .. } if *node == "b"),
    );
    for _ in 0..2 {
        let flushed = wait(publisher.flush());
        assert!(
            matches!(&flushed, Err(PublishError::Undelivered { nodes, .. }) if *nodes == ["b"]),
            "{flushed:?}"
        );
    }
    assert!(account(&mut stalled) > 0);
    wait_until(|| !publisher.audience()[0].is_overtaken);
    assert!(wait(publisher.flush()).is_err(), "it has a gap");
    publisher.try_publish(b"after the gap").unwrap();
    wait(publisher.flush()).unwrap();
}

#[test]
fn a_stalled_skipper_keeps_little_of_publishers_that_come_and_go() {
    let broker = Cluster::new().start("a");
    let mut stalled =
        broker.subscribe_with::<[u8]>("t", SubscriberOptions::new().skipping()).unwrap();
    let mut prompt = broker.subscribe::<[u8]>("t").unwrap();
    let mut publish_once = || {
        let mut publisher = broker.publisher::<[u8]>("t").unwrap();
        publisher.try_publish(&vec![0; 1 << 20]).unwrap();
        wait(prompt.recv()).unwrap();
        wait(publisher.close()).unwrap();
    };
    (0..200).for_each(|_| publish_once());
    let kept = (0..200).filter(|_| wait(stalled.recv()).is_ok()).count();
    assert!((60..70).contains(&kept), "{kept}");
    assert!(matches!(stalled.try_recv(), Ok(None)));
    publish_once();
    wait(stalled.recv()).unwrap();
}
