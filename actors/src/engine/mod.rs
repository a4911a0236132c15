//! The streams, which outlive every resource, and one turn of the loop that moves them.

mod completions;
mod memory;
mod outlet;
mod outlets;
mod publishers;
mod reader;
mod reports;
mod resources;
mod shutdown;
mod subscribers;
mod subscription;
mod transfers;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use actix::Recipient;
use fabricast_fabric::{Alarm, Backlog, Clock, Completion};
use fabricast_wire::report::NodeReport;
use fabricast_wire::{Order, Output, Time};
use memory::PoolMemory;
use outlets::SendQueues;
use publishers::Publishers;
use shutdown::Phase;
pub use shutdown::{Patience, Undelivered};
use subscribers::Chutes;
use tokio::sync::oneshot;
use transfers::Transfers;

use crate::handoff::{Alarms, Bell, Command, Couch, Hub, lock};
use crate::owners::{Owner, Signal};

/// Heap blocks are given back after this many ticks with no traffic.
const TICKS_TO_TRIM: u32 = 4;

/// As coarse as the runtime's timers, so that a short one seldom interrupts a nap.
const TIMER_GRAIN: Duration = Duration::from_millis(1);

type Node = fabricast_wire::Node<PoolMemory, Chutes>;

pub(crate) struct State {
    pub node: Node,
    /// As read at the start of the turn.
    now: Time,
    clock: Rc<dyn Clock>,
    alarm: Box<dyn Alarm>,
    phase: Phase,
    hub: Arc<Hub>,
    supervisor: Recipient<Signal>,
    completions: Vec<Completion>,
    queues: SendQueues,
    publishers: Publishers,
    alarms: Alarms,
    surveys: BTreeMap<u64, oneshot::Sender<Vec<NodeReport>>>,
    quiet_ticks: u32,
    was_told: bool,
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
        let (memory, chutes) = (PoolMemory::new(hub.pool.clone()), Chutes::new(hub.pool.clone()));
        let state = State {
            node: Node::new(hub.settings.clone(), memory, chutes, now),
            now,
            clock: clock.clone(),
            alarm: clock.alarm(),
            phase: Phase::Running,
            hub: hub.clone(),
            supervisor,
            completions: Vec::new(),
            queues: SendQueues::new(hub.pool.clone()),
            publishers: Publishers::default(),
            alarms: Alarms::default(),
            surveys: BTreeMap::new(),
            quiet_ticks: 0,
            was_told: false,
        };
        Self { state: Rc::new(state.into()), clock, hub }
    }

    #[inline(always)]
    fn at_present(&self) -> RefMut<'_, State> {
        let (now, mut state) = (self.clock.now(), self.state.borrow_mut());
        state.now = now;
        state.node.set_time(now);
        state
    }

    /// For an actor with news. A turn follows.
    pub(crate) fn tell<T>(&self, news: impl FnOnce(&mut State) -> T) -> T {
        self.hub.wake_engine();
        let state = &mut *self.at_present();
        let result = catch_unwind(AssertUnwindSafe(|| news(state))).unwrap_or_else(|panic| {
            // Streams that were being changed cannot be trusted.
            state.phase = Phase::Stopped;
            state.supervisor.do_send(Signal::Stop);
            resume_unwind(panic)
        });
        state.node.unblock();
        state.was_told = true;
        result
    }

    /// Whether an actor has had news since the last call.
    pub fn take_was_told(&self) -> bool {
        std::mem::take(&mut self.state.borrow_mut().was_told)
    }

    #[inline]
    pub fn last_turn(&self) -> Time {
        self.state.borrow().now
    }

    /// Tells every handle that the broker has stopped, whether or not it was asked to.
    pub(crate) fn abort(&self) {
        if let Ok(mut state) = self.state.try_borrow_mut() {
            state.phase = Phase::Stopped;
            state.share_stats();
            state.publishers = Publishers::default();
            state.surveys.clear();
            state.node.subscribers.stop_all();
            state.queues.set_device(None);
        }
        self.hub.mark_stopped();
    }

    /// One bounded poll of the device, the publishers and the timers. True if there was work.
    /// It also gives the time at which it began.
    #[inline]
    pub fn turn(&self) -> (bool, Time) {
        let mut state = self.at_present();
        (state.turn(false), state.now)
    }

    /// Takes turns until one has had work, or else has the task woken by whatever happens next.
    pub fn poll_work(&self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            if let Some(polled) = self.at_present().work_or_sleep(cx) {
                return polled;
            }
        }
    }

    /// Takes a turn and, unless that has had work, blocks until there may be some. The actors do not
    /// run meanwhile. It gives whether the turn had work, or `None` if the device allows no nap.
    pub fn nap(&self, couch: &Couch, most: Duration) -> Option<bool> {
        let device = self.state.borrow().queues.device()?;
        // First, so that the time for the publishers' last look passes in the arming.
        if self.at_present().collect(true) {
            return Some(true);
        }
        device.arm();
        let mut state = self.at_present();
        let busy = state.turn(true) || !self.hub.wake_on_work(couch.waker());
        if !busy {
            state.share_stats();
            couch.nap(
                device.descriptor()?,
                (state.deadline() - state.now).max(TIMER_GRAIN).min(most),
            );
        }
        Some(busy)
    }

    /// Follows a sleep, whose waker would cost the next bell a system call.
    pub fn stay_awake(&self) {
        self.hub.wake_on_work(crate::UNWAKEABLE);
    }
}

