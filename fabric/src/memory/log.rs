//! Blocks that one thread appends to while another reads. It keeps the rule of `block.rs`.
//!
//! An append takes no fence and no atomic exchange, each of which would wait for the last message
//! to reach the cache. The rare side pays: to take a block away, it has the kernel interrupt the
//! process's running threads (`membarrier`), and then sees whether the block was in use.

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering, compiler_fence};

use rustix::thread::{MembarrierCommand, membarrier};

use super::block::{Block, Bytes, Share, Storage};

// `progress` holds the end of what is committed, above that the number of commits, then `CLOSED`.
const ONE_COMMIT: u64 = 1 << 32;
const CLOSED: u64 = 1 << 63;

#[inline]
fn end_of(progress: u64) -> usize {
    progress as u32 as usize
}

#[derive(Default)]
#[repr(align(64))]
struct Shared {
    /// It holds one count on the block.
    open: AtomicPtr<Storage>,
    is_appending: AtomicBool,
    has_warden: AtomicBool,
}

/// # Safety
/// The pointer was taken out of `open`, and no appender has it.
unsafe fn close(taken: *mut Storage) {
    if let Some(share) = NonNull::new(taken).map(Share) {
        share.progress.fetch_or(CLOSED, Ordering::Release);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: an appender borrows the writer, which is gone.
        unsafe { close(*self.open.get_mut()) }
    }
}

/// Appends to one block after another.
pub struct Writer {
    shared: Arc<Shared>,
    tail: Tail,
}

/// Where the block that was opened last is to be written next.
struct Tail {
    progress: u64,
    spare: NonNull<u8>,
    spare_len: usize,
}

// SAFETY: only an `Appender` uses the pointer, as a `&mut [u8]` into a block that it keeps open.
unsafe impl Send for Tail {}
// SAFETY: as above.
unsafe impl Sync for Tail {}

/// Can take the open block from a writer that has gone quiet.
#[derive(Clone)]
pub struct Warden(Arc<Shared>);

pub fn log() -> (Writer, Warden) {
    let shared = Arc::<Shared>::default();
    let tail = Tail { progress: 0, spare: NonNull::dangling(), spare_len: 0 };
    (Writer { shared: shared.clone(), tail }, Warden(shared))
}

impl Shared {
    #[inline]
    fn start_appending(&self) -> (Appending<'_>, Option<NonNull<Storage>>) {
        self.is_appending.store(true, Ordering::Relaxed);
        // With the barrier in `close_all`, either this finds no block or that sees the flag.
        compiler_fence(Ordering::SeqCst);
        (Appending(&self.is_appending), NonNull::new(self.open.load(Ordering::Acquire)))
    }
}

impl Writer {
    /// `None` if no block is open.
    #[inline]
    pub fn append(&mut self) -> Option<Appender<'_>> {
        let (_appending, open) = self.shared.start_appending();
        Some(Appender { block: open?, tail: &mut self.tail, _appending })
    }

    /// Without room for `len` bytes, it closes the open block and goes on from byte `start` of the
    /// next, whose follower it gives. `next_block` is told whether there was one to close.
    pub fn append_or_open(
        &mut self,
        len: usize,
        start: usize,
        next_block: impl FnOnce(bool) -> Option<Block>,
    ) -> Option<(Appender<'_>, Option<Follower>)> {
        let ((_appending, open), tail) = (self.shared.start_appending(), &mut self.tail);
        if let Some(block) = open.filter(|_| tail.spare_len >= len) {
            return Some((Appender { block, tail, _appending }, None));
        }
        let Block(share) = next_block(open.is_some())?;
        assert!(start <= share.len && share.len <= u32::MAX as usize);
        share.progress.store(start as u64, Ordering::Relaxed);
        // SAFETY: just checked to lie in the block.
        let spare = unsafe { share.start.add(start) };
        *tail = Tail { progress: start as u64, spare, spare_len: share.len - start };
        let block = ManuallyDrop::new(share.clone()).0;
        // SAFETY: the old block has no appender.
        unsafe { close(self.shared.open.swap(block.as_ptr(), Ordering::AcqRel)) };
        Some((Appender { block, tail, _appending }, Some(Follower { share, taken: start as u64 })))
    }
}

impl Warden {
    /// The first call in a process takes some milliseconds. If the kernel refuses, writers keep
    /// their blocks.
    pub fn enlist() {
        let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
    }

