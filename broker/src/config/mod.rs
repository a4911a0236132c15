//! Settings, in layers: defaults, a TOML file, `FABRICAST_*` variables, then what code sets.

mod addresses;
mod builder;
mod files;
mod seeds;
mod settings;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

pub use builder::{ConfigBuilder, Layer, Setting};
use fabricast_actors::{Port, Setup};
use fabricast_fabric::memory::Paging;
use fabricast_fabric::sealed::{Keyring, Secret, seal};
use fabricast_fabric::{Clock, Tuning};
use fabricast_wire::frame::cluster_hash;
use fabricast_wire::{NodeId, Settings};
pub(crate) use files::read_keys;
use seeds::Seed;
pub(crate) use seeds::Seeds;

use crate::{Idle, Keys, Name, Pattern, Routing};

const DEFAULT_PORT: u16 = 7643;

/// Which back end to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Fabric {
    /// RDMA if the `bind` address belongs to an RDMA device, and otherwise sockets.
    #[default]
    Auto,
    /// RDMA, or an error that says why not.
    Rdma,
    /// UDP multicast and TCP.
    Socket,
}

/// A setting that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    /// An error repeats what was given, which may be a key in the wrong place.
    fn hiding_keys(words: String) -> Self {
        let runs = words.split(|it: char| !it.is_ascii_hexdigit());
        let keys = runs.filter(|run| run.len() >= 32);
        Self(keys.fold(words.clone(), |words, key| words.replace(key, "<what looks like a key>")))
    }
}

/// A broker's settings, checked. The default stays on this host.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub(crate) address: IpAddr,
    pub(crate) fabric: Fabric,
    pub(crate) tuning: Tuning,
    pub(crate) keys: Option<Keys>,
    pub(crate) key_file: Option<PathBuf>,
    pub(crate) trusted_network: bool,
    pub(crate) idle: Idle,
    pub(crate) core: Option<usize>,
    pub(crate) metrics_bind: Option<SocketAddr>,
    is_observer: bool,
    paging: Paging,
    port: Port,
    cluster: Name,
    pub(crate) name: Option<Name>,
    peers: Vec<Seed>,
    route: Routing,
    multicast_group: Ipv4Addr,
    topic_groups: u8,
    pinned_groups: Vec<(Pattern, Ipv4Addr)>,
    peer_timeout: Duration,
    connect_timeout: Duration,
    pub(crate) shutdown_timeout: Duration,
    memory_limit: usize,
    pub(crate) pool_size: Option<usize>,
    send_buffer: usize,
    max_message_size: usize,
    max_history_size: usize,
    /// Bytes a second.
    repair_rate: Option<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            address: Ipv4Addr::LOCALHOST.into(),
            fabric: Fabric::Auto,
            tuning: Tuning { trap_hints: true, ..Tuning::default() },
            keys: None,
            key_file: None,
            trusted_network: false,
            idle: Idle::Adaptive,
            core: None,
            metrics_bind: None,
            is_observer: false,
            paging: Paging::default(),
            port: Port::Preferred(DEFAULT_PORT),
            cluster: Name::lossy("default"),
            name: None,
            peers: Vec::new(),
            route: Routing::Auto,
            multicast_group: Ipv4Addr::new(239, 192, 76, 0),
            topic_groups: 16,
            pinned_groups: Vec::new(),
            peer_timeout: Duration::from_secs(10),
            connect_timeout: Duration::from_secs(4),
            shutdown_timeout: Duration::from_secs(2),
            memory_limit: host_memory() / 2,
            pool_size: None,
            send_buffer: 4 << 20,
            max_message_size: 256 << 20,
            max_history_size: 256 << 20,
            repair_rate: None,
        }
    }
}

impl Config {
    /// The defaults, then the file that `FABRICAST_CONFIG` names, then `FABRICAST_*` variables.
    pub fn load() -> Result<Self, ConfigError> {
        Self::builder().environment().build()
    }

