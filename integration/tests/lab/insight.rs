//! The commands that look at the fabric, in the lab and beside the stock tools.

use std::collections::BTreeSet;

use fabricast::Fault;
use fabricast::report::IdReport;
use fabricast::report::{Actor, NodeType, QpType};
use fabricast_integration::lab::{Host, Lab, Process, wait_until};
use fabricast_integration::on_both_back_ends;
use serde_json::Value;

const GROUP: &str = "239.1.1.1";

fn shows(process: &Process<'_>, words: &str) {
    process.wait_for(words, |output| output.contains(words).then_some(()));
}

fn own_ids(nodes: &Process<'_>) -> Vec<IdReport> {
    nodes.wait_for("its ids", |output| serde_json::from_str(output.lines().last()?).ok())
}

/// What all three lists know of an id, in the words of `rdma`.
fn essence(id: &IdReport) -> String {
    let IdReport { state, port_space, pid, source, .. } = id;
    let connection = id
        .destination
        .map(|to| format!("{to} {} {}", id.qp_type.unwrap_or_default(), id.qp_number.unwrap_or(0)));
    let (device, port) = (id.device.as_deref().unwrap_or("-"), id.port.unwrap_or(0));
    format!("{device}/{port} {state} {port_space} {} {source:?} {connection:?}", pid.unwrap_or(0))
}

/// It gives the id of a thread, for which we give that of the process.
fn kernels_ids(nodes: &Process<'_>) -> Vec<String> {
    let (host, process) = (nodes.host(), nodes.pid().to_string());
    let threads = host.run(&format!("ls /proc/{process}/task"));
    let all: Vec<Value> =
        serde_json::from_str(&host.run("rdma --json resource show cm_id")).unwrap();
    let describe = |id: &Value| {
        let [device, port, state, space, pid, source, to, kind, number] =
            ["ifname", "port", "state", "ps", "pid", "src-addr", "dst-addr", "qp-type", "lqpn"]
                .map(|key| id[key].to_string().replace('"', ""));
        let connection =
            (!["null", "0.0.0.0:0"].contains(&&*to)).then(|| format!("{to} {kind} {number}"));
        let pid = if threads.split_whitespace().any(|it| it == pid) { &process } else { &pid };
        format!("{device}/{port} {state} {space} {pid} Some({source}) {connection:?}")
    };
    all.iter().map(describe).collect()
}

