//! The checkpoint file. `docs/recovery.md` describes the format.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use poprun_runtime::NamedTensors;
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use crate::files::tensors::{self, Metadata, Raw, RawTensors};

pub const FORMAT_VERSION: u32 = 1;

/// Everything that a run needs to carry on. Every instance holds the same, whatever the layout.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The count of steps done.
    pub step: u64,
    /// The training session's state, and any tensors of the program's own.
    pub state: NamedTensors,
    /// Small values of the program's own, such as the best score so far.
    pub notes: BTreeMap<String, String>,
}

impl Checkpoint {
    /// The checkpoint after `step` steps.
    pub fn new(step: u64, state: NamedTensors) -> Self {
        Self {
            step,
            state,
            notes: BTreeMap::new(),
        }
    }
}

/// What the file's metadata says of its tensors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub step: u64,
    pub settings: Settings,
    pub adjustable_settings: Settings,
    pub notes: BTreeMap<String, String>,
    pub checksums: BTreeMap<String, u32>,
}

impl Manifest {
    pub fn checksum(&self) -> u32 {
        crc32fast::hash(self.to_json().as_bytes())
    }

    fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a manifest is plain data")
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "it has format version {0}, and this release reads up to version {FORMAT_VERSION}: upgrade poprun-rs"
)]
pub struct NewerVersion(u32);

/// The CRC-32 of each tensor's type name, shape and elements.
pub fn checksums(state: &RawTensors) -> BTreeMap<String, u32> {
    let checksum = |tensor: &Raw| {
        let mut crc = crc32fast::Hasher::new();
        crc.update(tensor.dtype.to_string().as_bytes());
        for &size in &tensor.shape {
            crc.update(&(size as u64).to_le_bytes());
        }
        crc.update(&tensor.bytes);
        crc.finalize()
    };
    state
        .iter()
        .map(|(name, tensor)| (name.clone(), checksum(tensor)))
        .collect()
}

pub fn write(out: &mut impl Write, manifest: &Manifest, state: &RawTensors) -> io::Result<()> {
    let metadata = Metadata::from([
        ("format_version".into(), FORMAT_VERSION.to_string()),
        ("manifest".into(), manifest.to_json()),
        ("manifest_checksum".into(), manifest.checksum().to_string()),
    ]);
    tensors::write_raw(out, state, &metadata)
}

/// The file's contents, as a copy that outlasts changes to `state`.
pub fn encode(manifest: &Manifest, state: &RawTensors) -> Vec<u8> {
    let payload: usize = state.values().map(|tensor| tensor.bytes.len()).sum();
    // A vector that had to grow would hold the state twice. Room that is never touched is free.
    let mut bytes = Vec::with_capacity(payload + payload / 16 + (1 << 20));
    write(&mut bytes, manifest, state).expect("a vector takes any bytes");
    bytes
}

/// Checks a file. Every error but [`NewerVersion`] means that it is damaged.
fn verify(bytes: &[u8]) -> Result<Manifest> {
    let metadata = tensors::parse_metadata(bytes)?;
    let field = |name| {
        metadata
            .get(name)
            .with_context(|| format!("its metadata has no {name}"))
    };
    let version: u32 = field("format_version")?.parse()?;
    ensure!(version <= FORMAT_VERSION, NewerVersion(version));
    ensure!(version > 0, "it has format version 0");
    let manifest = field("manifest")?;
    ensure!(
        crc32fast::hash(manifest.as_bytes()).to_string() == *field("manifest_checksum")?,
        "its manifest has the wrong checksum"
    );
    let manifest: Manifest = serde_json::from_str(manifest)?;
    let state = tensors::parse_raw(bytes)?;
    if let Some(name) = first_difference(&manifest.checksums, &checksums(&state)) {
        anyhow::bail!("tensor {name} has the wrong checksum");
    }
    Ok(manifest)
}

/// A checkpoint's file, whose checksums are right.
#[derive(Debug)]
pub struct Verified {
    /// What it says of itself.
    pub manifest: Manifest,
    /// The whole file.
    pub bytes: Vec<u8>,
}

impl Verified {
    pub(crate) fn new(bytes: Vec<u8>) -> Result<Self> {
        verify(&bytes).map(|manifest| Self { manifest, bytes })
    }

    pub(crate) fn decode(self) -> Result<Checkpoint> {
        Ok(Checkpoint {
            step: self.manifest.step,
            state: tensors::parse(&self.bytes)?,
            notes: self.manifest.notes,
        })
    }
}

/// The first name that only one side has, or that has two values.
pub fn first_difference<'a, V: PartialEq>(
    left: &'a BTreeMap<String, V>,
    right: &'a BTreeMap<String, V>,
) -> Option<&'a String> {
    left.keys()
        .chain(right.keys())
        .find(|&name| left.get(name) != right.get(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::array;

    fn sample() -> (Manifest, Checkpoint, Vec<u8>) {
        let state = [
            ("w".into(), array![[1f32, 2.0], [3.0, 4.0]].into()),
            ("t".into(), array![5i64].into()),
        ];
        let checkpoint = Checkpoint::new(5, state.into());
        let manifest = Manifest {
            step: 5,
            settings: [("seed".into(), "0".into())].into(),
            adjustable_settings: Settings::new(),
            notes: BTreeMap::new(),
            checksums: checksums(&tensors::all_raw(&checkpoint.state)),
        };
        let mut bytes = Vec::new();
        write(&mut bytes, &manifest, &tensors::all_raw(&checkpoint.state)).unwrap();
        (manifest, checkpoint, bytes)
    }

    #[test]
    fn no_flipped_bit_and_no_truncation_goes_unnoticed() {
        let (manifest, checkpoint, bytes) = sample();
        let file = Verified::new(bytes.clone()).unwrap();
        assert_eq!(file.manifest, manifest);
        assert_eq!(file.decode().unwrap(), checkpoint);
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(verify(&damaged).is_err(), "bit {bit}");
        }
        assert!((0..bytes.len()).all(|length| verify(&bytes[..length]).is_err()));
    }
}
