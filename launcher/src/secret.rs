//! Random names and secrets.

use std::io::{self, Read};

use sha2::{Digest, Sha256};

/// `bytes` random bytes, in hexadecimal.
pub(crate) fn random(bytes: usize) -> io::Result<String> {
    let mut random = vec![0; bytes];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut random)?;
    Ok(hexadecimal(&random))
}

/// A secret for one `purpose`, which only those who know `secret` can work out.
pub(crate) fn derive(secret: &str, purpose: &str) -> String {
    let inner = Sha256::new()
        .chain_update(secret)
        .chain_update([0])
        .chain_update(purpose)
        .finalize();
    hexadecimal(&Sha256::digest(inner))
}

fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
