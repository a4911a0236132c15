//! One system doing one work, once.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fabricast_integration::flow::last_number;
use fabricast_integration::lab::{Host, Kind, Lab, Process, wait_until};
use fabricast_workload::{Outcome, Plan, Role, Seat, WARM_UP};

use crate::stock;
use crate::turns::{PATIENT, Share, rotate};
use crate::works::{Load, Network, Timing, Traffic};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    /// Messages a second at the slowest sink.
    Rate,
    /// What the least served source got of an equal share.
    Fairness,
    P50,
    P99,
    P99_9,
    /// That the source's interface sent, for each message.
    Bytes,
    Instructions,
    /// Of one core.
    Percent,
    /// To create and match topics.
    Seconds,
    /// Of a process at its peak, or for each topic.
    Memory,
    /// That two idle nodes send in a second.
    Chatter,
}

pub type Reading = BTreeMap<Metric, f64>;

/// Keeps the last labs, since the next run usually needs the same.
pub struct Runner {
    pub duration: Duration,
    pub labs: Vec<(Kind, Lab)>,
}

impl Runner {
    pub fn run(&mut self, load: &Load, system: &str) -> Result<Reading> {
        match load {
            Load::Traffic(traffic) => self.run_by_turns(traffic, &[system]).swap_remove(0),
            Load::Idle => run_idle(self.duration),
            Load::Topics(count) => run_topics(*count, self.duration),
            Load::Instructions(job) => {
                let program = std::env::current_exe()?.with_file_name("cost");
                Ok([(Metric::Instructions, job.instructions_per_message(&program)?)].into())
            }
        }
    }

    /// Each system has a lab of its own, and as much running time as it would have alone.
    pub fn run_by_turns(&mut self, traffic: &Traffic, systems: &[&str]) -> Vec<Result<Reading>> {
        self.prepare_labs(traffic, systems);
        let shares: Vec<_> =
            self.labs.iter().map(|(_, lab)| Share::new(lab, systems.len())).collect();
        let duration = self.duration;
        std::thread::scope(|scope| {
            let runs = systems.iter().zip(&shares).map(|(system, share)| {
                let is_stock = system.starts_with("ib_") || system.starts_with("ucx");
                let run = if is_stock { stock::run } else { run_seats };
                scope.spawn(move || run(share, &traffic.of(system), system, duration))
            });
            let runs: Vec<_> = runs.collect();
            let rotate = AssertUnwindSafe(|| rotate(&shares, |index| runs[index].is_finished()));
            if runs.len() > 1 && catch_unwind(rotate).is_err() {
                // The scope would wait for ever for those that are stopped.
                std::process::exit(1);
            }
            runs.into_iter().map(|run| run.join().unwrap()).collect()
        })
    }

    fn prepare_labs(&mut self, traffic: &Traffic, systems: &[&str]) {
        // The switch floods multicast to every host, so a spare one would cost time.
        let hosts = traffic.hosts();
        self.labs.retain(|(kind, lab)| *kind == traffic.kind && lab.hosts.len() == hosts);
        self.labs.resize_with(systems.len(), || (traffic.kind, Lab::start(traffic.kind, hosts)));
        // One lab may be faster than another, so no system keeps its own.
        self.labs.rotate_left(1);
        for ((_, lab), system) in self.labs.iter_mut().zip(systems) {
            set_network(lab, &traffic.of(system));
        }
    }
}

fn set_network(lab: &mut Lab, traffic: &Traffic) {
    if lab.is_rdma() {
        lab.hosts.iter().for_each(Host::unplug_standby_nic);
    } else {
        use Network::*;
        lab.set_mtu(traffic.mtu);
        let offloads = matches!(traffic.network, Clean | Lossy);
        lab.hosts.iter().for_each(|host| host.set_segmentation_offload(offloads));
        if matches!(traffic.network, Lossy | UnsegmentedAndLossy) {
            lab.hosts[traffic.senders..].iter().for_each(|host| host.lose_multicast(1));
        }
    }
}

