//! The targets, and how each is judged from the readings.

use std::collections::BTreeMap;

use fabricast_integration::cost::{BUDGETS, Job};
use serde::Serialize;

use crate::run::{Metric, Reading};
use crate::works::*;

/// A ratio within this part of its target may fall either way in a few runs.
const CLOSE: f64 = 0.1;

/// Every run, by the names of the work and the system.
#[derive(Default)]
pub struct Readings(pub BTreeMap<(String, &'static str), Vec<Reading>>);

#[derive(Clone)]
pub struct Figure {
    pub system: &'static str,
    pub metric: Metric,
    pub median: f64,
    /// From the least to the most, as a part of the median.
    pub spread: f64,
    /// A constant has none.
    work: Option<String>,
}

impl Readings {
    pub fn figure(&self, work: &str, system: &'static str, metric: Metric) -> Option<Figure> {
        let runs = self.0.get(&(work.into(), system))?;
        let mut values: Vec<_> = runs.iter().filter_map(|run| run.get(&metric).copied()).collect();
        values.sort_by(f64::total_cmp);
        let median = *values.get(values.len() / 2)?;
        let spread = (values.last()? - values[0]) / median;
        Some(Figure { system, metric, median, spread, work: Some(work.into()) })
    }

    fn best(&self, work: &str, systems: &[&'static str], metric: Metric) -> Option<Figure> {
        let sign = if matches!(metric, Metric::Rate | Metric::Fairness) { -1.0 } else { 1.0 };
        let figures = systems.iter().filter_map(|system| self.figure(work, system, metric));
        figures.min_by(|a, b| (sign * a.median).total_cmp(&(sign * b.median)))
    }
}

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    pub ours: f64,
    pub baseline: f64,
    pub ratio: f64,
    pub target: f64,
    pub met: bool,
    /// Whether the ratio must be at least the target, or at most.
    pub at_least: bool,
    pub ours_is: &'static str,
    pub baseline_is: &'static str,
    #[serde(skip)]
    pub metric: Metric,
    /// The works to run more often, if the row is close to its target, on either side.
    #[serde(skip)]
    pub doubtful: Vec<String>,
}

#[derive(Default)]
struct Rows(Vec<Row>);

impl Rows {
    /// A row whose works were not run is left out.
    fn add(&mut self, name: String, ours: Option<Figure>, baseline: Option<Figure>, target: f64) {
        let Some((ours, baseline)) = ours.zip(baseline) else { return };
        let (ratio, metric) = (ours.median / baseline.median, ours.metric);
        let at_least = matches!(metric, Metric::Rate | Metric::Fairness);
        let is_close = (ratio / target - 1.0).abs() < CLOSE.min(ours.spread.max(baseline.spread));
        let works = [ours.work, baseline.work].into_iter().flatten();
        self.0.push(Row {
            name,
            ours: ours.median,
            baseline: baseline.median,
            ratio,
            target,
            met: if at_least { ratio >= target } else { ratio <= target },
            at_least,
            ours_is: ours.system,
            baseline_is: baseline.system,
            metric,
            doubtful: works.filter(|_| is_close).collect(),
        });
    }
}

fn constant(system: &'static str, metric: Metric, median: f64) -> Option<Figure> {
    Some(Figure { system, metric, median, spread: 0.0, work: None })
}

fn on_sockets(rows: &mut Rows, readings: &Readings, mtu: u32) {
    use Metric::*;
    let named = |work: &str| format!("{work}, MTU {mtu}");
    let best = |work: &str, systems: &[_], metric| readings.best(&named(work), systems, metric);
    let mut add =
        |name: &str, ours, baseline, target| rows.add(named(name), ours, baseline, target);
    let peers = [AERON, OTHER_PEERS].concat();
    for (shape, sizes, target) in
        [("one to one", &SIZES[..], 2.0), ("one to four", &SIZES[..2], 3.0)]
    {
        for (_, size) in sizes {
            let work = format!("{shape}, {size}");
            let peer = best(&work, &peers, Rate);
            add(&work, best(&work, OURS, Rate), peer.clone(), target);
            add(&format!("{work}, own thread, typed"), best(&work, &[TYPED], Rate), peer, 1.0);
        }
    }

    let trip = |systems: &[_], metric| best(BY_TURNS, systems, metric);
    let ours = [INLINE, UNICAST, OURS_MULTICAST[0]];
    add("round trip p50", trip(&ours, P50), trip(AERON, P50), 1.0);
    add("round trip p99", trip(&ours, P99), trip(AERON, P99), 1.0);
    for (kind, ours, floor) in [
        ("TCP", INLINE, "bare-tcp"),
        ("UDP", UNICAST, "bare-udp"),
        ("multicast", OURS_MULTICAST[0], "bare-multicast"),
    ] {
        let name = format!("round trip p50, to bare {kind}");
        add(&name, trip(&[ours], P50), trip(&[floor], P50), 1.15);
    }

    let work = "multicast, 1 KiB, 1% loss";
    let lossy = best(work, OURS_MULTICAST, Rate);
    add(work, lossy.clone(), best(work, AERON, Rate), 5.0);
    add(&format!("{work}, to lossless"), lossy, best(work, OURS_LOSSLESS, Rate), 0.7);

    let tail = |systems: &[_]| best("50,000 round trips a second, 1% loss", systems, P99_9);
    add("p99.9 with 1% loss", tail(OURS_MULTICAST), tail(AERON), 0.5);
    add(
        "p99.9 with 1% loss, to stock",
        tail(OURS_MULTICAST),
        tail(&["aeron-multicast-stock"]),
        0.1,
    );

    let work = "eight to one, 1 KiB";
    let together = best(work, OURS, Rate);
    let fairness = together.as_ref().and_then(|it| best(work, &[it.system], Fairness));
    add(work, together, best(work, OURS_SINGLE, Rate), 0.8);
    add("eight to one, least share", fairness, constant("equal share", Fairness, 1.0), 0.8);
}

fn messaging(rows: &mut Rows, readings: &Readings) {
    use Metric::*;
    let mut add =
        |name: &str, ours, baseline, target| rows.add(name.into(), ours, baseline, target);
    let topics = |count, metric| readings.figure(&format!("topics: {count}"), "fabricast", metric);
    add(
        "10,000 topics created and matched",
        topics(10_000, Seconds),
        constant("budget", Seconds, 1.0),
        1.0,
    );
    add(
        "100,000 topics created and matched",
        topics(100_000, Seconds),
        constant("budget", Seconds, 10.0),
        1.0,
    );
    for (count, label) in [(10_000, "10,000"), (100_000, "100,000")] {
        add(
            &format!("{label} idle topics, memory each"),
            topics(count, Memory),
            constant("budget", Memory, 2048.0),
            1.0,
        );
        add(
            &format!("{label} idle topics, traffic to one's"),
            topics(count, Chatter),
            topics(1, Chatter),
            1.25,
        );
    }

    let others = [("beside a stalled topic", "fabricast-inline-stalled")].into_iter();
    for (work, system) in others.chain(BESIDE_A_SKIPPER.map(|it| (it, "fabricast-inline-skipper")))
    {
        add(work, readings.figure(work, system, Rate), readings.figure(work, INLINE, Rate), 0.95);
    }

    for work in ["with a key, 1 KiB", "with a key, 1 MiB"] {
        add(work, readings.best(work, OURS_KEYED, Rate), readings.best(work, OURS, Rate), 0.5);
    }
    let [keyed, plain] =
        [OURS_KEYED, OURS].map(|it| readings.best("with a key, round trip", it, P50));
    let budget =
        plain.map(|it| Figure { system: "plain, and 1 µs", median: it.median + 1.0, ..it });
    add("with a key, round trip p50", keyed, budget, 1.0);

    let [scraped, plain] =
        ["fabricast-inline-scraped", INLINE].map(|it| readings.figure(SCRAPED, it, Rate));
    add(SCRAPED, scraped, plain, 0.98);

    let trip = |systems: &[_]| readings.best("requests", systems, P50);
    add("request p50, to publish and subscribe", trip(OURS_REQUESTS), trip(OURS), 1.2);
    add("request p50", trip(OURS_REQUESTS), trip(&["nats-requests"]), 0.2);

    let beside = |metric| readings.best("beside 256 MiB messages", OURS_BESIDE_LONG, metric);
    add(
        "round trip p99 beside 256 MiB messages",
        beside(P99),
        constant("budget", P99, 1000.0),
        1.0,
    );
    let budget = constant("budget", Memory, (1.2 * 256.0 + 64.0) * f64::from(1 << 20));
    add("peak memory to receive 256 MiB messages", beside(Memory), budget, 1.0);
}

pub fn judge(readings: &Readings) -> Vec<Row> {
    use Metric::*;
    let mut rows = Rows::default();
    MTUS.into_iter().for_each(|mtu| on_sockets(&mut rows, readings, mtu));
    let (ours, peers) = (
        [OURS, &[ADAPTIVE, ADAPTIVE_MULTICAST], OURS_MULTICAST, OURS_LOCAL].concat(),
        [AERON, OTHER_PEERS].concat(),
    );
    for (work, baseline, metric, target) in [
        ("one to one, 1 KiB, no offload, MTU 1500", &peers[..], Rate, 1.0),
        ("multicast, 1 KiB, 1% loss, no offload, MTU 1500", AERON, Rate, 1.0),
        ("two threads, 64 B", &["aeron-ipc"], Rate, 1.0),
        ("verbs: round trip, multicast", PERFTEST_UD, P50, 1.15),
        ("verbs: round trip, RC", PERFTEST_RC, P50, 1.15),
        ("verbs: 64 B", &["ib_send_bw", "ucx-am_bw"], Rate, 30.0),
        ("verbs: 1 MiB", &["ib_write_bw"], Rate, 0.9),
    ] {
        let [ours, baseline] = [&ours[..], baseline].map(|it| readings.best(work, it, metric));
        rows.add(work.into(), ours, baseline, target);
    }
    // These baselines only spin, so they are held against our ways that do.
    let multicast = OURS_MULTICAST[0];
    for (name, systems, target) in [
        ("multicast, to bare multicast", [multicast, "bare-verbs-multicast"], 1.15),
        ("RC, to bare RC", [INLINE, "bare-verbs-rc"], 1.15),
        ("multicast, to UCX", [multicast, "ucx-am_lat"], 1.0),
        ("RC, to UCX", [INLINE, "ucx-am_lat"], 1.0),
    ] {
        let [ours, baseline] = systems.map(|it| readings.figure(BESIDE_UCX, it, P50));
        rows.add(format!("verbs: round trip, {name}"), ours, baseline, target);
    }
    let [three, one] = ["verbs: three subscribers", "verbs: one subscriber"]
        .map(|work| readings.figure(work, TYPED, Bytes));
    rows.add("verbs: bytes sent, three subscribers to one".into(), three, one, 1.1);

    messaging(&mut rows, readings);

    let idle = readings.figure("idle", "fabricast", Percent);
    rows.add("idle".into(), idle, constant("budget", Percent, 0.5), 1.0);

    let count =
        |job: Job| readings.figure(&format!("instructions: {job:?}"), "fabricast", Instructions);
    for (job, budget) in BUDGETS {
        let budget = constant("budget", Instructions, budget);
        rows.add(format!("instructions: {job:?}"), count(job), budget, 1.0);
    }
    let name = "instructions: among 10,000 topics and patterns".into();
    rows.add(name, count(Job::LoneAmongMany), count(Job::Lone), 1.02);
    let name = "instructions: 64 subscribers to two".into();
    rows.add(name, count(Job::ServeSixtyFour), count(Job::ServeTwo), 2.0);
    rows.0
}
