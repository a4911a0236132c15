//! The settings that name hosts and groups. A refusal reads on from the value that was given.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use fabricast_actors::Port;
use ipnet::IpNet;

use super::DEFAULT_PORT;
use crate::Pattern;

type Result<T> = std::result::Result<T, String>;

const MAX_PINS: usize = 256;

pub fn items(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split([',', ' ', '\t', '\r', '\n']).filter(|item| !item.is_empty())
}

fn needs_scope(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// Each address of this host that can be bound to, with its interface.
fn local_addresses() -> impl Iterator<Item = (IpAddr, String)> {
    let all = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    all.map(|it| (it.ip(), it.name)).filter(|(address, _)| !needs_scope(*address))
}

fn choices() -> String {
    let each = local_addresses().map(|(at, name)| format!("{at} on {}", name.escape_debug()));
    each.collect::<Vec<_>>().join(", ")
}

fn only_address_in(subnet: IpNet) -> Result<IpAddr> {
    let inside = local_addresses().map(|(address, _)| address).filter(|it| subnet.contains(it));
    match inside.collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => Err(format!("holds no address of this host, which has {}", choices())),
        ref several => Err(format!(
            "holds several addresses of this host, {several:?}; give one of them, or an interface"
        )),
    }
}

/// `None` if the text is not an address, a subnet or the name of an interface that has an address.
fn local_address(text: &str) -> Option<Result<IpAddr>> {
    if let Ok(address) = text.trim_matches(['[', ']']).parse() {
        Some(Ok(address))
    } else if let Ok(subnet) = text.parse() {
        Some(only_address_in(subnet))
    } else {
        let on_interface = local_addresses().filter(|(_, name)| name == text);
        on_interface.map(|(address, _)| address).min_by_key(IpAddr::is_ipv6).map(Ok)
    }
}

pub fn bind(text: &str) -> Result<(IpAddr, Port)> {
    let with_port = || {
        let (host, port) = text.rsplit_once(':')?;
        let port = port
            .parse()
            .ok()
            .map(|port| if port == 0 { Port::Preferred(0) } else { Port::Fixed(port) })?;
        Some((local_address(host)?, port))
    };
    let found =
        local_address(text).map(|it| (it, Port::Preferred(DEFAULT_PORT))).or_else(with_port);
    let (address, port) = found.ok_or_else(|| {
        format!(
            "is not an IP address, a subnet or an interface that has an address, with or without \
             a port; this host has {}",
            choices()
        )
    })?;
    match address? {
        any if any.is_unspecified() || any.is_multicast() || needs_scope(any) => {
            Err("names no one interface; give the address that other hosts reach this one by"
                .into())
        }
        address => Ok((address.to_canonical(), port)),
    }
}

/// The first of `count` groups in a row.
pub fn group(text: &str, count: u8) -> Result<Ipv4Addr> {
    let is_usable = |first: &Ipv4Addr| {
        let last = Ipv4Addr::from_bits(first.to_bits().saturating_add(u32::from(count) - 1));
        first.is_multicast() && last.is_multicast() && first.octets()[..3] != [224, 0, 0]
    };
    text.parse().ok().filter(is_usable).ok_or_else(|| match count {
        1 => "is not an IPv4 multicast group, such as 239.192.77.1".into(),
        _ => format!("does not start a range of {count} IPv4 multicast groups; try 239.192.76.0"),
    })
}

pub fn pins(text: &str) -> Result<Vec<(Pattern, Ipv4Addr)>> {
    if items(text).count() > MAX_PINS {
        return Err(format!("lists more than {MAX_PINS} patterns"));
    }
    let pin = |item: &str| {
        let (pattern, address) =
            item.rsplit_once('=').ok_or(format!("has {item:?}, which is not PATTERN=GROUP"))?;
        let pattern = Pattern::new(pattern).map_err(|error| format!("has an {error}"))?;
        Ok((
            pattern,
            group(address, 1).map_err(|reason| format!("has {address:?}, which {reason}"))?,
        ))
    };
    items(text).map(pin).collect()
}

pub fn endpoint(text: &str) -> Result<SocketAddr> {
    if cfg!(not(feature = "prometheus")) {
        return Err("needs a program that is built with the `prometheus` feature".into());
    }
    let address = text.parse().ok().filter(|it: &SocketAddr| it.port() != 0);
    address.ok_or("is not an IP address with a port, such as 127.0.0.1:9643".into())
}
