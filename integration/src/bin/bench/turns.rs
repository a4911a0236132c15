//! Systems that run in the same seconds, each while the others are stopped. The machine's speed
//! changes from one second to the next by more than some of them differ.

use std::time::{Duration, Instant};

use fabricast_integration::lab::{Kind, Lab, Process};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::run::{Metric, Reading};

const SLICE: Duration = Duration::from_millis(50);
/// An emulated round trip takes a millisecond, and the first few after a stop take longer.
const MACHINES_SLICE: Duration = Duration::from_millis(100);
/// Time passes for a stopped process too, and it must keep its links.
pub const PATIENT: &str = "FABRICAST_PEER_TIMEOUT=60s";

/// One system's part of the time.
#[derive(Clone, Copy)]
pub struct Share {
    pub kind: Kind,
    pub first_began: Instant,
    pub index: u32,
    pub of: u32,
}

impl Share {
    /// What starts the command of a sender or a receiver, after any variables.
    pub fn launcher(self, is_sender: bool) -> String {
        match (self.of, self.kind) {
            (1, _) => String::new(),
            (_, Kind::SoftRoce) => PATIENT.into(),
            // The cores differ in speed too, so each system's ends get the same ones.
            _ => format!("{PATIENT} taskset -c {}", u8::from(is_sender)),
        }
    }

    /// Makes a reading what it would have been with all of the time.
    pub fn scale(self, reading: &mut Reading) {
        if self.of > 1 {
            reading.entry(Metric::Rate).and_modify(|rate| *rate *= f64::from(self.of));
            // The stops are in the tail: one in thousands of round trips, or in a hundred emulated ones.
            reading.remove(&Metric::P99_9);
            reading.retain(|&metric, _| (metric, self.kind) != (Metric::P99, Kind::SoftRoce));
        }
    }

    /// In namespaces, until they have all exited. Each must lead a process group.
    pub fn keep_to(self, processes: &[Process<'_>]) {
        while self.of > 1
            && self.kind == Kind::Namespaces
            && !processes.iter().all(Process::has_exited)
        {
            let slice = self.first_began.elapsed().div_duration_f64(SLICE) as u32;
            let is_ours = slice % self.of == self.index;
            for process in processes.iter().filter(|it| !it.has_exited()) {
                signal(process.pid(), if is_ours { Signal::SIGCONT } else { Signal::SIGSTOP });
            }
            let next = if is_ours { 1 } else { (self.index + self.of - slice % self.of) % self.of };
            std::thread::sleep((SLICE * (slice + next)).saturating_sub(self.first_began.elapsed()));
        }
    }
}

/// Machines are stopped whole. A lab that is done gives its turns to the others.
pub fn rotate_machines(labs: &[&Lab], is_done: impl Fn(usize) -> bool) {
    let signal_all = |it| labs.iter().for_each(|lab| signal(lab.process_group(), it));
    let turns = (0..labs.len()).cycle().take_while(|_| !(0..labs.len()).all(&is_done));
    for index in turns.filter(|&index| !is_done(index)) {
        signal_all(Signal::SIGSTOP);
        signal(labs[index].process_group(), Signal::SIGCONT);
        std::thread::sleep(MACHINES_SLICE);
    }
    signal_all(Signal::SIGCONT);
}

fn signal(group: i32, signal: Signal) {
    // It may have just exited.
    let _ = killpg(Pid::from_raw(group), signal);
}
