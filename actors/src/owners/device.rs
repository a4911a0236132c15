//! Owns the device. Unless the application drives the engine, it runs that too: a turn at a time
//! while there is work, else asleep.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{self, Poll, ready};

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Context, Handler, Message};
use fabricast_fabric::{Device, Time};

use super::Tether;
use crate::{Engine, Idle};

/// A device is not `Send`, as all in a mailbox must be.
pub type Hatch = Rc<Cell<Option<Rc<dyn Device>>>>;

pub struct DeviceActor {
    /// `None` between a fault and the rebuild. Timers and local subscribers carry on.
    device: Option<Rc<dyn Device>>,
    hatch: Hatch,
    engine: Engine,
    pump: Option<Idle>,
    _tether: Tether,
}

pub enum DeviceMessage {
    /// There is a device in the hatch.
    Adopt,
    Release,
    Stop,
}

impl DeviceActor {
    pub(super) fn new(engine: &Engine, pump: Option<Idle>, hatch: Hatch, tether: Tether) -> Self {
        Self { device: None, hatch, engine: engine.clone(), pump, _tether: tether }
    }
}

struct Pump {
    idle: Idle,
    last_busy: Time,
    was_busy: bool,
}

impl ActorFuture<DeviceActor> for Pump {
    type Output = ();

    fn poll(
        mut self: Pin<&mut Self>,
        actor: &mut DeviceActor,
        _: &mut Context<DeviceActor>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let engine = &actor.engine;
        let was_busy = std::mem::replace(&mut self.was_busy, true);
        if self.idle.sleeps_after(engine.last_turn() - self.last_busy) {
            ready!(engine.poll_work(cx));
            self.last_busy = engine.last_turn();
        } else if let (true, now) = engine.turn() {
            self.last_busy = now;
        } else {
            self.was_busy = false;
            if was_busy {
                // The future that the system blocks on is no task. It would wait for dozens of turns.
                return pin!(tokio::task::yield_now()).poll(cx);
            }
            self.idle.give_way();
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Actor for DeviceActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let last_busy = self.engine.last_turn();
        self.pump.map(|idle| ctx.spawn(Pump { idle, last_busy, was_busy: false }));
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
