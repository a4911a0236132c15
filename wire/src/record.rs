//! A stream is a run of records: an 8-byte header, the message, and zeros up to a multiple of 16.
//!
//! Records lie 8 bytes past a 16-byte boundary, in memory and in frames, so messages lie on one.

pub const HEADER: usize = 8;
pub const ALIGN: usize = 16;
/// Where the first record lies in an aligned buffer.
pub const START: usize = ALIGN - HEADER;
/// What writing a record needs beside its message. Padding is one fixed-size move, and may reach
/// past the record.
pub const OVERHEAD: usize = HEADER + ALIGN;
/// The largest message that any node may be set to allow.
pub const MAX_MESSAGE: usize = 1 << 30;

pub const MESSAGE: u32 = 0;
/// The last record of a stream whose publisher closed.
pub const END: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub len: usize,
    pub kind: u32,
}

impl Header {
    #[inline]
    pub fn read(records: &[u8]) -> Option<Self> {
        let word = u64::from_le_bytes(*records.first_chunk()?);
        Some(Self { len: word as u32 as usize, kind: (word >> 32) as u32 })
    }

    /// The size of the whole record.
    #[inline]
    pub fn size(self) -> usize {
        size(self.len)
    }

    /// Writes the header and the padding around a message that is already in `room`.
    #[inline]
    pub fn enclose(self, room: &mut [u8]) {
        let word = self.len as u64 | (u64::from(self.kind) << 32);
        let room = &mut room[..self.len as u32 as usize + OVERHEAD];
        let (header, rest) = room.split_at_mut(HEADER);
        header.copy_from_slice(&word.to_le_bytes());
        rest.last_chunk_mut().into_iter().for_each(|padding| *padding = [0; ALIGN]);
    }
}

/// Where a message may be written, to be enclosed afterwards.
#[inline]
pub fn place_in(room: &mut [u8]) -> &mut [u8] {
    let rest = room.get_mut(HEADER..).and_then(<[u8]>::split_last_chunk_mut::<ALIGN>);
    rest.map(|(place, _)| place).unwrap_or_default()
}

/// Whether the first record ends its stream.
#[inline]
pub fn is_end(records: &[u8]) -> bool {
    Header::read(records).is_some_and(|header| header.kind == END)
}

/// The size and number of the whole messages at the front that are no longer than `longest`.
#[inline(always)]
pub fn whole_messages(records: &[u8], longest: usize) -> (usize, u64) {
    match Header::read(records) {
        Some(only @ Header { len, kind: MESSAGE })
            if len <= longest && only.size() == records.len() =>
        {
            (records.len(), 1)
        }
        _ => count_messages(records, longest),
    }
}

fn count_messages(records: &[u8], longest: usize) -> (usize, u64) {
    let (mut rest, mut count, longest) = (records, 0, longest.min(MAX_MESSAGE) as u64);
    let first_word = |bytes: &[u8]| bytes.first_chunk().map(|word| u64::from_le_bytes(*word));
    // Any other kind makes the word larger than every length.
    while let Some(word) = first_word(rest).filter(|&word| word <= longest)
        && let Some(after) = rest.get(size(word as usize)..)
    {
        (rest, count) = (after, count + 1);
        // Among equal lengths, no load has to wait for the one before it.
        let size = size(word as usize);
        while first_word(rest) == Some(word)
            && let Some((eight, after)) = rest.split_at_checked(8 * size)
            && (1..8).all(|index| first_word(&eight[index * size..]) == Some(word))
        {
            (rest, count) = (after, count + 8);
        }
    }
    (records.len() - rest.len(), count)
}

/// The size of the record for a message of `len` bytes.
#[inline]
pub fn size(len: usize) -> usize {
    (HEADER + len + ALIGN - 1) & !(ALIGN - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_messages_are_counted_through_runs_of_any_length() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (mut records, mut ends, mut len) = (Vec::new(), vec![0], 0);
            for _ in 0..random.usize(..40) {
                len = if random.u8(..12) == 0 { random.usize(..60) } else { len };
                let mut room = vec![0; len + OVERHEAD];
                Header { len, kind: MESSAGE }.enclose(&mut room);
                records.extend(&room[..size(len)]);
                if len <= 50 && ends.last() == Some(&(records.len() - size(len))) {
                    ends.push(records.len());
                }
            }
            records.truncate(random.usize(..=records.len() * 2));
            ends.retain(|end| *end <= records.len());
            assert_eq!(whole_messages(&records, 50), (ends[ends.len() - 1], ends.len() as u64 - 1));
        }
    }

    #[test]
    fn enclosing_keeps_the_message_and_leaks_nothing_through_the_padding() {
        for len in 0..50 {
            let mut record = vec![0xff; len + OVERHEAD];
            let header = Header { len, kind: MESSAGE };
            header.enclose(&mut record);
            assert_eq!(Header::read(&record), Some(header));
            let (message, padding) = record[HEADER..size(len)].split_at(len);
            assert!(
                message.iter().all(|&byte| byte == 0xff) && padding.iter().all(|&byte| byte == 0)
            );
        }
    }
}
