//! Faults on a real kernel, while numbered messages flow. Each strikes on the publisher's host and
//! then on a subscriber's. `traffic` checks that every message comes once and in order.

use std::time::{Duration, Instant};

use fabricast_integration::flow::{Flow, Since, last_number};
use fabricast_integration::lab::{Host, Lab, wait_until};
use fabricast_integration::on_both_back_ends;

const PACE: &str = "--size 1000 --rate 500";
/// So that no slowness of the machine makes a short fault a long one.
const PATIENT: &str = "FABRICAST_PEER_TIMEOUT=60s";
const IMPATIENT: &str = "FABRICAST_PEER_TIMEOUT=3s";
/// The group that the topic `numbers` is hashed to.
const GROUP: &str = "239.192.76.11";

struct Strike<'a> {
    host: &'a Host,
    /// The host at the other end of the flow.
    other: &'a Host,
    victim: Since<'a>,
    publisher: Since<'a>,
    subscriber: Since<'a>,
    flow: &'a Flow<'a>,
}

impl Strike<'_> {
    /// Follows the end of a fault that had stopped delivery.
    fn time_resumption(&self) {
        let (subscriber, ended) = (Since::now(self.subscriber.program), Instant::now());
        subscriber.shows(&["progress"]);
        report(&format!("resumed within {} ms", ended.elapsed().as_millis()));
    }
}

fn report(figure: &str) {
    println!("{}: delivery {figure}", std::thread::current().name().unwrap());
}

/// `fault` strikes, sees that it was noticed, and ends. Then the flow must come back to multicast.
fn strike_each_side(lab: &Lab, variables: &str, fault: impl Fn(&Strike)) -> (u64, Vec<u64>) {
    let flow = Flow::start(lab, variables, PACE);
    for side in [0, 1] {
        flow.wait_for_multicast();
        let [victim, publisher, subscriber] =
            [side, 0, 1].map(|index| Since::now(&flow.programs[index]));
        let (host, other) = (&lab.hosts[side], &lab.hosts[1 - side]);
        fault(&Strike { host, other, victim, publisher, subscriber, flow: &flow });
        flow.wait_for_progress();
    }
    flow.wait_for_multicast();
    let (published, tallies) = flow.finish();
    let pause = tallies.iter().map(|tally| tally.longest_pause_ms).max().unwrap();
    report(&format!("paused for at most {pause} ms"));
    assert!(tallies.iter().all(|tally| tally.received + tally.missed == published), "{tallies:?}");
    (published, tallies.iter().map(|tally| tally.missed).collect())
}

fn loses_nothing(lab: &Lab, fault: impl Fn(&Strike)) {
    assert_eq!(strike_each_side(lab, PATIENT, fault).1, [0, 0]);
}

/// For what no event announces: waits until the subscriber has been getting nothing for a while.
fn wait_for_stall(strike: &Strike) {
    let mut last = (0, Instant::now());
    let stalled = wait_until(|| {
        let lines = strike.subscriber.count("progress");
        last = if lines == last.0 { last } else { (lines, Instant::now()) };
        (last.1.elapsed() > Duration::from_millis(700)).then_some(())
    });
    stalled.expect("the fault never struck");
}

/// Waits until the publisher no longer holds all that an evicted `host2` lacks. Its socket may have
/// taken all that went by multicast, and a publisher keeps up to a send buffer and a block.
fn wait_for_loss(publisher: &Since) {
    publisher.shows(&["routes host3=Link"]);
    let sent = |output: &str| last_number(output, "sent");
    let beyond_repair = sent(&publisher.program.output()).map(|now| now + 600);
    publisher.program.wait_for("600 more", |output| (sent(output) > beyond_repair).then_some(()));
}

