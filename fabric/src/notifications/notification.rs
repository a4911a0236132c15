//! What a listener is told.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use fabricast_wire::{Name, Route};
use serde::Serialize;
use strum::{Display, EnumString, FromRepr, VariantNames};

use super::Trap;

/// Where a notification comes from.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display, EnumString, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    Cm,
    Port,
    Device,
    Route,
    Trap,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Notification {
    /// An event of the connection manager, on an id of a broker in this process.
    Cm {
        event: CmEvent,
        status: i32,
        source: Option<SocketAddr>,
        destination: Option<SocketAddr>,
        group: Option<Ipv4Addr>,
    },
    Port {
        device: Name,
        port: u32,
        event: PortEvent,
    },
    Device {
        device: Name,
        event: DeviceEvent,
    },
    Route(RouteChange),
    Trap(Trap),
    /// The subnet administrator will report this trap from now on.
    Registered {
        trap: u16,
    },
    /// Notifications of one kind do not come, or one was lost, and why. The others go on.
    Error {
        of: Kind,
        reason: Name,
    },
    /// The listener fell behind by this many notifications.
    Missed {
        count: u64,
    },
}

/// A change in how packets travel. All but the first are the kernel's.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "of", rename_all = "lowercase")]
#[non_exhaustive]
pub enum RouteChange {
    /// A broker in this process now sends `node` its topics on `group` by this route.
    Node {
        broker: Name,
        node: Name,
        group: Ipv4Addr,
        route: Route,
    },
    Interface {
        name: Name,
        has_carrier: bool,
        mtu: u32,
    },
    Address {
        address: IpAddr,
        prefix: u8,
        is_present: bool,
    },
    /// With no address, the default route.
    Network {
        address: Option<IpAddr>,
        prefix: u8,
        is_present: bool,
    },
}

macro_rules! events {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $number:literal),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display, FromRepr)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        #[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
        #[repr(u32)]
        #[non_exhaustive]
        pub enum $name { $($variant = $number),+ }
    };
}

events! {
    /// `rdma_cm_event_type`.
    CmEvent {
        AddrResolved = 0, AddrError = 1, RouteResolved = 2, RouteError = 3, ConnectRequest = 4,
        ConnectResponse = 5, ConnectError = 6, Unreachable = 7, Rejected = 8, Established = 9,
        Disconnected = 10, DeviceRemoval = 11, MulticastJoin = 12, MulticastError = 13,
        AddrChange = 14, TimewaitExit = 15
    }
}
events! {
    /// Those of `ibv_event_type` that name a port.
    PortEvent {
        PortActive = 9, PortErr = 10, LidChange = 11, PkeyChange = 12, SmChange = 13,
        ClientReregister = 17, GidChange = 18
    }
}
events! {
    DeviceEvent { Added = 0, Removed = 1, Fatal = 2 }
}

impl Notification {
    /// `None` for `Missed`, which every listener gets.
    pub fn kind(&self) -> Option<Kind> {
        Some(match self {
            Self::Cm { .. } => Kind::Cm,
            Self::Port { .. } => Kind::Port,
            Self::Device { .. } => Kind::Device,
            Self::Route(_) => Kind::Route,
            Self::Trap(_) | Self::Registered { .. } => Kind::Trap,
            Self::Error { of, .. } => *of,
            Self::Missed { .. } => return None,
        })
    }
}

impl fmt::Display for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cm { event, status, source, destination, group } => {
                write!(f, "{event}")?;
                source.iter().try_for_each(|it| write!(f, " at {it}"))?;
                destination.iter().try_for_each(|it| write!(f, " with {it}"))?;
                group.iter().try_for_each(|it| write!(f, " for group {it}"))?;
                if *status == 0 { Ok(()) } else { write!(f, ", status {status}") }
            }
            Self::Port { device, port, event } => write!(f, "{event} on {device} port {port}"),
            Self::Device { device, event } => write!(f, "device {device} {event}"),
            Self::Route(change) => change.fmt(f),
            Self::Trap(trap) => trap.fmt(f),
            Self::Registered { trap } => write!(f, "registered for trap {trap}"),
            Self::Error { of, reason } => write!(f, "no {of} notifications: {reason}"),
            Self::Missed { count } => write!(f, "{count} notifications were missed"),
        }
    }
}

impl fmt::Display for RouteChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fate = |is_present: &bool| if *is_present { "added" } else { "removed" };
        match self {
            Self::Node { broker, node, group, route }
                if fabricast_wire::is_group_of_one(*group) =>
            {
                write!(f, "{broker} serves {node} by {route}")
            }
            Self::Node { broker, node, group, route } => {
                write!(f, "{broker} serves {node} by {route} on group {group}")
            }
            Self::Interface { name, has_carrier, mtu } => {
                write!(
                    f,
                    "interface {name} is {}, with MTU {mtu}",
                    if *has_carrier { "up" } else { "down" }
                )
            }
            Self::Address { address, prefix, is_present } => {
                write!(f, "address {address}/{prefix} {}", fate(is_present))
            }
            Self::Network { address: None, is_present, .. } => {
                write!(f, "default route {}", fate(is_present))
            }
            Self::Network { address: Some(address), prefix, is_present } => {
                write!(f, "route to {address}/{prefix} {}", fate(is_present))
            }
        }
    }
}