/// Waits until the brokers are as wanted and the three lists agree.
fn agreed_ids(nodes: &Process<'_>, is_wanted: impl Fn(&[IdReport]) -> bool) -> Vec<IdReport> {
    let (host, mut last) = (nodes.host(), Default::default());
    let agreed = wait_until(|| {
        let own = Some(own_ids(nodes)).filter(|ids| is_wanted(ids))?;
        let listed: Vec<IdReport> =
            serde_json::from_str(&host.spawn("fabricast ids --json").succeed()).unwrap();
        let mut lists = [
            own.iter().map(essence).collect(),
            listed.iter().map(essence).collect(),
            kernels_ids(nodes),
        ];
        lists.iter_mut().for_each(|list| list.sort());
        last = lists;
        for id in own.iter().chain(&listed) {
            assert_eq!(
                (id.interface.as_deref(), id.node_type),
                (Some("bond0"), Some(NodeType::Ca))
            );
        }
        assert!(listed.iter().all(|id| id.program.as_deref() == Some("nodes")));
        (last[0] == last[1] && last[1] == last[2]).then_some(own)
    });
    agreed.unwrap_or_else(|| {
        panic!(
            "the lists differ: {:#?}",
            last.map(|it| (it.len(), it.into_iter().take(4).collect::<Vec<_>>()))
        )
    })
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn three_lists_of_over_200_ids_agree_before_and_after_a_recovery() {
    const NODES: usize = 14;
    let lab = Lab::shared();
    let host = &lab.hosts[0];
    let nodes = host.spawn_as_root(&format!("FABRICAST_FABRIC=rdma nodes {NODES}"));
    let is_meshed = |ids: &[IdReport]| {
        ids.len() == NODES * (NODES + 2)
            && ids.iter().filter(|id| id.peer.is_some()).count() == NODES * (NODES - 1)
    };
    let before = agreed_ids(&nodes, is_meshed);
    let queue_pairs: Vec<Value> =
        serde_json::from_str(&host.run("rdma --json resource show qp")).unwrap();
    let datagram_queues =
        queue_pairs.iter().filter(|it| it["type"] == "UD").map(|it| it["lqpn"].as_u64());
    let ours = before
        .iter()
        .filter(|id| id.owner == Some(Actor::Multicast) && id.qp_type == Some(QpType::Ud));
    assert_eq!(
        ours.map(|id| id.qp_number.map(u64::from)).collect::<BTreeSet<_>>(),
        datagram_queues.collect()
    );

    host.fail_over();
    agreed_ids(&nodes, |ids| {
        is_meshed(ids) && ids.iter().all(|id| id.recoveries > 0 && id.last_error.is_some())
    });
    let asked = wait_until(|| {
        Some(lab.hosts[1].spawn("fabricast ids --node node3 --json")).filter(|it| it.wait() == 0)
    })
    .unwrap();
    let asked: Vec<IdReport> = serde_json::from_str(&asked.output()).unwrap();
    let own = own_ids(&nodes);
    let is_observers = |id: &&IdReport| {
        id.owner == Some(Actor::Peer) && !id.peer.as_ref().is_some_and(|it| it.starts_with("node"))
    };
    let lasting: Vec<_> = asked.iter().filter(|id| !is_observers(id)).collect();
    assert!(lasting.len() == NODES + 2 && lasting.iter().all(|id| own.contains(id)), "{asked:#?}");
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn word_of_a_lost_port_or_group_starts_a_recovery() {
    let lab = Lab::shared();
    let nodes = lab.hosts[0].spawn("nodes 2");
    // A group that has just been joined takes no notice, so the word is repeated.
    let repeat_until_mended = |signal, owner, fault| {
        let is_mended = |id: &IdReport| {
            (id.owner, id.last_error) == (Some(owner), Some(fault)) && id.recoveries > 0
        };
        let mended = wait_until(|| {
            nodes.signal(signal);
            std::thread::sleep(std::time::Duration::from_secs(1));
            own_ids(&nodes).into_iter().find(is_mended)
        });
        assert!(mended.is_some(), "the trap was not acted on");
    };
    wait_until(|| own_ids(&nodes).iter().find(|id| id.peer.is_some()).map(drop)).unwrap();
    repeat_until_mended("USR2", Actor::Multicast, Fault::MulticastError([239, 192, 76, 0].into()));
    repeat_until_mended("USR1", Actor::Peer, Fault::PortGone);
    assert!(own_ids(&nodes).iter().all(|id| id.owner != Some(Actor::Device) || id.recoveries == 0));
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn mckey_and_rping_work_with_the_stock_tools_in_both_roles() {
    let lab = Lab::shared();
    let (first, second) = (&lab.hosts[0], &lab.hosts[1]);
    let (ours, stock) = ("fabricast ", "stdbuf -oL ");
    for (waiting, starting) in [(ours, stock), (stock, ours), (ours, ours)] {
        let receiver =
            first.spawn(&format!("{waiting}mckey -m {GROUP} -b {} -C 50 -S 1000", first.address));
        shows(&receiver, if waiting == ours { "joined" } else { "receiving data transfers" });
        second
            .spawn(&format!("{starting}mckey -m {GROUP} -b {} -C 50 -S 1000 -s", second.address))
            .succeed();
        let words = if waiting == ours { "received 50, lost 0" } else { "return status 0" };
        assert!(receiver.succeed().contains(words));

        for size in [64, 60_000] {
            let options = format!("-a {} -p 7000 -C 5 -S {size} -v -V", first.address);
            let server = first.spawn(&format!("{waiting}rping -s {options}"));
            wait_until(|| first.run("rdma resource show cm_id").contains("LISTEN").then_some(()))
                .unwrap();
            let client = second.spawn(&format!("{starting}rping -c {options}"));
            for output in [client.succeed(), server.succeed()] {
                assert!(output.contains("ping data: rdma-ping-4: EFGH"), "{output}");
                assert_eq!(output.contains("private data is whole"), waiting == starting);
            }
        }
    }
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn mckey_receives_through_a_failover_and_a_removal_which_watch_shows_too() {
    let lab = Lab::shared();
    let host = &lab.hosts[1];
    let (alone, joined) =
        (host.spawn("fabricast watch"), host.spawn("fabricast watch --join --kind cm --json"));
    wait_until(|| alone.errors().contains("no subnet administrator").then_some(())).unwrap();
    shows(&joined, r#""event":"MULTICAST_JOIN""#);
    let receiver = host.spawn(&format!("fabricast mckey -m {GROUP} -C 0"));
    shows(&receiver, "joined");
    let _sender =
        lab.hosts[0].spawn(&format!("fabricast mckey -m {GROUP} -C 0 -s --rate 100 --delay 0s"));
    let receives_after = |words: &str| {
        receiver.wait_for(words, |output| {
            let counts = output
                .split_once(words)?
                .1
                .lines()
                .filter_map(|it| it.strip_prefix("so far: received ")?.split(',').next());
            (counts.collect::<BTreeSet<_>>().len() > 1).then_some(())
        })
    };
    receives_after("joined");
    host.fail_over();
    receives_after("\nrejoined");
    shows(&receiver, "event: GID_CHANGE");
    host.remove_device();
    shows(&alone, "device rxe0 REMOVED");
    host.mend();
    receives_after("after DEVICE_REMOVAL");
    receiver.signal("INT");
    assert!(receiver.wait() == 3 && !receiver.output().lines().last().unwrap().contains("lost 0"));

    shows(&joined, r#""event":"DEVICE_REMOVAL""#);
    shows(&alone, "device rxe0 ADDED");
    shows(&alone, "GID_CHANGE on rxe0 port 1");
    host.remove_address();
    shows(&alone, "address 192.0.2.2/24 removed");
    shows(&alone, "route to 192.0.2.0/24 removed");
    host.take_link_down();
    shows(&alone, "interface bond0 is down");
}

/// Gives each finding that is not "ok", as `verdict check: detail`.
fn diagnose(host: &Host, command: &str) -> String {
    let doctor = host.spawn(&format!("{command} --json"));
    let (status, findings): (_, Vec<Value>) =
        (doctor.wait(), serde_json::from_str(&doctor.output()).unwrap());
    assert_eq!(status == 1, findings.iter().any(|it| it["verdict"] == "failed"));
    let troubles = findings
        .iter()
        .filter(|it| it["verdict"] != "ok")
        .inspect(|it| assert!(it["fix"].is_string()));
    troubles
        .map(|it| format!("{} {}: {}\n", it["verdict"], it["check"], it["detail"]).replace('"', ""))
        .collect()
}

#[track_caller]
fn names(diagnosis: String, wanted: &[&str]) {
    let failures = diagnosis.lines().filter(|it| it.starts_with("failed")).count();
    let is_complete = failures == wanted.iter().filter(|it| it.starts_with("failed")).count();
    assert!(is_complete && wanted.iter().all(|it| diagnosis.contains(it)), "{diagnosis}");
}

on_both_back_ends!(
    fn the_doctor_names_each_trouble(lab: &mut Lab) {
        let (host, other) = (&lab.hosts[0], &lab.hosts[1]);
        let with_peer = &format!("fabricast doctor --peer {}", other.address);
        let start_peer = || {
            let peer = other.spawn("nodes 1");
            own_ids(&peer);
            peer
        };
        names(diagnose(host, with_peer), &["failed link: cannot connect"]);
        let peer = start_peer();
        names(diagnose(host, with_peer), &[]);
        other.block_multicast();
        names(
            diagnose(host, with_peer),
            &["failed multicast-there: multicast is blocked to node0"],
        );
        other.mend();
        host.block_multicast();
        names(
            diagnose(host, with_peer),
            &["failed multicast-back: multicast is blocked from node0"],
        );
        host.mend();
        drop(peer);
        other.lower_mtu();
        let _peer = start_peer();
        names(
            diagnose(host, with_peer),
            &["failed mtu: MTU mismatch", "failed multicast-there: MTU mismatch"],
        );

        if lab.is_rdma() {
            names(
                diagnose(host, "fabricast doctor"),
                &["warning lockable-memory: memlock is 8.0 MiB"],
            );
            names(
                diagnose(host, "prlimit --memlock=65536 fabricast doctor"),
                &["failed lockable-memory: memlock is 64.0 KiB"],
            );
            lab.hosts[2].remove_device();
        }
        names(
            diagnose(&lab.hosts[2], "fabricast doctor --fabric rdma"),
            &["failed device: no RDMA device"],
        );
        host.take_link_down();
        names(
            diagnose(host, "fabricast doctor"),
            &[if lab.is_rdma() {
                "failed port: rxe0 port 1 is down"
            } else {
                "failed port: eth0 is down"
            }],
        );
    }

    fn topics_shows_each_subscribers_route(lab: &mut Lab) {
        let _subscribers = [1, 2].map(|host| lab.hosts[host].spawn("traffic subscribe"));
        let _publisher = lab.hosts[0].spawn("traffic publish --subscribers 2 --rate 100");
        let is_shown = |table: String| {
            let rows: Vec<Vec<_>> =
                table.lines().skip(1).map(|it| it.split_whitespace().collect()).collect();
            let is_served = |row: &Vec<&str>| {
                row[..2] == ["numbers", "host1"]
                    && !["0", "-"].contains(&row[2])
                    && row[5] == "multicast"
            };
            (rows.len() == 2 && rows.iter().all(is_served)).then_some(())
        };
        wait_until(|| is_shown(lab.hosts[1].spawn("fabricast topics").succeed()))
            .expect("they were not shown");
    }
);