on_both_back_ends!(
    fn a_link_goes_down_and_up(lab: &mut Lab) {
        loses_nothing(lab, |strike| {
            strike.host.take_link_down();
            wait_for_stall(strike);
            strike.host.mend();
            strike.time_resumption();
            if lab.is_rdma() {
                strike.victim.shows(&["the device recovered"]);
            }
        });
    }

    fn an_address_is_removed_and_added_again(lab: &mut Lab) {
        loses_nothing(lab, |strike| {
            strike.host.remove_address();
            if lab.is_rdma() {
                strike.victim.shows(&["the device failed: GID_CHANGE"]);
            }
            strike.host.stop_hearing(strike.other);
            wait_for_stall(strike);
            strike.host.mend();
            strike.time_resumption();
            if lab.is_rdma() {
                strike.victim.shows(&["the device recovered from GID_CHANGE"]);
            }
        });
    }

    fn the_mtu_is_lowered(lab: &mut Lab) {
        let flow = Flow::start(lab, "FABRICAST_PEER_TIMEOUT=20s", "--size 3000 --rate 200");
        for side in [1, 0] {
            flow.wait_for_multicast();
            let publisher = Since::now(&flow.programs[0]);
            lab.hosts[side].lower_mtu();
            // Full datagrams are no longer heard, or fail as they are sent.
            let noticed =
                || publisher.count("served by link") + publisher.count("multicast recovered");
            wait_until(|| (noticed() > 0).then_some(())).expect("the fault never struck");
            flow.wait_for_progress();
            if side == 1 {
                lab.hosts[side].mend();
            }
        }
        flow.wait_for_multicast();
        let (published, tallies) = flow.finish();
        assert!(tallies.iter().all(|tally| tally.received == published));
    }

    fn a_group_fails_in_mid_traffic(lab: &mut Lab) {
        loses_nothing(lab, |strike| {
            strike.victim.program.signal("USR2");
            strike.victim.shows(&[&format!("group {GROUP} recovered from MULTICAST_ERROR")]);
            strike.flow.wait_for_multicast();
            assert_eq!(
                strike.victim.count("multicast failed") + strike.victim.count("device failed"),
                0
            );
        });
    }

    fn multicast_is_blocked_and_let_through(lab: &mut Lab) {
        loses_nothing(lab, |strike| {
            // Blocking a sender is blocking all who would hear it.
            let deaf = if strike.host.name == "host1" { &lab.hosts[1..] } else { &lab.hosts[1..2] };
            deaf.iter().for_each(Host::block_multicast);
            deaf.iter().for_each(|host| strike.publisher.shows(&[&host.name, "served by link"]));
            strike.flow.wait_for_progress();
            deaf.iter().for_each(Host::mend);
            deaf.iter()
                .for_each(|host| strike.publisher.shows(&[&host.name, "served by multicast"]));
        });
    }

    fn multicast_is_lost_at_random_and_in_bursts(lab: &mut Lab) {
        loses_nothing(lab, |strike| {
            let deaf = if strike.host.name == "host1" { &lab.hosts[1..] } else { &lab.hosts[1..2] };
            for lose in [|host: &Host| host.lose_multicast(20), Host::lose_multicast_in_bursts] {
                let publisher = Since::now(strike.publisher.program);
                deaf.iter().for_each(lose);
                publisher.shows_repairs();
                strike.flow.wait_for_progress();
                deaf.iter().for_each(Host::mend);
            }
        });
    }

    fn a_partition_is_shorter_than_the_timeout(lab: &mut Lab) {
        loses_nothing(lab, |strike| {
            for both_ways in [false, true] {
                strike.host.stop_hearing(strike.other);
                if both_ways {
                    strike.other.stop_hearing(strike.host);
                }
                wait_for_stall(strike);
                assert!(strike.host.packets_counted() > 0);
                [strike.host, strike.other].into_iter().for_each(Host::mend);
                strike.time_resumption();
                strike.flow.wait_for_progress();
            }
        });
    }

    fn a_partition_is_longer_than_the_timeout(lab: &mut Lab) {
        for both_ways in [false, true] {
            let (_, missed) = strike_each_side(lab, IMPATIENT, |strike| {
                strike.host.stop_hearing(strike.other);
                if both_ways {
                    strike.other.stop_hearing(strike.host);
                }
                strike.subscriber.shows(&["vanished without closing"]);
                strike.publisher.shows(&["host2 stopped answering"]);
                [strike.host, strike.other].into_iter().for_each(Host::mend);
                strike.time_resumption();
                strike.publisher.shows(&["host2 joined"]);
            });
            assert!(missed[0] > 0);
        }
    }

    fn a_peer_is_killed_and_restarted_on_the_same_address(lab: &mut Lab) {
        let mut flow = Flow::start(lab, PATIENT, PACE);
        flow.kill_and_restart(1);
        // Long before the timeout: the new node at its address shows that the old one is gone.
        flow.programs[0].wait_for("an eviction", |output| output.find("host2 stopped answering"));
        flow.wait_for_progress();
        flow.kill_and_restart(0);
        for subscriber in &flow.programs[1..] {
            subscriber.wait_for("a loss", |output| output.find("vanished without closing"));
        }
        flow.wait_for_multicast();
        let (published, tallies) = flow.finish();
        assert!(tallies.iter().all(|tally| tally.received > published && tally.missed == 0));
    }

    fn a_stopped_process_is_evicted_and_evicts_nobody(lab: &mut Lab) {
        strike_each_side(lab, &format!("{IMPATIENT} FABRICAST_SEND_BUFFER=256KiB"), |strike| {
            strike.victim.program.signal("STOP");
            if strike.host.name == "host1" {
                strike.subscriber.shows(&["vanished without closing"]);
                strike.victim.program.signal("CONT");
            } else {
                strike.publisher.shows(&["host2 stopped answering"]);
                wait_for_loss(&strike.publisher);
                strike.victim.program.signal("CONT");
                strike.publisher.shows(&["host2 joined"]);
                strike.subscriber.shows(&["gap in numbers"]);
            }
            strike.flow.wait_for_progress();
            assert_eq!(strike.victim.count("stopped answering"), 0);
        });
    }
);

