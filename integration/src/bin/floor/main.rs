//! The benchmark's floors: bare sockets and verbs, one to one, with no protocol.

mod trains;
mod verbs;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fabricast_integration::lab::wait_until;
use fabricast_workload::{Role, Seat, Stamp, Transport};
use socket2::SockRef;

const PORT: u16 = 7000;
const BUFFER: usize = 256 << 10;

fn main() -> Result<()> {
    let seat = Seat::from_arguments()?;
    let (message, stream) = (vec![1; seat.plan.size], connect(&seat)?);
    match seat.system.as_str() {
        "bare-tcp" => {
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            let (unsent, received) = (Vec::new(), vec![0; BUFFER + Stamp::SIZE]);
            seat.play(Tcp { stream, message, unsent, received, kept: 0, next: 0 })
        }
        "bare-udp" => seat.play(Udp::open(&seat, false, stream, message)?),
        "bare-multicast" => seat.play(Udp::open(&seat, true, stream, message)?),
        "bare-trains" => seat.play(trains::Trains::open(&seat, stream, message)?),
        "bare-verbs-multicast" | "bare-verbs-multicast-events" => verbs::play(&seat, true, stream),
        "bare-verbs-rc" | "bare-verbs-rc-events" => verbs::play(&seat, false, stream),
        other => bail!("there is no floor called {other}"),
    }
}

fn connect(seat: &Seat) -> Result<TcpStream> {
    if matches!(seat.plan.role, Role::Sink | Role::Echo) {
        return Ok(TcpListener::bind((seat.address, PORT))?.accept()?.0);
    }
    wait_until(|| TcpStream::connect((seat.others[0], PORT)).ok()).context("nobody listens")
}

fn wait_for_the_other(mut stream: TcpStream) -> io::Result<()> {
    stream.write_all(&[0])?;
    stream.read_exact(&mut [0])
}

/// The group that a role listens on.
fn group_of(role: Role) -> Ipv4Addr {
    Ipv4Addr::new(239, 192, 77, role as u8)
}

/// The bytes moved, which are none if the socket was not ready.
fn moved(result: io::Result<usize>) -> io::Result<usize> {
    result.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

struct Tcp {
    stream: TcpStream,
    message: Vec<u8>,
    unsent: Vec<u8>,
    received: Vec<u8>,
    /// The start of a stamp, left from the last read.
    kept: usize,
    /// Where the next message starts in `received`, or beyond it.
    next: usize,
}

fn write_all(mut stream: &TcpStream, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[moved(stream.write(bytes))?..];
    }
    Ok(())
}

impl Transport for Tcp {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        if self.message.len() >= BUFFER {
            stamp.write(&mut self.message);
            return write_all(&self.stream, &self.message);
        }
        let start = self.unsent.len();
        self.unsent.extend_from_slice(&self.message);
        stamp.write(&mut self.unsent[start..]);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        write_all(&self.stream, &self.unsent).map(|()| self.unsent.clear())
    }

    fn receive(&mut self, _: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        let end = self.kept + moved(self.stream.read(&mut self.received[self.kept..][..BUFFER]))?;
        while self.next + Stamp::SIZE <= end {
            each(Stamp::read(&self.received[self.next..]), self.message.len());
            self.next += self.message.len();
        }
        let done = self.next.min(end);
        self.received.copy_within(done..end, 0);
        (self.kept, self.next) = (end - done, self.next - done);
        Ok(())
    }

    /// A sink has seen only the stamp of the last message.
    fn finish(&mut self) -> Result<()> {
        self.stream.set_nonblocking(false)?;
        self.stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        self.stream.shutdown(std::net::Shutdown::Write)?;
        Ok(io::copy(&mut self.stream, &mut io::sink()).map(drop)?)
    }
}

/// By itself it is for round trips only, which lose nothing.
struct Udp {
    socket: UdpSocket,
    /// With none it is connected, which spares each send the look for a route.
    group: Option<Ipv4Addr>,
    message: Vec<u8>,
}

impl Udp {
    fn open(seat: &Seat, multicast: bool, stream: TcpStream, message: Vec<u8>) -> Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
        if multicast {
            socket.join_multicast_v4(&group_of(seat.plan.role), &seat.address)?;
            SockRef::from(&socket).set_multicast_if_v4(&seat.address)?;
        } else {
            socket.connect((seat.others[0], PORT))?;
        }
        socket.set_nonblocking(true)?;
        // At a fixed rate, what comes while the machine stalls must fit.
        SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
        wait_for_the_other(stream)?;
        let group = multicast.then(|| group_of(seat.plan.role.opposite()));
        Ok(Self { socket, group, message })
    }

    fn send_bytes(&self, bytes: &[u8]) -> io::Result<usize> {
        match self.group {
            Some(group) => self.socket.send_to(bytes, (group, PORT)),
            None => self.socket.send(bytes),
        }
    }
}

impl Transport for Udp {
    fn send(&mut self, stamp: Stamp) -> Result<()> {
        stamp.write(&mut self.message);
        Ok(self.send_bytes(&self.message).map(drop)?)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// At a fixed rate it takes all that has come, or it would never catch up after a stall.
    fn receive(&mut self, may_wait: bool, mut each: impl FnMut(Stamp, usize)) -> Result<()> {
        while let size @ 1.. = moved(self.socket.recv(&mut self.message))? {
            each(Stamp::read(&self.message), size);
            if may_wait {
                break;
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
