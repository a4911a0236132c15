//! Totals, ids, reports and observers.

use fabricast::doctor::{self, Check, Verdict};
use fabricast::report::{Actor, IdState, Status};
use fabricast::{Observer, RecvError, Section};

use super::*;

fn observe(cluster: &Cluster) -> Observer {
    Observer::start(cluster.node("unused").build().unwrap()).unwrap()
}

#[test]
fn totals_count_each_message_once_and_each_gap() {
    let cluster = Cluster::new();
    let (a, b) = (cluster.start("a"), cluster.with("max_message_size", "100").start("b"));
    let mut subscribers = [(); 2].map(|()| b.subscribe::<[u8]>("t").unwrap());
    let mut publisher = a.publisher::<[u8]>("t").unwrap();
    wait(publisher.wait_for_subscribers(2)).unwrap();
    (0..50).for_each(|_| publisher.try_publish(&[0; 20]).unwrap());
    wait_until(|| b.stats().messages_received == 50 && a.stats().messages_published == 50);
    let (sent, received) = (a.stats(), b.stats());
    assert_eq!(
        [sent.bytes_published, sent.bytes_sent_by_link, received.bytes_received],
        [50 * 32; 3]
    );
    assert_eq!([sent.peers, sent.publishers, sent.subscribers, received.subscribers], [1, 1, 0, 2]);

    publisher.try_publish(&[0; 200]).unwrap();
    let error = std::iter::repeat_with(|| wait(subscribers[0].recv())).find_map(Result::err);
    assert!(matches!(error, Some(RecvError::Gap(_))));
    wait(publisher.flush()).unwrap_err();
    publisher.try_publish(b"last").unwrap();
    wait_until(|| b.stats().bytes_received == 50 * 32 + 16);
    assert_eq!(
        [b.stats().gaps, b.stats().messages_missed, b.stats().messages_received],
        [1, 1, 51]
    );
}

#[test]
fn the_table_of_ids_follows_sockets_as_they_come_and_go() {
    let cluster = Cluster::new();
    let (a, b) = (cluster.start("a"), cluster.start("b"));
    let owners = || {
        a.ids()
            .into_iter()
            .map(|id| (id.owner.unwrap(), id.peer.map(|it| it.to_string())))
            .collect::<Vec<_>>()
    };
    let alone = [(Actor::Listener, None), (Actor::Multicast, None)];
    wait_until(|| owners() == [&alone[..], &[(Actor::Peer, Some("b".into()))]].concat());
    let ids = a.ids();
    assert_eq!(
        (ids[0].state, ids[0].source, ids[0].interface.as_deref()),
        (IdState::Listen, a.address(), Some("lo"))
    );
    assert_eq!(ids[1].groups, ["239.192.76.0".parse::<std::net::Ipv4Addr>().unwrap()]);
    wait_until(|| {
        b.ids().iter().any(|id| id.source == ids[2].destination && id.destination == ids[2].source)
    });
    drop(b);
    wait_until(|| owners() == alone);
}

#[test]
fn the_table_of_ids_has_the_sockets_of_unicast_while_they_are_used() {
    let cluster = Cluster::new().with("route", "unicast");
    let (a, b) = (cluster.start("a"), cluster.start("b"));
    let ends = |broker: &Broker| {
        let datagrams = broker.ids().into_iter().filter(|id| id.owner == Some(Actor::Multicast));
        datagrams.skip(1).map(|id| id.destination.or(id.source)).collect::<Vec<_>>()
    };
    let publisher = a.publisher::<[u8]>("ticks").unwrap();
    let subscriber = b.subscribe::<[u8]>("ticks").unwrap();
    wait_until(|| ends(&a) == [b.address()] && ends(&b) == [b.address()]);
    drop((publisher, subscriber));
    wait_until(|| ends(&a).is_empty() && ends(&b).is_empty());
}

