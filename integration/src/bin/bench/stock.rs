//! perftest and UCX, which count iterations and not time, and give half a round trip.

use std::time::Duration;

use anyhow::{Context, Result};
use fabricast_integration::lab::{Host, wait_until};

use crate::run::{Metric, Reading, limit, outputs};
use crate::turns::Share;
use crate::works::Traffic;

pub fn run(
    share: &Share<'_>,
    traffic: &Traffic,
    system: &str,
    duration: Duration,
) -> Result<Reading> {
    let (size, seconds) = (traffic.size, duration.as_secs_f64());
    // The lab rarely beats the rates below, so a run is as long as ours or longer.
    let iterations = |per_second: f64| (per_second * seconds).ceil().max(5.0);
    let perftest = |tool, options, per_second| {
        (format!("{tool} -x 1 -F -s {size} -n {} {options}", iterations(per_second)), ":18515")
    };
    let ucx = |test, per_second| {
        let options = format!("-x rc_verbs -d rxe0:1 -D bcopy -s {size} -w 100 -f");
        (
            format!(
                "UCX_IB_GID_INDEX=1 ucx_perftest -t {test} {options} -n {}",
                iterations(per_second)
            ),
            ":13337",
        )
    };
    // Each with the column that holds the figure, in the last row of numbers.
    let send_lat =
        |options| (perftest("ib_send_lat", options, traffic.round_trips), 4, Metric::P50, 2.0);
    let ((command, port), column, metric, scale) = match system {
        "ib_send_lat" => send_lat(""),
        "ib_send_lat-events" => send_lat("-e"),
        "ib_send_lat-ud" => send_lat("-c UD"),
        "ib_send_lat-ud-events" => send_lat("-c UD -e"),
        "ib_send_bw" => (perftest("ib_send_bw", "-N", 20_000.0), 4, Metric::Rate, 1e6),
        "ib_write_bw" => (perftest("ib_write_bw", "-N", 100.0), 4, Metric::Rate, 1e6),
        "ucx-am_lat" => (ucx("am_lat", traffic.round_trips), 1, Metric::P50, 2.0),
        _ => (ucx("am_bw", 20_000.0), 7, Metric::Rate, 1.0),
    };
    let [client, server]: [&Host; 2] = [&share.lab.hosts[0], &share.lab.hosts[1]];
    let command = format!("{} env {command}", limit(duration));
    // UCX locks more memory than an ordinary user may.
    let serving = server.spawn_as_root(&command);
    wait_until(|| server.run("ss -ltn").find(port)).context("the server never listened")?;
    let processes = [client.spawn_as_root(&format!("{command} {}", server.address)), serving];
    let report = outputs(&processes, duration)?.swap_remove(0);
    let figures =
        |line: &str| line.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>();
    let figure = report.lines().rev().find_map(|line| figures(line).ok()?.get(column).copied());
    Ok([(metric, scale * figure.with_context(|| format!("no figure in: {report}"))?)].into())
}
