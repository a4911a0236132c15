//! What kind of pages the pool lies in.

use std::io;

use memmap2::{Advice, MmapMut, MmapOptions};

const SMALL_PAGE: usize = 4 << 10;
const HUGE_PAGE_BITS: u8 = 21;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Paging {
    /// Reserved huge pages if enough are free, or else transparent ones if the kernel gives them.
    pub huge: bool,
    pub prefault: bool,
}

impl Paging {
    /// At least `len` zeroed bytes.
    pub(super) fn map(self, len: usize) -> io::Result<MmapMut> {
        let mut mapping = if self.huge { map_huge(len)? } else { MmapMut::map_anon(len)? };
        if self.prefault {
            mapping.iter_mut().step_by(SMALL_PAGE).for_each(|byte| *byte = 0);
        }
        Ok(mapping)
    }
}

fn map_huge(len: usize) -> io::Result<MmapMut> {
    let len = len.next_multiple_of(1 << HUGE_PAGE_BITS);
    MmapOptions::new()
        .len(len)
        .huge(Some(HUGE_PAGE_BITS))
        .map_anon()
        .or_else(|_| map_transparent(len))
}

pub(super) fn map_transparent(len: usize) -> io::Result<MmapMut> {
    let mapping = MmapMut::map_anon(len)?;
    // A kernel without huge pages refuses, and small ones work too.
    let _ = mapping.advise(Advice::HugePage);
    Ok(mapping)
}
