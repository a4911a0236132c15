//! Multicast on verbs: one inline send, and a spinning poll. perftest has no such mode on RoCE.

use std::future::poll_fn;
use std::net::TcpStream;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use fabricast_fabric::memory::{Carver, Pool};
use fabricast_fabric::{
    AddressHandle, Completion, Device, EventKind, Membership, Multicast, SendRequest, Token, verbs,
};
use fabricast_workload::{Seat, Stamp, Transport};

use crate::{group_of, wait_for_the_other};

const SIGNAL_EVERY: u64 = 16;

struct Datagrams {
    queue: Rc<dyn Multicast>,
    device: Rc<dyn Device>,
    to: AddressHandle,
    size: usize,
    pool: Pool,
    carver: Carver,
    sends: Vec<SendRequest>,
    completions: Vec<Completion>,
}

pub fn play(seat: &Seat, stream: TcpStream) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let (fabric, pool) = (
            verbs(seat.address.into(), Default::default())?,
            Pool::new(6 << 20, Default::default())?,
        );
        let device = fabric.open(Token(0), &pool)?;
        let queue = device.multicast(Token(1))?;
        let [ours, theirs] = [seat.plan.role, seat.plan.role.opposite()].map(group_of);
        for (group, membership) in [(ours, Membership::Full), (theirs, Membership::SendOnly)] {
            queue.join(group, membership)?;
            let answer = poll_fn(|cx| fabric.poll_event(cx)).await.kind;
            ensure!(answer == EventKind::Joined { group }, "cannot join {group}: {answer:?}");
        }
        let (to, size) = (queue.handle(theirs).context("no address")?, seat.plan.size);
        let (carver, sends, completions) = Default::default();
        wait_for_the_other(stream)?;
        seat.play(Datagrams { queue, device, to, size, pool, carver, sends, completions })
    })
}

impl Transport for Datagrams {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        let buffer = self.carver.cut(self.size, || self.pool.registered());
        let mut buffer = buffer.context("the pool is empty")?;
        stamp.write(&mut buffer);
        let (head, signal) = (buffer.freeze(0..self.size), stamp.0.is_multiple_of(SIGNAL_EVERY));
        self.sends.push(SendRequest { head, body: None, to: Some(self.to), inline: true, signal });
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.queue.post(&mut self.sends)?)
    }

    fn receive(&mut self, _: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        self.device.poll(&mut self.completions);
        for completion in self.completions.drain(..) {
            if let Completion::Datagrams { bytes, .. } = completion {
                each(Stamp::read(&bytes), bytes.len());
            }
        }
        Ok(())
    }

    /// The last send is not signalled, and would be lost with its queue.
    fn finish(&mut self) -> Result<()> {
        std::thread::sleep(std::time::Duration::from_millis(50));
        Ok(())
    }
}
