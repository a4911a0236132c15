//! `fabricast watch`.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use fabricast::notifications::{self, Filter, Kind, Notification};
use fabricast::{Config, Name, Observer, block_for};
use serde::Serialize;
use strum::VariantNames;

use crate::output::Format;
use crate::signals::Interruption;
use crate::tell;

#[derive(Args)]
pub struct Options {
    /// Only this kind; may be repeated
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(Kind::VARIANTS).try_map(|it| it.parse::<Kind>()))]
    kind: Vec<Kind>,
    /// Only this trap, such as 64, 65, 66, 67, 144 or 145, or all six; may be repeated
    #[arg(long, value_name = "N|all", value_delimiter = ',', value_parser = parse_trap)]
    trap: Vec<u16>,
    /// Only traps about this port or group
    #[arg(long)]
    gid: Option<Ipv6Addr>,
    /// Only traps about a port with such a LID; traps 64 to 67 tell none
    #[arg(long, value_name = "A[-B]", value_parser = parse_lids)]
    lid: Option<RangeInclusive<u16>>,
    /// The InfiniBand port to reach the administrator by [default: the first that is active]
    #[arg(long, value_name = "DEVICE[/PORT]", value_parser = parse_port)]
    port: Option<(Name, u32)>,
    /// Also run a broker, as an observer of the cluster, and show the CM events of its ids
    #[arg(long)]
    join: bool,
    /// Exit after this many
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Line<'a> {
    time: &'a str,
    #[serde(flatten)]
    notification: &'a Notification,
}

fn parse_trap(text: &str) -> Result<u16, &'static str> {
    if text == "all" {
        Ok(u16::MAX)
    } else {
        text.parse().map_err(|_| "it must be `all`, or a number such as 65")
    }
}

fn parse_lids(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let lid = |text: &str| {
        text.strip_prefix("0x").map_or(text.parse(), |hex| u16::from_str_radix(hex, 16)).ok()
    };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let lids = lid(first).zip(lid(last)).map(|(first, last)| first..=last);
    lids.filter(|it| !it.is_empty())
        .ok_or("it must be a LID or a rising range of them, such as 4 or 0x10-0x1f")
}

fn parse_port(text: &str) -> Result<(Name, u32), &'static str> {
    let (device, port) = text.split_once('/').unwrap_or((text, "1"));
    Name::new(device).ok().zip(port.parse().ok()).ok_or("it must be such as mlx5_0 or mlx5_0/2")
}

pub fn run(
    config: Config,
    Options { kind, trap, gid, lid, port, join, count, format }: Options,
) -> Result<()> {
    let filter = gid.into_iter().fold(Filter::new().kinds(kind).traps(trap), Filter::gid);
    let filter = lid.into_iter().fold(filter, Filter::lids);
    let filter =
        port.into_iter().fold(filter, |filter, (device, port)| filter.through(device, port));
    // A signal must not skip the drop that takes the registrations back.
    let interruption = Interruption::catch()?;
    let mut notifications = notifications::subscribe(filter);
    let _observer = join.then(|| Observer::start(config)).transpose()?;
    tell("watching");
    let mut left = count.unwrap_or(u64::MAX);
    while left > 0 && !interruption.has_come() {
        let Some(notification) = &block_for(Duration::from_millis(100), notifications.recv())
        else {
            continue;
        };
        let is_news =
            !matches!(notification, Notification::Registered { .. } | Notification::Error { .. });
        let time = &humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        left -= u64::from(is_news);
        if !is_news && !format.json {
            tell(notification);
        } else if !format
            .print(&Line { time, notification }, || format!("{time} {notification}"))?
        {
            break;
        }
    }
    Ok(())
}
