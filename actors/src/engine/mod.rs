//! The streams, which outlive every resource, and one turn of the loop that moves them.

mod memory;
mod outlet;
mod outlets;
mod publishers;
mod resources;
mod subscribers;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use actix::Recipient;
use fabricast_fabric::memory::Bytes;
use fabricast_fabric::{Alarm, Backlog, Clock, Completion, Device, Fault};
use fabricast_wire::{Node, Order, Output, Resource, Source};
use memory::PoolMemory;
use outlets::SendQueues;
use publishers::Publishers;
use subscribers::Subscribers;

use crate::handoff::{Abandoned, Bell, Command, Hub, Post, lock};
use crate::owners::{Owner, Signal};

/// At shutdown, how long publishers may make no progress; then how long a goodbye may take.
const LINGER: Duration = Duration::from_secs(2);
const FAREWELL: Duration = Duration::from_secs(1);
/// Heap blocks are given back after this many ticks with no traffic.
const TICKS_TO_TRIM: u32 = 4;

enum Phase {
    Running,
    Closing,
    Lingering { until: Instant },
    Leaving { until: Instant },
    Stopped,
}

pub(crate) struct State {
    pub node: Node<PoolMemory>,
    /// As read at the start of the turn.
    now: Instant,
    clock: Rc<dyn Clock>,
    alarm: Box<dyn Alarm>,
    phase: Phase,
    hub: Arc<Hub>,
    supervisor: Recipient<Signal>,
    device: Option<Weak<dyn Device>>,
    completions: Vec<Completion>,
    queues: SendQueues,
    publishers: Publishers,
    subscribers: Subscribers,
    outages: BTreeMap<Resource, (Fault, Instant)>,
    quiet_ticks: u32,
}

/// A broker's state, shared by the actors on its thread.
#[derive(Clone)]
pub struct Engine {
    state: Rc<RefCell<State>>,
    pub(crate) clock: Rc<dyn Clock>,
    pub hub: Arc<Hub>,
}

impl Engine {
    pub(crate) fn new(hub: Arc<Hub>, clock: Rc<dyn Clock>, supervisor: Recipient<Signal>) -> Self {
        let now = clock.now();
        let state = State {
            node: Node::new(hub.settings.clone(), PoolMemory::new(hub.pool.clone()), now),
            now,
            clock: clock.clone(),
            alarm: clock.alarm(),
            phase: Phase::Running,
            hub: hub.clone(),
            supervisor,
            device: None,
            completions: Vec::new(),
            queues: SendQueues::new(hub.pool.clone()),
            publishers: Publishers::default(),
            subscribers: Subscribers::default(),
            outages: BTreeMap::new(),
            quiet_ticks: 0,
        };
        Self { state: Rc::new(state.into()), clock, hub }
    }

    #[inline]
    pub(crate) fn at_present<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.borrow_mut();
        state.now = self.clock.now();
        let now = state.now;
        state.node.set_time(now);
        action(&mut state)
    }

    /// For an actor with news. A turn follows.
    pub(crate) fn tell<T>(&self, news: impl FnOnce(&mut State) -> T) -> T {
        self.hub.wake_engine();
        self.at_present(|state| {
            let result = catch_unwind(AssertUnwindSafe(|| news(state))).unwrap_or_else(|panic| {
                // Streams that were being changed cannot be trusted.
                state.phase = Phase::Stopped;
                state.supervisor.do_send(Signal::Stop);
                resume_unwind(panic)
            });
            state.node.unblock();
            result
        })
    }

    #[inline]
    pub fn last_turn(&self) -> Instant {
        self.state.borrow().now
    }

    /// Tells every handle that the broker has stopped, whether or not it was asked to.
    pub(crate) fn abort(&self) {
        if let Ok(mut state) = self.state.try_borrow_mut() {
            state.phase = Phase::Stopped;
            state.share_counters();
            (state.publishers, state.subscribers) = Default::default();
        }
        self.hub.mark_stopped();
    }

    /// One bounded poll of the device, the publishers and the timers. True if there was work.
    #[inline]
    pub fn turn(&self) -> bool {
        self.at_present(|state| !state.is_stopped() && state.turn(false))
    }

    /// Takes turns until one has had work, or else has the task woken by whatever happens next.
    pub fn poll_work(&self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            if let Some(polled) = self.at_present(|state| state.work_or_sleep(cx)) {
                return polled;
            }
        }
    }
}

