//! Who is there, and what each has consumed.

use std::time::SystemTime;

use fabricast::PublishError;

use crate::*;

#[test]
fn nodes_are_listed_while_they_are_there_and_can_be_waited_for_by_name() {
    let cluster = Cluster::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| cluster.start(name));
    let mut publisher = a.publisher::<[u8]>("t").unwrap();
    let _subscriber = b.subscribe::<[u8]>("t").unwrap();
    wait(publisher.wait_for_nodes(&["b"])).unwrap();
    wait_until(|| a.nodes().len() == 2);
    assert!(!publisher.try_wait_for_nodes(&["b", "c"]).unwrap());
    drop(c);
    wait_until(|| a.nodes() == ["b"]);
}

#[test]
fn waiting_for_consumption_goes_by_the_message_and_names_the_stragglers() {
    let cluster = Cluster::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| cluster.start(name));
    let [mut quick, mut slow] = [&a, &b].map(|it| it.subscribe::<Quote>("t").unwrap());
    let _skipping = c.subscribe_with::<Quote>("t", SubscriberOptions::new().skipping()).unwrap();
    let mut publisher = a.publisher::<Quote>("t").unwrap();
    wait(publisher.wait_for_subscribers(3)).unwrap();
    (0..10).for_each(|size| publisher.try_publish(&quote(size)).unwrap());
    wait(publisher.flush()).unwrap();
    (0..10).for_each(|_| drop(wait(quick.recv())));
    (0..9).for_each(|_| drop(wait(slow.recv())));

    wait(publisher.wait_until_consumed(8, MINUTE)).unwrap();
    let late = wait(publisher.wait_until_consumed(9, Duration::from_millis(50)));
    assert!(
        matches!(&late, Err(PublishError::Stragglers { nodes, .. }) if *nodes == ["b"]),
        "{late:?}"
    );
    assert_eq!(wait(slow.recv_batch()).unwrap().count(), 1);
    wait(publisher.wait_until_consumed(9, MINUTE)).unwrap();
    assert!(matches!(publisher.try_wait_until_consumed(10), Err(PublishError::Unpublished { .. })));
}

#[test]
fn a_sample_has_a_timestamp_only_if_its_publisher_gives_them() {
    let broker = Cluster::new().start("a");
    let mut subscriber = broker.subscribe::<Quote>("t").unwrap();
    let before = SystemTime::now();
    for (options, is_stamped) in
        [(PublisherOptions::new(), false), (PublisherOptions::new().timestamps(), true)]
    {
        broker
            .publisher_with::<Quote>("t", options)
            .unwrap()
            .try_publish_keyed("key", &quote(7))
            .unwrap();
        let sample = wait(subscriber.recv()).unwrap();
        assert_eq!((sample.deserialize().unwrap(), sample.key()), (quote(7), &b"key"[..]));
        assert_eq!(
            sample.sent_at().map(|it| before <= it && it <= SystemTime::now()),
            is_stamped.then_some(true)
        );
    }
}
