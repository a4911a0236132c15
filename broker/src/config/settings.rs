//! Each setting's name, form and range. A refusal reads on from the value that was given.

use std::collections::BTreeSet;
use std::fmt::{Debug, Display};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use fabricast_actors::Port;
use fabricast_fabric::memory::Pool;
use fabricast_wire::MAX_GROUPS;
use fabricast_wire::record::MAX_MESSAGE;
use rustix::thread::CpuSet;

use super::{Config, Fabric, addresses, files, seeds};
use crate::{Idle, Name, Routing};

type Result<T> = std::result::Result<T, String>;

const WAITS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);

pub struct Rule {
    pub name: &'static str,
    pub apply: fn(&mut Config, &str) -> Result<()>,
    /// As it could be set, or `None` if the choice is left to the broker or the fabric.
    pub show: fn(&Config) -> Option<String>,
}

macro_rules! rules {
    ($config:ident, $text:ident; $($name:literal: $apply:expr => $show:expr;)+) => {
        /// Later ones are checked against earlier ones.
        pub const RULES: &[Rule] = &[$(Rule {
            name: $name,
            apply: |$config, $text| {
                $apply;
                Ok(())
            },
            show: |$config| $show.into(),
        }),+];
    };
}

rules! {
    it, text;
    "bind": (it.address, it.port) = addresses::bind(text)? => match it.port {
        Port::Fixed(port) | Port::Preferred(port @ 0) => {
            SocketAddr::new(it.address, port).to_string()
        }
        Port::Preferred(_) => it.address.to_string(),
    };
    "fabric": it.fabric = choice(text, [Fabric::Auto, Fabric::Rdma, Fabric::Socket])?
        => word(it.fabric);
    "cluster": it.cluster = name(text)? => it.cluster.to_string();
    "name": it.name = Some(name(text)?) => shown(it.name.as_ref());
    "peers": it.peers = seeds::parse(text, it.address)? => list(&it.peers);
    "key_file": (it.keys, it.key_file) = (Some(files::read_keys(text.as_ref())?), Some(text.into()))
        => shown(it.key_file.as_ref().map(|path| path.display()));
    "trusted_network": it.trusted_network = choice(text, [true, false])?
        => word(it.trusted_network);
    "route": it.route = choice(text, [Routing::Auto, Routing::Multicast, Routing::Link, Routing::Unicast])?
        => word(it.route);
    "topic_groups": it.topic_groups = number(text, 1..=MAX_GROUPS)? => word(it.topic_groups);
    "multicast_group": it.multicast_group = addresses::group(text, it.topic_groups + 1)?
        => word(it.multicast_group);
    "pinned_groups": it.pinned_groups = addresses::pins(text)?
        => list(it.pinned_groups.iter().map(|(pattern, group)| format!("{pattern}={group}")));
    "multicast_port": it.tuning.multicast_port = number(text, 1..=u16::MAX)?
        => word(it.tuning.multicast_port);
    "datagram_size": it.tuning.datagram_size = Some(size(text, 512..=64 << 10)?)
        => it.tuning.datagram_size.map(bytes);
    "hop_limit": it.tuning.hop_limit = Some(number(text, 1..=255)?) => shown(it.tuning.hop_limit);
    "dscp": it.tuning.dscp = Some(number(text, 0..=63)?) => shown(it.tuning.dscp);
    "service_level": it.tuning.service_level = Some(number(text, 0..=7)?)
        => shown(it.tuning.service_level);
    "trap_hints": it.tuning.trap_hints = choice(text, [true, false])? => word(it.tuning.trap_hints);
    "peer_timeout": it.peer_timeout = time(text, WAITS)? => span(it.peer_timeout);
    "connect_timeout": it.connect_timeout = time(text, WAITS)? => span(it.connect_timeout);
    "shutdown_timeout": it.shutdown_timeout = time(text, WAITS)? => span(it.shutdown_timeout);
    "memory_limit": it.memory_limit = size(text, 16 << 20..=1 << 46)? => bytes(it.memory_limit);
    "pool_size": it.pool_size = Some(size(text, Pool::MIN_SIZE..=64 << 30)?)
        => it.pool_size.map(bytes);
    "send_buffer": it.send_buffer = size(text, 64 << 10..=1 << 30)? => bytes(it.send_buffer);
    "max_message_size": it.max_message_size = size(text, 1..=MAX_MESSAGE)?
        => bytes(it.max_message_size);
    "max_history_size": it.max_history_size = size(text, 1..=64 << 30)?
        => bytes(it.max_history_size);
    "repair_rate": it.repair_rate = Some(size(text.trim_end_matches("/s"), 64 << 10..=1 << 40)?)
        => it.repair_rate.map(bytes);
    "idle": it.idle = choice(text, [Idle::Sleep, Idle::Adaptive, Idle::Spin])? => word(it.idle);
    "core": it.core = Some(number(text, 0..=CpuSet::MAX_CPU - 1)?) => shown(it.core);
    "prefault": it.paging.prefault = choice(text, [true, false])? => word(it.paging.prefault);
    "huge_pages": it.paging.huge = choice(text, [true, false])? => word(it.paging.huge);
    "metrics_bind": it.metrics_bind = Some(addresses::endpoint(text)?) => shown(it.metrics_bind);
}

