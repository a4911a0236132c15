//! `Noise_NNpsk0`: each side proves that it has the cluster key, and both get fresh secrets.

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver, RingResolver};
use snow::types::{Cipher as NoiseCipher, Dh, Hash, Random};
use snow::{Builder, Error, HandshakeState};

use super::cipher::Cipher;
use super::keys::Secret;
use crate::MAX_PRIVATE_DATA;

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
/// A public key and a tag.
pub type Message = [u8; 48];

/// The private data of the request and of its answer, which the handshake vouches for.
#[derive(Clone, Copy)]
pub struct Prologue([[u8; MAX_PRIVATE_DATA]; 2]);

impl Prologue {
    /// Back ends pad private data with zeros.
    pub fn new(request: &[u8], answer: &[u8]) -> Self {
        Self(
            [request, answer]
                .map(|data| std::array::from_fn(|at| data.get(at).copied().unwrap_or(0))),
        )
    }
}

pub struct Session {
    pub sending: Cipher,
    pub receiving: Cipher,
}

/// The ephemeral key comes from the broker's own generator, so that a simulation replays.
#[derive(Clone)]
struct Primitives(Secret);

impl Random for Primitives {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        for part in bytes.chunks_mut(32) {
            let drawn = self.0.draw();
            #[cfg(feature = "testing")]
            super::audit::note(&drawn, 0);
            part.copy_from_slice(&drawn.0[..part.len()]);
        }
        Ok(())
    }
}

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(self.clone()))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn NoiseCipher>> {
        RingResolver.resolve_cipher(choice)
    }
}

fn begin(
    key: &Secret,
    prologue: &Prologue,
    entropy: Secret,
    dials: bool,
) -> Result<HandshakeState, Error> {
    let key = key.derive("links", &[]);
    let builder = Builder::with_resolver(PATTERN.parse()?, Box::new(Primitives(entropy)));
    let builder = builder.prologue(prologue.0.as_flattened())?.psk(0, &key.0)?;
    if dials { builder.build_initiator() } else { builder.build_responder() }
}

fn write(state: &mut HandshakeState) -> Option<Message> {
    let mut message = [0; _];
    state.write_message(&[], &mut message).ok().map(|_| message)
}

fn finish(mut state: HandshakeState) -> Session {
    let (first, second) = state.dangerously_get_raw_split();
    let (sending, receiving) = if state.is_initiator() { (first, second) } else { (second, first) };
    Session { sending: Cipher::new(sending.into()), receiving: Cipher::new(receiving.into()) }
}

/// The dialler, once it has spoken.
pub struct Opening(Box<HandshakeState>);

impl Opening {
    pub fn new(key: &Secret, prologue: &Prologue, entropy: Secret) -> Option<(Self, Message)> {
        let mut state = begin(key, prologue, entropy, true).ok()?;
        write(&mut state).map(|message| (Self(state.into()), message))
    }

    pub fn finish(mut self, answer: &[u8]) -> Option<Session> {
        self.0.read_message(answer, &mut []).ok().map(|_| finish(*self.0))
    }
}

/// `None` unless the dialler used this key, for this connection.
pub fn answer(
    key: &Secret,
    prologue: &Prologue,
    entropy: Secret,
    opening: &[u8],
) -> Option<(Session, Message)> {
    let mut state = begin(key, prologue, entropy, false).ok()?;
    state.read_message(opening, &mut []).ok()?;
    write(&mut state).map(|message| (finish(state), message))
}
