//! One seed's run of the simulator. The seed picks the topology, the workload and the faults. Then
//! the faults stop, and the cluster must converge with the promise kept and nothing leaked.

mod faults;
mod ledger;
mod service;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::Duration;

use fabricast::testing::{self, Host, Nic, Simulation, Transport};
use fabricast::{Broker, Config, ConfigBuilder, Event, Fault, Keys, Route, Routing};
use fastrand::Rng;
pub use faults::Trouble;
use ledger::Role;
use workload::{Phase, Program, ROUND, Stage};

/// The trace of the run, or the command that replays its failure.
pub fn run(seed: u64, verbose: bool) -> Result<u64, String> {
    catch_unwind(AssertUnwindSafe(|| Scenario::new(seed, verbose).play()))
        .map_err(|_| format!("seed {seed} failed; replay it with: ./x sim {seed}"))
}

enum Step {
    Strike(Trouble, Duration),
    End(Box<dyn FnOnce()>),
    /// The process, or with `true` its whole host, dies and starts again after that long.
    Kill(bool, Duration),
    Restart,
    AddPrograms,
}

struct Node {
    host: Host,
    broker: Option<Broker>,
    /// A restarted node gets a new name, so that the ledger can tell them apart.
    starts: usize,
}

struct Scenario {
    simulation: Simulation,
    nodes: Vec<Node>,
    stage: Rc<Stage>,
    config: ConfigBuilder,
    routing: Routing,
    topics: usize,
    timeout: Duration,
    span: Duration,
    random: Rng,
    verbose: bool,
}

impl Drop for Scenario {
    fn drop(&mut self) {
        // Tasks hold their hosts, and hosts their tasks.
        self.nodes.iter().for_each(|node| node.host.kill());
    }
}

impl Scenario {
    fn new(seed: u64, verbose: bool) -> Self {
        let (simulation, mut random) = (Simulation::new(seed), Rng::with_seed(!seed));
        simulation.set_latency(Duration::from_micros(*random.choice(&[1, 2, 2, 50, 400]).unwrap()));
        let usual = Nic {
            transport: if random.bool() { Transport::InfiniBand } else { Transport::Roce },
            mtu: 1024 << random.u8(..3),
            join_time: Duration::from_millis(*random.choice(&[0, 1, 200]).unwrap()),
            ..Nic::default()
        };
        let nodes = (0..random.usize(2..=6)).map(|_| {
            let nic =
                Nic { multicast: random.u8(..12) > 0, ..faults::random_nic(&usual, &mut random) };
            Node { host: simulation.add_host(nic), broker: None, starts: 0 }
        });
        let nodes: Vec<_> = nodes.collect();

        let timeout = Duration::from_secs(if random.u8(..10) == 0 { 10 } else { 2 });
        let routing = *random
            .choice(&[
                Routing::Auto,
                Routing::Multicast,
                Routing::Multicast,
                Routing::Link,
                Routing::Unicast,
            ])
            .unwrap();
        let mut config =
            Config::builder().bind(nodes[0].host.address()).peer_timeout(timeout).route(routing);
        if random.bool() {
            config = config.set("send_buffer", "64KiB");
        }
        if seed % 2 == 1 {
            config = config.keys(Keys::parse(format!("{seed:064x}")).unwrap());
        }
        if random.bool() {
            config = config.pool_size(1 << 20);
        }
        if random.u8(..4) == 0 || nodes.iter().any(|node| !node.host.nic().multicast) {
            config = config.peer(nodes[0].host.address());
        }
        let stage = Rc::new(Stage { uses_options: random.u8(..4) > 0, ..Stage::default() });
        if random.u8(..6) == 0 {
            config = config.repair_rate(random.usize(20_000_000..1_000_000_000));
        }
        let may_evict = random.u8(..3) == 0;
        stage.ledger.borrow_mut().may_evict = may_evict;
        let span =
            if may_evict { timeout * 3 } else { timeout.mul_f32(0.99 * random.f32().max(0.01)) };
        let topics = random.usize(1..=3);
        Self { simulation, nodes, stage, config, routing, topics, timeout, span, random, verbose }
    }

    fn say(&self, what: impl Display) {
        if self.verbose {
            println!("{:>14.6?}  {what}", self.simulation.now());
        }
    }

    fn play(mut self) -> u64 {
        self.say(format_args!("{:?}, faults for {:?}", self.config, self.span));
        (0..self.nodes.len()).for_each(|node| self.start(node));
        (0..self.random.usize(2..=6)).for_each(|_| self.add_programs(None));
        self.wait_for_matches();
        self.cause_trouble();
        self.converge();
        self.shut_down();
        self.simulation.trace()
    }

