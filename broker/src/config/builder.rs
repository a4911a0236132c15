//! Gathers the layers.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use config::{Environment, File, FileFormat, Source, Value};
use serde::Serialize;

use super::settings::{RULES, Rule, reconcile};
use super::{Config, ConfigError, Fabric, files};
use crate::{Idle, Keys, Routing};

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
    keys: Option<Keys>,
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

    /// A local IP address, a subnet that holds one, or an interface; with a port if it must be a certain one.
    pub fn bind(self, address: impl Display) -> Self {
        self.set("bind", address)
    }

    /// Which back end to use.
    pub fn fabric(self, fabric: Fabric) -> Self {
        self.set("fabric", fabric)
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

    /// Reads the cluster's keys from this file, now and whenever it changes.
    pub fn key_file(self, path: impl AsRef<Path>) -> Self {
        self.set("key_file", path.as_ref().display())
    }

    /// Uses these keys in place of a file. See [`Broker::set_keys`](crate::Broker::set_keys).
    pub fn keys(self, keys: Keys) -> Self {
        Self { keys: Some(keys), ..self }
    }

    /// Lets a broker with no key leave loopback. Any host that can reach it can then read and publish.
    pub fn trusted_network(self, is_trusted: bool) -> Self {
        self.set("trusted_network", is_trusted)
    }

    /// When publishers use multicast.
    pub fn route(self, routing: Routing) -> Self {
        self.set("route", routing)
    }

    /// How long a node may be silent before it is evicted.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        self.set("peer_timeout", humantime::format_duration(timeout))
    }

    /// The bytes of message memory to register with the device.
    pub fn pool_size(self, bytes: usize) -> Self {
        self.set("pool_size", bytes)
    }

    /// The most memory that messages may take, the pool included.
    pub fn memory_limit(self, bytes: usize) -> Self {
        self.set("memory_limit", bytes)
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
        self.set("idle", idle)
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
        self.read().map(|(config, _)| config).map_err(ConfigError::hiding_keys)
    }

    /// Like [`build`](Self::build), but also gives every setting that is in effect, and where it came from.
    pub fn explain(self) -> Result<(Config, Vec<Setting>), ConfigError> {
        let (config, mut layers) = self.read().map_err(ConfigError::hiding_keys)?;
        let setting = |rule: &Rule| Setting {
            name: rule.name,
            value: (rule.show)(&config),
            from: layers.remove(rule.name).map_or(Layer::Default, |it| it.0),
        };
        let settings = RULES.iter().map(setting).collect();
        Ok((config, settings))
    }

    fn read(self) -> Result<(Config, Values), String> {
        let (keys, values) = (self.keys.clone(), self.merge()?);
        if let Some((name, (layer, _))) =
            values.iter().find(|it| RULES.iter().all(|rule| rule.name != it.0))
        {
            let known: Vec<_> = RULES.iter().map(|rule| rule.name).collect();
            return Err(format!(
                "unknown setting {name:?}{}; the settings are {}",
                layer.place(),
                known.join(", ")
            ));
        }
        let mut config = Config::default();
        for (rule, (layer, value)) in
            RULES.iter().filter_map(|rule| Some((rule, values.get(rule.name)?)))
        {
            let applied = text_of(value.clone()).and_then(|text| {
                let text = match (rule.name, layer) {
                    ("key_file", Layer::File(file)) => {
                        file.with_file_name("").join(text.trim()).display().to_string()
                    }
                    _ => text.trim().into(),
                };
                (rule.apply)(&mut config, &text).map_err(|reason| format!("{text:?} {reason}"))
            });
            applied.map_err(|reason| format!("bad `{}`{}: {reason}", rule.name, layer.place()))?;
        }
        if keys.is_some() {
            (config.keys, config.key_file) = (keys, None);
        }
        reconcile(&mut config, |name| values.contains_key(name)).map(|()| (config, values))
    }

    fn merge(self) -> Result<Values, String> {
        let environment = Environment::with_prefix(PREFIX).ignore_empty(true);
        let variables = self.environment.then(|| environment.collect()).transpose();
        let mut variables = variables.map_err(|error| error.to_string())?.unwrap_or_default();
        let mut values = Values::new();
        let named = variables.remove(FILE_KEY).map(|path| path.to_string().into());
        if let Some(path) = self.file.or(named) {
            let read = File::from_str(&files::read_text(&path)?, FileFormat::Toml).collect();
            let read = read.map_err(|error| format!("{path:?}: {error}"))?.into_iter();
            values.extend(read.map(|(name, value)| (name, (Layer::File(path.clone()), value))));
        }
        let variable = |name: &str| Layer::Variable(format!("{PREFIX}_{}", name.to_uppercase()));
        values.extend(
            variables.into_iter().map(|(name, value)| (name.clone(), (variable(&name), value))),
        );
        values.extend(
            self.overrides.into_iter().map(|(name, value)| (name, (Layer::Program, value.into()))),
        );
        Ok(values)
    }
}

type Values = BTreeMap<String, (Layer, Value)>;

/// One setting as it is in effect.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Setting {
    /// Its key.
    pub name: &'static str,
    /// `None` if it is unset, or is left to the broker or the fabric.
    pub value: Option<String>,
    /// What set it.
    pub from: Layer,
}

/// Where a setting came from.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    /// Nothing set it.
    Default,
    /// This configuration file.
    File(PathBuf),
    /// This variable.
    Variable(String),
    /// The builder, and so for the command a flag.
    Program,
}

impl Layer {
    fn place(&self) -> String {
        match self {
            Self::File(path) => format!(" in {}", path.to_string_lossy().escape_debug()),
            Self::Variable(name) => format!(" in {}", name.escape_debug()),
            Self::Default | Self::Program => String::new(),
        }
    }
}

/// A list in a file reads as it would in a variable.
fn text_of(value: Value) -> Result<String, String> {
    let items = value.clone().into_array().unwrap_or_else(|_| vec![value]);
    let texts: Result<Vec<_>, _> = items.into_iter().map(Value::into_string).collect();
    texts.map(|texts| texts.join(",")).map_err(|_| "it must be a plain value, not a table".into())
}