    /// Starts from the defaults. It reads no file and no variable unless it is told to.
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }

    /// The local address that the broker binds to.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// The largest message that may be published or received.
    pub fn max_message_size(&self) -> usize {
        self.max_message_size
    }

    /// The back end that is asked for.
    pub fn fabric(&self) -> Fabric {
        self.fabric
    }

    /// How long a broker that is dropped waits for subscribers that take nothing.
    pub fn shutdown_timeout(&self) -> Duration {
        self.shutdown_timeout
    }

    /// The cluster's keys, if it has any.
    pub fn keys(&self) -> Option<&Keys> {
        self.keys.as_ref()
    }

    /// Whether a broker would refuse to start: it leaves loopback, with no key and no trust in the network.
    pub fn needs_key(&self) -> bool {
        !self.address.is_loopback() && self.keys.is_none() && !self.trusted_network
    }

    #[doc(hidden)]
    pub fn tuning(&self) -> Tuning {
        self.tuning
    }

    /// A node's links tell it who else is on its host, which a probe cannot know.
    pub(crate) fn tuning_of_node(&self) -> Tuning {
        Tuning { discovery_group: Some(self.multicast_group), ..self.tuning }
    }

    /// It blocks while names are looked up.
    pub(crate) fn seeds(&self) -> Seeds {
        Seeds::look_up(&self.peers, self.address)
    }

    pub(crate) fn for_observer(self) -> Self {
        Self {
            is_observer: true,
            port: Port::Preferred(0),
            name: Some(Name::lossy(&format!("observer-{}", default_name()))),
            idle: Idle::Sleep,
            core: None,
            tuning: Tuning { trap_hints: false, ..self.tuning },
            metrics_bind: None,
            paging: Paging::default(),
            pool_size: None,
            ..self
        }
    }

    /// `entropy` must be new for each broker.
    pub(crate) fn setup(
        &self,
        entropy: Secret,
        seeds: &Seeds,
        fabric: Rc<dyn fabricast_fabric::Fabric>,
        clock: Rc<dyn Clock>,
    ) -> Setup {
        let node = NodeId(entropy.public_number().max(1));
        let keyring = self.keys.clone().map(Keyring::new);
        let fabric = match keyring.clone() {
            Some(keyring) => seal(fabric, cluster_hash(&self.cluster) as u32, keyring, entropy),
            None => fabric,
        };
        let settings = Settings {
            node,
            name: self.name.clone().unwrap_or_else(default_name),
            cluster: self.cluster.clone(),
            is_observer: self.is_observer,
            is_sealed: keyring.is_some(),
            seeds: seeds.addresses(),
            discovery_group: self.multicast_group,
            groups: self.topic_groups,
            pinned_groups: self.pinned_groups.clone(),
            multicast_port: fabric.multicast_port().unwrap_or(0),
            connect_timeout: self.connect_timeout,
            routing: match self.route {
                Routing::Unicast if !fabric.has_unicast() => Routing::Auto,
                route => route,
            },
            peer_timeout: self.peer_timeout,
            max_message: self.max_message_size,
            max_history: self.max_history_size,
            repair_rate: self.repair_rate.map(|rate| rate as f64),
            send_buffer: self.send_buffer,
            receive_window: (8 << 20).min(self.memory_limit / 16),
            receive_budget: (64 << 20).min(self.memory_limit / 8),
        };
        Setup {
            settings,
            fabric,
            clock,
            port: self.port,
            pool_size: self.pool_size,
            memory_limit: self.memory_limit,
            keyring,
            paging: self.paging,
            pump: None,
        }
    }
}

fn host_memory() -> usize {
    let system = rustix::system::sysinfo();
    (system.totalram as usize).saturating_mul(system.mem_unit as usize) & !((2 << 20) - 1)
}

fn default_name() -> Name {
    static BROKERS: AtomicUsize = AtomicUsize::new(0);
    let (system, process) = (rustix::system::uname(), std::process::id());
    let host = system.nodename().to_string_lossy();
    Name::lossy(&match BROKERS.fetch_add(1, Ordering::Relaxed) {
        0 => format!("{host}-{process}"),
        number => format!("{host}-{process}-{number}"),
    })
}
