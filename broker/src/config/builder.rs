//! Gathers the layers.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use config::{Environment, File, FileFormat, Source, Value};

use super::keys::{KEYS, apply};
use super::{Config, ConfigError, Fabric};
use crate::{Idle, Routing};

const PREFIX: &str = "FABRICAST";
/// The variable that names the file is no setting.
const FILE_KEY: &str = "config";

/// Builds a [`Config`]. What is set here wins over the environment, which wins over the file.
///
/// ```
/// let config = fabricast::Config::builder().cluster("trading").environment().build()?;
/// # Ok::<(), fabricast::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConfigBuilder {
    file: Option<PathBuf>,
    environment: bool,
    overrides: BTreeMap<String, String>,
}

impl ConfigBuilder {
    /// Reads this TOML file.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }

    /// Reads `FABRICAST_*` variables, and the file that `FABRICAST_CONFIG` names if none is given.
    pub fn environment(mut self) -> Self {
        self.environment = true;
        self
    }

    /// Sets any key, to a value written as it would be in a variable.
    pub fn set(mut self, key: &str, value: impl Display) -> Self {
        self.overrides.insert(key.into(), value.to_string());
        self
    }

    /// A local IP address, with a port if it must be a certain one.
    pub fn bind(self, address: impl Display) -> Self {
        self.set("bind", address)
    }

    /// Which back end to use.
    pub fn fabric(self, fabric: Fabric) -> Self {
        self.set("fabric", format_args!("{fabric:?}"))
    }

    /// Only nodes with the same cluster name meet.
    pub fn cluster(self, name: impl Display) -> Self {
        self.set("cluster", name)
    }

    /// What events and errors call this node.
    pub fn name(self, name: impl Display) -> Self {
        self.set("name", name)
    }

    /// Adds a node to dial, as `HOST:PORT`, for where multicast does not reach.
    pub fn peer(self, address: impl Display) -> Self {
        let earlier = self.overrides.get("peers").cloned().unwrap_or_default();
        self.set("peers", format_args!("{earlier} {address}"))
    }

    /// When publishers use multicast.
    pub fn route(self, routing: Routing) -> Self {
        self.set("route", format_args!("{routing:?}"))
    }

    /// How long a node may be silent before it is evicted.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        self.set("peer_timeout", humantime::format_duration(timeout))
    }

    /// The bytes of message memory to register with the device.
    pub fn pool_size(self, bytes: usize) -> Self {
        self.set("pool_size", bytes)
    }

    /// The largest message that may be published or received.
    pub fn max_message_size(self, bytes: usize) -> Self {
        self.set("max_message_size", bytes)
    }

    /// The most that one publisher's history may hold.
    pub fn max_history_size(self, bytes: usize) -> Self {
        self.set("max_history_size", bytes)
    }

    /// Limits what the node sends as repairs, to catch others up, and as history.
    pub fn repair_rate(self, bytes_per_second: usize) -> Self {
        self.set("repair_rate", bytes_per_second)
    }

    /// What the broker, and blocking calls, do while there is no work.
    pub fn idle(self, idle: Idle) -> Self {
        self.set("idle", format_args!("{idle:?}"))
    }

    /// Pins the thread that runs the broker to this core.
    pub fn core(self, core: usize) -> Self {
        self.set("core", core)
    }

    /// Whether to touch all of the pool at the start, so that no message waits for a page.
    pub fn prefault(self, prefault: bool) -> Self {
        self.set("prefault", prefault)
    }

    /// Whether to put the pool in huge pages, where the system has any.
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        self.set("huge_pages", huge_pages)
    }

    /// Whether to ask an InfiniBand subnet's administrator for early word of lost ports and groups.
    pub fn trap_hints(self, trap_hints: bool) -> Self {
        self.set("trap_hints", trap_hints)
    }

    /// Serves `/metrics` and `/ready` over HTTP at this address and port. It needs the `prometheus` feature.
    pub fn metrics_bind(self, address: impl Display) -> Self {
        self.set("metrics_bind", address)
    }

    /// Reads the layers, and checks every key and value.
    pub fn build(self) -> Result<Config, ConfigError> {
        let mut values = self.merge().map_err(|error| ConfigError(error.to_string()))?;
        values.retain(|key, value| key != FILE_KEY || !is_variable(value));
        if let Some((key, value)) = values.iter().find(|(key, _)| !KEYS.contains(&key.as_str())) {
            let (place, known) = (place_of(key, value), KEYS.join(", "));
            return Err(ConfigError(format!(
                "unknown setting {key:?}{place}; the settings are {known}"
            )));
        }
        let mut config = Config::default();
        // In the order of the list, because later keys are checked against earlier ones.
        for (key, value) in KEYS.into_iter().filter_map(|key| Some((key, values.remove(key)?))) {
            let place = place_of(key, &value);
            let applied = text_of(value).and_then(|text| {
                apply(&mut config, key, text.trim())
                    .map_err(|reason| format!("{:?} {reason}", text.trim()))
            });
            applied.map_err(|reason| ConfigError(format!("bad `{key}`{place}: {reason}")))?;
        }
        Ok(config)
    }

    fn merge(self) -> Result<BTreeMap<String, Value>, config::ConfigError> {
        let variables =
            self.environment.then(|| Environment::with_prefix(PREFIX).ignore_empty(true));
        let named = variables.iter().map(Source::collect).next().transpose()?;
        let named =
            named.and_then(|mut all| all.remove(FILE_KEY)).map(|path| path.to_string().into());
        let mut layers = config::Config::builder();
        if let Some(path) = self.file.or(named) {
            layers = layers.add_source(File::from(path).format(FileFormat::Toml));
        }
        layers = variables.into_iter().fold(layers, |layers, it| layers.add_source(it));
        for (key, value) in self.overrides {
            layers = layers.set_override(key, value)?;
        }
        Ok(layers.build()?.collect()?.into_iter().collect())
    }
}

fn is_variable(value: &Value) -> bool {
    value.origin() == Some("the environment")
}

fn place_of(key: &str, value: &Value) -> String {
    match value.origin() {
        _ if is_variable(value) => format!(" in {PREFIX}_{}", key.to_uppercase().escape_debug()),
        Some(file) => format!(" in {}", file.escape_debug()),
        None => String::new(),
    }
}

/// A list in a file reads as it would in a variable.
fn text_of(value: Value) -> Result<String, String> {
    let items = value.clone().into_array().unwrap_or_else(|_| vec![value]);
    let texts: Result<Vec<_>, _> = items.into_iter().map(Value::into_string).collect();
    texts.map(|texts| texts.join(",")).map_err(|_| "it must be a plain value, not a table".into())
}
