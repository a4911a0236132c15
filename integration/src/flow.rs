//! Numbered messages flowing from a lab's first host to the others, by the `traffic` program.

use crate::lab::{Host, Lab, Process};

/// The number after `label`, on the last line that has it.
pub fn last_number(output: &str, label: &str) -> Option<u64> {
    let mut words =
        output.lines().rev().map(|line| line.split(' ').skip_while(|word| *word != label));
    words.find_map(|mut words| words.nth(1)?.parse().ok())
}

/// What one program has printed since some moment.
pub struct Since<'a> {
    pub program: &'a Process<'a>,
    start: usize,
}

impl<'a> Since<'a> {
    pub fn now(program: &'a Process<'a>) -> Self {
        Self { program, start: program.output().len() }
    }

    pub fn its_start(program: &'a Process<'a>) -> Self {
        Self { program, start: 0 }
    }

    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, find: impl Fn(&str) -> Option<T>) -> T {
        self.program.wait_for(what, |output| find(&output[self.start..]))
    }

    /// Waits for a line with all these words.
    #[track_caller]
    pub fn shows(&self, words: &[&str]) {
        self.wait_for(&format!("{words:?}"), |output| {
            output.lines().any(|line| words.iter().all(|it| line.contains(it))).then_some(())
        });
    }

    pub fn count(&self, words: &str) -> usize {
        self.program.output()[self.start..].matches(words).count()
    }

    pub fn shows_repairs(&self) {
        let before = last_number(&self.program.output()[..self.start], "repaired");
        self.program
            .wait_for("repairs", |output| (last_number(output, "repaired") > before).then_some(()));
    }
}

pub struct Flow<'a> {
    /// The publisher first, each on the host with the same index.
    pub programs: Vec<Process<'a>>,
    variables: String,
    options: String,
}

/// What one subscriber got.
#[derive(Debug)]
pub struct Tally {
    pub received: u64,
    pub missed: u64,
    pub per_second: u64,
    pub longest_pause_ms: u64,
}

impl<'a> Flow<'a> {
    /// `variables` go to every program, and `options` to the publisher.
    pub fn start(lab: &'a Lab, variables: &str, options: &str) -> Self {
        let options = format!("--subscribers {} {options}", lab.hosts.len() - 1);
        let mut flow = Self { programs: Vec::new(), variables: variables.into(), options };
        flow.programs =
            lab.hosts.iter().enumerate().map(|(index, host)| flow.spawn(index, host)).collect();
        flow.wait_for_progress();
        flow
    }

    fn spawn(&self, index: usize, host: &'a Host) -> Process<'a> {
        let role = if index == 0 {
            format!("publish {}", self.options)
        } else {
            "subscribe --hold 100".into()
        };
        host.spawn(&format!("{} traffic {role}", self.variables))
    }

    /// Kills a program with no goodbye, and starts another in its place.
    pub fn kill_and_restart(&mut self, index: usize) {
        self.programs[index].signal("KILL");
        self.programs[index].wait();
        self.programs[index] = self.spawn(index, self.programs[index].host());
    }

    /// Waits until every subscriber has received more than it has now.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        for subscriber in &self.programs[1..] {
            // Two lines, because the first may tell of messages that had come already.
            let lines = |output: &str| output.matches("progress ").count();
            let before = lines(&subscriber.output());
            subscriber.wait_for("progress", |output| (lines(output) > before + 1).then_some(()));
        }
    }

    /// Waits until every subscriber is served by multicast, and it needs no repairs.
    #[track_caller]
    pub fn wait_for_multicast(&self) {
        let subscribers = self.programs.len() - 1;
        Since::now(&self.programs[0]).wait_for("all on multicast", |output| {
            let reports: Vec<_> = output.lines().filter(|it| it.starts_with("routes")).collect();
            let recent = reports.last_chunk::<4>()?;
            let [multicast, repaired] = ["multicast", "repaired"]
                .map(|it| [recent[0], recent[3]].map(|line| last_number(line, it)));
            let all = recent.iter().all(|line| line.matches("=Multicast").count() == subscribers);
            (all && multicast[0] < multicast[1] && repaired[0] == repaired[1]).then_some(())
        });
    }

    /// Ends the flow. Gives how many were published, and what each subscriber got.
    #[track_caller]
    pub fn finish(&self) -> (u64, Vec<Tally>) {
        self.programs[0].signal("USR1");
        let published = last_number(&self.programs[0].succeed(), "published").unwrap();
        let tallies = self.programs[1..].iter().map(|subscriber| {
            let output = subscriber.succeed();
            let [received, missed, per_second, longest_pause_ms] =
                ["received", "missed", "per-second", "longest-pause-ms"]
                    .map(|it| last_number(&output, it).unwrap());
            Tally { received, missed, per_second, longest_pause_ms }
        });
        (published, tallies.collect())
    }
}
