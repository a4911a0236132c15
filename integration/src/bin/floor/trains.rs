//! A stream of multicast in the longest trains that the kernel takes. Nothing is repaired.

use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use fabricast_fabric::SOCKET_BUFFER;
use fabricast_workload::{Seat, Stamp, Transport};
use nix::sys::socket::{setsockopt, sockopt};

use crate::{Udp, moved};

const HEADERS: usize = 28;
const LONGEST_TRAIN: usize = u16::MAX as usize - HEADERS;

pub struct Trains {
    udp: Udp,
    /// Whole messages, as many as a train holds.
    train: Vec<u8>,
    filled: usize,
    received: u32,
}

impl Trains {
    pub fn open(seat: &Seat, stream: TcpStream, message: Vec<u8>) -> Result<Self> {
        let (size, udp) = (seat.plan.size, Udp::open(seat, true, stream, message)?);
        let datagram = (seat.link_mtu - HEADERS) / size * size;
        setsockopt(&udp.socket, sockopt::UdpGsoSegment, &datagram.try_into()?)?;
        setsockopt(&udp.socket, sockopt::UdpGroSegment, &true)?;
        // It needs a privilege, and the broker too does without.
        let _ = setsockopt(&udp.socket, sockopt::RcvBufForce, &SOCKET_BUFFER);
        udp.socket.set_multicast_loop_v4(false)?;
        let train = vec![1; LONGEST_TRAIN / size * size];
        Ok(Self { udp, train, filled: 0, received: 0 })
    }

    fn send_train(&self) -> Result<()> {
        let train = &self.train[..self.filled];
        while !train.is_empty() && moved(self.udp.send_bytes(train))? == 0 {}
        Ok(())
    }
}

impl Transport for Trains {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        if self.filled == self.train.len() {
            self.send_train()?;
            self.filled = 0;
        }
        let place = &mut self.train[self.filled..][..self.udp.message.len()];
        place.copy_from_slice(&self.udp.message);
        stamp.write(place);
        self.filled += place.len();
        Ok(())
    }

    /// Only full trains go, until the end.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// What overflowed the socket is left out of the numbering, and so out of the rate.
    fn receive(&mut self, _: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        let len = moved(self.udp.socket.recv(&mut self.train))?;
        for message in self.train[..len].chunks(self.udp.message.len()) {
            let Stamp(sent) = Stamp::read(message);
            each(Stamp(sent - u64::from(sent as u32 - self.received)), message.len());
            self.received += 1;
        }
        Ok(())
    }

    /// The last train ends the run, so it is repeated in case it overflows.
    fn finish(&mut self) -> Result<()> {
        for _ in 0..50 {
            self.send_train()?;
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}
