//! How soon delivery resumes. The times are virtual, so they do not depend on the machine.

use fabricast::testing::Transport;
use fabricast_integration::scenario::Trouble;

use crate::*;

#[test]
fn delivery_resumes_within_a_millisecond_of_multicast_error() {
    let mut slowest = Duration::ZERO;
    for seed in 0..40 {
        let mut cluster = Cluster::start(seed, 3, &Nic::default());
        // This one is in flight, and may be lost with no later one to show it.
        cluster.publish(3000);
        cluster.simulation.run_for(Duration::from_nanos(seed * 100));
        let (simulation, start) = (cluster.simulation.clone(), cluster.simulation.now());
        cluster.hosts[seed as usize % 2].fail_groups();
        assert!(simulation.run_until(SECOND, || cluster.receive() == 1));
        cluster.time_delivery(3000);
        slowest = slowest.max(simulation.now() - start);

        // A repair would take longer, so the group truly works again.
        simulation.run_for(MILLISECOND);
        assert!(cluster.publisher.audience().iter().all(|it| it.route == Route::Multicast));
        assert!(cluster.time_delivery(3000) < MILLISECOND / 100);
    }
    println!("MULTICAST_ERROR: {slowest:?}");
    assert!(slowest < MILLISECOND, "{slowest:?}");
}

#[test]
fn a_lost_last_message_is_found_by_the_tail_probe() {
    let mut cluster = Cluster::start(1, 3, &Nic::default());
    cluster.hosts[1].forget_groups();
    assert!(cluster.time_delivery(64) < MILLISECOND);
}

#[test]
fn delivery_resumes_within_250_ms_of_any_faults_end() {
    for trouble in Trouble::ALL {
        let mut slowest = Duration::ZERO;
        for (seed, milliseconds) in (0..).zip([0, 3, 90, 400, 1300, 3100, 9900, 14_000].repeat(4)) {
            let transport = if seed / 8 % 2 == 0 { Transport::InfiniBand } else { Transport::Roce };
            let mut cluster = Cluster::start(seed, 3, &Nic { transport, ..Nic::default() });
            let (lasting, side) = (MILLISECOND * milliseconds, seed as usize / 16);
            let (hosts, mut random) =
                ([side, 1 - side].map(|it| &cluster.hosts[it]), fastrand::Rng::with_seed(seed));
            let end = trouble.strike(&cluster.simulation, hosts, lasting, &mut random);
            for _ in 0..20 {
                cluster.publish(3000);
                cluster.simulation.run_for(lasting / 20);
                cluster.receive();
            }
            end();
            // Until an evicted node is matched again, nothing is published to it.
            let (simulation, start) = (cluster.simulation.clone(), cluster.simulation.now());
            assert!(simulation.run_until(SECOND, || cluster.publisher.subscribers() == 2));
            cluster.time_delivery(3000);
            let time = simulation.now() - start;
            assert!(
                time < 250 * MILLISECOND,
                "{trouble:?} for {lasting:?} on host {side}: {time:?}"
            );
            assert!(
                cluster.missed == 0 || lasting > 10 * SECOND,
                "{trouble:?} for {lasting:?} lost messages"
            );
            slowest = slowest.max(time);
        }
        println!("{trouble:?}: {slowest:?}");
    }
}

#[test]
fn a_cluster_of_256_converges_after_the_subnet_manager_restarts() {
    let mut cluster =
        Cluster::start(1, 256, &Nic { join_time: 20 * MILLISECOND, ..Nic::default() });
    for changes_lids in [false, true] {
        cluster.simulation.restart_subnet_manager(SECOND / 2, changes_lids);
        cluster.publish(5000);
        cluster.simulation.run_for(SECOND / 2);
        cluster.wait_for_multicast();
        cluster.time_delivery(5000);
    }
    assert_eq!(cluster.missed, 0);
    let is_meshed = |_| {
        cluster.simulation.run_for(SECOND / 4);
        cluster.hosts.iter().all(|host| host.resources() == 3 + 255)
    };
    assert!((0..40).any(is_meshed));
}

#[test]
fn a_link_actor_that_panics_is_replaced() {
    let mut cluster = Cluster::start(1, 2, &Nic::default());
    cluster.hosts.iter().for_each(Host::panic_on_next_link);
    cluster.hosts[0].fail_links();
    cluster.time_delivery(64);
    cluster.simulation.run_for(5 * SECOND);
    assert!(cluster.hosts.iter().all(|host| host.resources() == 4));
    assert!(!cluster.hosts.iter().all(Host::is_about_to_panic));
}

#[test]
fn any_event_in_any_state_is_harmless() {
    let mut cluster = Cluster::start(1, 3, &Nic::default());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        cluster.hosts[random.usize(..3)].raise_spurious_event();
        cluster.simulation.run_for(Duration::from_micros(1 << random.u8(..16)));
        if random.u8(..30) == 0 {
            cluster.time_delivery(1000);
        }
    }
    cluster.wait_for_multicast();
    assert_eq!(cluster.missed, 0);
}

