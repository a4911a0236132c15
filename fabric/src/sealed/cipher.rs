//! AES-256-GCM in one direction. A counter is the nonce, and picks the key.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, Tag, UnboundKey};

use super::keys::Secret;

pub const TAG: usize = 16;
/// A packet moves the counter by one, and by one more for each 64 KiB.
const STEP_BITS: u32 = 16;
/// So a key seals at most 64 GiB, which is well within GCM's bounds.
const EPOCH_BITS: u32 = 20;

pub struct Cipher {
    secret: Secret,
    epoch: u64,
    key: LessSafeKey,
    /// Of the next packet, for a sender or for a receiver that gets all in order.
    pub counter: u64,
}

fn key_of(secret: &Secret, epoch: u64) -> LessSafeKey {
    let key = UnboundKey::new(&AES_256_GCM, &*secret.derive("epoch", &epoch.to_le_bytes()).0);
    LessSafeKey::new(key.expect("it has 256 bits"))
}

fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

impl Cipher {
    pub fn new(secret: Secret) -> Self {
        Self { key: key_of(&secret, 0), secret, epoch: 0, counter: 0 }
    }

    fn advance(&mut self, len: usize) -> u64 {
        let next = self.counter + 1 + (len as u64 >> STEP_BITS);
        std::mem::replace(&mut self.counter, next)
    }

    /// Encrypts `text` where it lies, under the present counter, and gives its tag.
    pub fn seal(&mut self, header: &[u8], text: &mut [u8]) -> Tag {
        let counter = self.advance(text.len());
        if counter >> EPOCH_BITS != self.epoch {
            self.epoch = counter >> EPOCH_BITS;
            self.key = key_of(&self.secret, self.epoch);
        }
        #[cfg(feature = "testing")]
        super::audit::note(&self.secret, counter);
        self.key
            .seal_in_place_separate_tag(nonce(counter), Aad::from(header), text)
            .expect("no packet has 64 GiB")
    }

    /// The same for a receiver that gets every packet, in order.
    pub fn open_next(&mut self, tag: [u8; TAG], text: &mut [u8]) -> bool {
        let counter = self.advance(text.len());
        self.open(counter, &[], tag, text)
    }

    /// Decrypts `text` where it lies. False, with `text` spoilt, if it is not authentic.
    pub fn open(&mut self, counter: u64, header: &[u8], tag: [u8; TAG], text: &mut [u8]) -> bool {
        let mut open = |key: &LessSafeKey| {
            key.open_in_place_separate_tag(nonce(counter), Aad::from(header), tag.into(), text, 0..)
                .is_ok()
        };
        let epoch = counter >> EPOCH_BITS;
        if epoch == self.epoch {
            return open(&self.key);
        }
        let key = key_of(&self.secret, epoch);
        let is_authentic = open(&key);
        if is_authentic && epoch > self.epoch {
            (self.epoch, self.key) = (epoch, key);
        }
        is_authentic
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_open_only_in_their_place_and_across_a_change_of_key() {
        let [mut sender, mut receiver, mut late] = [(); 3].map(|()| Cipher::new([7; 32].into()));
        (sender.counter, receiver.counter, late.counter) =
            ((1 << EPOCH_BITS) - 3, (1 << EPOCH_BITS) - 3, 1 << EPOCH_BITS);
        for len in [5, 200_000, 5] {
            let mut text = vec![1; len];
            let tag = sender.seal(&[], &mut text).as_ref().try_into().unwrap();
            assert!(!late.open(late.counter, &[], tag, &mut text.clone()) && text != vec![1; len]);
            assert!(receiver.open_next(tag, &mut text) && text == vec![1; len]);
        }
        assert_eq!((sender.epoch, receiver.epoch, late.epoch), (1, 1, 0));
    }
}
