//! The `sim` back end: many hosts on one thread, on virtual time, all from one seed.
//!
//! It is stricter than hardware. A run panics as soon as a program breaks a rule of ConnectX or
//! InfiniBand, even one that Soft-RoCE forgives.

mod clock;
mod device;
mod host;
mod link;
mod multicast;
mod send_queue;
mod world;

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use crossbeam_queue::SegQueue;
pub use host::{Conditions, Host, Nic, Transport};
use tokio::task::LocalSet;
use world::{Shared, World};

use crate::sealed::audit;

/// More polls than this at one instant are a loop that would never let time pass.
const LONGEST_INSTANT: usize = 2_000_000;

/// The tasks of one host.
struct Process {
    tasks: Option<LocalSet>,
    waker: Waker,
    runner: fn(&mut dyn FnMut()),
}

struct Ready(usize, Arc<SegQueue<usize>>);

impl Wake for Ready {
    fn wake(self: Arc<Self>) {
        self.1.push(self.0);
    }
}

/// A network of simulated hosts. Time passes only inside its `run` methods.
#[derive(Clone)]
pub struct Simulation {
    processes: Rc<RefCell<Vec<Process>>>,
    ready: Arc<SegQueue<usize>>,
    world: Shared,
}

impl Simulation {
    /// A network with a latency of 2 µs. The same seed and calls give the same run.
    pub fn new(seed: u64) -> Self {
        audit::start();
        Self {
            processes: Rc::default(),
            ready: Arc::default(),
            world: Rc::new(World::new(seed).into()),
        }
    }

    /// Sets the time that a packet takes from one host to another.
    pub fn set_latency(&self, latency: Duration) {
        self.world.borrow_mut().latency = latency;
    }

    /// Adds a host with one NIC.
    pub fn add_host(&self, nic: Nic) -> Host {
        let index = self.world.borrow_mut().add_host(nic);
        let waker = Arc::new(Ready(index, self.ready.clone())).into();
        self.processes.borrow_mut().push(Process {
            tasks: Some(LocalSet::new()),
            waker,
            runner: |run| run(),
        });
        Host { simulation: self.clone(), index }
    }

    /// Every group of every InfiniBand host fails at once. Joins and new connections fail until the
    /// manager is back. If the LIDs change, those hosts' links die too.
    pub fn restart_subnet_manager(&self, away_for: Duration, changes_lids: bool) {
        self.world.borrow_mut().restart_subnet_manager(away_for, changes_lids);
    }

    /// The virtual time since the start.
    pub fn now(&self) -> Duration {
        self.world.borrow().now
    }

    /// A hash of everything that has crossed the fabric, and when.
    pub fn trace(&self) -> u64 {
        std::hash::Hasher::finish(&self.world.borrow().trace)
    }

    /// How many packets and datagrams all hosts have sent.
    pub fn packets(&self) -> u64 {
        self.world.borrow().packets
    }

    /// How many nonces were used on this thread since the simulation was made. None may repeat.
    pub fn nonces(&self) -> usize {
        audit::count()
    }

    /// Shows `tamper` each packet and datagram as it arrives, with the index of its receiver and
    /// whether it is a datagram. It may change it.
    pub fn tamper(&self, tamper: impl FnMut(usize, bool, &mut Vec<u8>) + 'static) {
        self.world.borrow_mut().tamper = Some(Box::new(tamper));
    }

    /// Lets virtual time pass.
    pub fn run_for(&self, time: Duration) {
        self.run_until(time, || false);
    }

    /// Runs until the condition holds, and says whether it did within `timeout`.
    ///
    /// # Panics
    /// When a rule of the hardware is broken.
    pub fn run_until(&self, timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
        let deadline = self.now() + timeout;
        self.run_ready_tasks();
        while !condition() {
            loop {
                if !self.world.borrow_mut().step(deadline) {
                    return false;
                } else if self.run_ready_tasks() {
                    break;
                }
            }
        }
        true
    }

    /// True if any was ready.
    fn run_ready_tasks(&self) -> bool {
        let mut polls = 0;
        while let Some(index) = self.ready.pop() {
            polls += 1;
            assert!(polls < LONGEST_INSTANT, "host {index} is busy for ever at {:?}", self.now());
            if !self.world.borrow().hosts[index].frozen {
                let runner = self.processes.borrow()[index].runner;
                self.with_tasks(index, |tasks, waker| {
                    runner(&mut || _ = Pin::new(&mut *tasks).poll(&mut Context::from_waker(waker)));
                });
            }
        }
        assert!(
            !audit::REPEATED.take(),
            "at {:?}, a nonce was used twice with one key",
            self.now()
        );
        let violation = self.world.borrow_mut().violation.take();
        violation.inspect(|violation| panic!("at {:?}, {violation}", self.now()));
        polls > 0
    }

    fn with_tasks<T>(&self, index: usize, action: impl FnOnce(&mut LocalSet, &Waker) -> T) -> T {
        let (tasks, waker) = {
            let process = &mut self.processes.borrow_mut()[index];
            (process.tasks.take(), process.waker.clone())
        };
        let mut tasks = tasks.expect("a host's task cannot run the simulation, or its own host");
        let result = action(&mut tasks, &waker);
        self.processes.borrow_mut()[index].tasks = Some(tasks);
        result
    }
}
