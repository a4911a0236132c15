use std::net::{Ipv4Addr, UdpSocket};
use std::thread;

use fabricast::{PublishError, RecvError, Route, Subscriber};
use futures_lite::StreamExt;
use socket2::{Domain, Socket, Type};

use crate::*;

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + len) as u8).collect()
}

#[test]
fn messages_from_nothing_to_16_mib_arrive_whole_by_each_route() {
    let edges = [1400, 16_384, 65_440, 262_128].into_iter().flat_map(|edge| edge - 40..edge + 72);
    let sizes: Vec<usize> = (0..70).chain(edges.step_by(8)).chain([1 << 20, 16 << 20, 0]).collect();
    for route in [Route::Link, Route::Multicast, Route::Unicast] {
        let cluster = Cluster::new().with("route", &route.to_string());
        let [a, b] = ["a", "b"].map(|name| cluster.start(name));
        let subscribers = [&a, &b, &b].map(|broker| broker.subscribe::<[u8]>("sizes").unwrap());
        let mut publisher = a.publisher::<[u8]>("sizes").unwrap();
        wait(publisher.wait_for_subscribers(3)).unwrap();
        wait_until(|| publisher.audience().iter().any(|it| it.node == "b" && it.route == route));

        thread::scope(|scope| {
            for mut subscriber in subscribers {
                let sizes = &sizes;
                scope.spawn(move || {
                    for (sequence, &size) in (0..).zip(sizes) {
                        let sample = wait(subscriber.recv()).unwrap();
                        assert!(*sample == pattern(size), "{size} bytes by {route}");
                        assert_eq!((sample.sequence(), &**sample.publisher()), (sequence, "a"));
                    }
                });
            }
            sizes.iter().for_each(|&size| wait(publisher.publish(&pattern(size))).unwrap());
        });
        wait(publisher.close()).unwrap();
        a.shutdown_blocking(MINUTE).unwrap();
        assert_eq!(a.stats().bytes_sent_by_multicast > 16 << 20, route == Route::Multicast);
        assert_eq!(a.stats().bytes_sent_by_unicast > 16 << 20, route == Route::Unicast);
    }
}

#[test]
fn unicast_follows_the_one_node_that_is_waited_for() {
    let cluster = Cluster::new().with("route", "unicast");
    let [a, b, c] = ["a", "b", "c"].map(|name| cluster.start(name));
    let mut publisher = a.publisher::<[u8]>("ticks").unwrap();
    let mut expect = |wanted: &[(&str, Route)], readers: &mut [&mut Subscriber<[u8]>]| {
        wait_until(|| {
            let audience = publisher.audience();
            let has = |&(node, route): &(&str, Route)| {
                audience.iter().any(|it| it.node == node && it.route == route && it.subscribers > 0)
            };
            audience.len() == wanted.len() && wanted.iter().all(has)
        });
        wait(publisher.publish(&pattern(wanted.len()))).unwrap();
        for reader in readers {
            assert_eq!(*wait(reader.recv()).unwrap(), pattern(wanted.len()));
        }
    };
    let mut on_b = b.subscribe("ticks").unwrap();
    expect(&[("b", Route::Unicast)], &mut [&mut on_b]);
    let mut skipper = c.subscribe_with("ticks", SubscriberOptions::new().skipping()).unwrap();
    expect(&[("b", Route::Unicast), ("c", Route::Link)], &mut [&mut on_b, &mut skipper]);
    let mut on_c = c.subscribe("ticks").unwrap();
    expect(&[("b", Route::Multicast), ("c", Route::Multicast)], &mut [&mut on_b, &mut on_c]);
    drop(on_b);
    expect(&[("c", Route::Unicast)], &mut [&mut on_c]);
}

/// The far end of a UDP socket on this port that is connected, as the kernel shows it.
fn connected_udp_peer(port: u16) -> Option<String> {
    let table = std::fs::read_to_string("/proc/net/udp").unwrap();
    let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let row = rows.find(|it| it[1].ends_with(&format!(":{port:04X}")) && !it[2].ends_with(":0000"));
    row.map(|it| it[2].into())
}

