//! Systems that run in the same seconds, each while the others are stopped. The machine's speed
//! changes from one second to the next by more than some of them differ.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use fabricast_integration::lab::{Lab, Process};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::run::{Metric, Reading};

const TURN: Duration = Duration::from_millis(50);
/// An emulated round trip takes a millisecond, and the first few after a stop take longer.
const MACHINES_TURN: Duration = Duration::from_millis(100);
/// Machines that send fewer in a turn are still starting their programs.
const BUSY_PACKETS: u64 = 30;
/// Time passes for a stopped process too, and it must keep its links.
pub const PATIENT: &str = "FABRICAST_PEER_TIMEOUT=60s";

/// One system's lab, and its part of the time.
pub struct Share<'a> {
    pub lab: &'a Lab,
    /// That take turns, with this one.
    systems: u32,
    processes: Mutex<Processes>,
}

#[derive(Default)]
struct Processes {
    groups: Vec<i32>,
    are_stopped: bool,
}

impl Processes {
    fn signal(&self) {
        let signal = if self.are_stopped { Signal::SIGSTOP } else { Signal::SIGCONT };
        for &group in &self.groups {
            // It may be about to start, or have just exited.
            let _ = killpg(Pid::from_raw(group), signal);
        }
    }
}

impl<'a> Share<'a> {
    pub fn new(lab: &'a Lab, systems: usize) -> Self {
        Self { lab, systems: systems as u32, processes: Mutex::default() }
    }

    /// How many seconds pass on its clocks in each that it runs.
    pub fn stretch(&self) -> u32 {
        if self.lab.is_rdma() { 1 } else { self.systems }
    }

    /// It must lead a process group. Machines are stopped whole.
    pub fn add(&self, process: &Process<'_>) {
        let group = (self.stretch() > 1).then(|| process.pid());
        let mut processes = self.processes.lock().unwrap();
        processes.groups.extend(group);
        processes.signal();
    }

    /// Makes a reading what it would have been with all of the time.
    pub fn scale(&self, reading: &mut Reading) {
        reading.entry(Metric::Rate).and_modify(|rate| *rate *= f64::from(self.stretch()));
        // The stops are in the tail: one in thousands of round trips, or in a hundred emulated ones.
        reading.retain(|metric, _| match metric {
            Metric::P99 => self.systems == 1 || !self.lab.is_rdma(),
            Metric::P99_9 => self.systems == 1,
            _ => true,
        });
    }

    fn set_running(&self, runs: bool) {
        self.lab.set_running(runs);
        let mut processes = self.processes.lock().unwrap();
        processes.are_stopped = !runs;
        processes.signal();
    }

    /// Gives by how much it ran over. Programs take unequal times to start on machines, so those
    /// hold their turn until they are busy.
    fn take_turn(&self, last_overrun: Duration, is_done: impl Fn() -> bool) -> Duration {
        let (began, owed) = (Instant::now(), TURN.saturating_sub(last_overrun));
        self.set_running(true);
        if self.lab.is_rdma() {
            self.wait_until_busy(is_done);
            self.set_running(false);
            return Duration::ZERO;
        }
        std::thread::sleep(owed);
        self.set_running(false);
        began.elapsed().saturating_sub(owed)
    }

    fn wait_until_busy(&self, is_done: impl Fn() -> bool) {
        while !is_done() {
            let before = self.lab.packets_sent();
            std::thread::sleep(MACHINES_TURN);
            if self.lab.packets_sent() >= before + BUSY_PACKETS {
                break;
            }
        }
    }
}

/// Runs each in turn, until all are done.
pub fn rotate(shares: &[Share<'_>], is_done: impl Fn(usize) -> bool) {
    // A turn that ran over is taken off the next one, or a system that crowds the cores would gain.
    let mut overruns = vec![Duration::ZERO; shares.len()];
    shares.iter().for_each(|share| share.set_running(false));
    while !(0..shares.len()).all(&is_done) {
        for (index, (share, overrun)) in shares.iter().zip(&mut overruns).enumerate() {
            *overrun = share.take_turn(*overrun, || is_done(index));
        }
    }
    shares.iter().for_each(|share| share.set_running(true));
}
