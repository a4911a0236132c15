//! Two working brokers in the simulator. The input says what is done to the packets between them,
//! so its frames meet a node in every state. It may be told anything, but it must go on running.

use std::time::Duration;

use fabricast::report::Status;
use fabricast::testing::{self, Host, Nic, Simulation};
use fabricast::{
    Broker, Config, Event, Fault, History, PublisherOptions, Routing, SubscriberOptions,
};
use fabricast_fabric::fuzzing::control_samples;

const ROUNDS: u32 = 12;

/// The input is a run of these: a byte for each field, and then the bytes with their count.
struct Change {
    packets_before: u8,
    kind: u8,
    place: u8,
    bytes: Vec<u8>,
}

fn changes(mut input: &[u8]) -> Vec<Change> {
    let next = || {
        let (&[packets_before, kind, place, len], rest) = input.split_first_chunk()?;
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min(len.into()));
        Some(Change { packets_before, kind, place, bytes: bytes.into() })
    };
    std::iter::from_fn(next).collect()
}

fn frame(kind: u8, flags: u8, body: &[u8]) -> Vec<u8> {
    let mut frame = [&[kind, flags, 0, 0][..], &(body.len() as u32).to_le_bytes(), body].concat();
    frame.resize(frame.len().next_multiple_of(16), 0);
    frame
}

impl Change {
    fn apply(&self, packet: &mut Vec<u8>, earlier: &[Vec<u8>]) {
        let Self { kind, place, bytes, .. } = self;
        match kind % 6 {
            0 => packet
                .iter_mut()
                .skip((*place).into())
                .zip(bytes)
                .for_each(|(to, from)| *to = *from),
            1 => packet.clone_from(bytes),
            2 => packet.clone_from(earlier.iter().rev().nth((*place).into()).unwrap_or(bytes)),
            3 => packet.truncate((*place).into()),
            control_or_data => {
                packet.resize(packet.len().next_multiple_of(16), 0);
                let [stream, offset] =
                    [u64::from(place % 8), u64::from(place / 8) * 16].map(u64::to_le_bytes);
                let slice = &bytes[..bytes.len() & !15];
                packet.extend(if control_or_data == 4 {
                    frame(2, 0, bytes)
                } else {
                    frame(1, kind / 6, &[&stream, &offset, slice].concat())
                });
            }
        }
    }
}

pub fn samples() -> Vec<Vec<u8>> {
    let added = |kind, body: Vec<u8>| {
        [3, 20, 40].map(|wait| [&[wait, kind, 1, body.len() as u8][..], &body].concat()).concat()
    };
    let controls = control_samples().into_iter().map(|body| added(4, body));
    controls.chain((0..6).map(|kind| added(kind, [8, 0, 0, 0, 0, 0, 0, 0].repeat(2)))).collect()
}

/// Each step of its work. Errors are what a broker is to make of a mad peer.
fn program(broker: &Broker) -> impl FnMut(u32) + use<> {
    let options = PublisherOptions::new().history(History::Messages(3)).timestamps();
    let (raw, typed) = (
        broker.publisher_with::<[u8]>("a.b", options).unwrap(),
        broker.publisher::<String>("c").unwrap(),
    );
    let (mut publishers, mut texts) =
        (Some((raw, typed)), broker.subscribe::<String>("c").unwrap());
    let (broker, mut subscribers) = (broker.clone(), Vec::new());
    move |round| {
        let options = SubscriberOptions::new();
        match round {
            0 => {
                subscribers.push(broker.subscribe_with::<[u8]>("a.*", options.queue("q")).unwrap())
            }
            2 => subscribers.push(broker.subscribe_with("a.b", options.history()).unwrap()),
            4 => subscribers.push(broker.subscribe_with("a.>", options.skipping()).unwrap()),
            7 => drop(subscribers.remove(0)),
            10 => publishers = None,
            _ => {}
        }
        if let Some((raw, typed)) = &mut publishers {
            let _ = (
                raw.try_publish_keyed("k", &vec![1; 300 * round as usize]),
                typed.try_publish(&"some longer text".into()),
            );
            let _ = (raw.try_wait_until_consumed(0), typed.try_flush());
        }
        for _ in 0..8 {
            for sample in subscribers.iter_mut().filter_map(|it| it.try_recv().ok()?) {
                let _ = (sample.key(), sample.sent_at(), sample.sequence(), sample.len());
            }
            let _ = texts.try_recv_batch().map(|batch| batch.into_iter().flatten().count());
        }
    }
}

struct Hosts([Host; 2]);

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0.iter().for_each(Host::kill);
    }
}

pub fn run(input: &[u8]) {
    let simulation = Simulation::new(1);
    let (mut changes, mut waited, mut earlier) =
        (changes(input).into_iter().peekable(), 0, Vec::new());
    simulation.tamper(move |_, _, packet| {
        earlier.push(packet.clone());
        waited += 1;
        while let Some(change) = changes.next_if(|it| waited >= u32::from(it.packets_before)) {
            change.apply(packet, &earlier);
            waited = 0;
        }
    });
    let hosts = Hosts([(); 2].map(|()| simulation.add_host(Nic::default())));
    let config =
        Config::builder().route(Routing::Multicast).pool_size(1 << 20).memory_limit(32 << 20);
    let config = config.peer_timeout(Duration::from_secs(1)).build().unwrap();
    let brokers = hosts.0.each_ref().map(|host| testing::simulate(host, &config).unwrap());
    let mut programs = brokers.each_ref().map(program);
    for round in 0..ROUNDS {
        programs.iter_mut().for_each(|step| step(round));
        simulation.run_for(Duration::from_millis(if round + 1 < ROUNDS { 20 } else { 1500 }));
    }
    for broker in &brokers {
        let mut events = broker.events();
        let mut events = std::iter::from_fn(|| events.try_recv());
        assert!(!events.any(|it| matches!(it, Event::Fault { cause: Fault::Panic, .. })));
        assert_ne!(broker.health().status, Status::Stopped);
    }
}