#[test]
fn the_usual_sender_of_lone_datagrams_gets_a_connected_socket_and_loses_nothing_by_it() {
    let cluster = Cluster::new().with("route", "unicast").with("shutdown_timeout", "100ms");
    let (b, mut driver) = Broker::inline(cluster.node("b").build().unwrap()).unwrap();
    let mut subscriber = b.subscribe::<u64>("ticks").unwrap();
    let (mut peers, mut silent) = (Vec::new(), Vec::new());
    for name in ["a", "c"] {
        let mut publisher = cluster.start(name).publisher::<u64>("ticks").unwrap();
        driver.block_for(MINUTE, publisher.wait_for_subscribers(1)).unwrap().unwrap();
        let (mut sent, mut sent_since) = (0, 0);
        wait_until(|| {
            publisher.try_publish(&sent).unwrap();
            let sample = std::iter::repeat_with(|| (driver.poll(), subscriber.try_recv().unwrap()))
                .take(100_000_000)
                .find_map(|(_, sample)| sample);
            assert_eq!(*sample.unwrap(), sent);
            let peer = connected_udp_peer(b.address().unwrap().port());
            peers.extend(peer.filter(|it| !peers.contains(it)));
            sent += 1;
            sent_since += usize::from(peers.len() == if name == "a" { 1 } else { 2 });
            sent_since == 100
        });
        // Or the node would close its sockets, and start afresh with the next.
        silent.push(publisher);
    }
}

#[test]
fn a_node_whose_udp_port_is_taken_says_so_and_is_served_by_link_meanwhile() {
    let cluster = Cluster::new().with("route", "unicast");
    let a = cluster.start("a");
    let (b, squatter) = std::iter::repeat_with(|| cluster.start("b"))
        .find_map(|b| UdpSocket::bind(b.address()?).ok().map(|squatter| (b, squatter)))
        .unwrap();
    let (mut events, mut subscriber) = (b.events(), b.subscribe::<[u8]>("ticks").unwrap());
    let mut publisher = a.publisher::<[u8]>("ticks").unwrap();
    wait_for_event(&mut events, |it| it.to_string().contains("UDP socket for unicast failed"));
    wait(publisher.wait_for_subscribers(1)).unwrap();
    wait(publisher.publish(b"one")).unwrap();
    assert_eq!(&*wait(subscriber.recv()).unwrap(), b"one");
    assert_eq!(publisher.audience()[0].route, Route::Link);

    drop(squatter);
    wait_until(|| publisher.audience()[0].route == Route::Unicast);
    wait_until(|| b.ids().iter().any(|id| id.source == b.address() && id.recoveries > 0));
}

#[test]
fn a_typed_message_may_outgrow_any_block() {
    let broker = Cluster::new().start("a");
    let mut subscriber = broker.subscribe::<Vec<String>>("words").unwrap();
    let mut publisher = broker.publisher::<Vec<String>>("words").unwrap();
    for count in [0, 1, 300, 100_000, 2] {
        let words: Vec<_> = (0..count).map(|number| format!("word number {number}")).collect();
        wait(publisher.publish(&words)).unwrap();
        assert!(wait(subscriber.recv()).unwrap().deserialize().unwrap() == words);
    }
}

#[test]
fn each_publishers_messages_keep_their_order() {
    let cluster = Cluster::new();
    let mut subscriber = cluster.start("reader").subscribe::<Quote>("quotes").unwrap();
    for name in ["0", "1", "2"] {
        let mut publisher = cluster.start(name).publisher::<Quote>("quotes").unwrap();
        thread::spawn(move || {
            publisher.wait_for_subscribers_blocking(1).unwrap();
            (0..50_000).for_each(|size| publisher.publish_blocking(&quote(size)).unwrap());
            publisher.close_blocking().unwrap();
        });
    }
    let mut next = [0; 3];
    while next != [50_000; 3] {
        let batch = wait(subscriber.recv_batch()).unwrap();
        let next = &mut next[batch.origin().node.parse::<usize>().unwrap()];
        assert_eq!(batch.next_sequence(), u64::from(*next));
        for quote in batch {
            assert_eq!(quote.unwrap().size, std::mem::replace(next, *next + 1));
        }
    }
}

