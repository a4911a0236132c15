//! What is run, and on which systems.

use fabricast_integration::cost::Job;
use fabricast_integration::lab::Kind;
use fabricast_workload::Role;

pub const MTUS: [u32; 2] = [1500, 9000];
pub const SIZES: [(usize, &str); 3] = [(64, "64 B"), (1 << 10, "1 KiB"), (1 << 20, "1 MiB")];

/// Our two ways to run: inline with raw bytes, and the default own thread with typed messages.
pub const OURS: &[&str] = &[INLINE, TYPED];
pub const INLINE: &str = "fabricast-inline";
pub const TYPED: &str = "fabricast-typed";
/// Soft-RoCE works in threads of the kernel, which a thread that spins keeps waiting.
pub const ADAPTIVE: &str = "fabricast-inline-adaptive";
pub const ADAPTIVE_MULTICAST: &str = "fabricast-inline-multicast-adaptive";
pub const UNICAST: &str = "fabricast-inline-unicast";
pub const PERFTEST_RC: &[&str] = &["ib_send_lat", "ib_send_lat-events"];
pub const PERFTEST_UD: &[&str] = &["ib_send_lat-ud", "ib_send_lat-ud-events"];
pub const OURS_MULTICAST: &[&str] = &["fabricast-inline-multicast", "fabricast-typed-multicast"];
/// With only the first of the senders.
pub const OURS_SINGLE: &[&str] = &["fabricast-inline-single", "fabricast-typed-single"];
/// Spared the work's loss.
pub const OURS_LOSSLESS: &[&str] =
    &["fabricast-inline-multicast-lossless", "fabricast-typed-multicast-lossless"];
pub const OURS_KEYED: &[&str] = &["fabricast-inline-keyed", "fabricast-typed-keyed"];
pub const OURS_LOCAL: &[&str] = &["fabricast-inline-local", "fabricast-typed-local"];
pub const OURS_REQUESTS: &[&str] = &["fabricast-inline-requests", "fabricast-requests"];
pub const OURS_BESIDE_LONG: &[&str] = &["fabricast-inline-long", "fabricast-typed-long"];
pub const BESIDE_A_SKIPPER: [&str; 2] =
    ["one beside a stopped skipper", "two beside a stopped skipper"];
pub const SCRAPED: &str = "one to one, 64 B, with metrics scraped";
pub const BY_TURNS: &str = "round trip by turns";
pub const BESIDE_UCX: &str = "verbs: round trip beside UCX";
pub const AERON: &[&str] = &["aeron-unicast", "aeron-multicast"];
pub const OTHER_PEERS: &[&str] = &["zenoh", "zeromq", "nats"];
pub const FLOORS: &[&str] = &["bare-tcp", "bare-udp", "bare-multicast"];

#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    Clean,
    /// 1% of multicast is dropped as it reaches a sink or an echo.
    Lossy,
    /// Each packet crosses the switch by itself.
    Unsegmented,
    UnsegmentedAndLossy,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    /// One system's run after another's.
    Apart,
    /// For systems that differ by little.
    ByTurns,
    /// For those with one busy thread at each end.
    ByTurnsPinned,
}

/// Traffic between the hosts of a lab.
#[derive(Clone)]
pub struct Traffic {
    pub kind: Kind,
    pub mtu: u32,
    pub network: Network,
    /// A source or a ping.
    pub role: Role,
    pub senders: usize,
    pub receivers: usize,
    pub size: usize,
    pub rate: Option<f64>,
    /// Whether there is one more host, where a system that ends in `skipper` has a stopped one.
    pub has_bystander: bool,
    pub timing: Timing,
    /// perftest and UCX count round trips, not time. All systems beside them make at least this
    /// many for each second of the run, so that on a slow day they still end together.
    pub round_trips: f64,
}

