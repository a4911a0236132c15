//! Failures that users of other systems have met.

use fabricast::{Fault, PublishError, Resource};

use crate::*;

#[test]
fn a_unicast_address_is_refused_as_the_group() {
    let error = config().set("multicast_group", "10.1.2.3").build().unwrap_err();
    assert!(error.to_string().contains("`multicast_group`"));
}

#[test]
fn a_local_subscriber_gets_each_message_once_whether_or_not_the_nic_loops_back() {
    for loops_back in [true, false] {
        let mut cluster = Cluster::start(1, 2, &Nic { loops_back, ..Nic::default() });
        // Another publisher makes the first node a full member of the group.
        let _other = cluster.brokers[1].publisher::<[u8]>("numbers").unwrap();
        cluster.subscribers.push((cluster.brokers[0].subscribe("numbers").unwrap(), 0));
        cluster.simulation.run_for(SECOND);
        (0..10).for_each(|_| _ = cluster.time_delivery(64));
        cluster.simulation.run_for(SECOND);
        assert_eq!(cluster.receive(), 10);
    }
}

#[test]
fn a_burst_of_failover_events_and_a_failed_reconnect_make_one_recovery() {
    let mut cluster = Cluster::start(1, 3, &Nic::default());
    let (host, mut events) = (cluster.hosts[0].clone(), cluster.brokers[0].events());
    host.set_hears(&cluster.hosts[1], false);
    for _ in 0..5 {
        cluster.publish(20_000);
        host.fail_over(Nic { mtu: 2048, inline: 96, ..Nic::default() });
        cluster.simulation.run_for(2 * MILLISECOND);
    }
    cluster.simulation.run_for(6 * SECOND);
    host.set_hears(&cluster.hosts[1], true);
    cluster.time_delivery(20_000);
    let troubles: Vec<_> = drain(&mut events).into_iter().filter(Event::is_trouble).collect();
    assert!(
        matches!(
            troubles[..],
            [
                Event::Fault { resource: Resource::Device, cause: Fault::AddressChange },
                Event::Recovered { resource: Resource::Device, cause: Fault::AddressChange, .. },
            ]
        ),
        "{troubles:?}"
    );
}

#[test]
fn a_removed_device_is_let_go_and_its_listener_groups_and_links_come_back() {
    let mut cluster = Cluster::start(1, 2, &Nic::default());
    let (host, address) = (cluster.hosts[1].clone(), cluster.brokers[1].address());
    cluster.publish(1000);
    cluster.simulation.run_for(MILLISECOND);
    let held = cluster.subscribers[0].0.try_recv().unwrap().unwrap();
    cluster.subscribers[0].1 = 1;

    host.set_has_device(false);
    cluster.simulation.run_for(MILLISECOND);
    assert_eq!((host.resources(), &*held), (0, &[0; 1000][..]));
    cluster.simulation.run_for(5 * SECOND);
    host.set_has_device(true);
    cluster.time_delivery(1000);
    cluster.wait_for_multicast();
    assert_eq!((host.resources(), cluster.brokers[1].address()), (4, address));
}

#[test]
fn a_peer_whose_kernel_crashed_is_reported_at_the_timeout() {
    let mut cluster = Cluster::start(1, 2, &Nic::default());
    let mut events = cluster.brokers[0].events();
    cluster.hosts[1].set_frozen(true);
    cluster.hosts[1].kill();
    cluster.publish(64);
    let mut is_evicted_after = |time| {
        cluster.simulation.run_for(time);
        drain(&mut events).iter().any(|event| matches!(event, Event::PeerEvicted { .. }))
    };
    assert!(!is_evicted_after(10 * SECOND) && is_evicted_after(3 * SECOND / 2));
    assert!(matches!(cluster.publisher.try_flush(), Err(PublishError::Undelivered { .. })));
}

