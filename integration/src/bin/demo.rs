//! A publisher and three subscribers, each a process, with a fault halfway.

use std::time::Duration;

use fabricast_integration::flow::Flow;
use fabricast_integration::lab::{Kind, Lab};

const HALF: Duration = Duration::from_millis(1500);

fn main() {
    let on_rdma = std::env::args().any(|argument| argument == "--rdma");
    if on_rdma {
        println!(
            "Booting four hosts with Soft-RoCE. Their processors are emulated, so all is slow."
        );
    }
    let lab = Lab::start(if on_rdma { Kind::SoftRoce } else { Kind::Loopback }, 4);
    let cluster = format!("FABRICAST_CLUSTER=demo-{}", std::process::id());

    println!("host1 publishes typed 64-byte messages to host2, host3 and host4.");
    let flow = Flow::start(&lab, &cluster, "");
    std::thread::sleep(HALF);
    let victim = &flow.programs[1];
    if on_rdma {
        println!("Failing host2's bond over to its other NIC:");
        lab.hosts[1].fail_over();
    } else {
        println!("Breaking host2's links:");
        victim.signal("HUP");
    }
    victim.wait_for("a recovery", |output| output.find("recovered"));
    std::thread::sleep(HALF);
    let output = victim.output();
    let events = output.lines().filter_map(|line| line.strip_prefix("event: "));
    events
        .filter(|it| it.contains("failed") || it.contains("recovered"))
        .for_each(|it| println!("  {it}"));

    let (published, tallies) = flow.finish();
    println!("host1 published {published} messages.");
    for (host, tally) in lab.hosts[1..].iter().zip(tallies) {
        let (name, lost) = (&host.name, published - tally.received);
        println!(
            "  {name} checked {} in order, lost {lost}, at {} a second",
            tally.received, tally.per_second
        );
        assert_eq!(lost, 0);
    }

    let _pong = lab.hosts[1].spawn(&format!("{cluster} traffic pong"));
    let output = lab.hosts[0].spawn(&format!("{cluster} traffic ping")).succeed();
    output
        .lines()
        .filter(|line| line.starts_with("round trip"))
        .for_each(|line| println!("A {line}."));
}
