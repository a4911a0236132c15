//! Our own instructions for each message, counted by callgrind in the `cost` program.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::flow::last_number;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Job {
    /// Bursts of typed 64-byte messages, from `try_publish` to the send queue.
    Publish,
    /// The same, from the completion queue through validation.
    ReceiveBatches,
    ReceiveSamples,
    /// One message, from `try_publish` on one node to the drop of its sample on the other.
    Lone,
    /// The same, with 10,000 other topics, each matched by a pattern of its own.
    LoneAmongMany,
    /// All the work of a publisher's node, in the simulator.
    ServeTwo,
    ServeSixtyFour,
}

/// The most instructions that a message should cost.
pub const BUDGETS: [(Job, f64); 4] = [
    (Job::Publish, 150.0),
    (Job::ReceiveBatches, 150.0),
    (Job::ReceiveSamples, 150.0),
    (Job::Lone, 1500.0),
];

impl Job {
    pub fn instructions_per_message(self, cost_program: &Path) -> Result<f64> {
        let name = self.to_possible_value().context("every job has a name")?;
        let output = Command::new("valgrind")
            .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
            .arg("--toggle-collect=cost::counted")
            // Callgrind would count each byte of a `rep movsb` as an instruction. And fast bins would
            // put off the frees of other simulated hosts until the publisher's allocates.
            .env(
                "GLIBC_TUNABLES",
                "glibc.cpu.x86_rep_movsb_threshold=0x7fffffff:glibc.malloc.mxfast=0",
            )
            .args([cost_program.as_os_str(), name.get_name().as_ref()])
            .output()
            .context("cannot run valgrind")?;
        let [messages, log] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(output.status.success(), "{self:?} failed: {log}");
        let instructions = last_number(&log, ":").filter(|&count| count > 0).context("no count")?;
        Ok(instructions as f64 / messages.trim().parse::<f64>()?)
    }
}
