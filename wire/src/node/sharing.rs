//! Whether a stream that sends in bulk has the node to itself. Small messages pay nothing for this:
//! they show as bytes that were sent between two of its turns.

use std::time::Duration;

use crate::{Stats, StreamId, Time};

const BULK: usize = 48 << 10;
const MEMORY: Duration = Duration::from_secs(2);

pub struct Sharing {
    /// The last stream that sent `BULK` in one turn, and the node's total after its latest.
    bulk: Option<(StreamId, u64)>,
    shared_until: Time,
}

fn total(stats: &Stats) -> u64 {
    stats.bytes_sent_by_link + stats.bytes_sent_by_multicast + stats.bytes_sent_by_unicast
}

impl Sharing {
    pub fn new() -> Self {
        Self { bulk: None, shared_until: Time::ZERO }
    }

    /// True if other streams have been sending lately.
    pub fn start_turn(&mut self, stats: &Stats, now: Time) -> bool {
        if self.bulk.take_if(|(_, before)| *before != total(stats)).is_some() {
            self.shared_until = now + MEMORY;
        }
        now < self.shared_until
    }

    pub fn end_turn(&mut self, stream: StreamId, sent: usize, stats: &Stats) {
        if sent >= BULK || self.bulk.is_some_and(|(bulk, _)| bulk == stream) {
            self.bulk = Some((stream, total(stats)));
        }
    }
}
