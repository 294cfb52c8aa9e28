//! Zip archives, as `.npz` and `.keras` files are. Stored members stay views of the file.

use anyhow::{Context, Result, bail};
use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, ZipArchive, ZipArchiveEntryWayfinder, ZipSliceArchive};
use std::rc::Rc;

use crate::bytes::{Bytes, expand};
use crate::unpacked;

const DAMAGED: &str = "it is truncated, or not a zip archive";

pub struct Member {
    pub name: String,
    archive: Rc<ZipSliceArchive<Bytes>>,
    place: ZipArchiveEntryWayfinder,
    method: CompressionMethod,
    encrypted: bool,
}

pub fn members(file: &Bytes) -> Result<Vec<Member>> {
    let archive = Rc::new(ZipArchive::from_slice(file.clone()).context(DAMAGED)?);
    let members = archive.entries().map(|record| {
        let record = record.context(DAMAGED)?;
        Ok(Member {
            name: String::from_utf8_lossy(record.file_path().as_ref()).into(),
            archive: archive.clone(),
            place: record.wayfinder(),
            method: record.compression_method(),
            encrypted: record.flags().is_encrypted(),
        })
    });
    members.collect()
}

impl Member {
    /// The size that it claims to have when unpacked.
    pub fn size(&self) -> u64 {
        self.place.uncompressed_size_hint()
    }

    pub fn bytes(&self) -> Result<Bytes> {
        let entry = self.archive.get_entry(self.place).context(DAMAGED)?;
        let packed = entry.data();
        match self.method {
            _ if self.encrypted => bail!("it is encrypted"),
            CompressionMethod::STORE => {
                let (start, _) = entry.compressed_data_range();
                self.archive.get_ref().claim(start as usize, packed.len())
            }
            CompressionMethod::DEFLATE => unpacked::or_kept(packed, || {
                let stream = entry.verifying_reader(DeflateDecoder::new(packed));
                expand(stream, packed.len(), self.size())
            }),
            other => bail!("it is compressed with {other}, and only deflate is read"),
        }
    }
}
