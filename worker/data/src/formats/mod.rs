//! Telling formats apart, and one reader for each binary one.

pub mod cifar;
pub mod idx;
pub mod image_folder;
pub mod npy;
pub mod safetensors;
pub mod zip;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::array::Array;
use super::bytes::Bytes;
use super::listing::{extension, file_name};
use super::raw::TextLabels;
use super::source::Split;

/// The contents of a named array.
pub enum Stored {
    Numbers(Array),
    Text(TextLabels),
}

#[derive(Clone, Copy)]
pub enum Format {
    Cifar,
    Csv,
    Idx,
    Image,
    JsonLines,
    Npy,
    Npz,
    Parquet,
    Safetensors,
}

impl Format {
    /// The format of a file: by its first bytes where it has a signature, else by its name.
    pub fn of(path: &Path, file: &[u8]) -> Result<Self> {
        let extension = extension(path);
        if ["xlsx", "xls", "ods", "arrow", "feather"].contains(&&*extension) {
            bail!("this format is not read: save the table as CSV or Parquet");
        }
        Ok(match (&*extension, file) {
            // A batch starts with a label and pixels, which could look like any signature.
            ("bin", _) => Self::Cifar,
            ("safetensors", _) => Self::Safetensors,
            (_, [0x93, b'N', b'U', b'M', b'P', b'Y', ..]) => Self::Npy,
            (_, [b'P', b'A', b'R', b'1', .., b'P', b'A', b'R', b'1']) => Self::Parquet,
            (_, [b'P', b'K', 3 | 5, ..]) => Self::Npz,
            (_, [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, 0xff, ..]) => Self::Image,
            (_, [0x80, 2..=5, ..]) => {
                bail!("it is a pickle, which is never loaded: save plain arrays")
            }
            ("gz" | "tgz", _) if is_packed_archive_or_table(path) => {
                bail!("it is compressed: unpack it first")
            }
            (_, [0, 0, 8..=14, ..] | [0x1f, 0x8b, ..]) => Self::Idx,
            ("parquet" | "pq", _) => Self::Parquet,
            ("jsonl" | "ndjson" | "json", _) | (_, [b'{', b'"', ..]) => Self::JsonLines,
            ("npy", _) => Self::Npy,
            ("npz", _) => Self::Npz,
            _ if Self::names_idx(path) => Self::Idx,
            _ if image_folder::names_image(path) => Self::Image,
            _ => Self::Csv,
        })
    }

    pub fn names_idx(path: &Path) -> bool {
        let name = file_name(path).to_lowercase();
        let name = name.trim_end_matches(".gz");
        name.ends_with("ubyte") || name.ends_with(".idx") || name.contains("-idx")
    }

    /// The files whose names say that they hold inputs and labels together.
    pub fn whole_data_sets(files: &[PathBuf]) -> Vec<PathBuf> {
        let with = |extensions: &[&str]| {
            let is_named = |file: &&PathBuf| extensions.contains(&&*extension(file));
            Vec::from_iter(files.iter().filter(is_named).cloned())
        };
        let mut found = with(&["csv", "tsv", "npz", "safetensors"]);
        // `train.parquet` beside `train.csv` is a copy of it, and not a second split.
        let mut others = with(&["parquet", "pq", "jsonl", "ndjson"]);
        others.retain(|other| found.iter().all(|it| it.file_stem() != other.file_stem()));
        found.extend(others);
        // Beside other data, a `.json` file is a description of it.
        if found.is_empty() {
            found = with(&["json"]);
            found.retain(|file| Split::take_from(&file_name(file)).0 != Split::Whole);
        }
        found
    }
}

fn is_packed_archive_or_table(path: &Path) -> bool {
    extension(path) == "tgz"
        || ["tar", "csv", "tsv", "json", "jsonl"].contains(&&*extension(&path.with_extension("")))
}

/// Reads a file that holds one array.
pub fn read_array(file: &Bytes) -> Result<Stored> {
    match file.first() {
        Some(0 | 0x1f) => idx::read(file).map(Stored::Numbers),
        Some(0x93) => npy::read(file),
        _ => bail!("it is neither an .npy nor an IDX file"),
    }
}
