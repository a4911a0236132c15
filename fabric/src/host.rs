//! This host's interfaces and RDMA ports.

use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::path::{Path, PathBuf};

use fabricast_wire::Name;

use crate::error::Doing;
use crate::{Error, Result};

/// An address may have a label, such as `eth0:1`.
fn name_of(interface: &if_addrs::Interface) -> String {
    interface.name.split(':').next().unwrap_or_default().into()
}

/// The name of the interface that has `address`.
pub fn interface_of(address: IpAddr) -> Result<String> {
    let interfaces = if_addrs::get_if_addrs().doing("list this host's addresses")?;
    let has_it = |interface: &&if_addrs::Interface| {
        // All of 127.0.0.0/8 is local, though only one address is listed.
        interface.ip() == address
            || (address.is_ipv4() && address.is_loopback() && interface.is_loopback())
    };
    interfaces.iter().find(has_it).map(name_of).ok_or_else(|| {
        let local: Vec<_> = interfaces.iter().map(|each| each.ip().to_string()).collect();
        Error::NotLocal { address, local: local.join(", ") }
    })
}

/// The local address that the routing table picks. Nothing is sent.
pub fn source_towards(destination: IpAddr) -> Result<IpAddr> {
    let any: IpAddr = if destination.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
    let socket = UdpSocket::bind((any, 0)).doing("open a UDP socket")?;
    let local = socket.connect((destination, 1)).and_then(|()| socket.local_addr());
    local.map(|it| it.ip()).doing("find a route to that address")
}

/// How many bytes this process may lock, unless there is no limit.
pub fn lockable() -> Option<usize> {
    use rustix::thread::{CapabilitySet, capabilities};
    if capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK)) {
        return None;
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current?;
    usize::try_from(limit).ok()
}

/// A port's own state lags behind this.
pub fn has_carrier(interface: &str) -> bool {
    match std::fs::read(format!("/sys/class/net/{interface}/carrier")) {
        Ok(carrier) => carrier != b"0\n",
        Err(error) => error.kind() != std::io::ErrorKind::InvalidInput,
    }
}

/// A port of an RDMA device, as sysfs shows it.
#[derive(Clone, Debug)]
pub struct Port {
    pub device: Name,
    pub number: u32,
    /// Such as `ACTIVE`, `INIT` or `DOWN`.
    pub state: Name,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: Name,
    pub interfaces: Vec<String>,
    /// Those of its interfaces.
    pub addresses: Vec<IpAddr>,
    pub gids: Vec<Ipv6Addr>,
}

fn entries(folder: impl AsRef<Path>) -> Vec<(String, PathBuf)> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        entries.map(|it| (it.file_name().to_string_lossy().into_owned(), it.path())).collect();
    entries.sort();
    entries
}

fn last_word(file: PathBuf) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.split_whitespace().last()?.into())
}

pub fn ports() -> Vec<Port> {
    let local = if_addrs::get_if_addrs().unwrap_or_default();
    let mut ports = Vec::new();
    for (name, device) in entries("/sys/class/infiniband") {
        for (number, port) in entries(device.join("ports")) {
            let Ok(number) = number.parse() else { continue };
            // RoCE names an interface for each GID. IPoIB has only the interfaces of its PCI device.
            let of_gids =
                entries(port.join("gid_attrs/ndevs")).into_iter().map(|it| last_word(it.1));
            let is_on_port = |net: &Path| {
                last_word(net.join("dev_port")) == Some((u32::max(number, 1) - 1).to_string())
            };
            let of_device =
                entries(device.join("device/net")).into_iter().filter(|it| is_on_port(&it.1));
            let mut interfaces: Vec<_> = of_gids
                .chain([last_word(device.join("parent"))])
                .flatten()
                .chain(of_device.map(|it| it.0))
                .collect();
            interfaces.sort();
            interfaces.dedup();
            let addresses = local
                .iter()
                .filter(|it| interfaces.contains(&name_of(it)))
                .map(|it| it.ip())
                .collect();
            let [state, link_layer] = ["state", "link_layer"]
                .map(|file| Name::lossy(&last_word(port.join(file)).unwrap_or_default()));
            let gids = entries(port.join("gids"))
                .into_iter()
                .filter_map(|it| last_word(it.1)?.parse().ok());
            // An unused entry of an InfiniBand port has only the subnet's prefix.
            let gids = gids.filter(|gid: &Ipv6Addr| gid.to_bits() as u64 != 0).collect();
            ports.push(Port {
                device: Name::lossy(&name),
                number,
                state,
                link_layer,
                interfaces,
                addresses,
                gids,
            });
        }
    }
    ports
}
