//! Each setting's name, form and range. A refusal reads on from the value that was given.

use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use fabricast_actors::Port;
use fabricast_fabric::memory::Pool;
use fabricast_wire::MAX_PEERS;
use fabricast_wire::record::MAX_MESSAGE;
use rustix::thread::CpuSet;

use super::{Config, DEFAULT_PORT, Fabric, TOPIC_GROUPS};
use crate::{Idle, Name, Routing};

type Result<T> = std::result::Result<T, String>;

pub const KEYS: [&str; 20] = [
    "bind",
    "fabric",
    "cluster",
    "name",
    "peers",
    "route",
    "multicast_group",
    "multicast_port",
    "peer_timeout",
    "pool_size",
    "send_buffer",
    "max_message_size",
    "max_history_size",
    "repair_rate",
    "idle",
    "core",
    "prefault",
    "huge_pages",
    "trap_hints",
    "metrics_bind",
];

pub fn apply(config: &mut Config, key: &str, text: &str) -> Result<()> {
    const HOUR: Duration = Duration::from_secs(3600);
    match key {
        "bind" => (config.address, config.port) = bind(text)?,
        "fabric" => config.fabric = choice(text, [Fabric::Auto, Fabric::Rdma, Fabric::Socket])?,
        "cluster" => config.cluster = name(text)?,
        "name" => config.name = Some(name(text)?),
        "peers" => config.peers = peers(text, config.address)?,
        "route" => config.route = choice(text, [Routing::Auto, Routing::Multicast, Routing::Link])?,
        "multicast_group" => config.multicast_group = group(text)?,
        "multicast_port" => config.multicast_port = port(text)?,
        "peer_timeout" => config.peer_timeout = time(text, Duration::from_millis(100)..=HOUR)?,
        "pool_size" => config.pool_size = Some(size(text, Pool::MIN_SIZE..=64 << 30)?),
        "send_buffer" => config.send_buffer = size(text, 64 << 10..=1 << 30)?,
        "max_message_size" => config.max_message_size = size(text, 1..=MAX_MESSAGE)?,
        "max_history_size" => config.max_history_size = size(text, 1..=64 << 30)?,
        "repair_rate" => {
            config.repair_rate = Some(size(text.trim_end_matches("/s"), 64 << 10..=1 << 40)?)
        }
        "idle" => config.idle = choice(text, [Idle::Sleep, Idle::Adaptive, Idle::Spin])?,
        "core" => config.core = Some(core(text)?),
        "prefault" => config.paging.prefault = choice(text, [true, false])?,
        "huge_pages" => config.paging.huge = choice(text, [true, false])?,
        "trap_hints" => config.trap_hints = choice(text, [true, false])?,
        "metrics_bind" => config.metrics_bind = Some(endpoint(text)?),
        _ => return Err("is for no setting".into()),
    }
    Ok(())
}

fn bind(text: &str) -> Result<(IpAddr, Port)> {
    let (address, port) = match (text.parse(), text.parse::<SocketAddr>()) {
        (Ok(address), _) => (address, Port::Preferred(DEFAULT_PORT)),
        (_, Ok(any)) if any.port() == 0 => (any.ip(), Port::Preferred(0)),
        (_, Ok(both)) => (both.ip(), Port::Fixed(both.port())),
        _ => return Err("is not an IP address, such as 10.0.0.5, or one with a port".into()),
    };
    if address.is_unspecified() || address.is_multicast() {
        return Err(
            "names no one interface; give the address that other hosts reach this one by".into()
        );
    }
    Ok((address, port))
}

fn endpoint(text: &str) -> Result<SocketAddr> {
    if cfg!(not(feature = "prometheus")) {
        return Err("needs a program that is built with the `prometheus` feature".into());
    }
    let address = text.parse().ok().filter(|it: &SocketAddr| it.port() != 0);
    address.ok_or("is not an IP address with a port, such as 127.0.0.1:9643".into())
}

fn peers(text: &str, bound: IpAddr) -> Result<Vec<SocketAddr>> {
    let listed = text.split([',', ' ', '\t', '\r', '\n']).filter(|peer| !peer.is_empty());
    if listed.clone().count() > MAX_PEERS {
        return Err(format!("lists more than {MAX_PEERS} nodes"));
    }
    listed
        .map(|text| peer(text, bound).map_err(|reason| format!("has {text:?}, which {reason}")))
        .collect()
}

fn peer(text: &str, bound: IpAddr) -> Result<SocketAddr> {
    let has_port = text.contains(':') && text.parse::<IpAddr>().is_err();
    let found =
        if has_port { text.to_socket_addrs() } else { (text, DEFAULT_PORT).to_socket_addrs() };
    let mut found = found.map_err(|error| format!("is not a known HOST:PORT ({error})"))?;
    let reachable = |to: &SocketAddr| {
        to.is_ipv4() == bound.is_ipv4() && to.ip().is_loopback() == bound.is_loopback()
    };
    match found.find(reachable) {
        Some(to) if to.port() == 0 || to.ip().is_multicast() || to.ip().is_unspecified() => {
            Err("is not the address of one node".into())
        }
        Some(to) => Ok(to),
        None => {
            Err(format!("cannot be reached from {bound}; set `bind` to an address on its network"))
        }
    }
}

fn group(text: &str) -> Result<Ipv4Addr> {
    let is_usable = |first: &Ipv4Addr| {
        let last = Ipv4Addr::from_bits(first.to_bits().saturating_add(TOPIC_GROUPS.into()));
        first.is_multicast() && last.is_multicast() && first.octets()[..3] != [224, 0, 0]
    };
    text.parse().ok().filter(is_usable).ok_or_else(|| {
        format!(
            "does not start a range of {} IPv4 multicast groups; try 239.192.76.0",
            TOPIC_GROUPS + 1
        )
    })
}

fn port(text: &str) -> Result<u16> {
    text.parse().ok().filter(|&port| port != 0).ok_or("is not a port from 1 to 65535".into())
}

fn core(text: &str) -> Result<usize> {
    let core = text.parse().ok().filter(|&core| core < CpuSet::MAX_CPU);
    core.ok_or_else(|| format!("is not the number of a core, from 0 to {}", CpuSet::MAX_CPU - 1))
}

fn name(text: &str) -> Result<Name> {
    Name::new(text).map_err(|_| "is not 1 to 255 bytes of printable text".into())
}

fn choice<T: Debug + Copy, const N: usize>(text: &str, choices: [T; N]) -> Result<T> {
    let names = choices.map(|choice| format!("{choice:?}").to_lowercase());
    let chosen = names.iter().position(|name| name.eq_ignore_ascii_case(text));
    chosen.map(|index| choices[index]).ok_or_else(|| format!("is not one of {}", names.join(", ")))
}

fn time(text: &str, range: RangeInclusive<Duration>) -> Result<Duration> {
    let [least, most] = [*range.start(), *range.end()].map(humantime::format_duration);
    let time = humantime::parse_duration(text).ok().filter(|time| range.contains(time));
    time.ok_or_else(|| {
        format!("is not a time from {least} to {most}, with its unit, such as 250ms")
    })
}

fn size(text: &str, range: RangeInclusive<usize>) -> Result<usize> {
    let [least, most] = [*range.start(), *range.end()].map(|bytes| ByteSize(bytes as u64));
    let size = text.parse::<ByteSize>().ok().and_then(|size| usize::try_from(size.0).ok());
    size.filter(|size| range.contains(size))
        .ok_or_else(|| format!("is not a size from {least} to {most}, such as 16MiB"))
}