    fn start(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        node.starts += 1;
        let name = format!("{index}.{}", node.starts);
        let broker =
            testing::simulate(&node.host, &self.config.clone().name(&name).build().unwrap())
                .unwrap();
        let (mut events, simulation, verbose) =
            (broker.events(), self.simulation.clone(), self.verbose);
        node.host.spawn(async move {
            while let Some(event) = events.recv().await {
                if verbose {
                    println!("{:>14.6?}  {name}: {event}", simulation.now());
                }
                assert!(
                    !matches!(event, Event::Fault { cause: Fault::Protocol | Fault::Forgery, .. }),
                    "{event}"
                );
            }
        });
        node.broker = Some(broker);
        self.say(format_args!("{index} starts on {:?}", self.nodes[index].host.nic()));
    }

    /// A publisher, subscribers, and at times a requester and a responder, on that node or any.
    fn add_programs(&mut self, node: Option<usize>) {
        for kind in 0..5 {
            let host = node.unwrap_or(self.random.usize(..self.nodes.len()));
            let topic = self.random.usize(..self.topics);
            let Some(broker) = self.nodes[host].broker.clone() else { continue };
            let ledger = self.stage.ledger.borrow();
            let is_taken =
                ledger.publishers.iter().any(|it| *broker.name() == *it.node && it.topic == topic);
            let mut program = Program {
                number: if kind == 0 { ledger.publishers.len() } else { ledger.subscribers.len() },
                host: self.nodes[host].host.clone(),
                stage: self.stage.clone(),
                random: self.random.fork(),
                span: self.span,
            };
            drop(ledger);
            match kind {
                0 if !is_taken => self.say(program.start_publisher(&broker, host, topic)),
                1 | 2 => self.say(program.start_subscriber(&broker, host, topic)),
                3 if program.one_in(5) => program.start_responder(&broker, host),
                4 if program.one_in(5) => program.start_requester(&broker, host),
                _ => {}
            }
        }
    }

    fn first_unmatched(&self) -> Option<String> {
        let ledger = self.stage.ledger.borrow();
        let open = ledger.publishers.iter().filter(|it| !it.closed && !it.killed);
        open.into_iter().find_map(|it| {
            let matched: usize = it.audience.iter().map(|node| node.subscribers).sum();
            (matched
                != ledger.listeners(it.topic).filter(|(_, it)| it.wish.role != Role::Tap).count())
            .then(|| format!("topic {} on {} has {:?}", it.topic, it.node, it.audience))
        })
    }

    fn first_unanswered(&self) -> Option<String> {
        let host = *self.stage.unanswered.borrow().first()?;
        self.stage.responders.borrow().first().map(|_| format!("requests from {host} fail"))
    }

    fn wait_for_matches(&mut self) {
        let matched =
            self.simulation.run_until(Duration::from_secs(5), || self.first_unmatched().is_none());
        assert!(matched, "with no fault, {}", self.first_unmatched().unwrap_or_default());
        let mut ledger = self.stage.ledger.borrow_mut();
        for index in 0..ledger.publishers.len() {
            let owes = ledger
                .listeners(ledger.publishers[index].topic)
                .filter(|(_, it)| it.wish.role != Role::Tap)
                .map(|(number, _)| number)
                .collect();
            ledger.publishers[index].owes = owes;
        }
    }

    fn cause_trouble(&mut self) {
        self.stage.phase.set(Phase::Faulty);
        let (start, end) = (self.simulation.now(), self.simulation.now() + self.span);
        let mut plan = BTreeMap::new();
        let mut time = start;
        for number in 0..self.random.usize(1..=8) {
            // Half come on the heels of the last, in the middle of its recovery.
            let close = Duration::from_micros(self.random.u64(..100_000))
                .mul_f32(self.random.f32().powi(4));
            time = if self.random.bool() {
                end.min(time + close)
            } else {
                start + self.span.mul_f32(self.random.f32())
            };
            let lasting = (end - time.min(end)).mul_f32(self.random.f32().sqrt());
            let step = match self.random.u8(..20) {
                0 | 1 => Step::Kill(self.random.bool(), lasting),
                2..=4 => Step::AddPrograms,
                _ => Step::Strike(self.random.choice(Trouble::ALL).unwrap(), lasting),
            };
            plan.insert((time, number), (self.random.usize(..self.nodes.len()), step));
        }
        while let Some(((time, number), (node, step))) = plan.pop_first() {
            self.simulation.run_for(time - self.simulation.now());
            if let Some((later, step)) = self.take(node, step) {
                plan.insert((time + later, number), (node, step));
            }
        }
        self.simulation.run_for(end.saturating_sub(self.simulation.now()));
    }

