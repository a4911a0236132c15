use fabricast::{Error, RecvError};

use crate::*;

#[test]
fn a_pattern_gets_the_topics_that_match_from_their_first_message() {
    let cluster = Cluster::new();
    let [a, b] = ["a", "b"].map(|name| cluster.start(name));
    let mut early = a.publisher::<Quote>("quotes.gbp.bid").unwrap();
    let [mut bids, mut all] =
        ["quotes.*.bid", "quotes.>"].map(|it| b.subscribe::<Quote>(it).unwrap());
    wait(early.wait_for_subscribers(2)).unwrap();
    early.try_publish(&quote(0)).unwrap();
    wait(early.flush()).unwrap();

    // These do not wait, because their node knows of the patterns already.
    for topic in
        ["quotes", "trades.eur.bid", "quotes.eur.ask", "quotes.eur.bid.old", "quotes.eur.bid"]
    {
        let mut publisher = a.publisher::<Quote>(topic).unwrap();
        publisher.try_publish(&quote(0)).unwrap();
        wait(publisher.close()).unwrap();
    }
    let topics = |subscriber: &mut fabricast::Subscriber<Quote>| -> Vec<_> {
        std::iter::from_fn(|| subscriber.try_recv().unwrap()).map(|it| it.topic().clone()).collect()
    };
    assert_eq!(topics(&mut bids), ["quotes.gbp.bid", "quotes.eur.bid"]);
    assert_eq!(
        topics(&mut all),
        ["quotes.gbp.bid", "quotes.eur.ask", "quotes.eur.bid.old", "quotes.eur.bid"]
    );
}

#[test]
fn a_topic_of_another_type_under_a_pattern_is_reported_and_its_publisher_unharmed() {
    let broker = Cluster::new().start("a");
    let mut all = broker.subscribe::<Quote>(">").unwrap();
    let mut logs = broker.publisher::<[u8]>("logs").unwrap();
    assert!(matches!(wait(all.recv()), Err(RecvError::Mismatch(it)) if it.topic == "logs"));
    logs.try_publish(b"unheard").unwrap();
    wait(logs.close()).unwrap();
}

#[test]
fn a_malformed_pattern_or_a_wildcard_in_a_published_topic_is_refused() {
    let broker = Cluster::new().start("a");
    for pattern in ["a.>.b", "a.b*", ""] {
        assert!(matches!(broker.subscribe::<[u8]>(pattern), Err(Error::Name(_))));
    }
    assert!(broker.publisher::<[u8]>("a.*").unwrap_err().to_string().contains("\"a.*\""));
}
