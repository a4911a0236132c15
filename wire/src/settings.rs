use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use crate::{Name, NodeId, Pattern, Topic};

/// Publishers on one node, and likewise subscribers.
pub const MAX_HANDLES: usize = 1 << 18;
/// Nodes that one node knows of.
pub const MAX_PEERS: usize = 1024;
/// Groups for topics. With discovery that is within the 20 that Linux allows a socket.
pub const MAX_GROUPS: u8 = 19;

/// When a stream uses multicast. A subscriber that does not hear its datagrams is always served by link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Routing {
    /// Once two other nodes subscribe.
    #[default]
    Auto,
    /// As soon as one does.
    Multicast,
    /// Never.
    Link,
    /// Like `Auto`, but a single other node is sent UDP datagrams of its own, and any that skip
    /// beside it use their links. That is quicker than TCP for lone messages and after a loss, and
    /// slower for bulk. On RDMA it is `Auto`.
    Unicast,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Not zero.
    pub node: NodeId,
    pub name: Name,
    pub cluster: Name,
    /// It only asks for reports. Other nodes take no notice of it.
    pub is_observer: bool,
    pub is_sealed: bool,
    pub seeds: Vec<SocketAddr>,
    /// Topics use the `groups` addresses that follow it.
    pub discovery_group: Ipv4Addr,
    pub groups: u8,
    /// A topic uses the group of the first that it matches, if any.
    pub pinned_groups: Vec<(Pattern, Ipv4Addr)>,
    /// Zero on a fabric that has none.
    pub multicast_port: u16,
    pub routing: Routing,
    pub peer_timeout: Duration,
    /// rdma_cm would wait 70 seconds for a silent host.
    pub connect_timeout: Duration,
    pub max_message: usize,
    /// What one publisher's history may hold.
    pub max_history: usize,
    /// Bytes a second, for repairs, catching up and history together.
    pub repair_rate: Option<f64>,
    /// The unacknowledged bytes at which a publisher waits.
    pub send_buffer: usize,
    /// The most credit that one stream gets.
    pub receive_window: usize,
    /// The credit that all streams share, beyond the minimum that each has.
    pub receive_budget: usize,
}

impl Settings {
    pub(crate) fn heartbeat(&self) -> Duration {
        (self.peer_timeout / 20).min(Duration::from_millis(500))
    }

    pub(crate) fn group_of(&self, topic: &Topic) -> Ipv4Addr {
        if let Some((_, group)) =
            self.pinned_groups.iter().find(|(pattern, _)| pattern.matches(topic))
        {
            return *group;
        }
        let index = xxhash_rust::xxh3::xxh3_64(topic.as_bytes()) % u64::from(self.groups.max(1));
        Ipv4Addr::from_bits(self.discovery_group.to_bits().wrapping_add(1 + index as u32))
    }
}

#[cfg(any(test, feature = "testing"))]
impl Settings {
    /// For tests of a part, with no broker around it.
    pub fn plain(node: NodeId) -> Self {
        Self {
            node,
            name: Name::lossy("plain"),
            cluster: Name::lossy("plain"),
            is_observer: false,
            is_sealed: false,
            seeds: Vec::new(),
            discovery_group: Ipv4Addr::new(239, 0, 0, 0),
            groups: 1,
            pinned_groups: Vec::new(),
            multicast_port: 0,
            routing: Routing::Auto,
            peer_timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(4),
            max_message: 1 << 20,
            max_history: 0,
            repair_rate: None,
            send_buffer: 4000,
            receive_window: 0,
            receive_budget: 0,
        }
    }
}
