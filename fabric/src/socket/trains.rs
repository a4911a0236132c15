//! Datagrams on UDP: a prefix that holds the whole length, then the datagram, padded to 16 bytes.
//!
//! The kernel sends a train of equal datagrams in one call (GSO), and may hand one over in one buffer
//! (GRO). The prefix shows where to cut that, which spares a receiver the slower `recvmsg`.

use std::io;
use std::net::SocketAddr;

use socket2::Socket;

use super::batch::{self, Parts};
use crate::memory::Buffer;
use crate::{AddressHandle, Completion, SendRequest};

/// A data frame ends this far short of a 16-byte boundary, so the prefix lengthens few datagrams.
pub const PREFIX: usize = size_of::<u64>();
/// Where to receive in a buffer, so that what follows each prefix is aligned.
pub const LANDING: usize = 16 - PREFIX;
/// What one system call can send, and one buffer can be given.
pub const MAX_TRAIN: usize = 65_504;
pub const MAX_SEGMENTS: usize = 64;
/// No kernel merges more. The prefix is not authenticated, and must not make a flood of one datagram.
const MOST_MERGED: usize = 128;
/// A datagram is padded to ride in a train of longer ones if that wastes no more than this.
const MAX_PADDING: usize = 512;

fn size_on_udp(datagram: usize) -> usize {
    (PREFIX + datagram).next_multiple_of(16)
}

/// Datagrams for one system call. All but the last are padded to `stride`.
#[derive(Debug, PartialEq)]
pub struct Train {
    pub count: usize,
    stride: usize,
    last: usize,
}

impl Train {
    #[inline]
    pub fn at_front(mut datagrams: impl Iterator<Item = (Option<AddressHandle>, usize)>) -> Self {
        let (group, mut shortest) = datagrams.next().unwrap_or_default();
        let first = size_on_udp(shortest);
        let mut train = Self { count: 1, stride: first, last: first };
        for (_, size) in datagrams.take_while(|(to, _)| *to == group) {
            let last = size_on_udp(size);
            let stride = train.stride.max(last);
            if stride - PREFIX - shortest > MAX_PADDING || stride * train.count + last > MAX_TRAIN {
                break;
            }
            train = Self { count: train.count + 1, stride, last };
            shortest = shortest.min(size);
        }
        train
    }

    pub fn send<'a>(
        &self,
        socket: &Socket,
        to: Option<SocketAddr>,
        sends: impl Iterator<Item = &'a SendRequest>,
    ) -> io::Result<()> {
        let prefixes = [self.stride, self.last].map(|length| (length as u64).to_le_bytes());
        let mut parts = Parts::<{ 4 * MAX_SEGMENTS }>::new();
        for (number, send) in (1..=self.count).zip(sends) {
            let (length, prefix) = match number < self.count {
                true => (self.stride, &prefixes[0]),
                false => (self.last, &prefixes[1]),
            };
            let padding = &[0; MAX_PADDING][..length - PREFIX - send.size()];
            let body = send.body.as_deref().unwrap_or_default();
            [prefix, &send.head[..], body, padding].into_iter().for_each(|it| parts.add(it));
        }
        let stride = (self.count > 1).then_some(self.stride as u16);
        batch::send(socket, to, parts.slices(), stride).map(drop)
    }
}

/// The datagrams in the `len` bytes that landed in `buffer`. With no sound prefix they are one.
#[inline]
pub fn unload(mut buffer: Buffer, len: usize) -> Completion {
    let train = &mut buffer[LANDING..LANDING + len];
    let stated = train.first_chunk().and_then(|it| usize::try_from(u64::from_le_bytes(*it)).ok());
    let is_sound = |&it: &usize| it < len && it % 16 == 0 && it * MOST_MERGED >= len;
    let stride = stated.filter(is_sound).unwrap_or(len.max(1));
    // Each later prefix becomes padding of the datagram before it.
    for datagram in train.chunks_mut(stride).skip(1) {
        datagram.iter_mut().take(PREFIX).for_each(|byte| *byte = 0);
    }
    let bytes = buffer.narrow(LANDING + PREFIX..LANDING + len.max(PREFIX));
    Completion::Datagrams { bytes, stride }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pool;

    fn train(sizes: &[usize]) -> Train {
        Train::at_front(sizes.iter().map(|&size| (None, size)))
    }

    #[test]
    fn similar_datagrams_ride_together_and_a_short_one_ends_the_train() {
        assert_eq!(
            train(&[1400, 1464, 1400, 88, 1400]),
            Train { count: 4, stride: 1472, last: 96 }
        );
    }

    #[test]
    fn a_short_datagram_is_not_padded_to_lead_long_ones() {
        assert_eq!(train(&[88, 1400]), Train { count: 1, stride: 96, last: 96 });
    }

    #[test]
    fn a_train_fits_one_system_call_and_one_group() {
        assert_eq!(train(&[8968; 10]).count, 7);
        let groups = [1, 1, 2].map(|group| (Some(AddressHandle(group)), 100));
        assert_eq!(Train::at_front(groups.into_iter()).count, 2);
    }

    fn datagrams_in(landed: &[u8]) -> Vec<Vec<u8>> {
        let pool = Pool::new(0, Default::default()).unwrap();
        let mut buffer = pool.heap(4096).unwrap().into_buffer();
        buffer[LANDING..][..landed.len()].copy_from_slice(landed);
        let Completion::Datagrams { bytes, stride } = unload(buffer, landed.len()) else {
            panic!()
        };
        assert_eq!(bytes.as_ptr().addr() % 16, 0);
        bytes.chunks(stride).map(Vec::from).collect()
    }

    fn on_udp(length: u64, datagram: &[u8]) -> Vec<u8> {
        [&length.to_le_bytes(), datagram].concat()
    }

    #[test]
    fn a_train_is_cut_by_its_first_prefix() {
        let landed = [on_udp(32, &[1; 24]), on_udp(32, &[2; 24]), on_udp(16, &[3; 8])].concat();
        let padded = |byte| [&[byte; 24][..], &[0; PREFIX]].concat();
        assert_eq!(datagrams_in(&landed), [padded(1), padded(2), vec![3; 8]]);
    }

    #[test]
    fn what_has_no_sound_prefix_is_not_cut() {
        for length in [0, 1, 24, 4096, u64::MAX] {
            assert_eq!(datagrams_in(&on_udp(length, &[7; 56])), [[7; 56]]);
        }
        assert_eq!(datagrams_in(&on_udp(16, &[7; 16 * MOST_MERGED])).len(), 1);
        (0..=PREFIX).for_each(|len| assert!(datagrams_in(&[16; PREFIX][..len]).is_empty()));
    }
}