impl State {
    fn is_stopped(&self) -> bool {
        matches!(self.phase, Phase::Stopped)
    }

    /// `None` if something has happened since the turn.
    fn work_or_sleep(&mut self, cx: &mut Context<'_>) -> Option<Poll<()>> {
        if self.is_stopped() {
            return Some(Poll::Pending);
        } else if self.turn(true) {
            return Some(Poll::Ready(()));
        }
        self.share_counters();
        let (device, deadline) = (self.device.as_ref().and_then(Weak::upgrade), self.deadline());
        let is_quiet = self.hub.wake_on_work(cx.waker())
            && device.is_none_or(|device| device.poll_ready(cx).is_pending())
            && self.alarm.poll_until(deadline, cx).is_pending()
            && !self.collect(true);
        is_quiet.then_some(Poll::Pending)
    }

    fn deadline(&self) -> Instant {
        // What is still unposted after a turn waits for registered memory.
        let retry = self.queues.is_loaded().then(|| self.now + Duration::from_millis(1));
        let phase = match self.phase {
            Phase::Lingering { until } | Phase::Leaving { until } => Some(until),
            Phase::Running | Phase::Closing | Phase::Stopped => None,
        };
        let timers = [retry, phase, self.publishers.deadline(self.now)];
        timers.into_iter().flatten().fold(self.node.deadline(), Ord::min)
    }

    /// With `before_sleep`, publishers are asked to ring from now on.
    #[inline]
    fn turn(&mut self, before_sleep: bool) -> bool {
        let mut busy = self.hub.has_mail();
        if busy {
            self.read_mail();
        }
        busy |= self.collect(before_sleep);
        if busy {
            // What was just published should not wait behind a poll, which may be a system call.
            self.transmit(true);
        }
        let backlog = self.poll_device();
        busy |= self.take_completions();
        self.node.check_timers(&mut self.queues);
        if self.node.has_work() || self.queues.is_loaded() {
            busy |= self.transmit(backlog != Backlog::None);
        }
        self.advance_shutdown() || busy || backlog == Backlog::Some
    }

    #[inline]
    fn poll_device(&mut self) -> Backlog {
        let device = self.device.as_ref().and_then(Weak::upgrade);
        device.map_or(Backlog::None, |device| device.poll(&mut self.completions))
    }

    #[inline]
    fn take_completions(&mut self) -> bool {
        if self.completions.is_empty() {
            return false;
        }
        self.completions.reverse();
        while let Some(completion) = self.completions.pop() {
            self.complete(completion);
        }
        self.dispatch();
        true
    }

    #[inline]
    fn complete(&mut self, completion: Completion) {
        match completion {
            Completion::Datagrams { bytes, stride } => {
                for start in (0..bytes.len().max(1)).step_by(stride.max(1)) {
                    self.node.receive_datagram(&bytes, start..bytes.len().min(start + stride));
                }
            }
            Completion::Packet { token, bytes } => {
                if let Owner::Link(link) = token.into() {
                    self.node.receive_packet(link, &bytes);
                }
            }
            Completion::Sent { token, slots } | Completion::Read { token, slots, .. } => {
                if let Some(outlet) = self.queues.get(token.into()) {
                    outlet.completed(slots);
                    self.node.unblock();
                }
            }
            Completion::Failed { token, fault } => self.failed(token.into(), fault),
        }
    }

    /// True if there may be more to do.
    #[inline]
    fn transmit(&mut self, datagrams_waiting: bool) -> bool {
        let more = self.node.transmit(&mut self.queues, datagrams_waiting);
        let mut failures = Vec::new();
        self.queues.post(|owner, fault| failures.push((owner, fault)));
        while let Some((owner, fault)) = failures.pop() {
            self.failed(owner, fault);
        }
        self.dispatch() || more
    }

    fn read_mail(&mut self) {
        self.obey_commands();
        while let Some(bell) = self.hub.take_bell() {
            match bell {
                Bell::Published(stream) => self.publishers.watch(stream),
                Bell::Consumed(source) => self.give_credit(source),
            }
        }
    }

