//! ZeroMQ over TCP: XPUB to SUB, because a plain PUB drops what a slow subscriber cannot take.

use std::ffi::c_int;

use anyhow::{Context as _, Result, ensure};
use fabricast_workload::{Seat, Stamp, Transport};
use zmq::{Context, Message, Socket};

use crate::{Meeting, Topic};

const PORT: u16 = 7001;
const QUEUE_BYTES: usize = 8 << 20;
/// From zmq.h. The crate has no method for it.
const XPUB_NODROP: c_int = 69;

pub struct ZeroMq {
    publisher: Option<Socket>,
    subscriber: Option<Socket>,
    prepared: Vec<u8>,
    received: Message,
    meeting: Meeting,
}

impl ZeroMq {
    pub fn connect(seat: &Seat) -> Result<Self> {
        let (meeting, context) = (Meeting::join(seat)?, Context::new());
        let open = |kind| open(&context, kind, seat);
        let role = seat.plan.role;
        let mut publisher = Topic::sent_by(role).map(|_| open(zmq::XPUB)).transpose()?;
        let subscriber = Topic::received_by(role).map(|_| open(zmq::SUB)).transpose()?;
        if let Some(publisher) = &mut publisher {
            wait_instead_of_dropping(publisher)?;
            publisher.set_xpub_verbose(true)?;
            publisher.bind(&format!("tcp://{}:{PORT}", seat.address))?;
        }
        meeting.gather()?;
        if let Some(subscriber) = &subscriber {
            subscriber.set_subscribe(b"")?;
            for host in &seat.others {
                subscriber.connect(&format!("tcp://{host}:{PORT}"))?;
            }
        }
        if let Some(publisher) = &publisher {
            // Each subscription arrives as a message.
            seat.others.iter().try_for_each(|_| publisher.recv_msg(0).map(drop))?;
        }
        meeting.gather()?;
        let (prepared, received) = (vec![1; seat.plan.size], Message::new());
        Ok(Self { publisher, subscriber, prepared, received, meeting })
    }
}

fn open(context: &Context, kind: zmq::SocketType, seat: &Seat) -> Result<Socket> {
    let socket = context.socket(kind)?;
    let high_water_mark = (QUEUE_BYTES / seat.plan.size).clamp(8, 16384) as i32;
    socket.set_sndhwm(high_water_mark)?;
    socket.set_rcvhwm(high_water_mark)?;
    socket.set_linger(0)?;
    Ok(socket)
}

fn wait_instead_of_dropping(socket: &mut Socket) -> Result<()> {
    let (socket, on): (_, c_int) = (socket.as_mut_ptr(), 1);
    // SAFETY: the socket is open, and the value is an int that outlives the call.
    let result = unsafe {
        zmq_sys::zmq_setsockopt(socket, XPUB_NODROP, (&raw const on).cast(), size_of_val(&on))
    };
    ensure!(result == 0, "this libzmq lacks ZMQ_XPUB_NODROP");
    Ok(())
}

impl Transport for ZeroMq {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        stamp.write(&mut self.prepared);
        let publisher = self.publisher.as_ref().context("this role does not send")?;
        Ok(publisher.send(&self.prepared[..], 0)?)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn receive(&mut self, may_wait: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        let subscriber = self.subscriber.as_ref().context("this role does not receive")?;
        loop {
            match subscriber.recv(&mut self.received, if may_wait { 0 } else { zmq::DONTWAIT }) {
                Ok(()) => each(Stamp::read(&self.received), self.received.len()),
                Err(zmq::Error::EAGAIN) => break,
                Err(error) => return Err(error.into()),
            }
            // To find that there is no other message would cost a system call.
            if may_wait {
                return Ok(());
            }
        }
        // The caller spins, and the I/O threads need its core.
        std::thread::yield_now();
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.meeting.gather()
    }
}
