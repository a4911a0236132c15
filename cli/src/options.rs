//! The options that every command takes.

use std::path::PathBuf;

use clap::Args;
use fabricast::{Config, ConfigBuilder};

#[derive(Args)]
#[command(next_help_heading = "Node options (these win over FABRICAST_* variables and the file)")]
pub struct Node {
    /// A local IP address, subnet or interface, with a port if it must be a certain one [default: 127.0.0.1]
    #[arg(long, global = true, value_name = "ADDRESS")]
    bind: Option<String>,
    /// The back end; auto picks RDMA if the address has a device [default: auto]
    #[arg(long, global = true, value_parser = ["auto", "rdma", "socket"])]
    fabric: Option<String>,
    /// Only nodes with the same cluster name meet [default: default]
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
    /// What others call this node [default: HOST-PID]
    #[arg(long, global = true, value_name = "NODE")]
    name: Option<String>,
    /// A node to dial, for where multicast does not reach; may be repeated
    #[arg(long, global = true, value_name = "HOST:PORT")]
    peer: Vec<String>,
    /// The cluster's key, which `fabricast keygen` makes
    #[arg(long, global = true, value_name = "FILE")]
    key_file: Option<String>,
    /// Leave loopback with no key; any host on the network can then read and publish
    #[arg(long, global = true)]
    trusted_network: bool,
    /// A TOML file of settings [default: $FABRICAST_CONFIG]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Node {
    pub fn config(self) -> ConfigBuilder {
        let flags = [
            ("bind", self.bind),
            ("fabric", self.fabric),
            ("cluster", self.cluster),
            ("name", self.name),
            ("key_file", self.key_file),
            ("trusted_network", self.trusted_network.then(|| "true".into())),
        ];
        let given = flags.into_iter().filter_map(|(key, value)| Some((key, value?)));
        let builder =
            self.config.into_iter().fold(Config::builder().environment(), ConfigBuilder::file);
        let builder = given.fold(builder, |builder, (key, value)| builder.set(key, value));
        self.peer.into_iter().fold(builder, ConfigBuilder::peer)
    }
}