impl State {
    /// `None` if something has happened since the turn.
    fn work_or_sleep(&mut self, cx: &mut Context<'_>) -> Option<Poll<()>> {
        if matches!(self.phase, Phase::Stopped) {
            return Some(Poll::Pending);
        } else if self.turn(true) {
            return Some(Poll::Ready(()));
        }
        self.share_stats();
        let (device, deadline) = (self.queues.device(), self.deadline());
        let is_quiet = self.hub.wake_on_work(cx.waker())
            && device.is_none_or(|device| device.poll_ready(cx).is_pending())
            && self.alarm.poll_until(deadline, cx).is_pending()
            && !self.collect(true);
        is_quiet.then_some(Poll::Pending)
    }

    fn deadline(&self) -> Time {
        // What is still unposted after a turn waits for registered memory.
        let retry = self.queues.is_loaded().then(|| self.now + Duration::from_millis(1));
        let timers = [retry, self.phase.deadline(), self.publishers.deadline(self.now)];
        timers.into_iter().flatten().fold(self.node.deadline(), Ord::min)
    }

    /// With `before_sleep`, publishers are asked to ring from now on.
    #[inline(never)]
    fn turn(&mut self, before_sleep: bool) -> bool {
        let mut busy = !matches!(self.phase, Phase::Running) && self.advance_shutdown();
        if matches!(self.phase, Phase::Stopped) {
            return busy;
        } else if self.hub.has_mail() {
            busy = true;
            self.read_mail();
        }
        busy |= self.collect(before_sleep);
        // What was just published should not wait behind a poll, which may be a system call.
        if busy && self.node.has_streams_waiting() {
            self.transmit(true);
        } else if busy {
            self.post();
        }
        let backlog = self.poll_device();
        busy |= self.take_completions();
        self.node.check_timers(&mut self.queues);
        if self.node.has_work() | self.queues.is_loaded() | self.node.subscribers.has_unannounced()
        {
            busy |= self.transmit(backlog != Backlog::None);
        }
        busy | (backlog == Backlog::Some)
    }

    /// True if there may be more to do.
    #[inline(never)]
    fn transmit(&mut self, datagrams_waiting: bool) -> bool {
        // First, because a closed link's queue must not be used.
        let had_outputs = self.dispatch();
        while let Err((owner, fault)) = self.queues.read() {
            self.failed(owner, fault);
        }
        let more = self.node.transmit(&mut self.queues, datagrams_waiting);
        self.post();
        self.node.subscribers.announce();
        had_outputs | self.dispatch() | more
    }

    #[inline(always)]
    fn post(&mut self) {
        while let Err((owner, fault)) = self.queues.post() {
            self.failed(owner, fault);
        }
    }

    #[inline(never)]
    fn read_mail(&mut self) {
        self.hub.open_mail();
        self.obey_commands();
        while let Some(bell) = self.hub.take_bell() {
            match bell {
                Bell::Published(stream) => self.publishers.watch(stream),
                Bell::Consumed(source) => self.node.consumed(source),
            }
        }
    }