#[test]
fn a_node_survives_a_thousand_peers_that_connect_and_are_killed() {
    let mut cluster = Cluster::start(1, 2, &Nic::default());
    let (host, mut random) =
        (cluster.simulation.add_host(Nic::default()), fastrand::Rng::with_seed(1));
    for _ in 0..1000 {
        let _broker = testing::simulate(&host, &config().build().unwrap()).unwrap();
        cluster.simulation.run_for(Duration::from_micros(random.u64(..100)));
        host.kill();
    }
    cluster.time_delivery(64);
    cluster.simulation.run_for(20 * SECOND);
    assert_eq!(cluster.hosts[0].resources(), 4);
}

#[test]
fn a_node_that_starts_long_before_its_seed_keeps_trying() {
    let simulation = Simulation::new(1);
    let [early, seed] =
        [(); 2].map(|()| simulation.add_host(Nic { multicast: false, ..Nic::default() }));
    let config = config().bind(early.address()).peer(seed.address()).build().unwrap();
    let publisher = testing::simulate(&early, &config).unwrap().publisher::<[u8]>("a").unwrap();
    simulation.run_for(600 * SECOND);
    let _subscriber = testing::simulate(&seed, &config).unwrap().subscribe::<[u8]>("a").unwrap();
    assert!(simulation.run_until(2 * SECOND, || publisher.subscribers() == 1));
}

/// The simulator fails a run that overflows a queue, or sends more inline than the NIC grants.
#[test]
fn a_full_queue_is_backpressure_whatever_the_nic_grants_inline() {
    for inline in [0, 64, 256, 960] {
        let mut cluster = Cluster::start(1, 2, &Nic { inline, mtu: 1024, ..Nic::default() });
        (0..2000).for_each(|number| cluster.publish(number % 1000));
        cluster.time_delivery(0);
        (0..500).for_each(|len| _ = cluster.time_delivery(len));
    }
}

#[test]
fn the_pool_fits_the_memory_that_may_be_locked_or_the_error_names_the_limit() {
    Cluster::start(1, 2, &Nic { lockable: 1 << 20, ..Nic::default() }).time_delivery(500_000);
    let host = Simulation::new(1).add_host(Nic { lockable: 64 << 10, ..Nic::default() });
    let error = testing::simulate(&host, &Config::default()).unwrap_err().to_string();
    assert!(
        ["1.0 MiB", "64.0 KiB", "ulimit -l"].iter().all(|words| error.contains(words)),
        "{error}"
    );
}

#[test]
fn what_the_publisher_has_dropped_is_an_exact_gap_and_delivery_goes_on() {
    let mut cluster = Cluster::start(1, 2, &Nic::default());
    cluster.time_delivery(64);
    cluster.hosts[1].set_port_up(false);
    (0..7).for_each(|_| cluster.publish(64));
    cluster.simulation.run_for(12 * SECOND);
    cluster.hosts[1].set_port_up(true);
    cluster.wait_for_multicast();
    cluster.time_delivery(64);
    assert_eq!(cluster.missed, 7);
}

#[test]
fn the_first_and_last_messages_are_whole_though_the_publisher_exits_at_once() {
    let simulation = Simulation::new(1);
    let [a, b] = [(); 2].map(|()| simulation.add_host(Nic::default()));
    b.set_conditions(testing::Conditions { loss: 0.5, ..Default::default() });
    let [ours, theirs] =
        [&a, &b].map(|host| testing::simulate(host, &config().build().unwrap()).unwrap());
    let (mut publisher, mut subscriber) =
        (ours.publisher::<[u8]>("a").unwrap(), theirs.subscribe::<[u8]>("a").unwrap());
    let published = a.block_on(async move {
        publisher.wait_for_subscribers(1).await?;
        (0..20).try_for_each(|_| publisher.try_publish(&[7; 3000]))?;
        publisher.close().await
    });
    published.unwrap().unwrap();
    a.kill();
    simulation.run_for(20 * SECOND);
    assert_eq!(std::iter::from_fn(|| subscriber.try_recv().unwrap()).count(), 20);
}
