use fabricast::{Error, PublishError, Subscriber};

use crate::*;

fn member(broker: &Broker) -> Subscriber<Quote> {
    broker.subscribe_with("jobs", SubscriberOptions::new().queue("workers")).unwrap()
}

fn drain(subscriber: &mut Subscriber<Quote>) -> Vec<u32> {
    let jobs = std::iter::from_fn(|| subscriber.try_recv().ok()?);
    jobs.inspect(|it| assert_eq!(it.sequence(), u64::from(it.size.to_native())))
        .map(|it| it.size.into())
        .collect()
}

#[test]
fn each_message_goes_to_one_member_by_capacity_and_ordinary_subscribers_get_all() {
    const COUNT: u32 = 200_000;
    let cluster = Cluster::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| cluster.start(name));
    let (mut busy, mut stalled) = ([&a, &b].map(member), member(&c));
    let mut ordinary = c.subscribe::<Quote>("jobs").unwrap();
    let mut publisher = a.publisher::<Quote>("jobs").unwrap();
    wait(publisher.wait_for_subscribers(4)).unwrap();

    let (mut shares, mut all, mut unsent) =
        ([Vec::new(), Vec::new()], Vec::new(), (0..COUNT).peekable());
    wait_until(|| {
        while unsent.next_if(|&size| publisher.try_publish(&quote(size)).is_ok()).is_some() {}
        shares.iter_mut().zip(&mut busy).for_each(|(share, member)| share.extend(drain(member)));
        all.extend(drain(&mut ordinary));
        shares[0].len() + shares[1].len() + 1 == COUNT as usize && all.len() == COUNT as usize
    });
    assert!(shares.iter().all(|it| !it.is_empty()) && all.into_iter().eq(0..COUNT));
    assert!(!publisher.try_flush().unwrap());

    let mut taken = [shares.concat(), drain(&mut stalled)].concat();
    taken.sort();
    assert!(taken.into_iter().eq(0..COUNT));
    wait(publisher.close()).unwrap();
}

#[test]
fn what_a_member_had_not_taken_when_it_left_goes_to_another_and_nothing_twice() {
    for (is_local, shuts_down) in [(false, false), (false, true), (true, false)] {
        let cluster = Cluster::new();
        let [a, b, c] = ["a", "b", "c"].map(|name| cluster.start(name));
        let (mut leaving, mut staying) = (member(if is_local { &a } else { &b }), member(&c));
        let mut publisher = a.publisher::<Quote>("jobs").unwrap();
        wait(publisher.wait_for_subscribers(2)).unwrap();
        (0..1000).for_each(|size| publisher.try_publish(&quote(size)).unwrap());

        let mut taken: Vec<u32> =
            (0..100).map(|_| wait(leaving.recv()).unwrap().size.into()).collect();
        if shuts_down {
            b.shutdown_blocking(MINUTE).unwrap();
            assert!(drain(&mut leaving).is_empty());
        }
        drop(leaving);
        wait_until(|| {
            taken.extend(drain(&mut staying));
            publisher.try_flush().unwrap()
        });
        taken.sort();
        assert!(taken.into_iter().eq(0..1000));
    }
}

#[test]
fn a_last_member_that_leaves_messages_behind_is_named() {
    let cluster = Cluster::new();
    let only = member(&cluster.start("b"));
    let mut publisher = cluster.start("a").publisher::<Quote>("jobs").unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();
    publisher.try_publish(&quote(0)).unwrap();
    wait_until(|| publisher.audience()[0].behind > 0);
    drop(only);
    assert!(
        matches!(wait(publisher.close()), Err(PublishError::Undelivered { nodes, .. }) if nodes == ["b"])
    );
}

#[test]
fn a_member_cannot_skip() {
    let options = SubscriberOptions::<Quote>::new().queue("workers").skipping();
    assert!(matches!(
        Cluster::new().start("a").subscribe_with("jobs", options),
        Err(Error::Options(_))
    ));
}
