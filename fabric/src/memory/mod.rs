//! Message memory: one fixed pool that a device can register, and recycled heap beside it.
//!
//! Memory is lent in blocks. A block goes back, from any thread, when its last view is dropped.

#[allow(unsafe_code)]
mod block;
mod paging;
mod pool;

pub use block::{Appender, Block, Buffer, Bytes, Follower};
pub use fabricast_wire::Payload;
pub use paging::Paging;
pub use pool::{Carver, Pool};