    /// Closes each open block that is not being appended to.
    pub fn close_all(wardens: &[Self]) {
        // With a second warden at work, a block found in place might not be the writer's newer one.
        let claim = |shared: &&Shared| !shared.has_warden.swap(true, Ordering::Acquire);
        let claimed = wardens.iter().map(|warden| &*warden.0).filter(claim);
        let taken: Vec<_> =
            claimed.map(|it| (it, it.open.swap(ptr::null_mut(), Ordering::AcqRel))).collect();
        let flags_are_current = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        for (shared, block) in taken {
            let may_be_in_use = !flags_are_current || shared.is_appending.load(Ordering::Acquire);
            let put_back = |open: *mut Storage| open.is_null().then_some(block);
            if !may_be_in_use
                || shared.open.fetch_update(Ordering::AcqRel, Ordering::Acquire, put_back).is_err()
            {
                // SAFETY: the writer was between two appends, or has opened another block.
                unsafe { close(block) }
            }
            shared.has_warden.store(false, Ordering::Release);
        }
    }
}

struct Appending<'a>(&'a AtomicBool);

impl Drop for Appending<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

/// The open block, for one append. It was open at some time since the flag was set, so no warden
/// closes it. Only the writer opens blocks, so it is the one that the tail lies in.
pub struct Appender<'a> {
    block: NonNull<Storage>,
    tail: &'a mut Tail,
    _appending: Appending<'a>,
}

// SAFETY: `Storage` is `Send` and `Sync`, and so is the rest.
unsafe impl Send for Appender<'_> {}
// SAFETY: as above.
unsafe impl Sync for Appender<'_> {}

impl Appender<'_> {
    /// The room after the last commit.
    #[inline]
    pub fn spare(&mut self) -> &mut [u8] {
        // SAFETY: a block has one appender at a time, and the follower views only what is committed.
        unsafe { slice::from_raw_parts_mut(self.tail.spare.as_ptr(), self.tail.spare_len) }
    }

    /// The same room, to read.
    #[inline]
    pub fn peek(&self) -> &[u8] {
        // SAFETY: as in `spare`, which cannot be called while this borrow lasts.
        unsafe { slice::from_raw_parts(self.tail.spare.as_ptr(), self.tail.spare_len) }
    }

    /// Hands the first `len` spare bytes to the follower.
    #[inline]
    pub fn commit(self, len: usize) {
        let tail = &mut *self.tail;
        assert!(len > 0 && len <= tail.spare_len);
        tail.progress += ONE_COMMIT + len as u64;
        tail.spare_len -= len;
        // SAFETY: the new end lies in the block, which stays for as long as the appender does.
        unsafe {
            tail.spare = tail.spare.add(len);
            self.block.as_ref().progress.store(tail.progress, Ordering::Release);
        }
        claim_ahead(tail.spare.as_ptr());
    }
}

/// Asks for cache lines that will soon be written. Their last reader may be on another die, and
/// small messages would each wait for it to let go.
#[inline(always)]
fn claim_ahead(_next: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory, and never faults.
    unsafe {
        std::arch::asm!(
            "prefetchw [{0} + 1024]",
            "prefetchw [{0} + 1088]",
            in(reg) _next,
            options(nostack, preserves_flags, readonly),
        );
    }
}

/// The reading end of one block.
pub struct Follower {
    share: Share,
    taken: u64,
}

impl Follower {
    pub fn block_size(&self) -> usize {
        self.share.len
    }

    /// Whether more has been committed, or the block closed.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.share.progress.load(Ordering::Relaxed) != self.taken
    }

    /// What was committed since the last call, and in how many commits.
    #[inline]
    pub fn take(&mut self) -> Option<(Bytes, u64)> {
        let progress = self.share.progress.load(Ordering::Acquire) & !CLOSED;
        if progress == self.taken {
            return None;
        }
        let taken = std::mem::replace(&mut self.taken, progress);
        let bytes = Bytes::within(self.share.clone(), end_of(taken)..end_of(progress));
        Some((bytes, (progress - taken) / ONE_COMMIT))
    }

    /// Whether the block is closed and all has been taken.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.share.progress.load(Ordering::Acquire) == self.taken | CLOSED
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pool;

    #[test]
    fn followers_see_every_commit_though_blocks_are_taken_from_the_writer() {
        Warden::enlist();
        let (pool, (mut writer, warden)) = (Pool::new(0, Default::default()).unwrap(), log());
        let wardens = [warden];
        let (sender, followers) = std::sync::mpsc::channel();
        let (mut seen, mut commits) = (Vec::new(), 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let sender = sender;
                for number in 0..50_000 {
                    let (mut appender, follower) =
                        writer.append_or_open(1, 8, |_| pool.heap(256)).unwrap();
                    follower.into_iter().for_each(|follower| sender.send(follower).unwrap());
                    appender.spare()[0] = number as u8;
                    appender.commit(1);
                }
            });
            for mut follower in followers {
                while !follower.is_finished() {
                    Warden::close_all(&wardens);
                    if let Some((bytes, count)) = follower.take() {
                        seen.extend_from_slice(&bytes);
                        commits += count;
                    }
                }
            }
        });
        assert_eq!(commits, 50_000);
        assert!(seen.into_iter().eq((0..50_000).map(|number| number as u8)));
    }
}
