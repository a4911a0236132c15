//! `fabricast bench latency` and `throughput`.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use fabricast::{ConfigBuilder, Layer, Publisher, Setting};
use fabricast_workload::{Outcome, Plan, Role, Stamp};
use serde_json::{Value, json};

use super::ends::{PATIENCE, TYPED_UNIT, play};
use super::node::Node;
use super::{ORDERS, Order};
use crate::output::Format;
use crate::publish::parse_rate;
use crate::signals::{self, Ending};
use crate::tell;

#[derive(Args)]
pub struct Options {
    /// Message sizes, such as 64,1KiB,1MiB
    #[arg(long, value_name = "SIZES", value_delimiter = ',', default_value = "64")]
    size: Vec<ByteSize>,
    /// How many servers get each message; on loopback they are started for you
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    servers: u8,
    /// Messages a second, each timed from when it was due [default: as fast as they go]
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_rate)]
    rate: Option<f64>,
    /// How long to measure each size
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
    /// Send rkyv archives and validate each, in place of raw bytes
    #[arg(long)]
    typed: bool,
    /// Run the broker on the measuring thread, for the lowest latency
    #[arg(long)]
    inline: bool,
    /// Print a JSON list in place of the table
    #[arg(long)]
    json: bool,
}

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let range = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
    let duration = humantime::parse_duration(text).ok().filter(|it| range.contains(it));
    duration.ok_or("it must be a time from 10ms to 24h, with its unit")
}

/// A server on this host. It ends when its standard input does.
struct LocalServer(Child);

impl Drop for LocalServer {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.0.wait();
    }
}

pub fn run(role: Role, options: &Options, config: ConfigBuilder) -> Result<()> {
    let (checked, settings) = config.clone().explain()?;
    let least = if options.typed { TYPED_UNIT } else { Stamp::SIZE };
    let sizes = least as u64..=checked.max_message_size() as u64;
    if let Some(size) = options.size.iter().find(|size| !sizes.contains(&size.0)) {
        anyhow::bail!("--size {} is not from {least} to {} bytes", size.0, sizes.end());
    }
    let mut local_servers = Vec::new();
    let is_alone = checked.address().is_loopback();
    // A cluster of its own keeps other servers on this host out of it.
    let cluster = format!("bench-{}", std::process::id());
    let config = if is_alone { config.cluster(&cluster).build()? } else { checked };
    let timeout = config.shutdown_timeout();
    let mut node = Node::start(config, options.inline)?;
    signals::say_goodbye_on(signals::catch()?, node.broker.clone(), timeout, Ending::AtOnce);
    for index in (0..options.servers).filter(|_| is_alone) {
        local_servers.push(start_server(&settings, &cluster, index, options.inline)?);
    }
    let mut orders = node.broker.publisher::<[u8]>(ORDERS)?;
    let servers = find_servers(&mut node, &mut orders, options.servers.into())?;
    let mut rows = Vec::new();
    for (step, size) in (1..).zip(&options.size) {
        tell(format_args!("{step} of {}: {size} for {:?}", options.size.len(), options.duration));
        let (size, duration, rate) = (size.0 as usize, options.duration, options.rate);
        let plan = Plan {
            role,
            index: 0,
            others: servers.len(),
            size,
            warm_up: fabricast_workload::WARM_UP,
            least_round_trips: 0,
            duration,
            rate,
        };
        for (server, outcome) in measure(&mut node, &mut orders, &plan, options.typed, &servers)? {
            rows.push(row(&plan, node.broker.fabric(), server, outcome));
        }
    }
    drop(local_servers);
    node.stop();
    Format { json: options.json }.print(&rows, || table(&rows)).map(drop)
}

fn start_server(
    settings: &[Setting],
    cluster: &str,
    index: u8,
    inline: bool,
) -> Result<LocalServer> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env_remove("FABRICAST_CONFIG");
    for Setting { name, value, from, .. } in settings {
        let variable = format!("FABRICAST_{}", name.to_uppercase());
        let is_shared = *from != Layer::Default && !["core", "metrics_bind"].contains(name);
        match value.as_ref().filter(|_| is_shared) {
            Some(value) => command.env(variable, value),
            None => command.env_remove(variable),
        };
    }
    command.args(["bench", "serve", "--tethered", "--bind", "127.0.0.1", "--cluster", cluster]);
    command.args(["--name", &format!("server-{index}")]).args(inline.then_some("--inline"));
    Ok(LocalServer(command.stdin(Stdio::piped()).spawn().context("cannot start a server")?))
}

fn find_servers(
    node: &mut Node,
    orders: &mut Publisher<[u8]>,
    count: usize,
) -> Result<Vec<String>> {
    if node.wait_for(Duration::from_secs(2), orders.wait_for_subscribers(count)).is_none() {
        let found = orders.subscribers();
        tell(format_args!(
            "{found} of {count} servers so far: run `fabricast bench serve` on others"
        ));
    }
    node.wait(orders.wait_for_subscribers(count))?;
    let mut names: Vec<_> = orders.audience().iter().map(|it| it.node.to_string()).collect();
    names.sort();
    ensure!(names.windows(2).all(|pair| pair[0] != pair[1]), "two servers have the same name");
    Ok(names.into_iter().take(count).collect())
}

/// Gives what this end measured, and what each server did.
fn measure(
    node: &mut Node,
    orders: &mut Publisher<[u8]>,
    plan: &Plan,
    typed: bool,
    servers: &[String],
) -> Result<Vec<(String, Outcome)>> {
    let run = format!("fabricast.bench.{}", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
    let mut answers = node.broker.subscribe::<[u8]>(&run)?;
    let theirs = Plan { role: plan.role.opposite(), others: 1, ..plan.clone() };
    let order = Order { run: run.clone(), plan: theirs, typed, servers: servers.into() };
    orders.try_publish(&serde_json::to_vec(&order)?)?;
    let ours = play(node, &run, plan, typed)?;
    let mut outcomes = Vec::from_iter(ours.map(|outcome| (servers.join(","), outcome)));
    ensure!(orders.subscribers() >= servers.len(), "a server has left");
    for _ in servers {
        let answer =
            node.wait_for(PATIENCE, answers.recv()).context("a server did not answer")??;
        let outcome: Option<Outcome> = serde_json::from_slice(&answer)?;
        outcomes.extend(outcome.map(|outcome| (answer.publisher().to_string(), outcome)));
    }
    outcomes.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(outcomes)
}

fn row(plan: &Plan, fabric: &str, server: String, outcome: Outcome) -> Value {
    let size = plan.size;
    match outcome {
        Outcome::Throughput(counted) => json!({
            "fabric": fabric, "server": server, "size": size,
            "messages_per_second": counted.per_second().round(),
            "megabytes_per_second": (counted.per_second() * size as f64 / 1e5).round() / 10.0,
        }),
        Outcome::PeakMemory(bytes) => json!({ "server": server, "peak_memory": bytes }),
        Outcome::Latency(times) => json!({
            "fabric": fabric, "server": server, "size": size, "round_trips": times.count,
            "p50_us": times.p50, "p90_us": times.p90, "p99_us": times.p99,
            "p99_9_us": times.p99_9, "p99_99_us": times.p99_99, "max_us": times.max,
        }),
    }
}

/// The rows' keys are the headings.
fn table(rows: &[Value]) -> String {
    let objects = || rows.iter().filter_map(Value::as_object);
    let cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let heads = objects().take(1).flat_map(|row| row.keys()).map(String::as_str);
    crate::output::table(heads, objects().map(|row| row.values().map(cell)))
}