#[test]
fn nothing_comes_twice_from_a_publisher_that_was_evicted_and_forgotten_and_never_knew() {
    let simulation = Simulation::new(1);
    let [a, b, c] = [(); 3].map(|()| simulation.add_host(Nic::default()));
    let start = |host, timeout| {
        testing::simulate(host, &config().peer_timeout(timeout).build().unwrap()).unwrap()
    };
    let mut publisher = start(&a, 60 * SECOND).publisher::<[u8]>("numbers").unwrap();
    let [mut hasty, _patient] = [(&b, SECOND), (&c, 60 * SECOND)]
        .map(|(host, timeout)| start(host, timeout).subscribe::<[u8]>("numbers").unwrap());
    assert!(simulation.run_until(SECOND, || publisher.subscribers() == 2));
    // So that the publisher keeps what the first has read.
    c.set_frozen(true);
    publisher.try_publish(b"first").unwrap();
    assert!(simulation.run_until(SECOND, || hasty.try_recv().unwrap().is_some()));

    let set_firewall = |refuses_links| {
        let conditions = testing::Conditions { refuses_links, ..Default::default() };
        [&a, &b].iter().for_each(|host| host.set_conditions(conditions.clone()));
    };
    set_firewall(true);
    b.fail_links();
    simulation.run_for(10 * SECOND);
    set_firewall(false);
    publisher.try_publish(b"second").unwrap();
    simulation.run_for(5 * SECOND);
    assert!(matches!(hasty.try_recv(), Err(RecvError::PublisherLost(_))));
    assert_eq!(hasty.try_recv().unwrap().as_deref(), Some(&b"second"[..]));
    [a, b, c].iter().for_each(Host::kill);
}

#[test]
fn a_broker_that_is_shutting_down_takes_no_more_messages() {
    let mut cluster = Cluster::start(1, 2, &Nic::default());
    let broker = cluster.brokers[0].clone();
    cluster.hosts[0].spawn(async move { drop(broker.shutdown(2 * SECOND).await) });
    cluster.simulation.run_for(Duration::from_nanos(100));
    let published = cluster.publisher.try_publish(b"too late");
    assert!(matches!(published, Err(fabricast::PublishError::Stopped)), "{published:?}");
}

#[test]
fn nodes_that_a_seed_introduced_during_a_long_partition_meet_after_it() {
    let simulation = Simulation::new(1);
    let hosts = [(); 3].map(|()| simulation.add_host(Nic { multicast: false, ..Nic::default() }));
    hosts[1].set_hears(&hosts[2], false);
    let [_seed, a, b] = hosts.each_ref().map(|host| {
        let config = config().bind(host.address()).peer(hosts[0].address());
        testing::simulate(host, &config.build().unwrap()).unwrap()
    });
    let (publisher, _subscriber) =
        (a.publisher::<[u8]>("t").unwrap(), b.subscribe::<[u8]>("t").unwrap());
    simulation.run_for(30 * SECOND);
    hosts[1].set_hears(&hosts[2], true);
    assert!(simulation.run_until(SECOND, || publisher.subscribers() == 1));
    hosts.iter().for_each(Host::kill);
}

#[test]
fn a_lost_publisher_stays_lost_while_only_its_multicast_is_heard() {
    let mut cluster = Cluster::start(1, 3, &Nic::default());
    cluster.hosts[0].set_hears(&cluster.hosts[1], false);
    cluster.simulation.run_for(15 * SECOND);
    cluster.publish(64);
    cluster.simulation.run_for(SECOND);
    let (evicted, _) = &mut cluster.subscribers[0];
    assert!(matches!(evicted.try_recv(), Err(RecvError::PublisherLost(_))));
    assert!(evicted.try_recv().unwrap().is_none());
}

#[test]
fn health_says_what_is_out_until_it_is_mended() {
    use fabricast::report::Status::{Degraded, Down, Healthy};

    let cluster = Cluster::start(1, 2, &Nic::default());
    let statuses = || [0, 1].map(|node| cluster.brokers[node].health().status);
    cluster.simulation.run_for(SECOND);
    assert_eq!(statuses(), [Healthy; 2]);
    cluster.hosts[1].set_port_up(false);
    cluster.simulation.run_for(5 * SECOND);
    assert_eq!((statuses(), cluster.brokers[1].health().is_ready()), ([Degraded, Down], false));
    assert!(cluster.brokers[1].health().outages.iter().any(|it| it.lasted > 4 * SECOND));
    cluster.hosts[1].set_port_up(true);
    cluster.simulation.run_for(SECOND);
    assert_eq!(statuses(), [Healthy; 2]);
    let stats = cluster.brokers[0].stats();
    assert!(stats.faults > 0 && stats.faults == stats.recoveries);
}
