//! Owns the device, and runs the engine: a turn at a time while there is work, else asleep.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll};
use std::time::Instant;

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Context, Handler, Message};
use fabricast_fabric::{Alarm, Device};

use super::Tether;
use crate::Engine;
use crate::engine::State;

/// A device is not `Send`, as all in a mailbox must be.
pub type Hatch = Rc<Cell<Option<Rc<dyn Device>>>>;

pub struct DeviceActor {
    /// `None` between a fault and the rebuild. Timers and local subscribers carry on.
    device: Option<Rc<dyn Device>>,
    hatch: Hatch,
    engine: Engine,
    alarm: Box<dyn Alarm>,
    last_busy: Instant,
    _tether: Tether,
}

pub enum DeviceMessage {
    /// There is a device in the hatch.
    Adopt,
    Release,
    Stop,
}

impl DeviceActor {
    pub(super) fn new(engine: &Engine, hatch: Hatch, tether: Tether) -> Self {
        let (alarm, last_busy) = (engine.clock.alarm(), engine.clock.now());
        Self { device: None, hatch, engine: engine.clone(), alarm, last_busy, _tether: tether }
    }

    /// True if the task will be woken by whatever happens next.
    fn turn_or_sleep(&mut self, state: &mut State, cx: &mut task::Context<'_>) -> bool {
        let has_spun = state.now() - self.last_busy >= state.spin;
        if state.turn(has_spun) {
            self.last_busy = state.now();
            return false;
        } else if !has_spun {
            // Whoever has the next work for us may be waiting for this core.
            std::thread::yield_now();
            return false;
        }
        state.share_counters();
        self.engine.hub.wake_on_work(cx.waker())
            && self.device.as_ref().is_none_or(|device| device.poll_ready(cx).is_pending())
            && self.alarm.poll_until(state.deadline(), cx).is_pending()
    }
}

struct Pump;

impl ActorFuture<DeviceActor> for Pump {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut DeviceActor,
        _: &mut Context<DeviceActor>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let engine = actor.engine.clone();
        if !engine.at_present(|state| state.is_stopped() || actor.turn_or_sleep(state, cx)) {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Actor for DeviceActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(Pump);
    }
}

impl Message for DeviceMessage {
    type Result = ();
}

impl Handler<DeviceMessage> for DeviceActor {
    type Result = ();

    fn handle(&mut self, message: DeviceMessage, ctx: &mut Context<Self>) {
        match message {
            DeviceMessage::Adopt => self.device = self.hatch.take(),
            DeviceMessage::Release => self.device = None,
            DeviceMessage::Stop => ctx.stop(),
        }
    }
}
