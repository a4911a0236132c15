//! From the engine to one subscriber: the engine's end.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::inbox::Shared;
use super::{Post, ring};

pub struct Chute {
    posts: ring::Sender<Post>,
    shared: Arc<Shared>,
    /// How often posts have moved on to pin another block, and the latest such block.
    blocks: u32,
    last_block: usize,
    blocks_known_taken: u32,
    /// It starts as true, so that a reader who only polls costs no wake-ups.
    unannounced: bool,
}

impl Chute {
    pub(super) fn new(posts: ring::Sender<Post>, shared: Arc<Shared>) -> Self {
        Self { posts, shared, blocks: 0, last_block: 0, blocks_known_taken: 0, unannounced: true }
    }

    /// Whether the latest run that pins a block pins this one.
    #[inline]
    pub fn is_on(&self, block: usize) -> bool {
        self.last_block == block
    }

    /// Whether one more block would make waiting runs pin more than `quota`.
    pub fn is_at_quota(&mut self, quota: u32) -> bool {
        let held = |chute: &Self| chute.blocks.wrapping_sub(chute.blocks_known_taken);
        held(self) >= quota && {
            self.blocks_known_taken = self.shared.blocks_taken.load(Ordering::Relaxed);
            held(self) >= quota
        }
    }

    /// The next run pins this block.
    pub fn move_to(&mut self, block: usize) {
        if std::mem::replace(&mut self.last_block, block) != block {
            self.blocks = self.blocks.wrapping_add(1);
            self.posts.push(Post::NextBlock);
        }
    }

    #[inline(always)]
    pub fn push(&mut self, post: Post) {
        self.posts.push(post);
    }

    pub fn set_arriving(&self, have: u32, size: u32) {
        self.shared.arriving.store(u64::from(have) << 32 | u64::from(size), Ordering::Relaxed);
    }

    /// True for the first call since [`announce`](Self::announce).
    #[inline]
    pub fn owe_announcement(&mut self) -> bool {
        !std::mem::replace(&mut self.unannounced, true)
    }

    #[inline]
    pub fn announce(&mut self) {
        self.unannounced = false;
        self.shared.reader.wake();
    }

    pub fn stop(&self) {
        self.shared.stopped.store(true, Ordering::Release);
        self.shared.reader.wake();
    }
}

impl Drop for Chute {
    fn drop(&mut self) {
        self.stop();
    }
}
