//! Message memory: one fixed pool that a device can register, and recycled heap beside it.
//!
//! Memory is lent in blocks. A block goes back, from any thread, when its last view is dropped.

#[allow(unsafe_code)]
mod block;
#[allow(unsafe_code)]
mod log;
mod paging;
mod pool;

pub use block::{Block, Buffer, Bytes};
pub use fabricast_wire::Payload;
pub use log::{Appender, Follower, Warden, Writer, log};
pub use paging::Paging;
pub use pool::{Carver, Pool};
