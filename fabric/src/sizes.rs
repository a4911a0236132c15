//! How large an RDMA device's queues are made.

use crate::memory::Pool;

/// The largest packet on a link, and so the size of each shared receive.
pub const LINK_PACKET: usize = 16 << 10;
/// Room for the routing header and the largest MTU: a datagram that does not fit can kill the QP.
pub const DATAGRAM_SLOT: usize = 64 + 4096;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub completions: usize,
    pub link_receives: usize,
    pub link_sends: usize,
    pub datagram_receives: usize,
    pub datagram_sends: usize,
}

impl Sizes {
    /// A quarter of the pool waits for datagrams and an eighth for links. On hardware the
    /// completion queue is locked memory too, so it grows with the pool.
    pub fn for_pool(pool: &Pool) -> Self {
        Self {
            completions: (pool.size() / 512).next_power_of_two().clamp(1024, 32768) - 1,
            link_receives: (pool.size() / 8 / LINK_PACKET).min(256),
            link_sends: 32,
            datagram_receives: (pool.size() / 4 / DATAGRAM_SLOT).min(2048),
            datagram_sends: 128,
        }
    }

    /// A failing QP completes every send, so each link needs its whole depth of these.
    pub fn completions_for_links(&self) -> usize {
        self.completions
            .saturating_sub(self.link_receives + self.datagram_receives + self.datagram_sends)
    }
}
