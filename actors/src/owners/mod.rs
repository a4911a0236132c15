//! Each id, QP and CQ has one owning actor, and dies with it. The supervisor starts and replaces
//! them.

mod device;
mod listener;
mod multicast;
mod peer;
mod recovery;
mod supervisor;

use std::future::poll_fn;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Message, SpawnHandle};
use fabricast_fabric::{Fault, Token};
use fabricast_wire::{LinkId, Order};
pub use recovery::{Recovery, recovery_for};
pub use supervisor::SupervisorActor;

use crate::Engine;

/// Whose a resource is. The numbers are never used twice, so a late event finds nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Device(u64),
    Listener(u64),
    Multicast(u64),
    Link(LinkId),
}

impl From<Owner> for Token {
    #[inline]
    fn from(owner: Owner) -> Self {
        Self(match owner {
            Owner::Device(generation) => generation << 2,
            Owner::Listener(generation) => generation << 2 | 1,
            Owner::Multicast(generation) => generation << 2 | 2,
            Owner::Link(link) => link.0 << 2 | 3,
        })
    }
}

impl From<Token> for Owner {
    #[inline]
    fn from(Token(token): Token) -> Self {
        match token & 3 {
            0 => Self::Device(token >> 2),
            1 => Self::Listener(token >> 2),
            2 => Self::Multicast(token >> 2),
            _ => Self::Link(LinkId(token >> 2)),
        }
    }
}

/// To the supervisor.
pub enum Signal {
    Order(Order),
    Fault(Owner, Fault),
    /// The listener has started an actor for a link.
    Adopt(LinkId, Addr<peer::PeerActor>),
    /// An actor has gone, whether it was told to or panicked.
    Exited(Owner),
    Stop,
}

impl Message for Signal {
    type Result = ();
}

/// Held by each owning actor as its last field, so that the supervisor hears when all else of it
/// has been dropped. actix's own `Supervisor` would not notice a panic.
struct Tether {
    owner: Owner,
    supervisor: Addr<SupervisorActor>,
}

impl Drop for Tether {
    fn drop(&mut self) {
        self.supervisor.do_send(Signal::Exited(self.owner));
    }
}

/// Like actix's `run_later`, but on the engine's clock.
fn after<A: Actor<Context = Context<A>>>(
    wait: Duration,
    engine: &Engine,
    ctx: &mut Context<A>,
    action: impl FnOnce(&mut A, &mut Context<A>) + 'static,
) -> SpawnHandle {
    let (mut alarm, deadline) = (engine.clock.alarm(), engine.clock.now() + wait);
    let timer = actix::fut::wrap_future::<_, A>(poll_fn(move |cx| alarm.poll_until(deadline, cx)));
    ctx.spawn(timer.map(|(), actor, ctx| action(actor, ctx)))
}