macro_rules! on_verbs {
    ($(fn $name:ident($lab:ident: &Lab) $body:block)*) => {
        mod verbs_alone {
            use super::*;
            $(#[test] #[ignore = "needs the lab: ./x test"]
            fn $name() { let $lab = &*Lab::shared(); $body })*
        }
    };
}

on_verbs!(
    fn a_bond_fails_over_and_changes_its_mac(lab: &Lab) {
        loses_nothing(lab, |strike| {
            // A burst of GID_CHANGE comes too, and is noticed first unless both are waiting.
            strike.victim.program.signal("STOP");
            strike.host.fail_over();
            strike.victim.program.signal("CONT");
            strike.victim.shows(&["the device recovered from ADDR_CHANGE"]);
            strike.flow.wait_for_multicast();

            let running = Since::now(strike.victim.program);
            strike.host.fail_over();
            running.shows(&["the device recovered from"]);
        });
    }

    fn a_bond_fails_over_and_keeps_its_mac(lab: &Lab) {
        lab.hosts[..2].iter().for_each(|host| host.set_failover_changes_mac(false));
        loses_nothing(lab, |strike| {
            strike.host.fail_over();
            strike.victim.shows(&["the device recovered from"]);
            assert_eq!(strike.victim.count("ADDR_CHANGE"), 0);
        });
        lab.hosts[..2].iter().for_each(|host| host.set_failover_changes_mac(true));
    }

    fn the_device_is_removed_while_samples_are_held(lab: &Lab) {
        loses_nothing(lab, |strike| {
            strike.host.remove_device();
            strike.victim.shows(&["the device failed"]);
            strike.host.mend();
            strike.time_resumption();
            strike.victim.shows(&["the device recovered"]);
        });
    }

    fn the_device_is_removed_while_its_link_is_down(lab: &Lab) {
        loses_nothing(lab, |strike| {
            strike.host.take_link_down();
            strike.victim.shows(&["the device failed"]);
            wait_for_stall(strike);
            strike.host.remove_device();
            strike.host.mend();
            strike.victim.shows(&["the device recovered"]);
        });
    }

    fn a_join_fails_because_the_group_is_full_and_later_succeeds(lab: &Lab) {
        for (side, role) in [(0, "publisher"), (1, "subscriber")] {
            // A publisher joins a topic's group only to send, but it must listen for discovery.
            let group = if side == 0 { "239.192.76.0" } else { GROUP };
            let crowd =
                lab.hosts[side].spawn(&format!("crowd {} {group}", lab.hosts[side].address));
            crowd.wait_for("a full group", |output| output.find("full"));
            let flow = Flow::start(
                lab,
                &format!("{PATIENT} FABRICAST_PEERS={}", lab.hosts[2].address),
                PACE,
            );
            let victim = Since::its_start(&flow.programs[side]);
            victim.shows(&[&format!("group {group} failed: MULTICAST_ERROR")]);
            drop(crowd);
            victim.shows(&[&format!("group {group} recovered from MULTICAST_ERROR")]);
            flow.wait_for_multicast();
            let (published, tallies) = flow.finish();
            assert!(tallies.iter().all(|tally| tally.received == published), "{role}");
        }
    }

    fn a_node_starts_while_its_link_is_down(lab: &Lab) {
        lab.hosts[1].take_link_down();
        wait_until(|| lab.hosts[1].run("rdma link").find("state DOWN")).unwrap();
        let late = lab.hosts[1].spawn("RUST_LOG=debug fabricast sub news --count 1");
        wait_until(|| late.errors().find("cannot open the device yet")).unwrap();
        lab.hosts[1].mend();
        lab.hosts[0].spawn("fabricast pub news --wait-for 1 <<<hello").succeed();
        assert_eq!(late.succeed(), "hello\n");
    }

    fn packets_are_doubled_and_reordered(lab: &Lab) {
        loses_nothing(lab, |strike| {
            strike.host.disorder_sending();
            if strike.host.name == "host1" {
                strike.publisher.shows_repairs();
            }
            (0..3).for_each(|_| strike.flow.wait_for_progress());
            assert!(last_number(&strike.host.run("tc -s qdisc show dev bond0"), "Sent") > Some(0));
            strike.host.mend();
        });
    }

    fn a_whole_host_freezes_for_longer_than_the_timeout(lab: &Lab) {
        strike_each_side(lab, IMPATIENT, |strike| {
            if strike.host.name == "host1" {
                strike.host.freeze(|| strike.subscriber.shows(&["vanished without closing"]));
                strike.time_resumption();
                strike.subscriber.shows(&["host1 joined"]);
            } else {
                strike.host.freeze(|| strike.publisher.shows(&["host2 stopped answering"]));
                strike.time_resumption();
                strike.publisher.shows(&["host2 joined"]);
            }
        });
    }

    fn a_hundred_recoveries_leave_the_kernels_resources_flat(lab: &Lab) {
        let flow = Flow::start(lab, PATIENT, "--rate 100");
        let (host, victim) = (&lab.hosts[1], Since::now(&flow.programs[1]));
        flow.wait_for_multicast();
        let before = host.run("rdma resource show");
        for round in 0..34 {
            for (signal, recovery) in
                [("USR2", GROUP), ("HUP", "the link to host1"), ("", "the device")]
            {
                let since = Since::now(victim.program);
                if signal.is_empty() {
                    host.fail_over()
                } else {
                    victim.program.signal(signal)
                }
                since.shows(&[&format!("{recovery} recovered")]);
            }
            flow.wait_for_progress();
            assert!(victim.count("recovered") > round * 3);
        }
        flow.wait_for_multicast();
        let flat = wait_until(|| (host.run("rdma resource show") == before).then_some(()));
        assert!(flat.is_some(), "{before} became {}", host.run("rdma resource show"));
        let (published, tallies) = flow.finish();
        assert!(tallies.iter().all(|tally| tally.received == published));
    }
);
