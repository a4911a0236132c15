//! A broker's totals as metrics: for the `metrics` crate's facade, and for Prometheus.

#[cfg(feature = "prometheus")]
mod endpoint;
#[cfg(feature = "prometheus")]
mod exposition;
#[cfg(feature = "metrics")]
mod facade;

#[cfg(feature = "prometheus")]
pub use endpoint::Endpoint;
#[cfg(feature = "metrics")]
pub use facade::record_each_second;

use crate::{Health, Stats};

struct Reading {
    name: &'static str,
    help: &'static str,
    value: u64,
}

impl Reading {
    /// Otherwise it is a gauge.
    fn is_counter(&self) -> bool {
        self.name.ends_with("_total")
    }
}

macro_rules! readings {
    ($($name:literal = $value:expr, $help:literal;)+) => {
        [$(Reading { name: concat!("fabricast_", $name), help: $help, value: $value }),+]
    };
}

fn readings(stats: &Stats, health: &Health) -> [Reading; 22] {
    readings! {
        "published_messages_total" = stats.messages_published, "Messages published here";
        "published_bytes_total" = stats.bytes_published, "Bytes of the records published here";
        "received_messages_total" = stats.messages_received, "Messages received, once each";
        "received_bytes_total" = stats.bytes_received, "Bytes of the records received";
        "multicast_sent_bytes_total" = stats.bytes_sent_by_multicast, "Bytes sent to groups";
        "unicast_sent_bytes_total" = stats.bytes_sent_by_unicast, "Bytes sent by UDP to single nodes";
        "link_sent_bytes_total" = stats.bytes_sent_by_link, "Bytes sent by link, without repairs";
        "repair_sent_bytes_total" = stats.bytes_sent_as_repair, "Bytes sent as repairs or history";
        "repair_requests_total" = stats.repairs_asked, "Holes that this node asked to have repaired";
        "gaps_total" = stats.gaps, "Gaps that subscribers here have come to";
        "missed_messages_total" = stats.messages_missed, "Messages in those gaps";
        "stray_datagrams_total" = stats.stray_datagrams, "Malformed or foreign datagrams";
        "faults_total" = stats.faults, "Failures of the device, a group or a link";
        "recoveries_total" = stats.recoveries, "Failures that were mended";
        "evictions_total" = stats.evictions, "Silent nodes that this one evicted";
        "peers" = stats.peers, "Other nodes";
        "publishers" = stats.publishers, "Publishers here";
        "subscribers" = stats.subscribers, "Subscribers here";
        "pool_size_bytes" = stats.pool_size, "Registered memory";
        "pool_free_bytes" = stats.pool_free, "Registered memory that is not in use";
        "outages" = health.outages.len() as u64, "Resources that are broken now";
        "ready" = health.is_ready().into(), "Whether the broker can reach other nodes";
    }
}
