//! All simulated state, and what is to happen when.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Duration;

use rustc_hash::FxHasher;

use super::device::DeviceState;
use super::link::{LinkState, ListenerState};
use super::multicast::DatagramState;
use super::{Conditions, Nic, Transport};
use crate::{Event, EventKind, Fault, Token};

pub type Shared = Rc<RefCell<World>>;
/// Of a device, a listener or a queue.
pub type Id = u64;
/// When something is to happen, and its place among what happens then.
pub type Moment = (Duration, u64);
pub type Tamper = Box<dyn FnMut(usize, bool, &mut Vec<u8>)>;
type Action = Box<dyn FnOnce(&mut World)>;

/// 100 Gbit/s.
const BYTES_PER_NANOSECOND: u64 = 12;

pub struct HostState {
    pub address: IpAddr,
    pub nic: Nic,
    pub conditions: Conditions,
    pub has_device: bool,
    pub port_is_up: bool,
    /// Nothing runs, and nothing goes in or out.
    pub frozen: bool,
    pub deaf_to: BTreeSet<usize>,
    pub events: VecDeque<Event>,
    pub event_reader: Option<Waker>,
    /// Of recent resources, live or dead.
    pub tokens: VecDeque<Token>,
    pub in_burst: bool,
    pub panics_on_next_link: bool,
    sending_until: Duration,
}

pub struct World {
    pub now: Duration,
    pub packets: u64,
    /// In nanoseconds, for handles, which must be `Send`.
    pub shared_now: Arc<AtomicU64>,
    pub latency: Duration,
    pub random: fastrand::Rng,
    pub trace: FxHasher,
    pub violation: Option<String>,
    pub tamper: Option<Tamper>,
    pub manager_back_at: Duration,
    pub hosts: Vec<HostState>,
    pub devices: BTreeMap<Id, DeviceState>,
    pub listeners: BTreeMap<(IpAddr, u16), ListenerState>,
    pub links: rustc_hash::FxHashMap<Id, LinkState>,
    pub datagram_queues: BTreeMap<Id, DatagramState>,
    agenda: BTreeMap<Moment, Action>,
    ids_made: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            packets: 0,
            shared_now: Arc::default(),
            latency: Duration::from_micros(2),
            random: fastrand::Rng::with_seed(seed),
            trace: FxHasher::default(),
            violation: None,
            tamper: None,
            manager_back_at: Duration::ZERO,
            hosts: Vec::new(),
            devices: BTreeMap::new(),
            listeners: BTreeMap::new(),
            links: Default::default(),
            datagram_queues: BTreeMap::new(),
            agenda: BTreeMap::new(),
            ids_made: 0,
        }
    }

    pub fn add_host(&mut self, nic: Nic) -> usize {
        let index = self.hosts.len();
        self.hosts.push(HostState {
            address: Ipv4Addr::from_bits(0x0a00_0001 + index as u32).into(),
            nic,
            conditions: Conditions::default(),
            has_device: true,
            port_is_up: true,
            frozen: false,
            deaf_to: BTreeSet::new(),
            events: VecDeque::new(),
            event_reader: None,
            tokens: VecDeque::new(),
            in_burst: false,
            panics_on_next_link: false,
            sending_until: Duration::ZERO,
        });
        index
    }

    pub fn new_id(&mut self) -> Id {
        self.ids_made += 1;
        self.ids_made
    }

    pub fn after(&mut self, wait: Duration, action: impl FnOnce(&mut Self) + 'static) -> Moment {
        let moment = (self.now + wait, self.new_id());
        self.agenda.insert(moment, Box::new(action));
        moment
    }

    pub fn cancel(&mut self, moment: Moment) {
        self.agenda.remove(&moment);
    }

    fn set_time(&mut self, now: Duration) {
        self.now = now;
        self.shared_now.store(now.as_nanos() as u64, Ordering::Relaxed);
    }

    /// Does the next thing. If that is past the deadline, goes to the deadline and gives false.
    pub fn step(&mut self, deadline: Duration) -> bool {
        let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= deadline) else {
            self.set_time(deadline);
            return false;
        };
        let ((time, _), action) = next.remove_entry();
        self.set_time(time);
        action(self);
        true
    }

    pub fn record(&mut self, what: impl Hash) {
        (self.now, what).hash(&mut self.trace);
    }

    pub fn violate(&mut self, host: usize, rule: impl std::fmt::Display) {
        self.violation.get_or_insert_with(|| format!("host {host} {rule}"));
    }

    pub fn raise(&mut self, host: usize, token: Token, kind: EventKind) {
        self.record((host, token, std::mem::discriminant(&kind)));
        let host = &mut self.hosts[host];
        host.events.push_back(Event { token, kind });
        host.event_reader.take().into_iter().for_each(Waker::wake);
    }

    /// Raises a fault on each id of the host, as the kernel does.
    pub fn raise_on_all(&mut self, host: usize, fault: Fault) {
        let devices = self.devices.values().filter(|device| device.host == host);
        let tokens: Vec<_> = devices.flat_map(|device| device.tokens.clone()).collect();
        tokens.into_iter().for_each(|token| self.raise(host, token, EventKind::Fault(fault)));
    }

    /// Raises a device event.
    pub fn raise_on_devices(&mut self, host: usize, fault: Fault) {
        let devices = self.devices.values().filter(|device| device.host == host);
        let tokens: Vec<_> = devices.map(|device| device.tokens[0]).collect();
        tokens.into_iter().for_each(|token| self.raise(host, token, EventKind::Fault(fault)));
    }

    /// How long until a packet of this size, sent now, has left the host.
    pub fn transmit_time(&mut self, host: usize, bytes: usize) -> Duration {
        let until = &mut self.hosts[host].sending_until;
        *until =
            self.now.max(*until) + Duration::from_nanos(20 + bytes as u64 / BYTES_PER_NANOSECOND);
        self.packets += 1;
        *until - self.now
    }

    /// Whether a packet gets from one device to another.
    pub fn reaches(&self, from: Id, to: Id) -> bool {
        let host_of = |device| self.devices.get(&device).filter(|it| it.works).map(|it| it.host);
        host_of(from).zip(host_of(to)).is_some_and(|(from, to)| self.host_reaches(from, to))
    }

    pub fn host_reaches(&self, from: usize, to: usize) -> bool {
        let is_on = |host: &HostState| host.port_is_up && host.has_device && !host.frozen;
        is_on(&self.hosts[from])
            && is_on(&self.hosts[to])
            && !self.hosts[to].deaf_to.contains(&from)
    }

    pub fn lacks_manager(&self, host: usize) -> bool {
        self.hosts[host].nic.transport == Transport::InfiniBand && self.now < self.manager_back_at
    }

    pub fn restart_subnet_manager(&mut self, away_for: Duration, changes_lids: bool) {
        self.manager_back_at = self.now + away_for;
        for host in 0..self.hosts.len() {
            if self.hosts[host].nic.transport == Transport::InfiniBand {
                self.fail_groups(host);
                if changes_lids {
                    self.raise_on_devices(host, Fault::LidChange);
                }
            }
        }
        for link in self.links.values_mut() {
            let nic = &self.hosts[link.queue.host].nic;
            link.is_misaddressed |= changes_lids && nic.transport == Transport::InfiniBand;
        }
    }
}
