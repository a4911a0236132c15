//! Fabricast's network layer: registered [`memory`], and one interface, shaped like rdma_cm and
//! verbs, over the `verbs`, `socket` and `sim` back ends.
//!
//! Everything but [`memory`] belongs to one thread, inside a tokio `LocalSet`.

mod clock;
mod error;
mod event;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod fuzzing;
pub mod host;
pub mod ids;
mod interface;
pub mod memory;
mod netlink;
pub mod notifications;
#[allow(unsafe_code)]
mod os;
#[cfg(feature = "testing")]
mod saboteur;
pub mod sealed;
#[cfg(feature = "testing")]
pub mod sim;
#[cfg(any(feature = "rdma", feature = "rdma-dlopen", feature = "testing"))]
mod sizes;
mod socket;
mod tuning;
#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
mod verbs;

use std::net::IpAddr;
use std::rc::Rc;

pub use clock::{Alarm, Clock, SharedClock, SystemClock};
pub use error::{Error, Result};
pub use event::{Completion, Event, EventKind, Token};
pub use fabricast_wire::{Fault, Membership, RemoteBytes, Time};
use host::interface_of;
pub use interface::*;
#[cfg(feature = "testing")]
pub use saboteur::Saboteur;
pub use tuning::Tuning;

/// What the socket back end asks the kernel to buffer for multicast, each way.
pub const SOCKET_BUFFER: usize = 4 << 20;

/// UDP multicast and TCP.
pub fn socket(address: IpAddr, tuning: Tuning) -> Result<Rc<dyn Fabric>> {
    require_local(address)?;
    Ok(Rc::new(socket::SocketFabric::new(address, tuning)))
}

/// RDMA verbs, on the device that has `address`.
#[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), expect(unused_variables))]
pub fn verbs(address: IpAddr, tuning: Tuning) -> Result<Rc<dyn Fabric>> {
    require_local(address)?;
    #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
    return Ok(Rc::new(verbs::VerbsFabric::new(address, tuning)?));
    #[cfg(not(any(feature = "rdma", feature = "rdma-dlopen")))]
    Err(Error::NoDevice {
        address,
        reason: "this program was built without the `rdma` or `rdma-dlopen` feature".into(),
    })
}

fn require_local(address: IpAddr) -> Result<()> {
    interface_of(address).map(drop)
}
