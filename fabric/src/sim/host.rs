//! A simulated host: what runs on it, and what can go wrong with it.

use std::cell::{Cell, RefMut};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use tokio::task::LocalSet;

use super::Simulation;
use super::clock::SimClock;
use super::device::SimFabric;
use super::world::{HostState, World};
use crate::{Clock, EventKind, Fabric, Fault};

/// What kind of fabric a NIC is on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    /// Joins and routes need the subnet manager, and groups fail with the port.
    InfiniBand,
    /// Joins are local and immediate, and never fail later.
    Roce,
}

/// A host's device.
#[derive(Clone, Debug)]
pub struct Nic {
    pub transport: Transport,
    /// Several vendors' NICs have none.
    pub multicast: bool,
    /// Whether a sender gets its own datagrams back.
    pub loops_back: bool,
    /// The largest datagram: a power of two from 1024 to 4096.
    pub mtu: usize,
    pub inline: usize,
    /// About how long a join takes on InfiniBand.
    pub join_time: Duration,
    /// RLIMIT_MEMLOCK.
    pub lockable: usize,
}

impl Default for Nic {
    fn default() -> Self {
        Self {
            transport: Transport::InfiniBand,
            multicast: true,
            loops_back: true,
            mtu: 4096,
            inline: 220,
            join_time: Duration::ZERO,
            lockable: 8 << 20,
        }
    }
}

/// What happens to traffic on its way to a host. Chances are from 0 to 1.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    /// Of a datagram. At 1, multicast is blocked.
    pub loss: f32,
    /// That the datagram after a lost one is lost too.
    pub burstiness: f32,
    pub duplication: f32,
    /// The most that a datagram is delayed, which reorders them.
    pub jitter: Duration,
    /// Of a packet on a link, which the device sends again after its timeout.
    pub link_loss: f32,
    pub refuses_joins: bool,
    /// As a firewall does that answers connection requests.
    pub refuses_links: bool,
}

/// One host of a [`Simulation`]. Call its methods from outside its own tasks, except `sleep`.
#[derive(Clone)]
pub struct Host {
    pub(super) simulation: Simulation,
    pub(super) index: usize,
}

