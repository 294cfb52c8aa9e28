//! A list of image files, which are decoded when they are asked for.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::decode::{self, Picture};
use crate::bytes::{Bytes, Spool};

/// A fingerprint reads this many files whole, and takes the names and sizes of all.
const FINGERPRINT_FILES: usize = 256;

#[derive(Default)]
pub struct FileList {
    names: Spool,
    ends: Spool,
    end: u64,
    pub count: usize,
    /// The first name that is not UTF-8.
    pub not_utf8: Option<OsString>,
}

impl FileList {
    pub fn push(&mut self, name: &Path) -> Result<()> {
        if self.not_utf8.is_none() && name.to_str().is_none() {
            self.not_utf8 = Some(name.into());
        }
        let name = name.as_os_str().as_bytes();
        self.end += name.len() as u64;
        self.count += 1;
        self.names.push(name)?;
        self.ends.push(&self.end.to_le_bytes())
    }

    pub fn finish(self, root: &Path) -> Result<ImageFiles> {
        let (names, ends) = (self.names.finish()?, self.ends.finish()?);
        Ok(ImageFiles {
            root: root.into(),
            names,
            ends,
        })
    }
}

pub struct ImageFiles {
    root: PathBuf,
    /// Every path within `root`, end to end.
    names: Bytes,
    /// Where each path ends in `names`.
    ends: Bytes,
}

impl ImageFiles {
    pub fn len(&self) -> usize {
        self.ends.len() / 8
    }

    pub fn name(&self, row: usize) -> &Path {
        let end = |row: usize| u64::from_le_bytes(self.ends.as_chunks().0[row]) as usize;
        OsStr::from_bytes(&self.names[row.checked_sub(1).map_or(0, end)..end(row)]).as_ref()
    }

    pub fn path(&self, row: usize) -> PathBuf {
        self.root.join(self.name(row))
    }

    pub fn decode(&self, row: usize) -> Result<Picture> {
        Bytes::read_file(&self.path(row), |file| decode::picture(file))
    }

    fn header(&self, row: usize) -> Result<decode::Header> {
        Bytes::read_file(&self.path(row), |file| decode::header(file))
    }

    /// The height and width that all the images have.
    pub fn common_size(&self) -> Result<[usize; 2]> {
        let size @ [height, width] = self.header(0)?.size;
        for row in 1..self.len() {
            let other @ [other_height, other_width] = self.header(row)?.size;
            ensure!(
                other == size,
                "{} is {height}×{width} and {} is {other_height}×{other_width}: choose one size with --resize",
                self.name(0).display(),
                self.name(row).display()
            );
        }
        Ok(size)
    }

    /// One channel if every image is grey, else three.
    pub fn channels(&self) -> Result<usize> {
        for row in 0..self.len() {
            if !self.header(row)?.grey {
                return Ok(3);
            }
        }
        Ok(1)
    }

    pub fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        sum.update(&self.names);
        // A file that cannot be read is reported when it is decoded.
        for row in 0..self.len() {
            sum.update(
                &self
                    .path(row)
                    .metadata()
                    .map_or(0, |file| file.len())
                    .to_le_bytes(),
            );
        }
        for row in (0..self.len()).step_by(self.len().div_ceil(FINGERPRINT_FILES)) {
            let content = Bytes::read_file(&self.path(row), |file| Ok(crc32fast::hash(file)));
            sum.update(&content.unwrap_or(0).to_le_bytes());
        }
        sum.finalize()
    }
}