    /// Gives the step that follows from it.
    fn take(&mut self, node: usize, step: Step) -> Option<(Duration, Step)> {
        let host = self.nodes[node].host.clone();
        match step {
            Step::Strike(trouble, lasting) => {
                let other = (node + self.random.usize(1..self.nodes.len())) % self.nodes.len();
                self.say(format_args!("{trouble:?} on {node} (and {other}) for {lasting:?}"));
                let hosts = [&host, &self.nodes[other].host];
                return Some((
                    lasting,
                    Step::End(trouble.strike(&self.simulation, hosts, lasting, &mut self.random)),
                ));
            }
            Step::End(end) => end(),
            Step::Kill(crashes, lasting) => {
                self.say(format_args!("{node} is killed for {lasting:?}; silently: {crashes}"));
                let broker = self.nodes[node].broker.take()?;
                host.set_frozen(crashes);
                host.kill();
                drop(broker);
                self.stage.has_killed.set(true);
                for hosts in [&self.stage.responders, &self.stage.unanswered] {
                    hosts.borrow_mut().retain(|each| *each != node);
                }
                let ledger = &mut *self.stage.ledger.borrow_mut();
                ledger
                    .publishers
                    .iter_mut()
                    .for_each(|it| it.killed |= it.host == node && !it.closed);
                ledger.subscribers.iter_mut().for_each(|it| it.gone |= it.host == node);
                return Some((lasting, Step::Restart));
            }
            Step::Restart => {
                host.set_frozen(false);
                host.set_has_device(true);
                self.start(node);
                self.add_programs(Some(node));
            }
            Step::AddPrograms => self.add_programs(None),
        }
        None
    }

    /// The first node that could be served by datagrams and is not.
    fn first_on_link(&self) -> Option<String> {
        let ledger = self.stage.ledger.borrow();
        ledger.publishers.iter().filter(|it| !it.closed && !it.killed).find_map(|publisher| {
            let listeners = ledger.listeners(publisher.topic);
            let hosts = listeners
                .filter(|(_, it)| it.wish.role == Role::Lossless)
                .map(|(_, it)| (it.host, &it.node));
            let remote: BTreeSet<_> = hosts.filter(|(host, _)| *host != publisher.host).collect();
            let wanted = matches!(self.routing, Routing::Multicast | Routing::Unicast)
                || (self.routing == Routing::Auto && remote.len() >= 2);
            let ours = self.nodes[publisher.host].host.nic();
            let hearing = remote.into_iter().filter(|(host, _)| {
                let theirs = self.nodes[*host].host.nic();
                wanted && ours.multicast && theirs.multicast && ours.mtu <= theirs.mtu
            });
            let on_link = |node: &str| {
                publisher
                    .audience
                    .iter()
                    .any(|it| it.node == node && it.queue.is_none() && it.route == Route::Link)
            };
            let (_, node) = hearing.into_iter().find(|(_, node)| on_link(node))?;
            Some(format!("{} still serves {node} by link", publisher.node))
        })
    }

    fn bytes_repaired(&self) -> u64 {
        self.nodes
            .iter()
            .flat_map(|node| &node.broker)
            .map(|it| it.stats().bytes_sent_as_repair)
            .sum()
    }

    fn converge(&mut self) {
        self.stage.phase.set(Phase::Converging);
        self.say("the faults have stopped");
        let deadline = self.simulation.now() + self.span + self.timeout + Duration::from_secs(20);
        loop {
            let repaired = self.bytes_repaired();
            self.simulation.run_for(ROUND + ROUND / 7);
            let problem = (self.stage.ledger.borrow().first_debt())
                .or_else(|| self.first_unmatched())
                .or_else(|| self.first_unanswered())
                .or_else(|| self.first_on_link())
                .or_else(|| {
                    (self.bytes_repaired() != repaired).then(|| "multicast still loses".into())
                })
                .or_else(|| self.first_with_spare_resources());
            let Some(problem) = problem else { return };
            assert!(self.simulation.now() < deadline, "no convergence: {problem}");
        }
    }

    /// A node needs its device, listener and datagram queue, and a link to each other node.
    fn first_with_spare_resources(&self) -> Option<String> {
        let (needed, mut held) =
            (2 + self.nodes.len(), self.nodes.iter().map(|it| it.host.resources()));
        held.position(|held| held != needed)
            .map(|node| format!("{node} does not hold {needed} resources"))
    }

    fn shut_down(&mut self) {
        self.stage.phase.set(Phase::Closing);
        self.simulation.run_for(ROUND * 2 + self.span / 4);
        let ledger = self.stage.ledger.borrow();
        assert!(
            ledger.publishers.iter().all(|it| it.closed || it.killed),
            "a publisher cannot close"
        );
        assert_eq!(ledger.first_debt(), None);
        drop(ledger);
        for node in &mut self.nodes {
            let broker = node.broker.take().unwrap();
            node.host
                .block_on(async move { drop(broker.shutdown(Duration::from_secs(2)).await) })
                .expect("a shutdown is stuck");
            self.simulation.run_for(Duration::from_millis(1));
            assert_eq!(node.host.resources(), 0, "resources outlive their broker");
        }
    }
}
