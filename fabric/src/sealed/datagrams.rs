//! Sealed datagrams. A sender's secret follows from the cluster key and a random name that it draws
//! at each start, so that any key holder can open them, and no counter is ever used twice with it.

use std::collections::HashMap;

use fabricast_wire::frame::{KIND, SEALED_MAGIC};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::cipher::{Cipher, TAG};
use super::keys::{Keys, Secret};
use super::replay::Window;
use crate::memory::Buffer;

/// Past this, the half that has been silent for longest is forgotten.
const MAX_SENDERS: usize = 4096;
pub const OVERHEAD: usize = size_of::<Header>() + TAG;

type SenderName = [u8; 16];
type Senders = HashMap<SenderName, Box<Sender>, foldhash::fast::RandomState>;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    magic: [u8; 2],
    /// Of the text, which zeros may follow.
    len: U16,
    cluster: U32,
    sender: SenderName,
    counter: U64,
}

struct Sender {
    key: Secret,
    cipher: Cipher,
    window: Window,
    heard: u64,
}

pub struct Datagrams {
    cluster: u32,
    name: SenderName,
    sending: Cipher,
    senders: Senders,
    opened: u64,
}

pub enum Opened {
    Text(Buffer),
    /// It is this node's, or has come before.
    Repeat,
    /// What may be shown of it: its kind, if it may be of a node with another key or none.
    Refused(Buffer),
}

fn cipher_of(key: &Secret, cluster: u32, sender: &SenderName) -> Cipher {
    Cipher::new(key.derive("datagrams", &[&cluster.to_le_bytes()[..], sender].concat()))
}

impl Datagrams {
    pub fn new(cluster: u32, keys: &Keys, entropy: &Secret) -> Self {
        let name = std::array::from_fn(|at| entropy.0[at]);
        Self {
            cluster,
            name,
            sending: cipher_of(&keys.0[0], cluster, &name),
            senders: HashMap::default(),
            opened: 0,
        }
    }

    pub fn change_keys(&mut self, keys: &Keys, entropy: &Secret) {
        let mut senders = std::mem::take(&mut self.senders);
        senders.retain(|_, sender| keys.0.contains(&sender.key));
        *self = Self { senders, opened: self.opened, ..Self::new(self.cluster, keys, entropy) };
    }

    /// The text lies after `OVERHEAD` spare bytes.
    pub fn seal(&mut self, datagram: &mut [u8]) {
        let (front, text) = datagram.split_at_mut(OVERHEAD);
        let (len, counter) = ((text.len() as u16).into(), self.sending.counter.into());
        let header = Header {
            magic: SEALED_MAGIC,
            len,
            cluster: self.cluster.into(),
            sender: self.name,
            counter,
        };
        let (for_header, for_tag) = front.split_at_mut(size_of::<Header>());
        for_header.copy_from_slice(header.as_bytes());
        for_tag.copy_from_slice(self.sending.seal(for_header, text).as_ref());
    }

    pub fn open(&mut self, keys: &Keys, mut datagram: Buffer) -> Opened {
        let kind = datagram.len().min(KIND);
        let parts = Header::mut_from_prefix(&mut datagram).ok().and_then(|(header, rest)| {
            let (tag, rest) = rest.split_first_chunk_mut()?;
            let is_ours = header.magic == SEALED_MAGIC && header.cluster == self.cluster;
            Some((&*header, *tag, rest.get_mut(..header.len.get().into()).filter(|_| is_ours)?))
        });
        let Some((header, tag, text)) = parts else {
            return Opened::Refused(datagram.narrow(0..kind));
        };
        let (counter, place) = (header.counter.get(), OVERHEAD..OVERHEAD + text.len());
        let sender = match self.senders.get_mut(&header.sender) {
            _ if header.sender == self.name => return Opened::Repeat,
            Some(sender) if !sender.window.is_new(counter) => return Opened::Repeat,
            Some(sender) => match sender.cipher.open(counter, header.as_bytes(), tag, text) {
                true => sender,
                false => return Opened::Refused(datagram.narrow(0..0)),
            },
            None => match Self::meet(keys, header, tag, text) {
                Some(sender) => {
                    Self::make_room(&mut self.senders);
                    self.senders.entry(header.sender).or_insert(sender)
                }
                None => return Opened::Refused(datagram.narrow(0..kind)),
            },
        };
        self.opened += 1;
        sender.heard = self.opened;
        sender.window.mark(counter);
        Opened::Text(datagram.narrow(place))
    }

    #[cold]
    fn meet(keys: &Keys, header: &Header, tag: [u8; TAG], text: &mut [u8]) -> Option<Box<Sender>> {
        let sealed = text.to_vec();
        keys.0.iter().find_map(|key| {
            let mut cipher = cipher_of(key, header.cluster.get(), &header.sender);
            text.copy_from_slice(&sealed);
            let is_authentic = cipher.open(header.counter.get(), header.as_bytes(), tag, text);
            is_authentic.then(|| {
                Sender { key: key.clone(), cipher, window: Window::default(), heard: 0 }.into()
            })
        })
    }

    fn make_room(senders: &mut Senders) {
        if senders.len() >= MAX_SENDERS {
            let mut times: Vec<_> = senders.values().map(|it| it.heard).collect();
            let median = *times.select_nth_unstable(MAX_SENDERS / 2).1;
            senders.retain(|_, it| it.heard >= median);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pool;

    fn keys(bytes: &[u8]) -> Keys {
        Keys(bytes.iter().map(|&byte| [byte; 32].into()).collect())
    }

    fn open(receiver: &mut Datagrams, keys: &Keys, datagram: &[u8]) -> Option<Vec<u8>> {
        let mut buffer = Pool::new(0, Default::default())
            .unwrap()
            .heap(256)
            .unwrap()
            .into_buffer()
            .narrow(0..datagram.len());
        buffer.copy_from_slice(datagram);
        if let Opened::Text(text) = receiver.open(keys, buffer) {
            Some(text.to_vec())
        } else {
            None
        }
    }

    #[test]
    fn a_datagram_of_version_1_opens_once_and_only_whole_and_with_its_key() {
        let mut datagram = [&[0; OVERHEAD][..], b"some text"].concat();
        Datagrams::new(9, &keys(&[1]), &[3; 32].into()).seal(&mut datagram);
        assert_eq!(
            hex::encode(&datagram),
            "46730900090000000303030303030303030303030303030300000000000000002562a840bddbf5f633daec4fb12f94d4e05da976742e83effe"
        );

        let (both, mut receiver) = (keys(&[2, 1]), Datagrams::new(9, &keys(&[2]), &[4; 32].into()));
        assert_eq!(open(&mut receiver, &keys(&[2]), &datagram), None);
        for at in 0..datagram.len() {
            let mut changed = datagram.clone();
            changed[at] ^= 1;
            assert_eq!(
                [&changed, &datagram[..at]].map(|it| open(&mut receiver, &both, it)),
                [None, None]
            );
        }
        assert_eq!(
            open(&mut receiver, &both, &[&datagram[..], &[0; 7]].concat()),
            Some(b"some text".into())
        );
        assert_eq!(open(&mut receiver, &both, &datagram), None);
    }
}