impl Traffic {
    /// Some systems are baselines, which are spared a part of their work.
    pub fn of(&self, system: &str) -> Self {
        match system.rsplit('-').next() {
            Some("single") => Self { senders: 1, ..self.clone() },
            Some("lossless") => Self { network: Network::Clean, ..self.clone() },
            _ => self.clone(),
        }
    }

    pub fn hosts(&self) -> usize {
        self.senders + self.receivers + usize::from(self.has_bystander)
    }
}

pub enum Load {
    Traffic(Traffic),
    Instructions(Job),
    /// Three nodes with nothing to send.
    Idle,
    /// So many, between two nodes.
    Topics(usize),
}

pub struct Work {
    pub name: String,
    pub load: Load,
    pub systems: Vec<&'static str>,
}

fn work(name: impl Into<String>, traffic: Traffic, systems: &[&[&'static str]]) -> Work {
    Work { name: name.into(), load: Load::Traffic(traffic), systems: systems.concat() }
}

fn by_turns(name: impl Into<String>, traffic: Traffic, systems: &[&[&'static str]]) -> Work {
    work(name, Traffic { timing: Timing::ByTurns, ..traffic }, systems)
}

fn pinned(name: impl Into<String>, traffic: Traffic, systems: &[&[&'static str]]) -> Work {
    work(name, Traffic { timing: Timing::ByTurnsPinned, ..traffic }, systems)
}

fn one_to_one(kind: Kind, mtu: u32, size: usize) -> Traffic {
    let (network, role) = (Network::Clean, Role::Source);
    Traffic {
        kind,
        mtu,
        network,
        role,
        senders: 1,
        receivers: 1,
        size,
        rate: None,
        has_bystander: false,
        timing: Timing::Apart,
        round_trips: 0.0,
    }
}

fn on_sockets(mtu: u32) -> Vec<Work> {
    let of = |size| one_to_one(Kind::Namespaces, mtu, size);
    let (ping, network) = (Traffic { role: Role::Ping, ..of(64) }, Network::Lossy);
    let mut works = Vec::new();
    for (size, label) in SIZES {
        let systems = [OURS, &AERON[..1], OTHER_PEERS, &FLOORS[..1]];
        works.push(by_turns(format!("one to one, {label}"), of(size), &systems));
    }
    for (size, label) in &SIZES[..2] {
        let traffic = Traffic { receivers: 4, ..of(*size) };
        works.push(work(format!("one to four, {label}"), traffic, &[OURS, AERON, OTHER_PEERS]));
    }
    works.extend([
        by_turns("eight to one, 1 KiB", Traffic { senders: 8, ..of(1024) }, &[OURS, OURS_SINGLE]),
        work("round trip", ping.clone(), &[OURS, &[UNICAST], &AERON[..1], OTHER_PEERS]),
        pinned(BY_TURNS, ping.clone(), &[&[INLINE, UNICAST], &OURS_MULTICAST[..1], AERON, FLOORS]),
        by_turns(
            "multicast, 1 KiB, 1% loss",
            Traffic { network, ..of(1024) },
            &[OURS_MULTICAST, OURS_LOSSLESS, &AERON[1..], &["bare-trains"]],
        ),
        work(
            "50,000 round trips a second, 1% loss",
            Traffic { network, rate: Some(50_000.0), ..ping },
            &[
                OURS_MULTICAST,
                &OURS_LOSSLESS[..1],
                &["aeron-multicast", "aeron-multicast-stock", "bare-multicast-lossless"],
            ],
        ),
    ]);
    works.iter_mut().for_each(|work| work.name += &format!(", MTU {mtu}"));
    works
}

fn messaging() -> Vec<Work> {
    let of = |size| one_to_one(Kind::Namespaces, 1500, size);
    let ping = Traffic { role: Role::Ping, ..of(64) };
    let mut works = vec![
        work("requests", ping.clone(), &[OURS, OURS_REQUESTS, &["nats-requests"]]),
        pinned("beside a stalled topic", of(1024), &[&[INLINE, "fabricast-inline-stalled"]]),
        work("with a key, 1 KiB", of(1 << 10), &[OURS, OURS_KEYED]),
        work("with a key, 1 MiB", of(1 << 20), &[OURS, OURS_KEYED]),
        pinned("with a key, round trip", ping.clone(), &[&[INLINE], &OURS_KEYED[..1]]),
        pinned(SCRAPED, of(64), &[&[INLINE, "fabricast-inline-scraped"]]),
        work(
            "beside 256 MiB messages",
            Traffic { rate: Some(5000.0), ..ping },
            &[OURS_BESIDE_LONG],
        ),
    ];
    for (receivers, name) in (1..).zip(BESIDE_A_SKIPPER) {
        let traffic = Traffic { receivers, has_bystander: true, ..of(1024) };
        works.push(pinned(name, traffic, &[&[INLINE, "fabricast-inline-skipper"]]));
    }
    works.extend([1, 10_000, 100_000].map(|count| Work {
        name: format!("topics: {count}"),
        load: Load::Topics(count),
        systems: vec!["fabricast"],
    }));
    works
}

fn on_verbs() -> Vec<Work> {
    let of = |size| one_to_one(Kind::SoftRoce, fabricast_integration::lab::Lab::MTU, size);
    let ping = Traffic { role: Role::Ping, ..of(64) };
    let [quick, slow] = [1100.0, 700.0].map(|round_trips| Traffic { round_trips, ..ping.clone() });
    let paced = |receivers| Traffic { receivers, rate: Some(500.0), ..of(3000) };
    vec![
        // In three works, since each system needs two machines.
        by_turns(
            "verbs: round trip, multicast",
            quick,
            &[&[ADAPTIVE_MULTICAST, "bare-verbs-multicast-events"], PERFTEST_UD],
        ),
        by_turns(
            "verbs: round trip, RC",
            slow.clone(),
            &[&[ADAPTIVE, "bare-verbs-rc-events"], PERFTEST_RC],
        ),
        by_turns(
            BESIDE_UCX,
            slow,
            &[
                &[INLINE],
                &OURS_MULTICAST[..1],
                &["ucx-am_lat", "bare-verbs-rc", "bare-verbs-multicast"],
            ],
        ),
        work("verbs: round trip, own thread", ping, &[&[TYPED], &OURS_MULTICAST[1..]]),
        work("verbs: 64 B", of(64), &[OURS, &["ib_send_bw", "ucx-am_bw"]]),
        work("verbs: 1 MiB", of(1 << 20), &[OURS, &["ib_write_bw"]]),
        work("verbs: one subscriber", paced(1), &[&[TYPED]]),
        work("verbs: three subscribers", paced(3), &[&[TYPED]]),
    ]
}

pub fn all() -> Vec<Work> {
    let of = |network| Traffic { network, ..one_to_one(Kind::Namespaces, 1500, 1024) };
    let mut works: Vec<_> = MTUS.into_iter().flat_map(on_sockets).collect();
    works.extend([
        work(
            "one to one, 1 KiB, no offload, MTU 1500",
            of(Network::Unsegmented),
            &[OURS, &OURS_MULTICAST[..1], &AERON[..1], OTHER_PEERS],
        ),
        work(
            "multicast, 1 KiB, 1% loss, no offload, MTU 1500",
            of(Network::UnsegmentedAndLossy),
            &[&OURS_MULTICAST[..1], &AERON[1..]],
        ),
        work(
            "two threads, 64 B",
            Traffic { size: 64, ..of(Network::Clean) },
            &[OURS_LOCAL, &["aeron-ipc"]],
        ),
    ]);
    works.push(Work { name: "idle".into(), load: Load::Idle, systems: vec!["fabricast"] });
    works.extend(messaging());
    works.extend(on_verbs());
    works.extend(<Job as clap::ValueEnum>::value_variants().iter().map(|&job| Work {
        name: format!("instructions: {job:?}"),
        load: Load::Instructions(job),
        systems: vec!["fabricast"],
    }));
    works
}
