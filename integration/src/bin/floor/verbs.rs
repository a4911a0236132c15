//! Verbs, with one inline send and a poll that spins or waits for an event. perftest cannot multicast on RoCE.

use std::future::poll_fn;
use std::net::TcpStream;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use fabricast_fabric::memory::{Carver, Pool};
use fabricast_fabric::{
    AddressHandle, Completion, Device, EventKind, Fabric, Membership, SendQueue, SendRequest,
    Token, verbs,
};
use fabricast_workload::{Role, Seat, Stamp, Transport};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{PORT, group_of, wait_for_the_other};

const SIGNAL_EVERY: u64 = 16;

/// Where an end sends.
struct Way {
    queue: Rc<dyn SendQueue>,
    to: Option<AddressHandle>,
}

struct Verbs {
    way: Way,
    device: Rc<dyn Device>,
    size: usize,
    sleeps: bool,
    pool: Pool,
    carver: Carver,
    sends: Vec<SendRequest>,
    completions: Vec<Completion>,
}

pub fn play(seat: &Seat, multicast: bool, stream: TcpStream) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let fabric = verbs(seat.address.into(), Default::default())?;
        let pool = Pool::new(6 << 20, Default::default())?;
        let device = fabric.open(Token(0), &pool)?;
        let way = if multicast {
            join(seat, &*fabric, &*device).await?
        } else {
            connect(seat, &*fabric, &*device, stream.try_clone()?).await?
        };
        wait_for_the_other(stream)?;
        seat.play(Verbs {
            way,
            device,
            size: seat.plan.size,
            sleeps: seat.system.ends_with("events"),
            pool,
            carver: Carver::default(),
            sends: Vec::new(),
            completions: Vec::new(),
        })
    })
}

async fn next_event(fabric: &dyn Fabric) -> EventKind {
    poll_fn(|cx| fabric.poll_event(cx)).await.kind
}

async fn join(seat: &Seat, fabric: &dyn Fabric, device: &dyn Device) -> Result<Way> {
    let queue = device.multicast(Token(1))?;
    let [ours, theirs] = [seat.plan.role, seat.plan.role.opposite()].map(group_of);
    for (group, membership) in [(ours, Membership::Full), (theirs, Membership::SendOnly)] {
        queue.join(group, membership)?;
        let answer = next_event(fabric).await;
        ensure!(answer == EventKind::Joined { group }, "cannot join {group}: {answer:?}");
    }
    Ok(Way { to: queue.handle(theirs), queue })
}

async fn connect(
    seat: &Seat,
    fabric: &dyn Fabric,
    device: &dyn Device,
    stream: TcpStream,
) -> Result<Way> {
    let listener = device.listen(Token(1), PORT)?;
    wait_for_the_other(stream)?;
    let queue = if seat.plan.role == Role::Ping {
        device.connect(Token(2), (seat.others[0], PORT).into(), &[])?
    } else {
        next_event(fabric).await;
        listener.take_request().context("nobody connected")?.accept(Token(2), &[])?
    };
    let answer = next_event(fabric).await;
    let is_up = matches!(answer, EventKind::Established { .. } | EventKind::Confirmed);
    ensure!(is_up, "cannot connect: {answer:?}");
    Ok(Way { queue, to: None })
}

impl Transport for Verbs {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        let buffer = self.carver.cut(self.size, || self.pool.registered());
        let mut buffer = buffer.context("the pool is empty")?;
        stamp.write(&mut buffer);
        let (head, signal) = (buffer.freeze(0..self.size), stamp.0.is_multiple_of(SIGNAL_EVERY));
        self.sends.push(SendRequest { head, body: None, to: self.way.to, inline: true, signal });
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        Ok(self.way.queue.post(&mut self.sends)?)
    }

    fn receive(&mut self, _: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        if self.sleeps {
            self.device.arm();
        }
        self.device.poll(&mut self.completions);
        if self.sleeps && self.completions.is_empty() {
            let channel = self.device.descriptor().context("the device has no channel")?;
            poll(&mut [PollFd::new(channel, PollFlags::POLLIN)], PollTimeout::NONE)?;
            self.device.poll(&mut self.completions);
        }
        for completion in self.completions.drain(..) {
            if let Completion::Datagrams { bytes, .. } | Completion::Packet { bytes, .. } =
                completion
            {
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