fn run_seats(
    share: &Share<'_>,
    traffic: &Traffic,
    system: &str,
    duration: Duration,
) -> Result<Reading> {
    let (senders, receivers) = share.lab.hosts.split_at(traffic.senders);
    let (receivers, bystanders) = receivers.split_at(traffic.receivers);
    let skipper = bystanders.first().filter(|_| system.ends_with("skipper"));
    let skip = format!("{PATIENT} fabricast sub bench.Source --skip");
    let skipper = skipper.map(|host| host.spawn(&skip));
    let program = match system.split('-').next() {
        Some("fabricast") => "fabricast bench seat",
        Some("bare") => "floor",
        _ => "peer",
    };
    // Soft-RoCE moves a stream in threads of the kernel, on its host's only processor.
    let crowded = senders.len() + receivers.len() > std::thread::available_parallelism()?.get()
        || (traffic.kind == Kind::SoftRoce && traffic.role == Role::Source)
        || system.ends_with("adaptive");
    let counts_bytes = traffic.rate.is_some() && traffic.role == Role::Source;
    // A short run would magnify the bytes of meeting, and the page faults of the first long messages.
    let is_slow = traffic.kind == Kind::SoftRoce && traffic.size >= 1 << 20;
    let duration = duration * share.stretch() * if counts_bytes || is_slow { 4 } else { 1 };
    let warm_up = WARM_UP * share.stretch();
    let least_round_trips = (traffic.round_trips * duration.as_secs_f64()) as u64;
    let bytes_before = counts_bytes.then(|| senders[0].bytes_sent());
    let mut processes = Vec::new();
    for (hosts, others, role) in
        [(receivers, senders, traffic.role.opposite()), (senders, receivers, traffic.role)]
    {
        // That one process has both ends.
        let hosts = hosts.iter().filter(|_| !system.ends_with("local") || role == Role::Source);
        for (index, host) in (0..).zip(hosts) {
            let Traffic { size, rate, .. } = *traffic;
            let seat = Seat {
                system: system.trim_end_matches("-lossless").into(),
                plan: Plan {
                    role,
                    index,
                    others: others.len(),
                    size,
                    warm_up,
                    duration,
                    least_round_trips,
                    rate,
                },
                address: host.address.parse()?,
                others: others.iter().map(|it| it.address.parse()).collect::<Result<_, _>>()?,
                link_mtu: traffic.mtu as usize,
                crowded,
            };
            let seat = serde_json::to_string(&seat)?;
            let patience = if share.stretch() > 1 { PATIENT } else { "" };
            // The cores differ in speed too, so each system's ends get the same ones.
            let pinning = match traffic.timing {
                Timing::ByTurnsPinned => format!("taskset -c {}", u8::from(role == traffic.role)),
                Timing::Apart | Timing::ByTurns => String::new(),
            };
            let limit = limit(duration);
            processes.push(host.spawn(&format!("{patience} {limit} {pinning} {program} '{seat}'")));
        }
    }
    processes.iter().for_each(|process| share.add(process));
    if let Some(skipper) = &skipper {
        // Within the warm-up, as soon as it has been matched.
        skipper.host().run(&format!(
            "until grep -q 'wchar: .......' /proc/{0}/io; do sleep 0.002; done; kill -STOP {0}",
            skipper.pid()
        ));
    }
    let mut reading = Reading::new();
    for output in outputs(&processes, warm_up + duration)? {
        for line in output.lines().filter(|line| line.starts_with('{')) {
            record(&mut reading, serde_json::from_str(line)?);
        }
    }
    share.scale(&mut reading);
    if let Some((before, rate)) = bytes_before.zip(traffic.rate) {
        let messages = rate * (warm_up + duration).as_secs_f64();
        reading = [(Metric::Bytes, (senders[0].bytes_sent() - before) as f64 / messages)].into();
    }
    Ok(reading)
}

fn run_idle(duration: Duration) -> Result<Reading> {
    let lab = Lab::start(Kind::Namespaces, 3);
    let nodes: Vec<_> = lab.hosts.iter().map(|host| host.spawn("fabricast sub idle")).collect();
    wait_until(|| nodes[0].errors().matches("joined").nth(1).map(drop)).context("nobody came")?;
    let nanoseconds = || {
        let threads = format!("cut -d' ' -f1 /proc/{}/task/*/schedstat", nodes[0].pid());
        lab.hosts[0].run(&threads).lines().map(str::parse::<f64>).sum::<Result<f64, _>>()
    };
    // A new node announces itself often at first.
    std::thread::sleep(Duration::from_secs(2));
    let before = nanoseconds()?;
    std::thread::sleep(duration);
    Ok([(Metric::Percent, (nanoseconds()? - before) * 100.0 / duration.as_nanos() as f64)].into())
}

fn run_topics(count: usize, duration: Duration) -> Result<Reading> {
    let lab = Lab::start(Kind::Namespaces, 2);
    let roles = lab.hosts.iter().zip(["publish", "subscribe"]);
    let nodes: Vec<_> =
        roles.map(|(host, role)| host.spawn(&format!("topics {role} {count}"))).collect();
    let number = |node: &Process<'_>, label| {
        node.wait_for(label, |output| last_number(output, label)) as f64
    };
    let memory = nodes.iter().map(|node| number(node, "bytes-each")).fold(0.0, f64::max);
    let sent = || lab.hosts.iter().map(Host::bytes_sent).sum::<u64>();
    let before = sent();
    std::thread::sleep(duration * 2);
    let chatter = (sent() - before) as f64 / (duration * 2).as_secs_f64();
    let cost =
        [(Metric::Seconds, number(&nodes[0], "microseconds") / 1e6), (Metric::Memory, memory)];
    Ok(cost.into_iter().filter(|_| count > 1).chain([(Metric::Chatter, chatter)]).collect())
}

pub fn limit(duration: Duration) -> String {
    format!("timeout -s KILL {}", 2 * duration.as_secs() + 25)
}

pub fn outputs(processes: &[Process<'_>], expected: Duration) -> Result<Vec<String>> {
    // Each look takes a core from them. They have a time limit.
    let mut pause = expected;
    while !processes.iter().all(Process::has_exited) {
        std::thread::sleep(std::mem::replace(&mut pause, Duration::from_millis(200)));
    }
    let failed = processes.iter().filter(|it| it.wait() != 0);
    let failed: Vec<_> = failed
        .map(|it| format!("status {}: {:.999}{:.999}", it.wait(), it.output(), it.errors()))
        .collect();
    ensure!(failed.is_empty(), "{}", failed.concat());
    Ok(processes.iter().map(Process::output).collect())
}

fn record(reading: &mut Reading, outcome: Outcome) {
    match outcome {
        Outcome::Latency(times) => reading.extend([
            (Metric::P50, times.p50),
            (Metric::P99, times.p99),
            (Metric::P99_9, times.p99_9),
        ]),
        Outcome::PeakMemory(bytes) => reading.extend([(Metric::Memory, bytes as f64)]),
        Outcome::Throughput(counted) => {
            let slowest = reading.entry(Metric::Rate).or_insert(f64::MAX);
            *slowest = slowest.min(counted.per_second());
            if let counts @ [_, _, ..] = &counted.messages_by_source[..] {
                let equal_share = counts.iter().sum::<u64>() as f64 / counts.len() as f64;
                let least = counts.iter().min().copied().unwrap_or_default();
                reading.insert(Metric::Fairness, least as f64 / equal_share);
            }
        }
    }
}
