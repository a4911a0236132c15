//! One node on each host, and what each has said.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fabricast_integration::lab::{Host, Lab, Process, wait_until};

use crate::ledger::{Entry, Ledger};
use crate::vitals::Vitals;

pub const SETTINGS: &str = "FABRICAST_KEY_FILE=key FABRICAST_PEER_TIMEOUT=5s";

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// It finishes its streams, and says goodbye.
    Asked,
    Killed,
}

pub struct Node<'a> {
    pub process: Process<'a>,
    name: String,
    bytes_read: u64,
    end: Option<End>,
    vitals: Vitals,
}

pub struct Cluster<'a> {
    pub nodes: Vec<Node<'a>>,
    pub ledger: Ledger,
    restarts: usize,
}

impl<'a> Node<'a> {
    fn start(host: &'a Host, number: usize) -> Result<Self> {
        let name = format!("{}-{number}", host.name);
        let route = ["auto", "unicast"][number % 2];
        let variables = format!("{SETTINGS} FABRICAST_NAME={name} FABRICAST_ROUTE={route}");
        let process = host.spawn(&format!("{variables} soak --node"));
        // Until then it catches no signal, and a fault could keep it from starting.
        wait_until(|| (!process.output_bytes().is_empty() || process.has_exited()).then_some(()))
            .context("a node did not start")?;
        Ok(Self { process, name, bytes_read: 0, end: None, vitals: Vitals::default() })
    }

    pub fn end(&mut self, end: End) {
        if self.end.is_none() {
            self.end = Some(end);
            self.process.signal(if end == End::Killed { "KILL" } else { "TERM" });
        }
    }

    pub fn is_ending(&self) -> bool {
        self.end.is_some()
    }

    /// True if it has exited.
    fn report_to(&mut self, ledger: &mut Ledger) -> Result<bool> {
        let has_exited = self.process.has_exited();
        let news = self.process.output_from(self.bytes_read);
        self.bytes_read += news.len() as u64;
        for line in news.lines() {
            match serde_json::from_str(line)? {
                Entry::Vitals { resident, descriptors } => {
                    self.vitals.resident.push(resident);
                    self.vitals.descriptors.push(descriptors);
                }
                entry => ledger.enter(&self.name, entry),
            }
        }
        if has_exited {
            let was_killed = self.end == Some(End::Killed);
            let is_sound = was_killed || (self.end.is_some() && self.process.wait() == 0);
            ensure!(is_sound, "{} failed: {}", self.name, self.process.errors());
            ledger.bury(&self.name, was_killed);
        }
        Ok(has_exited)
    }
}

impl<'a> Cluster<'a> {
    pub fn start(lab: &'a Lab) -> Result<Self> {
        let nodes = lab.hosts.iter().map(|host| Node::start(host, 0)).collect::<Result<_>>()?;
        Ok(Self { nodes, ledger: Ledger::default(), restarts: 0 })
    }

    /// Replaces the nodes that have exited. Their hosts must be sound.
    pub fn restart(&mut self) -> Result<()> {
        for node in &mut self.nodes {
            if node.report_to(&mut self.ledger)? {
                self.restarts += 1;
                *node = Node::start(node.process.host(), self.restarts)?;
            }
        }
        Ok(())
    }

    /// Gives how many streams are open.
    fn audit(&mut self) -> Result<usize> {
        for node in &mut self.nodes {
            node.report_to(&mut self.ledger)?;
        }
        self.ledger.audit()
    }

    pub fn watch(&mut self, time: Duration) -> Result<()> {
        let deadline = Instant::now() + time;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            std::thread::sleep(left.min(Duration::from_millis(500)));
            self.audit()?;
        }
        Ok(())
    }

    /// Every stream must be settled while all nodes still run. Then each must stop cleanly.
    pub fn finish(&mut self) -> Result<()> {
        for node in self.nodes.iter().filter(|it| !it.is_ending()) {
            node.process.signal("USR1");
        }
        let settled = wait_until(|| self.audit().map(|open| (open == 0).then_some(())).transpose());
        settled.context("some streams never ended")??;
        self.nodes.iter_mut().for_each(|node| node.end(End::Asked));
        self.nodes.iter().for_each(|node| _ = node.process.wait());
        self.audit().map(drop)
    }

    /// Of those that ran from the start.
    pub fn judge_vitals(&self) -> Result<()> {
        let mut survivors = self.nodes.iter().filter(|node| node.name.ends_with("-0"));
        survivors.try_for_each(|node| node.vitals.judge(&node.name))
    }
}
