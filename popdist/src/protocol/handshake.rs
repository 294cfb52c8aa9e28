//! The Noise handshake that begins every connection, with a key from the job's secret.
//!
//! The listener sends a greeting, and each end then sends one Noise message. The greeting is the
//! prologue, so a recorded handshake cannot be played again. Every part has a fixed size, and
//! nothing is decoded before the proof.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use snow::{
    Builder, HandshakeState,
    resolvers::{DefaultResolver, FallbackResolver, RingResolver},
};

use super::records::Cipher;

const MAGIC: &[u8; 7] = b"popdist";
const VERSION: u8 = 3;
const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

pub type Nonce = [u8; 24];
/// The magic, the version and a nonce.
pub type Greeting = [u8; 32];
/// An ephemeral key, one byte that says whether its sender wants encryption, and a tag.
pub type Proof = [u8; 49];

/// What a listener answers to a wrong proof. It gives nothing to guess the secret from.
pub const REFUSAL: Proof = [0; _];

/// Why a handshake was broken off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("something other than popdist listens there")]
    Foreign,
    #[error("it speaks protocol version {0}, and this build speaks {VERSION}")]
    Version(u8),
    #[error("it has another POPDIST_SECRET, or belongs to another job or restart")]
    Secret,
    #[error("the system gave no random bytes for a key")]
    Randomness,
}

/// Proves membership of one job, for one purpose.
#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    /// The key of a secret of any length.
    pub fn new(secret: &[u8]) -> Self {
        Self([0; 32]).derive(secret)
    }

    /// A key that is worthless for any other `purpose`.
    pub fn derive(&self, purpose: &[u8]) -> Self {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes any key");
        Self(mac.chain_update(purpose).finalize().into_bytes().into())
    }
}

/// One end's part. The connection is encrypted if either end wants that.
pub struct Handshake {
    noise: HandshakeState,
    encrypts: bool,
}

impl Handshake {
    pub fn of_dialler(key: &Key, greeting: &Greeting, encrypts: bool) -> Result<Self, Refusal> {
        match greeting[7] {
            _ if !greeting.starts_with(MAGIC) => Err(Refusal::Foreign),
            VERSION => Ok(Self::new(key, greeting, encrypts, Builder::build_initiator)),
            version => Err(Refusal::Version(version)),
        }
    }

    pub fn of_listener(key: &Key, greeting: &Greeting, encrypts: bool) -> Self {
        Self::new(key, greeting, encrypts, Builder::build_responder)
    }

    fn new<'a>(
        key: &'a Key,
        greeting: &'a Greeting,
        encrypts: bool,
        build: fn(Builder<'a>) -> Result<HandshakeState, snow::Error>,
    ) -> Self {
        // ring has the faster cipher, and no key exchange that snow can use.
        let primitives = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
        let builder = (PROTOCOL.parse()).map(|it| Builder::with_resolver(it, Box::new(primitives)));
        let noise = builder.and_then(|it| build(it.psk(0, &key.0)?.prologue(greeting)?));
        Self {
            noise: noise.expect("the protocol's primitives are compiled in"),
            encrypts,
        }
    }

    pub fn prove(&mut self) -> Result<Proof, Refusal> {
        let mut proof: Proof = [0; _];
        let written = (self.noise).write_message(&[self.encrypts.into()], &mut proof);
        written.map(|_| proof).map_err(|_| Refusal::Randomness)
    }

    pub fn verify(&mut self, proof: &Proof) -> Result<(), Refusal> {
        let mut wish = [0];
        let read = self.noise.read_message(proof, &mut wish);
        read.map_err(|_| Refusal::Secret)?;
        self.encrypts |= wish != [0];
        Ok(())
    }

    /// The cipher for all that follows, once both proofs have passed.
    pub fn finish(self) -> Option<Cipher> {
        let transport = || self.noise.into_stateless_transport_mode();
        (self.encrypts).then(|| Cipher::new(transport().expect("both proofs have passed")))
    }
}

pub fn greeting(nonce: Nonce) -> Greeting {
    let mut greeting = [VERSION; 32];
    greeting[..7].copy_from_slice(MAGIC);
    greeting[8..].copy_from_slice(&nonce);
    greeting
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// The ciphers of a dialler and a listener with these wishes.
    pub fn shake_hands(wishes: [bool; 2]) -> [Option<Cipher>; 2] {
        let (key, greeting) = (Key::new(b"secret"), greeting([1; 24]));
        let mut dialler = Handshake::of_dialler(&key, &greeting, wishes[0]).unwrap();
        let mut listener = Handshake::of_listener(&key, &greeting, wishes[1]);
        listener.verify(&dialler.prove().unwrap()).unwrap();
        dialler.verify(&listener.prove().unwrap()).unwrap();
        [dialler.finish(), listener.finish()]
    }

    #[test]
    fn either_end_can_have_the_connection_encrypted() {
        for wishes in [[false, false], [true, false], [false, true], [true, true]] {
            let is_encrypted = shake_hands(wishes).map(|cipher| cipher.is_some());
            assert_eq!(is_encrypted, [wishes.contains(&true); 2]);
        }
    }

    #[test]
    fn a_proof_cannot_be_changed_or_played_again() {
        let (key, first) = (Key::new(b"secret"), greeting([1; 24]));
        let mut dialler = Handshake::of_dialler(&key, &first, true).unwrap();
        let proof = dialler.prove().unwrap();
        let verify = |greeting, proof| Handshake::of_listener(&key, greeting, false).verify(&proof);
        assert_eq!(verify(&first, proof), Ok(()));
        let second = greeting([2; 24]);
        assert_eq!(verify(&second, proof), Err(Refusal::Secret));
        for at in 0..proof.len() {
            let mut changed = proof;
            changed[at] ^= 1;
            assert_eq!(verify(&first, changed), Err(Refusal::Secret));
        }
    }
}
