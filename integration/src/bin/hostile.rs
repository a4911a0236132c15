//! A host with no key, for the lab. It uses the back end and the address that `FABRICAST_*` give.

use std::future::poll_fn;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use fabricast::Config;
use fabricast_fabric::memory::{Carver, Pool};
use fabricast_fabric::*;
use fabricast_integration::fuzz::mutate;
use fastrand::Rng;

const DISCOVERY: Ipv4Addr = Ipv4Addr::new(239, 192, 76, 0);
const KEPT: usize = 4096;

#[derive(Parser)]
enum Command {
    /// Sends datagrams to discovery and to a group: random ones, and those it heard, changed or not.
    Flood { group: Ipv4Addr, count: usize },
    /// Holds TCP connections open. A third say nothing, a third greet, and a third then announce a long packet.
    Idle { node: SocketAddr, count: usize },
    /// Passes links on to a node. In turn it changes, doubles and drops the third packet.
    Relay { node: SocketAddr },
}

struct Station {
    device: Rc<dyn Device>,
    fabric: Rc<dyn Fabric>,
    pool: Pool,
    carver: Carver,
}

impl Station {
    fn open() -> Result<Self> {
        let (config, pool) = (Config::load()?, Pool::new(4 << 20, Default::default())?);
        let open = if config.fabric() == fabricast::Fabric::Rdma { verbs } else { socket };
        let fabric = open(config.address(), config.tuning())?;
        Ok(Self { device: fabric.open(Token(0), &pool)?, fabric, pool, carver: Carver::default() })
    }

    async fn news(&self) -> (Option<Event>, Vec<Completion>) {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let event = poll_fn(|cx| Poll::Ready(self.fabric.poll_event(cx))).await;
        let mut completions = Vec::new();
        while self.device.poll(&mut completions) == Backlog::Some && completions.len() < KEPT {}
        (if let Poll::Ready(event) = event { Some(event) } else { None }, completions)
    }

    fn send(
        &mut self,
        queue: &dyn SendQueue,
        to: Option<AddressHandle>,
        packets: &[Vec<u8>],
    ) -> Result<()> {
        let mut sends = Vec::new();
        for packet in packets {
            let mut buffer = self
                .carver
                .cut(packet.len().max(1), || self.pool.registered())
                .context("no memory")?;
            buffer[..packet.len()].copy_from_slice(packet);
            sends.push(SendRequest {
                head: buffer.freeze(0..packet.len()),
                body: None,
                to,
                inline: false,
                signal: true,
            });
        }
        Ok(queue.post(&mut sends)?)
    }

    async fn flood(&mut self, groups: [Ipv4Addr; 2], count: usize) -> Result<()> {
        let (queue, mut random) = (self.device.multicast(Token(1))?, Rng::with_seed(1));
        groups.iter().try_for_each(|&group| queue.join(group, Membership::Full))?;
        let (SendLimits { packet, depth, .. }, mut heard, mut sent, mut done) =
            (queue.limits(), Vec::<Vec<u8>>::new(), 0, 0);
        while done < count {
            for completion in self.news().await.1 {
                match completion {
                    Completion::Sent { slots, .. } => done += slots,
                    Completion::Datagrams { bytes, stride } if heard.len() < 100 => {
                        heard.extend(bytes.chunks(stride.max(1)).map(Vec::from))
                    }
                    _ => {}
                }
            }
            let Some(to) = queue.handle(groups[random.usize(..2)]).filter(|_| heard.len() >= 100)
            else {
                continue;
            };
            let mut next = || {
                let mut datagram = heard[random.usize(..heard.len())].clone();
                match random.u8(..8) {
                    0 => {}
                    1 | 2 => random.fill(&mut datagram),
                    _ => mutate(&mut datagram, &mut random),
                }
                datagram.resize(datagram.len().clamp(1, packet), 0);
                datagram
            };
            let burst: Vec<_> =
                (0..(depth + done - sent).min(count - sent)).map(|_| next()).collect();
            self.send(&*queue, Some(to), &burst)?;
            sent += burst.len();
        }
        println!("sent {done}");
        Ok(())
    }

    /// The two sides of the nth connection have the tokens 2n and 2n + 1, and only the latest is served.
    async fn relay(&mut self, node: SocketAddr) -> Result<()> {
        let (listener, mut number, mut packets) = (self.device.listen(Token(1), 7643)?, 0, 0);
        let (mut caller, mut links) = (None, Vec::<Rc<dyn Link>>::new());
        println!("relaying");
        loop {
            let (event, completions) = self.news().await;
            match event {
                Some(Event { kind: EventKind::ConnectRequest, .. })
                    if caller.is_some() || packets > 0 =>
                {
                    drop(listener.take_request())
                }
                Some(Event { kind: EventKind::ConnectRequest, .. }) => {
                    let request = listener.take_request().context("no request")?;
                    number += 2;
                    links =
                        vec![self.device.connect(Token(number), node, request.private_data())?];
                    caller = Some(request);
                }
                Some(Event { token, kind: EventKind::Established { private_data } })
                    if token.0 == number =>
                {
                    links.extend(caller.take().and_then(|it| {
                        it.accept(Token(number + 1), &private_data[..MAX_PRIVATE_DATA]).ok()
                    }));
                }
                Some(Event { token, kind: EventKind::Fault(_) | EventKind::Rejected { .. } })
                    if token.0 >= number =>
                {
                    (caller, packets, links) = (None, 0, Vec::new())
                }
                _ => {}
            }
            for completion in completions {
                match completion {
                    Completion::Packet { token, bytes }
                        if token.0 >= number && links.len() == 2 =>
                    {
                        let mut passed = vec![bytes.to_vec()];
                        packets += 1;
                        match (packets, number / 2 % 3) {
                            (3, 0) => passed[0][20] ^= 1,
                            (3, 1) => passed.push(bytes.to_vec()),
                            (3, _) => passed.clear(),
                            _ => {}
                        }
                        let _ = self.send(&*links[1 - token.0 as usize % 2], None, &passed);
                    }
                    Completion::Failed { token, .. } if token.0 >= number => {
                        (caller, packets, links) = (None, 0, Vec::new())
                    }
                    _ => {}
                }
            }
        }
    }
}

fn hold_idle(node: SocketAddr, count: usize) -> Result<()> {
    let cluster = fabricast_wire::frame::cluster_hash(&fabricast::Name::lossy("default"));
    let mut held = Vec::new();
    for number in 1..=count as u64 {
        let numbers = [cluster, number, 0, 1].map(u64::to_le_bytes).concat();
        let greeting = [
            b"QFcst\x01\x01\0\x02",
            &numbers[..],
            &DISCOVERY.octets(),
            &7644u16.to_le_bytes(),
            &[0; 10],
        ]
        .concat();
        let mut stream = TcpStream::connect(node)?;
        let words = [greeting, ((64u128 << 10) - 16).to_le_bytes().into()];
        // It may have been closed already.
        let _ = stream.write_all(&words[..number as usize % 3].concat());
        held.push(stream);
    }
    println!("holding {}", held.len());
    loop {
        std::thread::park();
    }
}

fn main() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        match Command::parse() {
            Command::Flood { group, count } => {
                Station::open()?.flood([DISCOVERY, group], count).await
            }
            Command::Idle { node, count } => hold_idle(node, count),
            Command::Relay { node } => Station::open()?.relay(node).await,
        }
    })
}