    #[inline(never)]
    fn obey_commands(&mut self) {
        while let Some(command) = self.hub.take_command() {
            match command {
                Command::Publish { topic, tag, collector } => {
                    self.add_publisher(topic, tag, collector)
                }
                Command::Subscribe { id, topic, tag, chute } => {
                    self.subscribers.add(id, chute);
                    self.node.subscribe(id, topic, tag);
                }
                Command::Unsubscribe(id) => {
                    self.node.unsubscribe(id);
                    self.subscribers.remove(id).into_iter().for_each(|it| self.give_credit(it));
                }
                Command::Shutdown if matches!(self.phase, Phase::Running) => {
                    self.phase = Phase::Closing
                }
                Command::Shutdown => {}
            }
        }
    }

    fn give_credit(&mut self, source: Source) {
        if let Some(offset) = self.subscribers.consumed(source) {
            self.node.consumed(source, offset);
        }
    }

    #[inline]
    fn dispatch(&mut self) -> bool {
        let any = self.node.has_output();
        if any {
            self.carry_out_all();
        }
        any
    }

    fn carry_out_all(&mut self) {
        while let Some(output) = self.node.take_output() {
            self.carry_out(output);
        }
        self.subscribers.announce();
    }

    #[inline]
    fn carry_out(&mut self, output: Output<Bytes>) {
        match output {
            Output::Deliver { source, item, through, report } => {
                self.quiet_ticks = 0;
                self.subscribers.deliver(source, item, (through, report), &self.hub.pool);
                // Subscribers that start later get no letter, and so send no receipt.
                if report {
                    self.give_credit(source);
                }
            }
            Output::Attach { subscription, origin, start } => {
                self.subscribers.attach(subscription, origin, start);
            }
            Output::Detach { source } => self.subscribers.detach(source),
            Output::SubscriberMismatch { subscription, mismatch } => {
                self.subscribers.post(subscription, Post::Mismatch(mismatch));
            }

            Output::Released { stream, offset } => {
                self.quiet_ticks = 0;
                self.publishers.release(stream, offset);
                if let Phase::Lingering { until } = &mut self.phase {
                    *until = self.now + LINGER;
                }
            }
            Output::AudienceChanged { stream } => self.refresh_audience(stream),
            Output::Abandoned { stream, node, name, received } => {
                self.publishers.update(stream, |it| {
                    it.abandon(Abandoned { node, name, received, has_gap: false })
                });
            }
            Output::Resumed { stream, node, with_gap } => {
                self.publishers.update(stream, |it| it.resume(node, with_gap))
            }
            Output::Finished { stream } => self.finish_publisher(stream),
            Output::PublisherMismatch { stream, mismatch } => {
                self.publishers.update(stream, |progress| progress.mismatch = Some(mismatch));
            }

            Output::Order(order) => {
                if let Order::Close { link } = order {
                    self.queues.remove(Owner::Link(link));
                }
                self.supervisor.do_send(Signal::Order(order));
            }
            Output::Event(event) => self.hub.report(*event),
            Output::Discovered => self.hub.mark_discovered(),
            Output::Tick => self.tick(),
        }
    }

    fn tick(&mut self) {
        self.tidy_publishers();
        self.share_counters();
        self.quiet_ticks += 1;
        if self.quiet_ticks == TICKS_TO_TRIM {
            self.hub.pool.trim();
        }
    }

    fn share_counters(&self) {
        *lock(&self.hub.counters) = self.node.counters();
    }

    /// True if it took a step.
    #[inline]
    fn advance_shutdown(&mut self) -> bool {
        self.phase = match self.phase {
            Phase::Closing => {
                self.close_publishers();
                Phase::Lingering { until: self.now + LINGER }
            }
            Phase::Lingering { until } if self.publishers.is_empty() || until <= self.now => {
                self.node.leave();
                Phase::Leaving { until: self.now + FAREWELL }
            }
            Phase::Leaving { until } if self.node.is_gone() || until <= self.now => {
                self.supervisor.do_send(Signal::Stop);
                Phase::Stopped
            }
            _ => return false,
        };
        true
    }
}
