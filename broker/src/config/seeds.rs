//! The nodes that `peers` names, and the addresses that they have.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use fabricast_wire::MAX_PEERS;

use super::DEFAULT_PORT;
use super::addresses::items;

type Result<T> = std::result::Result<T, String>;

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

    fn resolve(&self, bound: IpAddr) -> Result<Vec<SocketAddr>> {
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

pub fn parse(text: &str, bound: IpAddr) -> Result<Vec<Seed>> {
    if items(text).count() > MAX_PEERS {
        return Err(format!("lists more than {MAX_PEERS} nodes"));
    }
    items(text)
        .map(|text| {
            Seed::parse(text, bound).map_err(|reason| format!("has {text:?}, which {reason}"))
        })
        .collect()
}

/// Each seed with its addresses. A name keeps the last that it had while the resolver fails.
pub struct Seeds {
    bound: IpAddr,
    all: Vec<Lookup>,
}

struct Lookup {
    seed: Seed,
    addresses: Vec<SocketAddr>,
    failure: Option<String>,
}

impl Seeds {
    pub fn look_up(seeds: &[Seed], bound: IpAddr) -> Self {
        let unknown = |seed| Lookup { seed, addresses: Vec::new(), failure: None };
        let mut seeds = Self { bound, all: seeds.iter().cloned().map(unknown).collect() };
        seeds.look_up_again();
        seeds
    }

    pub fn look_up_again(&mut self) {
        for lookup in &mut self.all {
            let found = lookup.seed.resolve(self.bound);
            lookup.failure = found.map(|addresses| lookup.addresses = addresses).err();
        }
    }

    pub fn has_names(&self) -> bool {
        self.all.iter().any(|it| matches!(it.seed, Seed::Name(..)))
    }

    /// In the order that they were given.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let all = self.all.iter().flat_map(|it| it.addresses.iter().copied());
        let mut seen = BTreeSet::new();
        all.filter(|address| seen.insert(*address)).take(MAX_PEERS).collect()
    }

    /// Each seed whose last lookup failed, with the reason.
    pub fn failures(&self) -> impl Iterator<Item = (String, String)> {
        self.all.iter().filter_map(|it| Some((it.seed.to_string(), it.failure.clone()?)))
    }
}
