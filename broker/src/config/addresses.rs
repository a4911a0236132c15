//! The settings that name hosts and groups. A refusal reads on from the value that was given.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use fabricast_actors::Port;
use fabricast_wire::MAX_PEERS;
use ipnet::IpNet;

use super::DEFAULT_PORT;
use crate::Pattern;

type Result<T> = std::result::Result<T, String>;

const MAX_PINS: usize = 256;

fn items(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split([',', ' ', '\t', '\r', '\n']).filter(|item| !item.is_empty())
}

fn needs_scope(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

/// `None` if the text is not an address, a subnet or the name of an interface that has an address.
fn local_address(text: &str) -> Option<Result<IpAddr>> {
    if let Ok(address) = text.trim_matches(['[', ']']).parse() {
        return Some(Ok(address));
    }
    let mut all = if_addrs::get_if_addrs().unwrap_or_default();
    all.retain(|it| !needs_scope(it.ip()));
    let Ok(subnet) = text.parse::<IpNet>() else {
        return all
            .iter()
            .filter(|it| it.name == text)
            .map(|it| it.ip())
            .min_by_key(IpAddr::is_ipv6)
            .map(Ok);
    };
    Some(
        match all.iter().map(|it| it.ip()).filter(|it| subnet.contains(it)).collect::<Vec<_>>()[..]
        {
            [only] => Ok(only),
            [] => Err(format!("holds no address of this host, which has {}", choices())),
            ref several => Err(format!(
                "holds several addresses of this host, {several:?}; give one of them, or an interface"
            )),
        },
    )
}

fn choices() -> String {
    let all =
        if_addrs::get_if_addrs().unwrap_or_default().into_iter().filter(|it| !needs_scope(it.ip()));
    all.map(|it| format!("{} on {}", it.ip(), it.name.escape_debug()))
        .collect::<Vec<_>>()
        .join(", ")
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
        format!("is not an IP address, a subnet or an interface that has an address, with or without a port; this host has {}", choices())
    })?;
    match address? {
        any if any.is_unspecified() || any.is_multicast() || needs_scope(any) => {
            Err("names no one interface; give the address that other hosts reach this one by"
                .into())
        }
        address => Ok((address.to_canonical(), port)),
    }
}

/// A node to dial.
#[derive(Clone, Debug, PartialEq)]
pub enum Seed {
    Address(SocketAddr),
    /// It is looked up again while the broker runs, and all its addresses are dialled.
    Name(String, u16),
}

impl fmt::Display for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name, port) => write!(f, "{name}:{port}"),
        }
    }
}

impl Seed {
    fn parse(text: &str, bound: IpAddr) -> Result<Self> {
        let (host, port) = match text
            .rsplit_once(':')
            .filter(|_| text.trim_matches(['[', ']']).parse::<IpAddr>().is_err())
        {
            Some((host, port)) => (
                host,
                port.parse().ok().filter(|port| *port != 0).ok_or("has no port from 1 to 65535")?,
            ),
            None => (text, DEFAULT_PORT),
        };
        let is_name = host.len() <= 253
            && host.contains(|it: char| it.is_ascii_alphabetic())
            && host.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it));
        let seed = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(any) if any.is_multicast() || any.is_unspecified() => {
                return Err("is not the address of one node".into());
            }
            Ok(address) => Self::Address((address, port).into()),
            Err(_) if is_name => Self::Name(host.into(), port),
            Err(_) => return Err("is not a HOST or HOST:PORT".into()),
        };
        // Elsewhere a name may come to have an address. From loopback none could be reached.
        if bound.is_loopback() || matches!(seed, Self::Address(_)) {
            seed.resolve(bound)?;
        }
        Ok(seed)
    }

    pub fn resolve(&self, bound: IpAddr) -> Result<Vec<SocketAddr>> {
        let found = self
            .to_string()
            .to_socket_addrs()
            .map_err(|error| format!("is not known ({error})"))?;
        let reachable = found.filter(|to| {
            to.is_ipv4() == bound.is_ipv4() && to.ip().is_loopback() == bound.is_loopback()
        });
        Some(reachable.collect::<Vec<_>>()).filter(|it| !it.is_empty()).ok_or_else(|| {
            format!("cannot be reached from {bound}; set `bind` to an address on its network")
        })
    }
}

pub fn peers(text: &str, bound: IpAddr) -> Result<Vec<Seed>> {
    if items(text).count() > MAX_PEERS {
        return Err(format!("lists more than {MAX_PEERS} nodes"));
    }
    items(text)
        .map(|text| {
            Seed::parse(text, bound).map_err(|reason| format!("has {text:?}, which {reason}"))
        })
        .collect()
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
