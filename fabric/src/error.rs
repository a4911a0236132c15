use std::io;
use std::net::{IpAddr, SocketAddr};

use bytesize::ByteSize;

pub type Result<T> = std::result::Result<T, Error>;

/// A failure of the network layer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{address} is not an address of this host; set `bind` to one of: {local}")]
    NotLocal { address: IpAddr, local: String },

    #[error(
        "no RDMA device has the address {address}: {reason}; set `bind` to the address of an \
         interface that `rdma link` lists, or set `fabric` to \"socket\""
    )]
    NoDevice { address: IpAddr, reason: String },

    #[error("{0} is in use; give `bind` another port, or none to have one picked")]
    PortInUse(SocketAddr),

    #[error(
        "cannot lock {} of memory for RDMA: RLIMIT_MEMLOCK is {}; raise it with `ulimit -l` \
         (LimitMEMLOCK in systemd), or lower `pool_size`, which takes at least 1 MiB",
        ByteSize(*needed), ByteSize(*limit)
    )]
    Memlock { needed: u64, limit: u64 },

    #[error("another program has UDP port {0}; give every node the same other `multicast_port`")]
    MulticastPortInUse(u16),

    #[error("the RDMA device has no shared receive queues; set `fabric` to \"socket\"")]
    NoSharedReceives,
    #[error("the RDMA port is down")]
    PortDown,

    #[error("the completion queue has no room for another peer; raise `pool_size`")]
    TooManyLinks,

    #[error("{0} is not supported here")]
    Unsupported(&'static str),

    #[error("cannot {action}: {cause}")]
    Os { action: &'static str, cause: io::Error },
}

/// Says what was being done when the system refused.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T>;
    fn listening_on(self, address: SocketAddr) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Os { action, cause: cause.into() })
    }

    fn listening_on(self, address: SocketAddr) -> Result<T> {
        match self.map_err(Into::into) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                Err(Error::PortInUse(address))
            }
            other => other.doing("listen on the `bind` address"),
        }
    }
}
