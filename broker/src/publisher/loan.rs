//! Writing a raw message in place.

use std::fmt;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};

use fabricast_actors::Draft;
use fabricast_wire::record::MAX_LABEL;

use super::{Labeller, Publisher, Result};
use crate::PublishError;

impl Publisher<[u8]> {
    /// Waits like [`publish`](Self::publish), then lends `len` zeroed bytes to write a message in.
    pub async fn loan(&mut self, len: usize) -> Result<Loan<'_>> {
        poll_fn(|cx| self.poll_until(cx, Self::has_room)).await?;
        self.lend(len)
    }

    /// Lends `len` zeroed bytes, or fails with [`PublishError::Full`].
    #[inline]
    pub fn try_loan(&mut self, len: usize) -> Result<Loan<'_>> {
        if self.has_room()? { self.lend(len) } else { Err(self.full()) }
    }

    /// Like [`loan`](Self::loan), but blocks the thread.
    #[inline]
    pub fn loan_blocking(&mut self, len: usize) -> Result<Loan<'_>> {
        self.block_until(Self::has_room)?;
        self.lend(len)
    }

    #[inline]
    fn lend(&mut self, len: usize) -> Result<Loan<'_>> {
        if len > self.limit {
            return Err(PublishError::TooLarge { limit: self.limit });
        }
        let mut draft = self.outbox.draft(len + MAX_LABEL)?;
        // The block held other topics' messages.
        draft.room()[..len].fill(0);
        Ok(Loan { draft, len, labeller: &mut self.labeller })
    }
}

/// Room for one message, in the memory that it will be sent from. Dropping it publishes nothing.
#[must_use = "nothing is published without `commit`"]
pub struct Loan<'a> {
    draft: Draft<'a>,
    len: usize,
    labeller: &'a mut Option<Box<Labeller>>,
}

impl Loan<'_> {
    /// Keeps only the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Publishes the bytes. Only a full history of keys can refuse them.
    #[inline]
    pub fn commit(self) -> Result<()> {
        // It was given room for that much.
        Labeller::commit(self.labeller, self.draft, self.len, &mut 0).map(drop)
    }

    /// Publishes the bytes with a key, as [`Publisher::publish_keyed`] does.
    pub fn commit_keyed(self, key: impl AsRef<[u8]>) -> Result<()> {
        let Self { draft, len, labeller } = self;
        Labeller::set_key(labeller, key.as_ref())?;
        let committed = Loan { draft, len, labeller }.commit();
        Labeller::set_key(labeller, &[]).and(committed)
    }
}

impl Deref for Loan<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.draft.written(self.len)
    }
}

impl DerefMut for Loan<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.draft.room()[..self.len]
    }
}

impl fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("len", &self.len).finish_non_exhaustive()
    }
}