impl Host {
    fn world(&self) -> RefMut<'_, World> {
        self.simulation.world.borrow_mut()
    }

    fn state(&self) -> RefMut<'_, HostState> {
        RefMut::map(self.world(), |world| &mut world.hosts[self.index])
    }

    pub fn address(&self) -> IpAddr {
        self.state().address
    }

    pub fn nic(&self) -> Nic {
        self.state().nic.clone()
    }

    /// One broker at a time may use it.
    #[doc(hidden)]
    pub fn fabric(&self) -> Rc<dyn Fabric> {
        // A new channel has nothing of what was raised while no program ran.
        self.state().events.clear();
        Rc::new(SimFabric { world: self.simulation.world.clone(), host: self.index })
    }

    #[doc(hidden)]
    pub fn clock(&self) -> Rc<dyn Clock> {
        Rc::new(SimClock(self.simulation.world.clone()))
    }

    /// A number from the simulation's seed.
    pub fn random(&self) -> u64 {
        self.world().random.u64(..)
    }

    /// Runs code that starts actors or tasks, which then belong to this host.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        self.simulation.with_tasks(self.index, |tasks, waker| {
            waker.wake_by_ref();
            let _entered = tasks.enter();
            action()
        })
    }

    /// Has `runner` call this host's tasks, so that a profiler can tell them from other hosts'.
    pub fn run_tasks_through(&self, runner: fn(&mut dyn FnMut())) {
        self.simulation.processes.borrow_mut()[self.index].runner = runner;
    }

    /// Starts a task. If it panics, so does the simulation.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let (world, index) = (self.simulation.world.clone(), self.index);
        self.enter(|| {
            let task = tokio::task::spawn_local(task);
            tokio::task::spawn_local(async move {
                task.await.unwrap_or_else(|panic| world.borrow_mut().violate(index, panic));
            });
        });
    }

    /// Runs the simulation until the task is done, or gives `None` after an hour of virtual time.
    pub fn block_on<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> Option<T> {
        let output = Rc::new(Cell::new(None));
        let slot = output.clone();
        self.spawn(async move { slot.set(Some(task.await)) });
        self.simulation.run_until(Duration::from_secs(3600), || Rc::strong_count(&output) == 1);
        output.take()
    }

    /// Waits in virtual time.
    pub fn sleep(&self, time: Duration) -> impl Future<Output = ()> + use<> {
        let clock = self.clock();
        let (mut alarm, deadline) = (clock.alarm(), clock.now() + time);
        std::future::poll_fn(move |cx| alarm.poll_until(deadline, cx))
    }

    /// The devices and ids that are open.
    pub fn resources(&self) -> usize {
        self.world()
            .devices
            .values()
            .filter(|it| it.host == self.index)
            .map(|it| it.tokens.len())
            .sum()
    }

    pub fn set_conditions(&self, conditions: Conditions) {
        self.state().conditions = conditions;
    }

    /// Starts or ends a partition in one direction.
    pub fn set_hears(&self, other: &Host, hears: bool) {
        let deaf_to = &mut self.state().deaf_to;
        _ = if hears { deaf_to.remove(&other.index) } else { deaf_to.insert(other.index) };
    }

    /// Changes the MTU, with no event.
    pub fn set_mtu(&self, mtu: usize) {
        self.state().nic.mtu = mtu;
    }

    /// Each group raises `MULTICAST_ERROR`.
    pub fn fail_groups(&self) {
        self.world().fail_groups(self.index);
    }

    /// The switch forgets this host's groups, with no event.
    pub fn forget_groups(&self) {
        self.world().forget_groups(self.index);
    }

    pub fn fail_datagram_queue(&self) {
        self.world().fail_datagram_queues(self.index);
    }

    pub fn fail_links(&self) {
        let mut world = self.world();
        let links = world.links.iter().filter(|(_, link)| link.queue.host == self.index);
        let mut links: Vec<_> = links.map(|(id, _)| *id).collect();
        links.sort();
        links.into_iter().for_each(|link| world.fail_link(link));
    }

    pub fn set_port_up(&self, up: bool) {
        if std::mem::replace(&mut self.state().port_is_up, up) == up {
            return;
        }
        if !up && self.nic().transport == Transport::InfiniBand {
            self.fail_groups();
        }
        self.world()
            .raise_on_devices(self.index, if up { Fault::PortActive } else { Fault::PortDown });
    }

    fn lose_device(&self, fault: Fault) {
        let mut world = self.world();
        world
            .devices
            .values_mut()
            .filter(|it| it.host == self.index)
            .for_each(|it| it.works = false);
        world.raise_on_all(self.index, fault);
    }

    /// The address moves to another device, as when a bond fails over: `ADDR_CHANGE`.
    pub fn fail_over(&self, to: Nic) {
        self.lose_device(Fault::AddressChange);
        self.state().nic = to;
    }

    /// Removing it raises `DEVICE_REMOVAL`.
    pub fn set_has_device(&self, has_device: bool) {
        if std::mem::replace(&mut self.state().has_device, has_device) && !has_device {
            self.lose_device(Fault::DeviceRemoval);
        }
    }

    /// While it is frozen nothing runs on it, and nothing goes in or out.
    pub fn set_frozen(&self, frozen: bool) {
        self.state().frozen = frozen;
        self.enter(|| {});
    }

    /// Ends every task. The kernel disconnects their links, unless the host is frozen.
    pub fn kill(&self) {
        drop(
            self.simulation
                .with_tasks(self.index, |tasks, _| std::mem::replace(tasks, LocalSet::new())),
        );
        self.state().events.clear();
    }

    /// Raises an event that nothing caused, on a recent id, live or dead.
    pub fn raise_spurious_event(&self) {
        use Fault::*;
        let world = &mut *self.world();
        let Some(&token) = world.random.choice(&world.hosts[self.index].tokens) else { return };
        let group = Ipv4Addr::new(239, 192, 76, world.random.u8(0..20));
        let private_data = vec![world.random.u8(..); world.random.usize(..60)];
        let faults = [
            AddressError,
            RouteError,
            ConnectError,
            Unreachable,
            Disconnected,
            MulticastError(group),
        ];
        let faults =
            faults.into_iter().chain([AddressChange, DeviceRemoval, QueuePairError, GidChange]);
        let mut kinds: Vec<_> = faults.map(EventKind::Fault).collect();
        kinds.extend([EventKind::ConnectRequest, EventKind::Joined { group }]);
        kinds.push(EventKind::Established { private_data: private_data.clone() });
        kinds.push(EventKind::Rejected { private_data });
        let kind = kinds.swap_remove(world.random.usize(..kinds.len()));
        if matches!(kind, EventKind::Established { .. }) {
            let links = world.links.values_mut();
            links
                .filter(|link| (link.queue.host, link.queue.token) == (self.index, token))
                .for_each(|link| link.is_misled = true);
        }
        world.raise(self.index, token, kind);
    }

    /// The actor of the next link that this host dials panics.
    pub fn panic_on_next_link(&self) {
        self.state().panics_on_next_link = true;
    }

    /// Whether that has yet to happen.
    pub fn is_about_to_panic(&self) -> bool {
        self.state().panics_on_next_link
    }
}
