//! Cluster keys, and the secrets that follow from them.

use std::fmt;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ring::hkdf::{HKDF_SHA256, Prk};
use zeroize::Zeroizing;

const MAX_KEYS: usize = 2;

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(super) Zeroizing<[u8; 32]>);

impl From<[u8; 32]> for Secret {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes.into())
    }
}

impl Secret {
    /// From the system's generator.
    pub fn random() -> io::Result<Self> {
        let mut secret = Self::from([0; 32]);
        // Up to 256 bytes always come whole.
        rustix::rand::getrandom(&mut secret.0[..], rustix::rand::GetRandomFlags::empty())?;
        Ok(secret)
    }

    /// A number that may be shown. It gives nothing away.
    pub fn public_number(&self) -> u64 {
        let [low, ..]: [u64; 4] = zerocopy::transmute!(*self.derive("number", &[]).0);
        low
    }

    /// HKDF's expansion.
    pub(super) fn derive(&self, purpose: &str, context: &[u8]) -> Self {
        let (mut derived, info) =
            (Self::from([0; 32]), [b"fabricast 1 ", purpose.as_bytes(), b"\0", context]);
        let key = Prk::new_less_safe(HKDF_SHA256, &*self.0);
        let filled = key.expand(&info, HKDF_SHA256).and_then(|it| it.fill(&mut *derived.0));
        filled.expect("it is as long as one hash");
        derived
    }

    /// A new secret each time. What this one becomes does not tell the earlier ones.
    pub(super) fn draw(&mut self) -> Self {
        let drawn = self.derive("drawn", &[]);
        *self = self.derive("next", &[]);
        drawn
    }
}

/// One cluster key, or two while it is being changed. A node seals with the first, and accepts either.
#[derive(Clone, PartialEq, Eq)]
pub struct Keys(pub(super) Vec<Secret>);

/// Why some text holds no keys. It repeats none of the text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidKeys {
    #[error("it holds no key; make one with `fabricast keygen`")]
    Empty,
    #[error(
        "line {0} is not a key, which is 64 hexadecimal digits; make one with `fabricast keygen`"
    )]
    Line(usize),
    #[error("it holds more than {MAX_KEYS} keys")]
    TooMany,
}

impl Keys {
    /// One new key, from the system's generator.
    pub fn generate() -> io::Result<Self> {
        Ok(Self(vec![Secret::random()?]))
    }

    /// Reads the contents of a key file: a key on each line. Blank lines, and all after `#`, are skipped.
    pub fn parse(file: impl AsRef<[u8]>) -> Result<Self, InvalidKeys> {
        let text = Zeroizing::new(encoding_rs::UTF_8.decode(file.as_ref()).0.into_owned());
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default());
        let mut keys = Vec::with_capacity(MAX_KEYS);
        // Files that are joined keep their byte-order marks.
        let lines =
            lines.map(|line| line.trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}'));
        for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.is_empty()) {
            let mut key = Secret::from([0; 32]);
            hex::decode_to_slice(line, &mut *key.0).map_err(|_| InvalidKeys::Line(number))?;
            (keys.len() < MAX_KEYS).then(|| keys.push(key)).ok_or(InvalidKeys::TooMany)?;
        }
        if keys.is_empty() { Err(InvalidKeys::Empty) } else { Ok(Self(keys)) }
    }

    /// The contents of a key file. It is the secret itself.
    pub fn reveal(&self) -> String {
        self.0.iter().map(|key| hex::encode(*key.0) + "\n").collect()
    }

    /// A short name for each key, by which hosts can be compared. It gives nothing away.
    pub fn fingerprints(&self) -> Vec<String> {
        self.0.iter().map(|key| hex::encode(&key.derive("fingerprint", &[]).0[..4])).collect()
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keys").field(&self.fingerprints()).finish()
    }
}

/// The keys of a running broker. Any thread may change them.
#[derive(Clone)]
pub struct Keyring(Arc<(Mutex<Keys>, AtomicU64)>);

impl Keyring {
    pub fn new(keys: Keys) -> Self {
        Self(Arc::new((keys.into(), 0.into())))
    }

    /// False if they were these already.
    pub fn set(&self, keys: Keys) -> bool {
        let mut present = self.0.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_new = *present != keys;
        *present = keys;
        self.0.1.fetch_add(is_new.into(), Ordering::Relaxed);
        is_new
    }

    pub(super) fn get(&self) -> Keys {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    #[inline]
    pub(super) fn changes(&self) -> u64 {
        self.0.1.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_reads_the_same_however_it_was_saved() {
        let [a, b] = [(); 2].map(|()| Keys::generate().unwrap().reveal());
        let (clean, wanted) = (format!("{a}{b}"), Keys::parse(format!("{a}{b}")));
        let wide = "\u{feff}".encode_utf16().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes);
        let edited = [
            clean.replace('\n', "\r\n"),
            format!("\u{feff}{a}\u{feff}{}", b.trim()),
            format!("# new\n\n {}", clean.to_uppercase()),
        ];
        for saved in edited.map(String::into_bytes).into_iter().chain([wide.collect()]) {
            assert_eq!(Keys::parse(saved), wanted);
        }
        assert_eq!(wanted.as_ref().map(Keys::reveal), Ok(clean.clone()));
        assert!(!format!("{wanted:?}").contains(&a[..8]));
        let refusals = ["\n".into(), format!("{a}{}", &b[1..]), clean + &a].map(Keys::parse);
        assert_eq!(
            refusals,
            [InvalidKeys::Empty, InvalidKeys::Line(2), InvalidKeys::TooMany].map(Err)
        );
    }
}