#[test]
fn a_subscriber_that_joins_under_load_misses_nothing_from_its_first_message_on() {
    let cluster = Cluster::new().with("route", "multicast");
    let [a, b] = ["a", "b"].map(|name| cluster.start(name));
    let mut publisher = a.publisher::<Quote>("quotes").unwrap();
    let writer =
        thread::spawn(move || (0..).all(|size| publisher.publish_blocking(&quote(size)).is_ok()));
    thread::scope(|scope| {
        for broker in [&a, &b, &b] {
            scope.spawn(move || {
                for _ in 0..30 {
                    let mut subscriber = broker.subscribe::<Quote>("quotes").unwrap();
                    let first = wait(subscriber.recv()).unwrap().sequence();
                    for sequence in first + 1..first + 3000 {
                        let quote = wait(subscriber.next()).unwrap().unwrap();
                        assert_eq!(
                            (quote.sequence(), quote.size.to_native().into()),
                            (sequence, sequence)
                        );
                    }
                }
            });
        }
    });
    a.shutdown_blocking(MINUTE).unwrap();
    writer.join().unwrap();
}

#[test]
fn a_loan_is_zeroed_and_only_a_commit_publishes_it() {
    let broker = Cluster::new().start("a");
    let mut subscriber = broker.subscribe::<[u8]>("loans").unwrap();
    let mut publisher = broker.publisher::<[u8]>("loans").unwrap();
    publisher.try_loan(100).unwrap().fill(7);
    let mut loan = wait(publisher.loan(100)).unwrap();
    assert_eq!(*loan, [0; 100]);
    loan[..2].copy_from_slice(b"hi");
    loan.truncate(2);
    loan.commit().unwrap();
    let sample = wait(subscriber.recv()).unwrap();
    assert_eq!((&*sample, sample.sequence()), (&b"hi"[..], 0));
}

#[test]
fn an_oversize_message_is_refused_by_its_publisher_and_is_a_gap_to_a_stricter_subscriber() {
    let cluster = Cluster::new();
    let [a, b] = [("a", 2000), ("b", 1000)].map(|(name, limit)| {
        Broker::start(cluster.node(name).max_message_size(limit).build().unwrap()).unwrap()
    });
    let mut subscriber = b.subscribe::<[u8]>("big").unwrap();
    let mut publisher = a.publisher::<[u8]>("big").unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();
    for len in [2001, 1 << 20] {
        let refusal = publisher.try_publish(&pattern(len)).unwrap_err();
        assert!(matches!(refusal, PublishError::TooLarge { limit: 2000 }));
    }
    [2000, 1000].into_iter().for_each(|len| publisher.try_publish(&pattern(len)).unwrap());

    assert!(matches!(wait(subscriber.recv()), Err(RecvError::Gap(gap)) if gap.sequences == (0..1)));
    assert_eq!(*wait(subscriber.recv()).unwrap(), pattern(1000));
    let flushed = wait(publisher.flush());
    assert!(matches!(flushed, Err(PublishError::Undelivered { nodes, .. }) if nodes == ["b"]));
    publisher.try_publish(&pattern(1000)).unwrap();
    wait(publisher.close()).unwrap();
}

#[test]
fn stray_datagrams_are_counted_and_dropped() {
    let broker = Cluster::new().with("multicast_port", "19999").start("a");
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
    socket.set_multicast_if_v4(&Ipv4Addr::LOCALHOST).unwrap();
    let group = "239.192.76.0:19999".parse::<std::net::SocketAddr>().unwrap().into();
    wait(broker.discovered());
    for stray in [&b""[..], b"Fc", &pattern(1000)] {
        socket.send_to(stray, &group).unwrap();
    }
    wait_until(|| broker.stats().stray_datagrams == 3);
}

#[test]
fn one_seed_is_enough_where_multicast_does_not_reach() {
    let cluster = Cluster::new();
    // The loopback interface has no route for IPv6 multicast.
    let apart = |name| cluster.node(name).bind("[::1]:0");
    let seed = Broker::start(apart("seed").build().unwrap()).unwrap();
    let [a, b] = ["a", "b"].map(|name| {
        Broker::start(apart(name).peer(seed.address().unwrap()).build().unwrap()).unwrap()
    });
    let mut subscriber = b.subscribe::<Quote>("quotes").unwrap();
    let mut publisher = a.publisher::<Quote>("quotes").unwrap();
    wait(publisher.wait_for_subscribers(1)).unwrap();
    publisher.try_publish(&quote(7)).unwrap();
    assert_eq!(wait(subscriber.recv()).unwrap().size, 7);
}

#[test]
fn a_seed_of_another_cluster_says_so() {
    let other = Cluster::new().start("other");
    let broker =
        Broker::start(Cluster::new().node("a").peer(other.address().unwrap()).build().unwrap());
    let refusal = wait(broker.as_ref().unwrap().events().recv()).unwrap();
    assert!(refusal.to_string().contains("belongs to another cluster"), "{refusal}");
}
