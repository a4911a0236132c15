//! The command and the examples between hosts, on real verbs and on sockets.

use fabricast_integration::lab::{Kind, Lab, wait_until};
use fabricast_integration::on_both_back_ends;

const LINES: usize = 50_000;
const LINE: usize = 1000;

/// Sends numbered lines from the first host to the others, and gives the bytes that the first
/// host's interface sent for each byte of payload.
fn lines_arrive_whole(lab: &Lab, options: &str) -> f64 {
    let mut random = fastrand::Rng::with_seed(1);
    let mut input = Vec::new();
    for number in 0..LINES {
        input.extend(format!("{number:08}").bytes());
        input.extend(std::iter::repeat_with(|| random.alphanumeric() as u8).take(LINE - 8));
        input.push(b'\n');
    }
    lab.write("input", &input);
    let [publisher, subscribers @ ..] = &lab.hosts[..] else { unreachable!() };
    let before = publisher.bytes_sent();

    let subscribe = format!("fabricast sub lines --count {LINES} {options}");
    let subscribers: Vec<_> = subscribers.iter().map(|host| host.spawn(&subscribe)).collect();
    let publishing = publisher.spawn("fabricast pub lines --wait-for 2 <input");

    for subscriber in subscribers {
        assert_eq!(subscriber.wait_while_printing(), 0);
        assert!(subscriber.output_bytes() == input, "{} got other bytes", subscriber.host().name);
    }
    publishing.succeed();
    let cost = (publisher.bytes_sent() - before) as f64 / (LINES * LINE) as f64;
    println!("the publisher sent {cost:.3} times the payload");
    cost
}

on_both_back_ends!(
    fn the_switch_does_the_copying(lab: &mut Lab) {
        assert!(lines_arrive_whole(lab, "") < 1.3);
    }

    fn the_switch_does_the_copying_at_an_mtu_of_1500(lab: &mut Lab) {
        lab.set_mtu(1500);
        assert!(lines_arrive_whole(lab, "") < 1.3);
    }

    fn what_multicast_loses_is_repaired(lab: &mut Lab) {
        lab.hosts[1].lose_multicast(5);
        assert!(lines_arrive_whole(lab, "") < 1.3);
        assert!(lab.hosts[1].packets_counted() > 0);
    }

    fn with_multicast_blocked_each_subscriber_gets_its_own_copy(lab: &mut Lab) {
        lab.hosts.iter().for_each(|host| host.block_multicast());
        assert!(lines_arrive_whole(lab, &format!("--peer {}", lab.hosts[0].address)) > 2.0);
    }

    fn the_typed_examples_run(lab: &mut Lab) {
        let subscribers = [1, 2].map(|host| lab.hosts[host].spawn("subscriber"));
        lab.hosts[0].spawn("publisher 2").succeed();
        for subscriber in subscribers {
            assert!(
                subscriber
                    .succeed()
                    .ends_with("received 100000 quotes, missed 0, volume 4999950000\n")
            );
        }
        assert!(
            lab.hosts[0].spawn("actors").succeed().contains("turnover of 1000 trades: 1001000")
        );
        assert!(lab.hosts[0].spawn("requests").succeed().contains("40 cost 60, says worker"));
    }

    fn messages_far_larger_than_the_pool_arrive_whole(lab: &mut Lab) {
        let input = [0, 1, 4000, 16 << 20, 0, 70_000].map(|len| "x".repeat(len) + "\n").concat();
        lab.write("input", input.as_bytes());
        let subscribers = [1, 2].map(|host| lab.hosts[host].spawn("fabricast sub big --count 6"));
        lab.hosts[0]
            .spawn("FABRICAST_POOL_SIZE=1MiB fabricast pub big --wait-for 2 <input")
            .succeed();
        assert!(subscribers.iter().all(|subscriber| subscriber.succeed() == input));
    }

    fn long_messages_reach_one_subscriber_in_order_among_short_ones(lab: &mut Lab) {
        let mut random = fastrand::Rng::with_seed(1);
        let mut line =
            |len| (0..len).map(|_| random.alphanumeric()).chain(['\n']).collect::<String>();
        let input =
            [1, 300_000, 2, 1 << 20, 1 << 20, 3, 5_000_001, 100_000].map(&mut line).concat();
        lab.write("input", input.as_bytes());
        // The second leaves no lockable memory to expose them from.
        for (limit, is_read) in [("", true), ("FABRICAST_POOL_SIZE=7936KiB", false)] {
            let subscriber = lab.hosts[1].spawn("fabricast sub long --count 8");
            let command = format!("RUST_LOG=debug {limit} fabricast pub long --wait-for 1 <input");
            let publisher = lab.hosts[0].spawn(&command);
            publisher.succeed();
            assert!(subscriber.succeed() == input);
            assert_eq!(publisher.errors().contains("sent in packets"), lab.is_rdma() && !is_read);
        }
    }

    fn a_port_in_use_is_an_error(lab: &mut Lab) {
        let (host, port) = (&lab.hosts[0], 7000);
        let command = format!("fabricast --bind {}:{port} sub taken", host.address);
        let first = host.spawn(&command);
        lab.hosts[1].spawn("fabricast pub taken --wait-for 1").succeed();
        let second = host.spawn(&command);
        assert_eq!(second.wait(), 1);
        assert!(second.errors().contains(&format!("{}:{port} is in use", host.address)));
        drop(first);
    }
);

#[test]
#[ignore = "needs the lab: ./x test"]
fn a_benchmark_between_hosts_ends_when_its_server_leaves() {
    let lab = Lab::start(Kind::Namespaces, 2);
    let server = lab.hosts[1].spawn("fabricast bench serve");
    let client = lab.hosts[0].spawn("fabricast bench latency --rate 1000 --duration 1h");
    let is_running = || client.errors().contains("1 of 1: ");
    wait_until(|| is_running().then(|| lab.hosts[1].bytes_sent()).filter(|&sent| sent > 100_000))
        .expect("the benchmark never ran");
    server.signal("TERM");
    assert_eq!((server.wait(), client.wait()), (0, 1));
    assert!(client.errors().contains("the other end has left"), "{}", client.errors());
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn verbs_names_the_limit_on_locked_memory_or_fits_it() {
    let lab = Lab::shared();
    for command in
        ["prlimit --memlock=65536 fabricast sub a", "FABRICAST_POOL_SIZE=64MiB fabricast sub a"]
    {
        let refused = lab.hosts[0].spawn(command);
        assert_eq!(refused.wait(), 1);
        assert!(
            refused.errors().contains("RLIMIT_MEMLOCK is")
                && refused.errors().contains("ulimit -l")
        );
    }
    lab.hosts[0].spawn("prlimit --memlock=2097152 actors").succeed();
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn verbs_is_chosen_for_the_address_of_a_device_and_for_no_other() {
    let lab = Lab::shared();
    for (bind, fabric) in [(&*lab.hosts[0].address, "on rdma"), ("127.0.0.1", "on socket")] {
        let command = format!("FABRICAST_FABRIC=auto FABRICAST_BIND={bind} subscriber 0");
        assert!(lab.hosts[0].spawn(&command).succeed().contains(fabric));
    }
}
