use std::collections::HashMap;

use fabricast::{Error, History, PublishError, Publisher, RecvError, Subscriber};

use crate::*;

fn keeping<T: fabricast::Encode + ?Sized>(broker: &Broker, history: History) -> Publisher<T> {
    broker.publisher_with("t", PublisherOptions::new().history(history)).unwrap()
}

fn late<T: fabricast::Decode + ?Sized>(broker: &Broker) -> Subscriber<T> {
    broker.subscribe_with("t", SubscriberOptions::new().history()).unwrap()
}

#[test]
fn a_late_subscriber_gets_the_last_messages_or_bytes_and_only_if_it_asks() {
    for (history, kept) in [(History::Messages(30), 30), (History::Bytes(10 * 112 + 111), 10)] {
        let cluster = Cluster::new();
        let [a, b] = ["a", "b"].map(|name| cluster.start(name));
        let mut publisher = keeping::<[u8]>(&a, history);
        (0..100).for_each(|number| publisher.try_publish(&[number; 100]).unwrap());
        wait(publisher.flush()).unwrap();
        let (subscribers, mut plain) =
            ([&a, &b].map(late::<[u8]>), b.subscribe::<[u8]>("t").unwrap());
        wait(publisher.wait_for_subscribers(3)).unwrap();
        publisher.try_publish(&[100; 100]).unwrap();

        assert_eq!(wait(plain.recv()).unwrap().sequence(), 100);
        for mut subscriber in subscribers {
            for number in 100 - kept..=100 {
                let sample = wait(subscriber.recv()).unwrap();
                assert_eq!(
                    (sample.sequence(), sample[0], sample.is_history()),
                    (number.into(), number, number < 100)
                );
            }
        }
    }
}

#[test]
fn a_joiner_gets_the_last_value_of_50_000_keys_under_traffic_and_stalls_nobody() {
    const KEYS: u32 = 50_000;
    let cluster = Cluster::new().with("route", "multicast");
    let [a, b] = ["a", "b"].map(|name| cluster.start(name));
    let mut other = b.subscribe::<Quote>("t").unwrap();
    let mut publisher = keeping::<Quote>(&a, History::LastPerKey);
    wait(publisher.wait_for_subscribers(1)).unwrap();
    let mut size = 0;
    let mut publish = |publisher: &mut Publisher<Quote>, count| {
        for _ in 0..count / 1000 {
            for _ in 0..1000 {
                wait(publisher.publish_keyed((size * 7 % KEYS).to_string(), &quote(size))).unwrap();
                size += 1;
            }
            (0..1000).for_each(|_| drop(wait(other.recv()).unwrap()));
        }
        size
    };
    publish(&mut publisher, 2 * KEYS);
    let mut joiner = late::<Quote>(&b);
    while publisher.subscribers() < 2 {
        publish(&mut publisher, 1000);
    }
    // About 30 MB, while the joiner reads nothing.
    let end = publish(&mut publisher, 6 * KEYS);

    let (mut values, mut next) = (HashMap::new(), None);
    while next != Some(end) {
        let sample = wait(joiner.recv()).unwrap();
        let size = sample.size.to_native();
        assert_eq!(
            (sample.sequence(), sample.key()),
            (size.into(), (size * 7 % KEYS).to_string().as_bytes())
        );
        assert!(sample.is_history() || (values.len() == KEYS as usize && next == Some(size)));
        assert!(next <= Some(size));
        values.insert(sample.key().to_vec(), size);
        next = Some(size + 1);
    }
}

#[test]
fn history_beyond_the_budget_and_long_keys_are_refused_and_the_stream_goes_on() {
    let broker = Cluster::new().with("max_history_size", "10KiB").start("a");
    let options = PublisherOptions::new().history(History::Bytes(10_241));
    assert!(matches!(
        broker.publisher_with::<[u8]>("t", options),
        Err(Error::HistoryTooLarge { limit: 10_240, .. })
    ));

    let mut subscriber = broker.subscribe::<[u8]>("t").unwrap();
    let mut publisher = keeping::<[u8]>(&broker, History::LastPerKey);
    publisher.try_publish_keyed("a", &[1; 6000]).unwrap();
    assert!(matches!(
        publisher.try_publish_keyed("b", &[2; 6000]),
        Err(PublishError::HistoryFull { .. })
    ));
    assert!(matches!(
        publisher.try_publish_keyed([0; 256], b""),
        Err(PublishError::KeyTooLong { len: 256 })
    ));
    publisher.try_publish_keyed("a", &[3; 6000]).unwrap();
    publisher.try_loan(1).unwrap().commit_keyed([9; 255]).unwrap();
    publisher.try_publish(&[4]).unwrap();
    for (sequence, expected) in (0..).zip([(1, 6000, 1), (3, 6000, 1), (0, 1, 255), (4, 1, 0)]) {
        let sample = wait(subscriber.recv()).unwrap();
        assert_eq!(
            (sample.sequence(), (sample[0], sample.len(), sample.key().len())),
            (sequence, expected)
        );
    }
}

#[test]
fn last_messages_that_did_not_fit_the_budget_are_a_gap() {
    let broker = Cluster::new().with("max_history_size", "10KiB").start("a");
    let mut publisher = keeping::<[u8]>(&broker, History::Messages(5));
    (0..9).for_each(|_| publisher.try_publish(&[0; 4000]).unwrap());
    wait(publisher.flush()).unwrap();
    let mut subscriber = late::<[u8]>(&broker);
    assert!(matches!(wait(subscriber.recv()), Err(RecvError::Gap(it)) if it.sequences == (4..7)));
    assert_eq!(wait(subscriber.recv()).unwrap().sequence(), 7);
}
