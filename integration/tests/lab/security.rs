//! Cluster keys, on real back ends.

use fabricast::Keys;
use fabricast_integration::flow::{Flow, last_number};
use fabricast_integration::lab::{Lab, Process, wait_until};
use fabricast_integration::on_both_back_ends;

const KEYED: &str = "FABRICAST_KEY_FILE=key FABRICAST_PEER_TIMEOUT=60s";

fn write_key(lab: &Lab, file: &str) -> String {
    let key = Keys::generate().unwrap().reveal();
    lab.write(file, key.as_bytes());
    key
}

#[track_caller]
fn complains(process: &Process<'_>, words: &str) {
    wait_until(|| process.errors().find(words)).unwrap_or_else(|| panic!("it never said: {words}"));
}

#[track_caller]
fn lose_nothing(flow: &Flow<'_>) {
    flow.wait_for_progress();
    let (published, tallies) = flow.finish();
    assert!(
        tallies.iter().all(|it| (it.received, it.missed) == (published, 0)),
        "{published}: {tallies:?}"
    );
}

fn holds(capture: &[u8], words: &str) -> bool {
    capture.windows(words.len()).any(|it| it == words.as_bytes())
}

on_both_back_ends!(
    fn a_wrong_key_or_none_gets_nothing_in_or_out_and_is_told(lab: &mut Lab) {
        let _keys = ["key", "wrong"].map(|file| write_key(lab, file));
        let [member, other, stranger] = [0, 1, 2].map(|host| &lab.hosts[host]);
        let unprotected = stranger.spawn("env -u FABRICAST_TRUSTED_NETWORK fabricast sub t");
        assert!(
            unprotected.wait() == 1
                && ["--key-file", "--trusted-network"]
                    .iter()
                    .all(|it| unprotected.errors().contains(it))
        );

        let reader = member.spawn("fabricast sub t --key-file key --count 1");
        wait_until(|| other.spawn("fabricast topics --key-file key").succeed().find("unmatched"))
            .unwrap();
        let mut listeners = Vec::new();
        for (key, refusal) in
            [("--key-file wrong", "refused this node's key"), ("", "only one of the two has a key")]
        {
            let dialling = format!("{key} --peer {}", member.address);
            for (options, words) in [(key, "another key"), (&dialling, refusal)] {
                let publisher = stranger.spawn(&format!(
                    "fabricast pub t {options} < <(echo forged; until [ -e told ]; do sleep 0.1; \
                     done)"
                ));
                complains(&publisher, words);
                other.run("touch told");
                assert_eq!(publisher.wait(), 1);
                other.run("rm told");
            }
            assert_eq!(
                stranger.spawn(&format!("fabricast topics {dialling}")).succeed().lines().count(),
                1
            );
            let listener = stranger.spawn(&format!("fabricast tap '>' {dialling}"));
            complains(&listener, refusal);
            listeners.push(listener);
        }
        other
            .spawn(
                "FABRICAST_ROUTE=multicast fabricast pub t --key-file key --wait-for 1 <<<secret",
            )
            .succeed();
        assert_eq!(reader.succeed(), "secret\n");
        assert!(
            listeners.iter().all(|it| it.output().is_empty()) && !reader.errors().contains("host3")
        );
    }

    fn a_capture_holds_no_topic_or_payload(lab: &mut Lab) {
        write_key(lab, "key");
        let input = "a telling line\n".repeat(2000)
            + &"a telling part of a long one ".repeat(20_000)
            + "\n";
        lab.write("input", input.as_bytes());
        for (variables, route) in [("", "link"), (KEYED, "link"), (KEYED, "multicast")] {
            let capture = lab.capture(|| {
                let reader = lab.hosts[1]
                    .spawn(&format!("{variables} fabricast sub 'telling.*' --count 2001"));
                lab.hosts[1].lose_multicast(5);
                lab.hosts[0]
                    .spawn(&format!(
                        "{variables} FABRICAST_ROUTE={route} fabricast pub telling.topic \
                         --wait-for 1 <input"
                    ))
                    .succeed();
                assert!(reader.succeed() == input);
            });
            let shown = ["telling.topic", "telling.*", "telling line", "telling part"]
                .map(|it| holds(&capture, it));
            assert!(
                shown == [variables.is_empty(); 4] && capture.len() > input.len() / 2,
                "{shown:?} in {} bytes",
                capture.len()
            );
        }
    }

    fn a_key_rotates_under_traffic_and_the_old_one_is_then_refused(lab: &mut Lab) {
        let [old, new] = ["old", "new"].map(|file| write_key(lab, file));
        let set_key = |host: usize, keys: &str| {
            lab.write("next", keys.as_bytes());
            lab.hosts[host].run(
                "cp next /run/next; chmod a+r /run/next; mv /run/next /run/$FABRICAST_NAME.key",
            );
        };
        (0..3).for_each(|host| set_key(host, &old));
        let flow = Flow::start(
            lab,
            "FABRICAST_KEY_FILE=/run/$FABRICAST_NAME.key FABRICAST_PEER_TIMEOUT=60s",
            "--size 3000 --rate 200",
        );
        set_key(1, "half a key");
        flow.programs[1].wait_for("a complaint", |output| output.find("line 1 is not a key"));
        for (step, keys) in (1..).zip([format!("{old}{new}"), format!("{new}{old}"), new]) {
            for (host, program) in flow.programs.iter().enumerate() {
                set_key(host, &keys);
                program.wait_for("the new keys", |output| {
                    (output.matches("the keys are now").count() == step).then_some(())
                });
            }
            flow.wait_for_multicast();
        }
        complains(&lab.hosts[2].spawn("fabricast tap '>' --key-file old"), "another key");
        assert!(
            flow.programs
                .iter()
                .any(|it| it.output().contains("recovered from the retirement of its key"))
        );
        lose_nothing(&flow);
    }

    fn a_flood_of_forged_and_replayed_datagrams_and_idle_connections_costs_nothing(lab: &mut Lab) {
        const LIMIT_KIB: u64 = 96 << 10;
        write_key(lab, "key");
        let variables = format!(
            "{KEYED} FABRICAST_MEMORY_LIMIT={LIMIT_KIB}KiB \
             'FABRICAST_PINNED_GROUPS=numbers=239.1.1.1'"
        );
        let flow = Flow::start(lab, &variables, "--size 500 --rate 200");
        flow.wait_for_multicast();
        let (count, hostile) = (if lab.is_rdma() { 10_000 } else { 1_000_000 }, &lab.hosts[2]);
        let flood = hostile.spawn(&format!("hostile flood 239.1.1.1 {count}"));
        let hold = |host: usize| {
            hostile.spawn(&format!(
                "prlimit --nofile=2000 hostile idle {}:7643 1000",
                lab.hosts[host].address
            ))
        };
        let idle: Vec<_> = (0..2).filter(|_| !lab.is_rdma()).map(hold).collect();
        idle.iter().for_each(|it| {
            _ = it.wait_for("all connections", |output| output.find("holding 1000"))
        });
        // A member still gets in.
        wait_until(|| {
            hostile
                .spawn(&format!("{KEYED} fabricast topics --json"))
                .succeed()
                .find(r#""group":"239.1.1.1""#)
        })
        .unwrap();
        assert_eq!(last_number(&flood.succeed(), "sent"), Some(count));
        for program in &flow.programs {
            let peak = program
                .host()
                .run(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", program.pid()));
            assert!(peak.parse::<u64>().unwrap() < LIMIT_KIB, "{peak} KiB");
        }
        let nodes = hostile.spawn(&format!("{KEYED} fabricast nodes --json")).succeed();
        let nodes: Vec<serde_json::Value> = serde_json::from_str(&nodes).unwrap();
        assert!(
            nodes.iter().any(|it| it["stats"]["stray_datagrams"].as_u64() > Some(count / 100)),
            "{nodes:?}"
        );
        lose_nothing(&flow);
    }

    fn a_link_on_which_a_packet_is_changed_doubled_or_dropped_ends(lab: &mut Lab) {
        write_key(lab, "key");
        let [victim, caller, hostile] = [0, 1, 2].map(|host| &lab.hosts[host]);
        [victim, caller].iter().for_each(|host| host.block_multicast());
        victim.stop_hearing(caller);
        let reader = victim.spawn(&format!("RUST_LOG=fabricast=debug {KEYED} fabricast sub t"));
        let relay = hostile.spawn(&format!("hostile relay {}:7643", victim.address));
        relay.wait_for("its start", |output| output.find("relaying"));
        for forgeries in 1..=3 {
            let _publisher = caller.spawn(&format!(
                "{KEYED} fabricast pub t --peer {} --wait-for 1 <<<text",
                hostile.address
            ));
            wait_until(|| {
                reader.errors().matches("a packet is not authentic").nth(forgeries - 1).map(drop)
            })
            .unwrap();
        }
        assert_eq!(reader.output(), "");
    }
);