/// Refuses settings that contradict each other, and fits the defaults to what was given.
pub fn reconcile(config: &mut Config, is_given: impl Fn(&str) -> bool) -> Result<()> {
    // A stream holds several messages at once, each in a block up to twice its size.
    let mut pool_size = config.pool_size.unwrap_or(0);
    let shares = [
        ("max_message_size", &mut config.max_message_size, 16),
        ("max_history_size", &mut config.max_history_size, 4),
        ("pool_size", &mut pool_size, 4),
    ];
    for (name, size, parts) in shares {
        if !is_given("memory_limit") {
            config.memory_limit = config.memory_limit.max(*size * parts);
        } else if *size > config.memory_limit / parts && is_given(name) {
            let limit = bytes(config.memory_limit);
            return Err(format!(
                "`{name}` is more than 1/{parts} of `memory_limit`, which is {limit}"
            ));
        }
        *size = (config.memory_limit / parts).min(*size);
    }
    let hashed = 0..=u32::from(config.topic_groups);
    let pinned = config
        .pinned_groups
        .iter()
        .map(|(_, group)| group.to_bits().wrapping_sub(config.multicast_group.to_bits()));
    let pinned: BTreeSet<_> = pinned.collect();
    let groups =
        pinned.iter().filter(|it| !hashed.contains(it)).count() + usize::from(config.topic_groups);
    let (Port::Fixed(port) | Port::Preferred(port)) = config.port;
    let contradictions = [
        (
            is_given("send_buffer")
                && config.send_buffer > config.pool_size.unwrap_or(config.memory_limit / 4) / 4,
            "`send_buffer` is more than a quarter of `pool_size`",
        ),
        (pinned.contains(&0), "`pinned_groups` has `multicast_group`, which is for discovery"),
        (
            groups > MAX_GROUPS.into(),
            "`topic_groups` and `pinned_groups` make more than 19 groups; lower `topic_groups`",
        ),
        (
            config.route == Routing::Link && !pinned.is_empty(),
            "`pinned_groups` has no use where `route` is link",
        ),
        (
            config.fabric == Fabric::Socket && is_given("service_level"),
            "`service_level` has no use where `fabric` is socket; set `dscp`",
        ),
        (
            config.metrics_bind == Some((config.address, port).into()),
            "`metrics_bind` has the address and port of `bind`",
        ),
    ];
    contradictions.into_iter().find(|it| it.0).map_or(Ok(()), |it| Err(it.1.into()))
}

fn word(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn shown(value: Option<impl Display>) -> Option<String> {
    value.map(|it| it.to_string())
}

fn list(items: impl IntoIterator<Item: Display>) -> Option<String> {
    items.into_iter().map(|it| it.to_string()).reduce(|all, next| format!("{all},{next}"))
}

fn span(time: Duration) -> String {
    humantime::format_duration(time).to_string()
}

/// Exactly, in the largest unit that divides it.
fn bytes(size: usize) -> String {
    let power = (size.trailing_zeros() / 10).min(3);
    format!("{}{}", size >> (10 * power), ["", "KiB", "MiB", "GiB"][power as usize])
}

fn number<T: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<T>) -> Result<T> {
    let number = text.parse().ok().filter(|it| range.contains(it));
    number.ok_or_else(|| format!("is not a number from {} to {}", range.start(), range.end()))
}

fn name(text: &str) -> Result<Name> {
    Name::new(text).map_err(|_| "is not 1 to 255 bytes of printable text".into())
}

fn choice<T: Debug + Copy, const N: usize>(text: &str, choices: [T; N]) -> Result<T> {
    let names = choices.map(word);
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
