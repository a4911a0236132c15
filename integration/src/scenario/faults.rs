//! Each thing that the simulator can do to a host, and how it ends.

use std::time::Duration;

use fabricast::testing::{Conditions, Host, Nic, Simulation};
use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    GroupsFail,
    ManagerRestarts,
    LidsChange,
    JoinsRefused,
    GroupsForgotten,
    MulticastBlocked,
    BadNetwork,
    MtuLowered,
    DatagramQueueFails,
    LinksFail,
    LinkActorPanics,
    SpuriousEvents,
    PortDown,
    Failover,
    DeviceRemoved,
    OneWayPartition,
    Partition,
    Frozen,
}

pub fn random_nic(like: &Nic, random: &mut Rng) -> Nic {
    Nic {
        loops_back: random.bool(),
        mtu: if random.u8(..8) == 0 { 1024 << random.u8(..3) } else { like.mtu },
        inline: *random.choice(&[0, 96, 220, 960]).unwrap(),
        ..like.clone()
    }
}

impl Trouble {
    pub const ALL: [Self; 18] = {
        use Trouble::*;
        [
            GroupsFail,
            ManagerRestarts,
            LidsChange,
            JoinsRefused,
            GroupsForgotten,
            MulticastBlocked,
            BadNetwork,
            MtuLowered,
            DatagramQueueFails,
            LinksFail,
            LinkActorPanics,
            SpuriousEvents,
            PortDown,
            Failover,
            DeviceRemoved,
            OneWayPartition,
            Partition,
            Frozen,
        ]
    };

    /// Starts it, and gives what ends it. That is to be called after `lasting`.
    pub fn strike(
        self,
        simulation: &Simulation,
        [host, other]: [&Host; 2],
        lasting: Duration,
        random: &mut Rng,
    ) -> Box<dyn FnOnce()> {
        let (clean, nic) = (Conditions::default(), host.nic());
        match self {
            Self::GroupsFail => host.fail_groups(),
            Self::ManagerRestarts => simulation.restart_subnet_manager(lasting, false),
            Self::LidsChange => simulation.restart_subnet_manager(lasting, true),
            Self::JoinsRefused => {
                host.set_conditions(Conditions { refuses_joins: true, ..clean });
                host.fail_groups();
            }
            Self::GroupsForgotten => host.forget_groups(),
            Self::MulticastBlocked => host.set_conditions(Conditions { loss: 1.0, ..clean }),
            Self::BadNetwork => host.set_conditions(Conditions {
                loss: random.f32().powi(3),
                burstiness: random.f32() * 0.95,
                duplication: random.f32() * 0.3,
                jitter: Duration::from_micros(random.u64(..3000)),
                link_loss: random.f32() * 0.05,
                ..clean
            }),
            Self::MtuLowered => host.set_mtu(1024),
            Self::DatagramQueueFails => host.fail_datagram_queue(),
            Self::LinksFail => host.fail_links(),
            Self::LinkActorPanics => {
                host.panic_on_next_link();
                host.fail_links();
            }
            Self::SpuriousEvents => (0..random.u8(1..10)).for_each(|_| host.raise_spurious_event()),
            Self::PortDown => host.set_port_up(false),
            Self::Failover => host.fail_over(random_nic(&nic, random)),
            Self::DeviceRemoved => host.set_has_device(false),
            Self::OneWayPartition => host.set_hears(other, false),
            Self::Partition => {
                [(host, other), (other, host)].iter().for_each(|(a, b)| a.set_hears(b, false))
            }
            Self::Frozen => host.set_frozen(true),
        }
        let (host, other) = (host.clone(), other.clone());
        Box::new(move || match self {
            Self::JoinsRefused | Self::MulticastBlocked | Self::BadNetwork => {
                host.set_conditions(Conditions::default());
            }
            Self::PortDown => host.set_port_up(true),
            Self::DeviceRemoved => host.set_has_device(true),
            Self::OneWayPartition | Self::Partition => {
                [(&host, &other), (&other, &host)].iter().for_each(|(a, b)| a.set_hears(b, true));
            }
            Self::Frozen => host.set_frozen(false),
            _ => {}
        })
    }
}
