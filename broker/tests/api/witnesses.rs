//! Who is there, and what each has consumed.

use std::time::SystemTime;

use fabricast::{GapCause, PublishError, RecvError};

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

fn unconsumed_on(waited: Result<(), PublishError>) -> Vec<fabricast::Name> {
    match waited {
        Err(PublishError::Unconsumed { nodes, .. }) => nodes,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_message_that_was_missed_fails_each_wait_for_it_and_the_close() {
    let cluster = Cluster::new();
    let a = cluster.start("a");
    let b = Broker::start(cluster.node("b").max_message_size(100).build().unwrap()).unwrap();
    let mut subscriber = b.subscribe::<[u8]>("t").unwrap();
    let mut publisher = a.publisher::<[u8]>("t").unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();
    publisher.try_publish(&[0; 1000]).unwrap();
    let missed = wait(subscriber.recv());
    assert!(matches!(missed, Err(RecvError::Gap(gap)) if gap.cause == GapCause::TooLarge));
    assert!(wait(publisher.flush()).is_err());
    for _ in 0..2 {
        assert_eq!(unconsumed_on(wait(publisher.wait_until_consumed(0, MINUTE))), ["b"]);
    }
    assert!(matches!(wait(publisher.close()), Err(PublishError::Undelivered { .. })));
}

#[test]
fn a_subscriber_that_leaves_is_named_only_for_what_it_did_not_consume() {
    let cluster = Cluster::new();
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| cluster.start(name));
    let mut subscribers = [&a, &b, &c, &d].map(|it| it.subscribe::<u8>("t").unwrap());
    let mut publisher = a.publisher::<u8>("t").unwrap();
    wait(publisher.wait_for_subscribers(4)).unwrap();
    (0..2).for_each(|number| publisher.try_publish(&number).unwrap());
    for (subscriber, count) in subscribers.iter_mut().zip([1, 1, 1, 2]) {
        (0..count).for_each(|_| drop(wait(subscriber.recv()).unwrap()));
    }
    wait(c.shutdown(MINUTE)).unwrap();
    drop(subscribers);
    wait_until(|| publisher.subscribers() == 0);

    wait(publisher.wait_until_consumed(0, MINUTE)).unwrap();
    assert_eq!(unconsumed_on(wait(publisher.wait_until_consumed(1, MINUTE))), ["a", "b", "c"]);
    publisher.try_publish(&2).unwrap();
    wait(publisher.wait_until_consumed(2, MINUTE)).unwrap();
    wait(publisher.close()).unwrap();
}
