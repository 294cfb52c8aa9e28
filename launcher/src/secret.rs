//! Random names and secrets.

use std::io;

use hkdf::Hkdf;
use sha2::Sha256;

/// Draws this many random bytes, and gives them in hexadecimal.
pub(crate) fn random(bytes: usize) -> io::Result<String> {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random)?;
    Ok(hex::encode(random))
}

/// A secret for one `purpose`, which only those who know `secret` can work out.
pub(crate) fn derive(secret: &str, purpose: &str) -> String {
    let mut derived = [0; 32];
    Hkdf::<Sha256>::new(None, secret.as_bytes())
        .expand(purpose.as_bytes(), &mut derived)
        .expect("HKDF gives up to 8,160 bytes");
    hex::encode(derived)
}
