//! Figures for the manual. It prints them, and asserts only that nothing was lost.
//!
//! `./x test --release --test speed -- --nocapture --test-threads 1`

use std::time::{Duration, Instant};

use fabricast_integration::flow::Flow;
use fabricast_integration::lab::{Kind, Lab, wait_until};

const SPELL: Duration = Duration::from_secs(3);

fn messages_per_second(lab: &Lab, variables: &str) -> u64 {
    let flow = Flow::start(lab, variables, "--size 64");
    std::thread::sleep(SPELL);
    let (published, tallies) = flow.finish();
    assert_eq!(tallies[0].received, published);
    tallies[0].per_second
}

#[test]
#[ignore = "needs the lab: ./x test"]
fn small_messages_beside_raw_verbs() {
    let lab = Lab::start(Kind::SoftRoce, 2);
    let raw = "ib_send_bw -x 1 -F -s 64 -n 20000";
    let _server = lab.hosts[1].spawn(raw);
    wait_until(|| lab.hosts[1].run("ss -ltn").find(":18515")).unwrap();
    let report = lab.hosts[0].spawn(&format!("{raw} {}", lab.hosts[1].address)).succeed();
    let row = report.lines().find(|line| line.trim_start().starts_with("64 ")).unwrap();
    let raw = row.split_whitespace().last().unwrap().parse::<f64>().unwrap() * 1e6;
    println!("ib_send_bw: {raw:.0} a second");
    for route in ["link", "multicast"] {
        let ours = messages_per_second(&lab, &format!("FABRICAST_ROUTE={route}"));
        println!("by {route}: {ours} a second, {:.0} times that", ours as f64 / raw);
    }
}

#[test]
#[ignore = "needs network namespaces: ./x test"]
fn an_idle_broker_with_two_peers() {
    let lab = Lab::start(Kind::Namespaces, 3);
    let programs: Vec<_> = lab.hosts.iter().map(|host| host.spawn("fabricast sub idle")).collect();
    wait_until(|| (programs[0].errors().matches("joined").count() == 2).then_some(())).unwrap();
    let nanoseconds = || -> f64 {
        let threads = format!("cat /proc/{}/task/*/schedstat", programs[0].pid());
        let times = lab.hosts[0].run(&threads);
        times.lines().map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    let (before, start) = (nanoseconds(), Instant::now());
    std::thread::sleep(SPELL);
    let share = (nanoseconds() - before) / start.elapsed().as_nanos() as f64;
    println!("idle: {:.3}% of a core", share * 100.0);
    assert!(!programs[0].errors().contains("evicted"));
}
