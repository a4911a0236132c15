//! One device that talks to itself. It waits by sleeping, so a lost wake-up fails a test.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::Poll;
use std::time::Duration;

use fabricast_fabric::memory::{Bytes, Payload, Pool};
use fabricast_fabric::*;

pub struct Rig {
    pub device: Rc<dyn Device>,
    pub fabric: Rc<dyn Fabric>,
    pub pool: Pool,
    number: u8,
    events: Vec<Event>,
    completions: Vec<Completion>,
    datagrams: VecDeque<Bytes>,
}

/// Gives what the test gave on each back end.
pub fn run<T: 'static>(test: impl AsyncFn(&mut Rig) -> T + Clone + 'static) -> [T; 2] {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let real = tokio::task::LocalSet::new().block_on(&runtime, async {
        let mut rig = Rig::new(match std::env::var("CONFORMANCE_RDMA") {
            Ok(address) => verbs(address.parse().unwrap(), Default::default()).unwrap(),
            Err(_) => socket(
                Ipv4Addr::LOCALHOST.into(),
                Tuning { multicast_port: 7645, ..Tuning::default() },
            )
            .unwrap(),
        });
        tokio::select! {
            biased;
            () = tokio::time::sleep(Duration::from_secs(60)) => panic!("the test is stuck"),
            result = test(&mut rig) => result,
        }
    });
    let host = sim::Simulation::new(1).add_host(sim::Nic::default());
    let mut rig = Rig::new(host.fabric());
    [real, host.block_on(async move { test(&mut rig).await }).expect("the simulated test is stuck")]
}

pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|index| ((index * 31 + index / 251 + seed * 7) % 255 + 1) as u8).collect()
}

/// Whether `received` is `sent` and then only zeros.
pub fn starts_with(received: &[u8], sent: &[u8]) -> bool {
    received.strip_prefix(sent).is_some_and(|rest| rest.iter().all(|&byte| byte == 0))
}

fn take_first<T>(list: &mut Vec<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    list.iter().position(wanted).map(|index| list.remove(index))
}

impl Rig {
    fn new(fabric: Rc<dyn Fabric>) -> Self {
        static RIGS: AtomicU8 = AtomicU8::new(0);
        let pool = Pool::new(4 << 20, Default::default()).unwrap();
        Self {
            device: fabric.open(Token(0), &pool).unwrap(),
            fabric,
            pool,
            number: RIGS.fetch_add(1, Ordering::Relaxed),
            events: Vec::new(),
            completions: Vec::new(),
            datagrams: VecDeque::new(),
        }
    }

    async fn until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        poll_fn(|cx| {
            loop {
                while let Poll::Ready(event) = self.fabric.poll_event(cx) {
                    self.events.extend((event.kind != EventKind::Confirmed).then_some(event));
                }
                let mut polled = Vec::new();
                self.device.poll(&mut polled);
                let idle = polled.is_empty();
                polled.into_iter().for_each(|completion| self.sort(completion));
                if let Some(found) = found(self) {
                    return Poll::Ready(found);
                }
                if idle && self.device.poll_ready(cx).is_pending() {
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    fn sort(&mut self, completion: Completion) {
        match completion {
            Completion::Datagrams { bytes, stride } => {
                let bytes = bytes.into_bytes();
                let starts = (0..bytes.len()).step_by(stride);
                self.datagrams
                    .extend(starts.map(|at| bytes.slice(at..bytes.len().min(at + stride))));
            }
            Completion::Failed { token, fault } => {
                self.events.push(Event { token, kind: EventKind::Fault(fault) });
            }
            other => self.completions.push(other),
        }
    }

    pub async fn event(&mut self, token: Token) -> EventKind {
        self.until(|rig| take_first(&mut rig.events, |event| event.token == token)).await.kind
    }

    pub async fn fault(&mut self, token: Token) -> Fault {
        match self.event(token).await {
            EventKind::Fault(fault) => fault,
            other => panic!("expected a fault, got {other:?}"),
        }
    }

    pub async fn completion(&mut self, wanted: impl Fn(&Completion) -> bool) -> Completion {
        self.until(|rig| take_first(&mut rig.completions, &wanted)).await
    }

    pub async fn packet(&mut self, on: Token) -> Bytes {
        let wanted = |it: &_| matches!(it, Completion::Packet { token, .. } if *token == on);
        let Completion::Packet { bytes, .. } = self.completion(wanted).await else {
            unreachable!()
        };
        bytes.into_bytes()
    }

    /// Like `packet`, but it never arms the queues. Virtual time would stand still meanwhile.
    pub async fn packet_by_spinning(&mut self, on: Token) -> Bytes {
        let is_packet = |it: &_| matches!(it, Completion::Packet { .. });
        while self.fabric.name() != "sim" && !self.completions.iter().any(is_packet) {
            self.device.poll(&mut self.completions);
        }
        self.packet(on).await
    }

    pub async fn sent(&mut self, on: Token) -> usize {
        let wanted = |it: &_| matches!(it, Completion::Sent { token, .. } if *token == on);
        let Completion::Sent { slots, .. } = self.completion(wanted).await else { unreachable!() };
        slots
    }

    pub async fn datagram(&mut self) -> Bytes {
        self.until(|rig| rig.datagrams.pop_front()).await
    }

    pub async fn link(&mut self, dialled: Token, accepted: Token) -> (Rc<dyn Link>, Rc<dyn Link>) {
        let listening = Token(dialled.0 + 1000);
        let listener = self.device.listen(listening, 0).unwrap();
        let link = self.device.connect(dialled, listener.address(), b"hello").unwrap();
        self.event(listening).await;
        let peer = listener.take_request().unwrap().accept(accepted, b"welcome").unwrap();
        assert!(matches!(self.event(dialled).await, EventKind::Established { .. }));
        (link, peer)
    }

    /// A group that no other test uses.
    pub fn group(&self, index: u8) -> Ipv4Addr {
        Ipv4Addr::new(239, 255, self.number, index + 1)
    }

    pub async fn join(
        &mut self,
        multicast: &dyn Multicast,
        token: Token,
        group: Ipv4Addr,
        membership: Membership,
    ) -> AddressHandle {
        multicast.join(group, membership).unwrap();
        match self.event(token).await {
            EventKind::Joined { group: joined } if joined == group => {
                multicast.handle(group).unwrap()
            }
            other => panic!("expected to join {group}, got {other:?}"),
        }
    }

    pub fn bytes(&self, contents: &[u8]) -> Bytes {
        let fits = contents.len() <= self.pool.block_size();
        let block = if fits { self.pool.registered() } else { self.pool.heap(contents.len()) };
        let mut buffer = block.unwrap().into_buffer();
        buffer[..contents.len()].copy_from_slice(contents);
        buffer.freeze(0..contents.len())
    }

    /// An unsignalled send, gathered from two parts where it is long enough.
    pub fn send(
        &self,
        contents: &[u8],
        to: Option<AddressHandle>,
        limits: SendLimits,
    ) -> SendRequest {
        let (whole, split) = (self.bytes(contents), contents.len().min(24));
        SendRequest {
            head: whole.slice(0..split),
            body: (split < whole.len()).then(|| whole.slice(split..whole.len())),
            to,
            inline: whole.len() <= limits.inline,
            signal: false,
        }
    }
}
