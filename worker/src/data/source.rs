//! Finding the splits that `--data` names.

use std::path::Path;

use anyhow::{Context, Result};

use super::array::Array;
use super::bytes::Bytes;
use super::formats::idx;
use super::labels::RawLabels;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    Train,
    Test,
}

/// A split as its files hold it.
pub struct RawSplit {
    pub origin: String,
    pub inputs: Vec<(String, Array)>,
    pub labels: Option<RawLabels>,
}

pub fn digits(split: Split) -> Result<RawSplit> {
    let (images, labels): (&[u8], &[u8]) = match split {
        Split::Train => (
            include_bytes!("digits/train-images-idx3-ubyte.gz"),
            include_bytes!("digits/train-labels-idx1-ubyte.gz"),
        ),
        Split::Test => (
            include_bytes!("digits/t10k-images-idx3-ubyte.gz"),
            include_bytes!("digits/t10k-labels-idx1-ubyte.gz"),
        ),
    };
    let origin = "digits (E. Alpaydin and C. Kaynak, UCI, CC BY 4.0)";
    Ok(RawSplit {
        origin: origin.into(),
        inputs: vec![("x".into(), idx::read(&Bytes::new(images))?)],
        labels: Some(RawLabels::new(origin, idx::read(&Bytes::new(labels))?)),
    })
}

pub fn folder(folder: &Path, split: Split) -> Result<RawSplit> {
    let prefix = if split == Split::Train {
        "train"
    } else {
        "t10k"
    };
    let read = |name: &str| {
        let plain = folder.join(format!("{prefix}-{name}-ubyte"));
        let path = if plain.exists() {
            plain
        } else {
            plain.with_extension("gz")
        };
        let array = Bytes::map(&path).and_then(|file| idx::read(&file));
        array.with_context(|| format!("cannot read {}", path.display()))
    };
    Ok(RawSplit {
        origin: folder.display().to_string(),
        inputs: vec![("x".into(), read("images-idx3")?)],
        labels: Some(RawLabels::new(folder.display(), read("labels-idx1")?)),
    })
}
