//! Decides when bytes may stay in a registered block, and moves them to the heap when not.

use std::ops::Range;

use fabricast_fabric::memory::{Buffer, Bytes, Carver, Pool};
use fabricast_wire::Memory;

/// Small copies share heap blocks of this size.
pub const SHARED_BLOCK: usize = 64 << 10;

pub struct PoolMemory {
    pool: Pool,
    carver: Carver,
}

impl PoolMemory {
    pub fn new(pool: Pool) -> Self {
        Self { pool, carver: Carver::default() }
    }

    pub fn move_to_heap(&mut self, bytes: &mut Bytes) {
        self.carver.move_to_heap(bytes, &self.pool, SHARED_BLOCK);
    }
}

impl Memory for PoolMemory {
    type Bytes = Bytes;
    type Buffer = Buffer;

    fn allocate(&mut self, len: usize) -> Option<Buffer> {
        if len > SHARED_BLOCK / 4 {
            return Some(self.pool.heap(len)?.into_buffer());
        }
        self.carver.cut(len, || self.pool.heap(SHARED_BLOCK))
    }

    fn freeze(buffer: Buffer, range: Range<usize>) -> Bytes {
        buffer.freeze(range)
    }

    fn keep(&mut self, mut bytes: Bytes) -> Bytes {
        if bytes.is_registered() && !self.pool.has_spare() {
            self.move_to_heap(&mut bytes);
        }
        bytes
    }
}
