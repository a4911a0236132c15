//! The settings that fit a broker to its network.

use fabricast_integration::flow::Flow;
use fabricast_integration::lab::{Kind, Lab, wait_until};
use fabricast_integration::on_both_back_ends;

on_both_back_ends!(
    fn hosts_share_one_file_and_clusters_on_the_same_groups_never_mix(lab: &mut Lab) {
        lab.write("shared.toml", b"\xef\xbb\xbfbind = '192.0.2.0/24'\r\nroute = 'multicast'\r\n");
        let run = |host: usize, cluster: &str, command: &str| {
            let bind = if cluster == "a" { "" } else { lab.hosts[host].interface };
            lab.hosts[host].spawn(&format!(
                "FABRICAST_BIND={bind} fabricast --config shared.toml --cluster {cluster} \
                 {command}"
            ))
        };
        let readers = ["a", "b"].map(|cluster| run(1, cluster, "sub t --count 500"));
        let publishers = ["a", "b"].map(|it| {
            run(0, it, &format!("pub t --wait-for 1 --rate 250 < <(yes {it} | head -500)"))
        });
        publishers.iter().for_each(|it| drop(it.succeed()));
        assert_eq!(readers.map(|it| it.succeed()), ["a\n", "b\n"].map(|it| it.repeat(500)));
    }

    fn both_routes_carry_the_class_and_datagrams_keep_to_their_group_size_and_hops(lab: &mut Lab) {
        let variables = "FABRICAST_DSCP=46 FABRICAST_HOP_LIMIT=3 FABRICAST_DATAGRAM_SIZE=1024 \
                         FABRICAST_PINNED_GROUPS=numbers=239.1.1.1 \
                         FABRICAST_BIND=192.0.2.0/24:7700";
        let accepted = [
            "ip dscp 46 ip daddr != 224.0.0.0/4",
            "ip dscp 46 ip ttl 3 ip length < 1100 ip daddr { 239.1.1.1, 239.192.76.0 }",
            // The kernel's own messages for making connections are not ours to mark.
            "ip protocol igmp",
            "udp dport 4791 @th,104,24 1",
            "tcp flags & rst == rst",
        ];
        let rules = accepted.map(|it| format!("{it} accept; ")).concat() + "counter drop";
        for host in &lab.hosts {
            // A veth would show a train of datagrams as one.
            if !lab.is_rdma() {
                host.set_segmentation_offload(false);
            }
            host.run(&format!(
                "nft 'table ip strict {{ chain input {{ type filter hook input priority 0; \
                 {rules}; }}; }}'"
            ));
        }
        let flow = Flow::start(lab, variables, "--size 3000 --rate 100");
        flow.wait_for_multicast();
        assert_eq!(lab.hosts.iter().map(|host| host.packets_counted()).sum::<u64>(), 0);
    }

    fn ipv6_multicasts_where_the_fabric_can_and_uses_links_elsewhere(lab: &mut Lab) {
        for (number, host) in (1..).zip(&lab.hosts) {
            host.run(&format!(
                "ip address replace 2001:db8::{number}/64 dev {} nodad",
                host.interface
            ));
        }
        let seed = if lab.is_rdma() { "FABRICAST_PEERS=2001:db8::1" } else { "" };
        let flow = Flow::start(
            lab,
            &format!("FABRICAST_BIND=2001:db8::/64 {seed}"),
            "--size 3000 --rate 100",
        );
        if !lab.is_rdma() {
            flow.wait_for_multicast();
        }
        let (published, tallies) = flow.finish();
        assert!(tallies.iter().all(|it| it.received == published));
    }
);

#[test]
#[ignore = "needs network namespaces: ./x test"]
fn one_seed_is_found_by_a_name_that_comes_late_and_moves() {
    let lab = Lab::start(Kind::Namespaces, 3);
    lab.hosts.iter().for_each(|host| host.block_multicast());
    lab.write("hosts", b"");
    lab.write("nsswitch.conf", b"hosts: files\n");
    let spawn = |host: usize, command: &str| {
        let files = "mount --bind hosts /etc/hosts; mount --bind nsswitch.conf /etc/nsswitch.conf";
        lab.hosts[host].spawn(&format!(
            "unshare --mount bash -ec '{files}; exec fabricast --peer seed.test {command}'"
        ))
    };
    let reader = spawn(1, "sub t --count 1");
    wait_until(|| reader.errors().find("cannot use seed.test:7643 now")).unwrap();
    lab.write("hosts", b"192.0.2.77 seed.test\n");
    let (_seed, publisher) = (spawn(0, "sub other"), spawn(2, "pub t --wait-for 1 <<<found"));
    wait_until(|| publisher.errors().find("waiting for subscribers")).unwrap();
    lab.write("hosts", b"192.0.2.1 seed.test\n");
    assert_eq!((publisher.succeed(), reader.succeed()), (String::new(), "found\n".into()));
}

#[test]
#[ignore = "needs network namespaces: ./x test"]
fn a_topics_datagrams_come_back_to_their_host_only_for_another_node() {
    let lab = Lab::start(Kind::Namespaces, 3);
    let (here, variables) = (&lab.hosts[0], "FABRICAST_TOPIC_GROUPS=1 FABRICAST_ROUTE=multicast");
    let counted = &lab.hosts[..2];
    counted
        .iter()
        .for_each(|host| host.count(&format!("ip saddr {} ip daddr 239.192.76.1", here.address)));
    let server = lab.hosts[1].spawn(&format!("{variables} fabricast bench serve"));
    here.spawn(&format!("{variables} fabricast bench latency --duration 100ms")).succeed();
    assert_eq!([0, 1].map(|host| counted[host].packets_counted() > 0), [false, true]);
    drop(server);

    let [publisher, _subscriber] = ["publish --subscribers 1 --rate 100", "subscribe"]
        .map(|role| here.spawn(&format!("{variables} traffic {role}")));
    publisher.wait_for("multicast", |output| output.find("is served by multicast"));
}