#[test]
fn an_observer_sees_every_topic_and_who_holds_whom_back_and_is_not_noticed() {
    let cluster = Cluster::new().with("send_buffer", "64KiB");
    let (a, b) = (cluster.start("a"), cluster.start("b"));
    let mut publishers: Vec<_> =
        (0..1000).map(|number| a.publisher::<[u8]>(&format!("t.{number:03}")).unwrap()).collect();
    let _stalled = b.subscribe::<[u8]>("t.007").unwrap();
    let _unmatched: Vec<_> =
        (0..200).map(|number| b.subscribe::<Quote>(&format!("u.{number}")).unwrap()).collect();
    wait(publishers[7].wait_for_subscribers(1)).unwrap();
    let mut events = a.events();
    wait_for_event(&mut events, |it| matches!(it, Event::PeerJoined { .. }));

    let (observer, mut reports) = (observe(&cluster), Vec::new());
    wait_until(|| {
        while publishers[7].try_publish(&[0; 1000]).is_ok() {}
        reports = wait(observer.survey(&[
            Section::Summary,
            Section::Publishers,
            Section::Subscribers,
            Section::Peers,
        ]))
        .unwrap();
        let is_whole = reports.len() == 2
            && reports.iter().all(|it| it.is_complete && it.health.status == Status::Healthy);
        is_whole && reports[0].publishers[7].held_back_by.is_some()
    });
    let (of_a, of_b) = (&reports[0], &reports[1]);
    assert!(of_a.publishers.iter().map(|it| &it.topic).eq(publishers.iter().map(|it| it.topic())));
    let held = &of_a.publishers[7];
    assert_eq!((held.held_back_by.as_deref(), &*held.audience[0].node), (Some("b"), "b"));
    assert!(held.messages > 60 && held.audience[0].behind >= 64 << 10);
    assert_eq!(
        (of_b.subscribers.len(), of_b.subscribers.iter().filter(|it| it.is_matched).count()),
        (201, 1)
    );
    assert!(of_a.peers.iter().map(|it| &*it.name).eq(["b"]));
    assert_eq!(wait(observer.survey_node("b", &[Section::Ids])).unwrap().len(), 1);

    drop(observer);
    wait_until(|| a.ids().len() == 3);
    assert_eq!((a.nodes().len(), events.try_recv()), (1, None));
}

#[test]
fn a_node_that_does_not_answer_is_left_incomplete() {
    let cluster = Cluster::new().with("peer_timeout", "5m");
    let (a, observer) = (cluster.start("a"), observe(&cluster));
    let (_frozen, mut driver) = Broker::inline(cluster.node("frozen").build().unwrap()).unwrap();
    wait_until(|| (driver.poll(), observer.nodes().len() + a.nodes().len() == 3).1);
    let reports = wait(observer.survey(&[Section::Summary])).unwrap();
    assert_eq!(
        reports.iter().map(|it| (&*it.name, it.is_complete)).collect::<Vec<_>>(),
        [("a", true), ("frozen", false)]
    );
    let late = observe(&cluster);
    wait_until(|| {
        wait(late.survey(&[Section::Summary]))
            .unwrap()
            .iter()
            .any(|it| it.name == "frozen" && !it.is_complete)
    });
}

#[test]
fn the_doctor_tells_a_sound_peer_from_one_of_another_cluster() {
    let (cluster, other) = (Cluster::new(), Cluster::new());
    let (sound, foreign) = (cluster.start("sound"), other.start("foreign"));
    let config =
        cluster.node("doctor").peer(sound.address().unwrap()).peer(foreign.address().unwrap());
    let findings = doctor::examine(&config.build().unwrap());
    let last: Vec<_> =
        findings[findings.len() - 4..].iter().map(|it| (it.check, it.verdict)).collect();
    let well = [Check::Link, Check::MulticastThere, Check::MulticastBack]
        .map(|check| (check, Verdict::Ok));
    assert_eq!(last, [&well[..], &[(Check::Link, Verdict::Failed)]].concat(), "{findings:#?}");
    assert!(findings.last().unwrap().to_string().contains("another cluster"));
}

#[test]
fn an_observer_does_not_soon_conclude_that_there_is_nobody() {
    let start = std::time::Instant::now();
    let observer = observe(&Cluster::new());
    assert_eq!(observer.survey_blocking(&[Section::Summary]).unwrap(), []);
    assert!(start.elapsed() >= Duration::from_secs(3));
}
