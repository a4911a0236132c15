//! The simulator fails a program that breaks a rule of the hardware.

use std::net::Ipv4Addr;
use std::rc::Rc;

use fabricast_fabric::memory::{Block, Pool};
use fabricast_fabric::{AddressHandle, Device, Membership, Multicast, SendRequest, Token};

use crate::*;

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 1, 1);

struct Bench {
    simulation: Simulation,
    pool: Pool,
    device: Rc<dyn Device>,
    multicast: Rc<dyn Multicast>,
}

impl Bench {
    fn new() -> Self {
        let (simulation, pool) =
            (Simulation::new(1), Pool::new(Pool::MIN_SIZE, Default::default()).unwrap());
        let device = simulation.add_host(Nic::default()).fabric().open(Token(0), &pool).unwrap();
        Self { simulation, pool, multicast: device.multicast(Token(1)).unwrap(), device }
    }

    fn join(&self) -> Option<AddressHandle> {
        self.multicast.join(GROUP, Membership::SendOnly).unwrap();
        self.simulation.run_for(MILLISECOND);
        self.multicast.handle(GROUP)
    }

    fn datagram(&self, block: Option<Block>, len: usize) -> SendRequest {
        let (head, to) =
            (block.unwrap().into_buffer().freeze(0..len), self.multicast.handle(GROUP));
        SendRequest {
            head,
            body: None,
            to: to.or_else(|| self.join()),
            inline: false,
            signal: false,
        }
    }

    fn post(&self, send: SendRequest) {
        self.multicast.post(&mut vec![send]).unwrap();
        self.simulation.run_for(MILLISECOND);
    }
}

#[test]
#[should_panic(expected = "overflowed a send queue")]
fn unsignalled_sends_never_free_their_slots() {
    let bench = Bench::new();
    for _ in 0..=bench.multicast.limits().depth {
        bench.post(bench.datagram(bench.pool.registered(), 1));
        bench.device.poll(&mut Vec::new());
    }
}

#[test]
#[should_panic(expected = "overflowed a send queue")]
fn a_slot_is_not_free_until_its_completion_is_polled() {
    let bench = Bench::new();
    for _ in 0..=bench.multicast.limits().depth {
        bench.post(SendRequest { signal: true, ..bench.datagram(bench.pool.registered(), 1) });
    }
}

#[test]
#[should_panic(expected = "overran its completion queue")]
fn more_completions_than_the_queue_holds_overrun_it() {
    let mut bench = Bench::new();
    let mut earlier = Vec::new();
    for token in 2..30 {
        for _ in 0..100 {
            bench.post(SendRequest { signal: true, ..bench.datagram(bench.pool.registered(), 1) });
        }
        earlier.push(std::mem::replace(
            &mut bench.multicast,
            bench.device.multicast(Token(token)).unwrap(),
        ));
    }
}

#[test]
#[should_panic(expected = "sent 4097 bytes where the most is 4096")]
fn a_datagram_must_fit_the_mtu() {
    let bench = Bench::new();
    bench.post(bench.datagram(bench.pool.registered(), 4097));
}

#[test]
#[should_panic(expected = "bytes inline")]
fn inline_data_must_fit_what_was_granted() {
    let bench = Bench::new();
    bench.post(SendRequest { inline: true, ..bench.datagram(bench.pool.registered(), 221) });
}

#[test]
#[should_panic(expected = "its key does not cover")]
fn memory_must_be_registered_with_this_device() {
    let bench = Bench::new();
    bench.post(
        bench.datagram(Pool::new(Pool::MIN_SIZE, Default::default()).unwrap().registered(), 1),
    );
}

#[test]
#[should_panic(expected = "stale address handle")]
fn an_address_handle_dies_with_its_membership() {
    let bench = Bench::new();
    let (to, _) = (bench.join(), bench.join());
    bench.post(SendRequest { to, ..bench.datagram(bench.pool.registered(), 1) });
}
