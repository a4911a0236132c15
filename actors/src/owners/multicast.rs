//! Owns the datagram queue and its memberships, and joins again each group that fails.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use actix::{Actor, ActorContext, AsyncContext, Context, Handler, Message, SpawnHandle};
use fabricast_fabric::{Fault, Membership, Multicast};
use fabricast_wire::{Backoff, Resource, Time};

use super::{Tether, after};
use crate::Engine;

/// A subnet manager's query times out after three seconds.
const JOIN_TIME: Duration = Duration::from_secs(5);
/// A membership that has lasted this long is joined again at once when it fails.
const STABLE_AFTER: Duration = Duration::from_millis(100);
/// Our own leave may delete a group. Word of that must not end the membership that follows.
const STALE_WORD: Duration = Duration::from_secs(2);

struct Group {
    membership: Membership,
    joined_at: Option<Time>,
    backoff: Backoff,
    retry: Option<SpawnHandle>,
}

pub struct MulticastActor {
    multicast: Rc<dyn Multicast>,
    groups: BTreeMap<Ipv4Addr, Group>,
    engine: Engine,
    random: fastrand::Rng,
    tether: Tether,
}

pub enum MulticastMessage {
    Join(Ipv4Addr, Option<Membership>),
    Joined(Ipv4Addr),
    Failed(Ipv4Addr),
    /// The subnet administrator says so.
    Deleted(Ipv4Addr),
    Rejoin(Ipv4Addr),
    Remeasure,
    Stop,
}

impl MulticastActor {
    pub(super) fn new(
        multicast: Rc<dyn Multicast>,
        engine: &Engine,
        seed: u64,
        tether: Tether,
    ) -> Self {
        engine.lend_multicast(tether.owner, multicast.clone());
        let random = fastrand::Rng::with_seed(seed);
        Self { multicast, groups: BTreeMap::new(), engine: engine.clone(), random, tether }
    }

    fn leave(&mut self, address: Ipv4Addr, ctx: &mut Context<Self>) {
        self.engine.tell(|state| state.set_joined(self.tether.owner, address, None));
        self.multicast.leave(address);
        if let Some(group) = self.groups.get_mut(&address) {
            group.joined_at = None;
            group.retry.take().map(|retry| ctx.cancel_future(retry));
        }
    }

    fn join(&mut self, address: Ipv4Addr, ctx: &mut Context<Self>) {
        self.leave(address, ctx);
        let Some(group) = self.groups.get_mut(&address) else { return };
        match self.multicast.join(address, group.membership) {
            Ok(()) => {
                let give_up = move |actor: &mut Self, ctx: &mut _| actor.failed(address, ctx);
                group.retry = Some(after(JOIN_TIME, &self.engine, ctx, give_up));
            }
            Err(error) => {
                tracing::debug!(%error, group = %address);
                self.failed(address, ctx);
            }
        }
    }

    fn joined(&mut self, address: Ipv4Addr, ctx: &mut Context<Self>) {
        let Some(handle) = self.multicast.handle(address) else { return };
        let Some(group) = self.groups.get_mut(&address) else { return };
        group.joined_at = Some(self.engine.clock.now());
        group.retry.take().map(|retry| ctx.cancel_future(retry));
        self.engine.tell(|state| {
            state.set_joined(self.tether.owner, address, Some((handle, self.multicast.capacity())));
            state.report_recovery(Resource::Multicast);
            state.report_recovery(Resource::Group(address));
        });
    }

    fn failed(&mut self, address: Ipv4Addr, ctx: &mut Context<Self>) {
        let Some(group) = self.groups.get_mut(&address) else { return };
        let (resource, cause) = (Resource::Group(address), Fault::MulticastError(address));
        self.engine.tell(|state| state.report_fault(resource, cause));
        if group.joined_at.is_some_and(|at| self.engine.clock.now() - at >= STABLE_AFTER) {
            group.backoff.reset();
            return self.join(address, ctx);
        }
        let wait = group.backoff.wait(&mut self.random);
        self.leave(address, ctx);
        let retry = after(wait, &self.engine, ctx, move |actor, ctx| actor.join(address, ctx));
        self.groups.entry(address).and_modify(|group| group.retry = Some(retry));
    }
}

impl Actor for MulticastActor {
    type Context = Context<Self>;
}

impl Message for MulticastMessage {
    type Result = ();
}

impl Handler<MulticastMessage> for MulticastActor {
    type Result = ();

    fn handle(&mut self, message: MulticastMessage, ctx: &mut Context<Self>) {
        match message {
            MulticastMessage::Join(address, membership) => {
                self.leave(address, ctx);
                self.groups.remove(&address);
                if let Some(membership) = membership {
                    // Links serve meanwhile, so the ceiling can be high.
                    let backoff = Backoff::new(Duration::from_micros(200), Duration::from_secs(1));
                    self.groups.insert(
                        address,
                        Group { membership, joined_at: None, backoff, retry: None },
                    );
                    self.join(address, ctx);
                }
            }
            MulticastMessage::Joined(address) => self.joined(address, ctx),
            MulticastMessage::Failed(address) => self.failed(address, ctx),
            MulticastMessage::Deleted(address) => {
                let joined_at = self.groups.get(&address).and_then(|group| group.joined_at);
                if joined_at.is_some_and(|at| self.engine.clock.now() - at >= STALE_WORD) {
                    self.failed(address, ctx);
                }
            }
            MulticastMessage::Rejoin(address) => self.join(address, ctx),
            MulticastMessage::Remeasure => {
                self.engine.tell(|state| state.remeasure(self.tether.owner))
            }
            MulticastMessage::Stop => ctx.stop(),
        }
    }
}
