//! A stream is a run of records: an 8-byte header, the message, and zeros up to a multiple of 16.
//! A label may come before the message.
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
/// Holds the sequence of the next message. Those before it are not meant for this stream.
pub const JUMP: u32 = 2;
/// The same, but those before it were missed.
pub const GAP: u32 = 3;

/// A message's kind also tells of its label: whether it has a time, and how long its key is.
const HAS_TIME: u32 = 1 << 8;
const KEY_SHIFT: u32 = 16;
const LABEL_BITS: u32 = HAS_TIME | 0xff << KEY_SHIFT;
pub const MAX_KEY: usize = 255;
pub const MAX_LABEL: usize = (MAX_KEY + 8).next_multiple_of(ALIGN);

/// What may come with a message. It is written as the key, zeros, and the time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Label<'a> {
    /// At most [`MAX_KEY`] bytes.
    pub key: &'a [u8],
    /// Nanoseconds since 1970.
    pub time: Option<u64>,
}

impl<'a> Label<'a> {
    pub fn of(record: &'a [u8]) -> Option<Self> {
        let header = Header::read(record)?;
        let label = record.get(HEADER..HEADER + header.label_size())?;
        let time = label.last_chunk().filter(|_| header.kind & HAS_TIME != 0);
        Some(Self { key: &label[..header.key_len()], time: time.copied().map(u64::from_le_bytes) })
    }

    /// The header for a message of `len` bytes with this label.
    #[inline]
    pub fn header(self, len: usize) -> Header {
        let kind = u32::from(self.key.len() as u8) << KEY_SHIFT | self.time.map_or(0, |_| HAS_TIME);
        Header { len: len + Header { len, kind }.label_size(), kind }
    }

    /// `place` has the size of the label.
    #[inline]
    pub fn write(self, place: &mut [u8]) {
        if let Some(last) = place.last_chunk_mut() {
            *last = (u128::from(self.time.unwrap_or_default()) << 64).to_le_bytes();
        }
        let (key, rest) = place.split_at_mut(self.key.len());
        key.copy_from_slice(self.key);
        let spare = rest.len().saturating_sub(ALIGN);
        rest[..spare].fill(0);
    }
}

/// The message of a record that has no padding.
#[inline]
pub fn message_of(record: &[u8]) -> &[u8] {
    let message = Header::read(record).and_then(|it| record.get(HEADER + it.label_size()..));
    message.unwrap_or_default()
}

/// A record of that kind, which holds a sequence.
pub fn marker(kind: u32, sequence: u64) -> [u8; ALIGN] {
    (u128::from(sequence) << 64 | u128::from(kind) << 32 | 8).to_le_bytes()
}

/// The whole messages at the front, each with its padding.
pub fn messages(mut records: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let header = Header::read(records).filter(|header| header.is_message())?;
        records.split_off(..header.size())
    })
}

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

    #[inline]
    pub fn is_message(self) -> bool {
        self.kind & !LABEL_BITS == MESSAGE
    }

    #[inline]
    fn key_len(self) -> usize {
        (self.kind >> KEY_SHIFT) as u8 as usize
    }

    /// It counts in `len`.
    #[inline]
    pub fn label_size(self) -> usize {
        (self.key_len() + usize::from(self.kind & HAS_TIME != 0) * 8 + ALIGN - 1) & !(ALIGN - 1)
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
    while let Some(word) = first_word(rest)
        // Any other kind makes this larger than every length.
        && let len = word & !(u64::from(LABEL_BITS) << 32)
        && len <= longest
        && let Some(after) = rest.get(size(len as usize)..)
    {
        (rest, count) = (after, count + 1);
        // Among equal lengths, no load has to wait for the one before it.
        let size = size(len as usize);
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
    fn any_label_is_read_back_and_leaks_nothing() {
        for (len, time) in (0..=MAX_KEY).flat_map(|len| [(len, None), (len, Some(u64::MAX / 255))])
        {
            let label = Label { key: &[1; MAX_KEY][..len], time };
            let (header, mut record) = (label.header(3), vec![0xff; MAX_LABEL + 3 + OVERHEAD]);
            label.write(&mut record[HEADER..][..header.label_size()]);
            header.enclose(&mut record);
            let record = &record[..HEADER + header.len];
            assert_eq!((Label::of(record), message_of(record)), (Some(label), &[0xff; 3][..]));
            assert!(record[HEADER..][..header.label_size()].iter().all(|&byte| byte <= 1));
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