    fn obey_commands(&mut self) {
        while let Some(command) = self.hub.take_command() {
            match command {
                Command::Publish { topic, tag, terms, collector } => {
                    self.add_publisher(topic, tag, terms, collector)
                }
                Command::Subscribe { id, interest, manner, chute } => {
                    self.node.subscribers.add(id, &interest, manner, chute);
                    self.node.subscribe(id, interest);
                }
                Command::Alarm(time, waker) => {
                    self.alarms.set(time, waker);
                    self.ring_alarms();
                }
                Command::Survey(whom, sections, asker) => {
                    let number = self.hub.next_id();
                    self.surveys.insert(number, asker);
                    self.node.survey(number, &whom, sections);
                }
                Command::Announce(id) => self.node.subscribers.announce_to(id),
                Command::Unsubscribe(id) => {
                    self.node.unsubscribe(id);
                    self.node.subscribers.remove(id);
                }
                Command::Seeds(addresses) => self.node.set_seeds(&addresses),
                Command::Shutdown(patience) => self.phase.ask(patience, self.now),
            }
        }
    }

    /// True if there was any output.
    fn dispatch(&mut self) -> bool {
        let any = self.node.has_output();
        while let Some(output) = self.node.take_output() {
            self.carry_out(output);
        }
        any
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::Named { link, name } => drop(lock(&self.hub.journal).links.insert(link, name)),
            Output::Read { link, piece, from } => {
                if let Err(fault) = self.queues.want(Owner::Link(link), piece, from) {
                    self.failed(Owner::Link(link), fault);
                }
            }
            Output::WasRead { link } => {
                self.queues.transfers(Owner::Link(link)).map(Transfers::close_oldest);
                self.node.unblock();
            }

            Output::Released { stream, release } => {
                self.quiet_ticks = 0;
                self.publishers.release(stream, release);
                self.phase.note_progress(self.now);
            }
            Output::AudienceChanged { stream, roll } => self.set_audience(stream, roll),
            Output::HeldBack { stream, by } => self.publishers.update(stream, |it| it.held_by = by),
            Output::Abandoned { stream, node, name, received, taken } => {
                self.publishers.update(stream, |it| it.abandon(node, name, received, taken))
            }
            Output::Departed { stream, node, name, taken } => {
                self.publishers.update(stream, |it| it.depart(node, name, taken))
            }
            Output::Resumed { stream, node } => {
                self.publishers.update(stream, |it| it.resume(node))
            }
            Output::WrittenOff { stream, node } => {
                self.publishers.update(stream, |it| it.write_off(node))
            }
            Output::Finished { stream } => self.finish_publisher(stream),
            Output::PublisherMismatch { stream, mismatch } => {
                self.publishers.update(stream, |progress| progress.mismatch = Some(mismatch));
            }

            Output::Order(order) => {
                if let Order::Close { link } = order {
                    self.queues.remove(Owner::Link(link));
                    lock(&self.hub.journal).links.remove(&link);
                }
                self.supervisor.do_send(Signal::Order(order));
            }
            Output::Event(event) => self.hub.report(*event),
            Output::Asked(asked) => self.answer(asked),
            Output::Surveyed { survey, reports } => {
                // Whoever asked may have given up.
                let _ = self.surveys.remove(&survey).map(|asker| asker.send(reports));
            }
            Output::Discovered => self.hub.mark_discovered(),
            Output::Alarm => self.ring_alarms(),
            Output::Tick => self.tick(),
        }
    }

    fn ring_alarms(&mut self) {
        self.node.set_alarm(self.alarms.ring(self.now));
    }

    fn tick(&mut self) {
        self.hub.pool.trim_long();
        self.tidy_publishers();
        self.share_stats();
        let has_delivered = std::mem::take(&mut self.node.subscribers.has_delivered);
        self.quiet_ticks = if has_delivered { 1 } else { self.quiet_ticks.saturating_add(1) };
        if self.quiet_ticks == TICKS_TO_TRIM {
            self.hub.pool.trim();
        }
    }
}
