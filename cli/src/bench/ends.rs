//! The public API, as a workload's transport.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fabricast::{Decode, Encode, PublishError, Publisher, Schema, Subscriber};
use fabricast_workload::{Outcome, Plan, Role, Stamp, Transport};
use rkyv::{Archive, Serialize};

use super::node::Node;

/// How long the other end may take to appear, or to answer.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// After this long with no message, an end looks whether the others are still there.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Archive, Serialize, Schema)]
struct Typed {
    stamp: u64,
    filler: Vec<u8>,
}

/// An archive is a whole number of these, and a typed message at least one.
pub const TYPED_UNIT: usize = size_of::<ArchivedTyped>();

trait Stamped: Encode + Decode {
    fn of_size(size: usize) -> Box<Self>;
    fn set(&mut self, stamp: Stamp);
    fn read(message: &Self::Archived) -> (Stamp, usize);
}

impl Stamped for [u8] {
    fn of_size(size: usize) -> Box<Self> {
        vec![1; size].into()
    }

    fn set(&mut self, stamp: Stamp) {
        stamp.write(self);
    }

    fn read(message: &[u8]) -> (Stamp, usize) {
        (Stamp::read(message), message.len())
    }
}

impl Stamped for Typed {
    fn of_size(size: usize) -> Box<Self> {
        Box::new(Self { stamp: 0, filler: vec![1; size.saturating_sub(TYPED_UNIT)] })
    }

    fn set(&mut self, stamp: Stamp) {
        self.stamp = stamp.0;
    }

    fn read(message: &ArchivedTyped) -> (Stamp, usize) {
        (Stamp(message.stamp.into()), message.filler.len() + TYPED_UNIT)
    }
}

/// Sources and sinks have both too: an end knows the others as the subscribers of its publisher.
struct Ends<'a, T: ?Sized> {
    node: &'a mut Node,
    message: Box<T>,
    others: usize,
    publisher: Publisher<T>,
    subscriber: Subscriber<T>,
}

/// Plays one part of the run with this name.
pub fn play(node: &mut Node, run: &str, plan: &Plan, typed: bool) -> Result<Option<Outcome>> {
    if typed {
        plan.run(&mut Ends::<Typed>::connect(node, run, plan)?)
    } else {
        plan.run(&mut Ends::<[u8]>::connect(node, run, plan)?)
    }
}

impl<'a, T: Stamped + ?Sized> Ends<'a, T> {
    fn connect(node: &'a mut Node, run: &str, plan: &Plan) -> Result<Self> {
        let topic = |from: Role| format!("{run}.{from:?}");
        let (broker, others) = (node.broker.clone(), plan.others);
        let subscribe = || broker.subscribe(&topic(plan.role.opposite()));
        // An end that listens first subscribes last, so that a short run is not over unseen.
        let early = matches!(plan.role, Role::Source | Role::Ping).then(subscribe);
        let mut publisher = broker.publisher(&topic(plan.role))?;
        let skipping = |it: &Publisher<T>| it.audience().iter().filter(|it| it.skips).count();
        while let wanted = others + skipping(&publisher)
            && publisher.subscribers() < wanted
        {
            node.wait_for(PATIENCE, publisher.wait_for_subscribers(wanted))
                .context("the other end never came")??;
        }
        let subscriber = early.unwrap_or_else(subscribe)?;
        let message = T::of_size(if plan.role == Role::Sink { 0 } else { plan.size });
        Ok(Self { node, message, others, publisher, subscriber })
    }
}

impl<T: Stamped + ?Sized> Transport for Ends<'_, T> {
    #[inline]
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        let publisher = &mut self.publisher;
        self.message.set(stamp);
        match publisher.try_publish(&self.message) {
            Err(PublishError::Full { .. }) => {
                Ok(self.node.wait(publisher.publish(&self.message))?)
            }
            published => Ok(published?),
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.node.driver.as_mut().map(|driver| driver.poll());
        Ok(())
    }

    #[inline]
    fn receive(&mut self, may_wait: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        let subscriber = &mut self.subscriber;
        let mut batch = if may_wait {
            self.node.wait_for(SILENCE, subscriber.recv_batch()).transpose()?
        } else {
            match &mut self.node.driver {
                Some(driver) => drop(driver.poll()),
                None => std::thread::yield_now(),
            }
            subscriber.try_recv_batch()?
        };
        let is_deserted = batch.is_none() && self.publisher.subscribers() < self.others;
        ensure!(!is_deserted, "the other end has left");
        while let Some(messages) = batch {
            for message in messages {
                let (stamp, size) = T::read(message?);
                each(stamp, size);
            }
            // With its own thread, the broker could keep this going for ever.
            batch = if self.node.driver.is_some() { subscriber.try_recv_batch()? } else { None };
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(self.node.wait(self.publisher.flush())?)
    }
}
