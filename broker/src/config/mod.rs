//! Settings, in layers: defaults, a TOML file, `FABRICAST_*` variables, then what code sets.

mod builder;
mod keys;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

pub use builder::ConfigBuilder;
use fabricast_actors::{Port, Setup};
use fabricast_fabric::Clock;
use fabricast_fabric::memory::Paging;
use fabricast_wire::{NodeId, Settings};

use crate::{Idle, Name, Routing};

const DEFAULT_PORT: u16 = 7643;
const TOPIC_GROUPS: u8 = 16;

/// Which back end to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

/// A broker's settings, checked. The default stays on this host.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub(crate) address: IpAddr,
    pub(crate) fabric: Fabric,
    pub(crate) multicast_port: u16,
    pub(crate) idle: Idle,
    pub(crate) core: Option<usize>,
    pub(crate) trap_hints: bool,
    pub(crate) metrics_bind: Option<SocketAddr>,
    is_observer: bool,
    paging: Paging,
    port: Port,
    cluster: Name,
    pub(crate) name: Option<Name>,
    pub(crate) peers: Vec<SocketAddr>,
    route: Routing,
    multicast_group: Ipv4Addr,
    peer_timeout: Duration,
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
            multicast_port: 7644,
            idle: Idle::Adaptive,
            core: None,
            trap_hints: true,
            metrics_bind: None,
            is_observer: false,
            paging: Paging::default(),
            port: Port::Preferred(DEFAULT_PORT),
            cluster: Name::lossy("default"),
            name: None,
            peers: Vec::new(),
            route: Routing::Auto,
            multicast_group: Ipv4Addr::new(239, 192, 76, 0),
            peer_timeout: Duration::from_secs(10),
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

    /// The UDP port of all groups, on the socket back end.
    pub fn multicast_port(&self) -> u16 {
        self.multicast_port
    }

    pub(crate) fn for_observer(self) -> Self {
        Self {
            is_observer: true,
            port: Port::Preferred(0),
            name: Some(Name::lossy(&format!("observer-{}", default_name()))),
            idle: Idle::Sleep,
            core: None,
            trap_hints: false,
            metrics_bind: None,
            paging: Paging::default(),
            pool_size: None,
            ..self
        }
    }

    pub(crate) fn setup(
        &self,
        node: NodeId,
        fabric: Rc<dyn fabricast_fabric::Fabric>,
        clock: Rc<dyn Clock>,
        pump: Option<Idle>,
    ) -> Setup {
        let settings = Settings {
            node,
            name: self.name.clone().unwrap_or_else(default_name),
            cluster: self.cluster.clone(),
            is_observer: self.is_observer,
            seeds: self.peers.clone(),
            discovery_group: self.multicast_group,
            groups: TOPIC_GROUPS,
            routing: self.route,
            peer_timeout: self.peer_timeout,
            max_message: self.max_message_size,
            max_history: self.max_history_size,
            repair_rate: self.repair_rate.map(|rate| rate as f64),
            send_buffer: self.send_buffer,
            receive_window: 8 << 20,
            receive_budget: 64 << 20,
        };
        Setup {
            settings,
            fabric,
            clock,
            port: self.port,
            pool_size: self.pool_size,
            paging: self.paging,
            pump,
        }
    }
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
