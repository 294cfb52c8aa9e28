//! Challenge and response. Every part has a fixed size, so nothing is decoded before the proof.
//!
//! The listener sends a greeting, the dialler answers with its own and a proof, and the listener
//! ends with its proof.

use hmac::{Hmac, Mac};
use sha2::Sha256;

const MAGIC: &[u8; 7] = b"popdist";
const VERSION: u8 = 2;

pub type Nonce = [u8; 24];
/// The magic, the version and a nonce.
pub type Greeting = [u8; 32];
pub type Proof = [u8; 32];

/// Why a handshake was broken off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("something other than popdist listens there")]
    Foreign,
    #[error("it speaks protocol version {0}, and this build speaks {VERSION}")]
    Version(u8),
    #[error("it has another POPDIST_SECRET, or belongs to another job or restart")]
    Secret,
}

#[derive(Clone, Copy)]
pub enum Role {
    Dialler,
    Listener,
}

/// Proves membership of one job, for one purpose.
#[derive(Clone)]
pub struct Key(Hmac<Sha256>);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// A key that is worthless for any other `purpose`.
    pub fn derive(&self, purpose: &[u8]) -> Self {
        Self::new(&self.0.clone().chain_update(purpose).finalize().into_bytes())
    }

    pub fn prove(&self, role: Role, listener: &Greeting, dialler: &Greeting) -> Proof {
        let mac = self.transcript(role, listener, dialler);
        mac.finalize().into_bytes().into()
    }

    pub fn verify(
        &self,
        role: Role,
        listener: &Greeting,
        dialler: &Greeting,
        proof: &Proof,
    ) -> Result<(), Refusal> {
        let mac = self.transcript(role, listener, dialler);
        mac.verify_slice(proof).map_err(|_| Refusal::Secret)
    }

    fn transcript(&self, role: Role, listener: &Greeting, dialler: &Greeting) -> Hmac<Sha256> {
        let mac = self.0.clone().chain_update([role as u8]);
        mac.chain_update(listener).chain_update(dialler)
    }
}

pub fn greeting(nonce: Nonce) -> Greeting {
    let mut greeting = [VERSION; 32];
    greeting[..7].copy_from_slice(MAGIC);
    greeting[8..].copy_from_slice(&nonce);
    greeting
}

pub fn check_greeting(greeting: &Greeting) -> Result<(), Refusal> {
    match greeting[7] {
        _ if !greeting.starts_with(MAGIC) => Err(Refusal::Foreign),
        VERSION => Ok(()),
        version => Err(Refusal::Version(version)),
    }
}
