//! A row of the table of ids. Values print as `rdma resource show` prints them.

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{Fault, Name};

/// One cm_id or, on the socket back end, one socket.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IdReport {
    pub state: IdState,
    pub port_space: PortSpace,
    /// As its QP says. The kernel ties no QP to an id that never connects, as one for multicast.
    pub qp_type: Option<QpType>,
    pub qp_number: Option<u32>,
    pub device: Option<Name>,
    pub port: Option<u32>,
    pub interface: Option<Name>,
    pub node_type: Option<NodeType>,
    pub pid: Option<u32>,
    /// The name of the process or kernel module, in a list of the host's ids.
    pub program: Option<Name>,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,

    /// This and the rest only a broker knows.
    pub owner: Option<Actor>,
    pub groups: Vec<Ipv4Addr>,
    pub peer: Option<Name>,
    /// How often what it serves, or the device, has been mended.
    pub recoveries: u64,
    pub last_error: Option<Fault>,
}

/// Numbers are the kernel's.
macro_rules! kernel_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $number:literal),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[derive(strum::Display, strum::FromRepr)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        #[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
        #[repr(u32)]
        #[non_exhaustive]
        pub enum $name {
            #[default]
            Unknown = u32::MAX,
            $($variant = $number),+
        }

        impl From<u32> for $name {
            fn from(number: u32) -> Self {
                Self::from_repr(number).unwrap_or_default()
            }
        }
    };
}

kernel_enum! {
    /// `Connect` lasts from the request until the id is destroyed, or is told of the end.
    IdState {
        Idle = 0, AddrQuery = 1, AddrResolved = 2, RouteQuery = 3, RouteResolved = 4, Connect = 5,
        Disconnect = 6, AddrBound = 7, Listen = 8, DeviceRemoval = 9, Destroying = 10
    }
}
kernel_enum! {
    PortSpace { Ipoib = 0x2, Tcp = 0x106, Udp = 0x111, Ib = 0x13f }
}
kernel_enum! {
    QpType { Smi = 0, Gsi = 1, Rc = 2, Uc = 3, Ud = 4, RawPacket = 8, XrcIni = 9, XrcTgt = 10, Driver = 0xff }
}
kernel_enum! {
    NodeType { Ca = 1, Switch = 2, Router = 3, Rnic = 4, Usnic = 5, UsnicUdp = 6 }
}

/// The actor that owns an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Actor {
    Device,
    Listener,
    Multicast,
    Peer,
}
