//! Fabricast, its peers and the floors, side by side in one run. `./x bench` starts it.

mod report;
mod rows;
mod run;
mod stock;
mod turns;
mod works;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use rows::Readings;
use run::Runner;
use works::{Load, Timing, Work};

const RUNS: usize = 5;
const MORE_RUNS: usize = 6;
const SECONDS: f64 = 2.0;

/// With no option but --json, it also rewrites the figures in docs/performance.md.
#[derive(Parser)]
#[command(bin_name = "./x bench")]
struct Arguments {
    /// Write the rows there
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Only the works whose names contain one of these
    #[arg(long, value_name = "WORDS")]
    only: Vec<String>,
    /// Only the systems whose names contain one of these
    #[arg(long, value_name = "WORD")]
    system: Vec<String>,
    #[arg(long, default_value_t = RUNS)]
    runs: usize,
    /// Of each run
    #[arg(long, default_value_t = SECONDS)]
    seconds: f64,
}

fn is_chosen(name: &str, words: &[String]) -> bool {
    words.is_empty() || words.iter().any(|word| name.contains(word))
}

/// The systems take turns, so that the machine's moods fall on all alike.
fn measure(work: &Work, runs: usize, runner: &mut Runner, readings: &mut Readings) -> Result<()> {
    let runs = if matches!(work.load, Load::Instructions(_)) { 1 } else { runs };
    for _ in 0..runs {
        let results = match &work.load {
            Load::Traffic(traffic) if traffic.timing != Timing::Apart => {
                runner.run_by_turns(traffic, &work.systems)
            }
            load => work.systems.iter().map(|system| runner.run(load, system)).collect(),
        };
        for (&system, result) in work.systems.iter().zip(results) {
            match result {
                Ok(reading) => {
                    readings.0.entry((work.name.clone(), system)).or_default().push(reading)
                }
                Err(error) if system.starts_with("fabricast") => return Err(error.context(system)),
                Err(error) => eprintln!("  a run of {system} failed, and is left out: {error:#}"),
            }
        }
    }
    for &system in &work.systems {
        let is_measured = readings.0.contains_key(&(work.name.clone(), system));
        ensure!(is_measured, "every run of {system} failed");
    }
    Ok(())
}

/// Runs the works of each row that is too close to call some more, once.
fn measure_doubtful(works: &[Work], runner: &mut Runner, readings: &mut Readings) -> Result<()> {
    let doubtful: Vec<_> = rows::judge(readings).into_iter().flat_map(|row| row.doubtful).collect();
    for work in works.iter().filter(|work| doubtful.contains(&work.name)) {
        eprintln!("more of: {}", work.name);
        measure(work, MORE_RUNS, runner, readings)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let Arguments { json, only, system, runs, seconds } = Arguments::parse();
    ensure!((0.01..=60.0).contains(&seconds), "--seconds must be from 0.01 to 60");
    let mut works = works::all();
    works.iter_mut().for_each(|work| work.systems.retain(|name| is_chosen(name, &system)));
    works.retain(|work| is_chosen(&work.name, &only) && !work.systems.is_empty());
    ensure!(!works.is_empty(), "no work has such a name and system");

    let mut runner = Runner { duration: Duration::from_secs_f64(seconds), labs: Vec::new() };
    let mut readings = Readings::default();
    for (number, work) in (1..).zip(&works) {
        eprintln!("{number} of {}: {}", works.len(), work.name);
        measure(work, runs, &mut runner, &mut readings)?;
        eprint!("{}", report::readings_of(work, &readings));
    }
    if runs == RUNS {
        measure_doubtful(&works, &mut runner, &mut readings)?;
    }
    let rows = rows::judge(&readings);
    println!("{}\n{}", report::all_readings(&works, &readings), report::targets(&rows));
    if let Some(path) = json {
        std::fs::write(path, serde_json::to_string_pretty(&rows)?)?;
    }
    if only.is_empty() && system.is_empty() && (runs, seconds) == (RUNS, SECONDS) {
        report::write_manual(Path::new("docs"), &works, &readings, &rows)?;
    }
    Ok(())
}
