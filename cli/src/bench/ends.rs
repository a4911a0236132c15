//! The public API, as a workload's transport.

use std::time::Duration;

use anyhow::{Context, Result};
use fabricast::{Decode, Encode, PublishError, Publisher, Schema, Subscriber};
use fabricast_workload::{Outcome, Plan, Role, Stamp, Transport};
use rkyv::{Archive, Serialize};

use super::node::Node;

/// How long the other end may take to appear, or stay silent once it has.
pub const PATIENCE: Duration = Duration::from_secs(30);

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

struct Ends<'a, T: ?Sized> {
    node: &'a mut Node,
    message: Box<T>,
    publisher: Option<Publisher<T>>,
    subscriber: Option<Subscriber<T>>,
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
        let subscriber = (plan.role != Role::Source)
            .then(|| node.broker.subscribe(&topic(plan.role.opposite())));
        let publisher = (plan.role != Role::Sink).then(|| node.broker.publisher(&topic(plan.role)));
        let (mut publisher, subscriber) = (publisher.transpose()?, subscriber.transpose()?);
        if let Some(publisher) = &mut publisher {
            node.wait_for(PATIENCE, publisher.wait_for_subscribers(plan.others))
                .context("the other end never came")??;
        }
        Ok(Self { node, message: T::of_size(plan.size), publisher, subscriber })
    }
}

impl<T: Stamped + ?Sized> Transport for Ends<'_, T> {
    #[inline]
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        let publisher = self.publisher.as_mut().context("a sink sends nothing")?;
        self.message.set(stamp);
        match publisher.try_publish(&self.message) {
            Err(PublishError::Full) => Ok(self.node.wait(publisher.publish(&self.message))?),
            published => Ok(published?),
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.node.driver.as_mut().map(|driver| driver.poll());
        Ok(())
    }

    #[inline]
    fn receive(&mut self, may_wait: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        let subscriber = self.subscriber.as_mut().context("a source receives nothing")?;
        let mut batch = if may_wait {
            let batch = self.node.wait_for(PATIENCE, subscriber.recv_batch());
            Some(batch.context("the other end has gone silent")??)
        } else {
            match &mut self.node.driver {
                Some(driver) => drop(driver.poll()),
                None => std::thread::yield_now(),
            }
            subscriber.try_recv_batch()?
        };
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
        self.publisher.take().map_or(Ok(()), |publisher| Ok(self.node.wait(publisher.close())?))
    }
}
