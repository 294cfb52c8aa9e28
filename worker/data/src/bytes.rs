//! Read-only bytes that are mapped, owned or embedded, and cheap to share.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::ops::Deref;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

/// The most that one compressed array or file may expand to.
pub const EXPANDED_BYTES_MAX: u64 = 4 << 30;
/// Deflate cannot shrink anything by more than this factor.
pub const DEFLATE_RATIO_MAX: u64 = 1032;
/// Expanded data larger than this goes to a temporary file.
const EXPANDED_IN_MEMORY_MAX: usize = 128 << 20;

#[derive(Clone)]
pub struct Bytes(pub(super) bytes::Bytes);

impl Bytes {
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(bytes::Bytes::from_owner(owner))
    }

    pub(super) fn map(path: &Path) -> Result<Self> {
        // Asked first, since opening a named pipe would block.
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        Ok(Self::map_file(&File::open(path)?)?)
    }

    /// Maps a file and reads it with `read`. Any error names the file.
    pub fn read_file<T>(path: &Path, read: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let result = Self::map(path).and_then(|file| {
            ensure!(!file.is_empty(), "it is empty");
            read(&file)
        });
        result.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Reads a text file with `read`, which gets no byte-order mark. Any error names the file.
    pub(super) fn read_text<T>(path: &Path, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        Self::read_file(path, |file| {
            if let Some(text) = poprun_text::as_utf8(file) {
                return read(text);
            }
            let mut spool = Spool::default();
            let mut text = BufReader::with_capacity(1 << 16, poprun_text::reader(file));
            while let piece @ [_, ..] = text.fill_buf()? {
                spool.push(piece)?;
                let length = piece.len();
                text.consume(length);
            }
            read(str::from_utf8(&spool.finish()?)?)
        })
    }

    fn map_file(file: &File) -> io::Result<Self> {
        // SAFETY: the map is read-only and its bytes are plain numbers, valid whatever they hold.
        // That data files stay unchanged while a job runs is a documented requirement.
        unsafe { memmap2::Mmap::map(file) }.map(Self::new)
    }

    /// The `length` bytes from `start` on, where a header claimed them.
    pub fn claim(&self, start: usize, length: usize) -> Result<Self> {
        let held = self.len().saturating_sub(start);
        ensure!(
            start <= self.len() && length <= held,
            "it is truncated: its header claims {length} bytes of data, and {held} follow"
        );
        Ok(Self(self.0.slice(start..start + length)))
    }

    /// All but the first `count` bytes.
    pub fn skip(&self, count: usize) -> Self {
        Self(self.0.slice(count..))
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Collects bytes in memory at first, then in a nameless temporary file that is mapped at the end.
pub struct Spool {
    memory: Vec<u8>,
    memory_max: usize,
    file: Option<BufWriter<File>>,
}

impl Default for Spool {
    /// A spool for data that grows with a data set.
    fn default() -> Self {
        Self::new(1 << 20)
    }
}

impl Spool {
    fn new(memory_max: usize) -> Self {
        let (memory, file) = (Vec::new(), None);
        Self {
            memory,
            memory_max,
            file,
        }
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(file) = &mut self.file {
            return file.write_all(bytes).with_context(no_temporary_space);
        }
        if self.memory.len() + bytes.len() <= self.memory_max {
            self.memory.extend_from_slice(bytes);
            return Ok(());
        }
        self.spill(bytes).with_context(no_temporary_space)
    }

    fn spill(&mut self, bytes: &[u8]) -> io::Result<()> {
        let file = BufWriter::with_capacity(1 << 16, tempfile::tempfile()?);
        let file = self.file.insert(file);
        file.write_all(&std::mem::take(&mut self.memory))?;
        file.write_all(bytes)
    }

    pub fn finish(self) -> Result<Bytes> {
        let Some(mut file) = self.file else {
            return Ok(Bytes::new(self.memory));
        };
        let mapped = file.flush().and_then(|()| Bytes::map_file(file.get_ref()));
        mapped.with_context(no_temporary_space)
    }
}

fn no_temporary_space() -> String {
    let folder = std::env::temp_dir();
    format!(
        "cannot unpack it into {} (set TMPDIR to a folder with room)",
        folder.display()
    )
}

/// Reads the rest of a deflated stream of `packed` bytes, which claims to hold `claimed` more.
pub fn expand(mut stream: impl Read, packed: usize, claimed: u64) -> Result<Bytes> {
    ensure!(
        claimed <= (packed as u64).saturating_mul(DEFLATE_RATIO_MAX),
        "it is truncated: its header claims {claimed} bytes, more than {packed} compressed bytes \
         can hold"
    );
    ensure!(
        claimed <= EXPANDED_BYTES_MAX,
        "it expands to {claimed} bytes, past the limit of {} GiB for compressed data: store it \
         uncompressed",
        EXPANDED_BYTES_MAX >> 30
    );
    let fits = claimed <= EXPANDED_IN_MEMORY_MAX as u64;
    let mut spool = Spool::new(if fits { claimed as usize } else { 0 });
    spool.memory.reserve_exact(spool.memory_max);
    let (mut chunk, mut total) = (vec![0; 1 << 16], 0);
    loop {
        let count = stream
            .read(&mut chunk)
            .context("it is truncated or damaged")?;
        total += count as u64;
        match count {
            0 if total == claimed => return spool.finish(),
            0 => bail!("it is truncated: its header claims {claimed} bytes, and {total} follow"),
            _ if total > claimed => bail!("it expands past the {claimed} bytes that it claims"),
            _ => spool.push(&chunk[..count])?,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spool_keeps_its_bytes_in_order_across_the_spill() {
        let mut spool = Spool::new(5);
        for piece in ["abc", "de", "f", "ghi"] {
            spool.push(piece.as_bytes()).unwrap();
        }
        assert!(spool.file.is_some());
        assert_eq!(&*spool.finish().unwrap(), b"abcdefghi");
    }

    #[test]
    fn a_stream_must_hold_just_what_it_claims() {
        let error = |packed, claimed| expand(&[7u8; 10][..], packed, claimed).err().unwrap();
        assert_eq!(expand(&[7u8; 10][..], 10, 10).unwrap().len(), 10);
        assert!(error(10, 11).to_string().contains("truncated"));
        assert!(error(10, 9).to_string().contains("expands past"));
        assert!(error(10, 1 << 20).to_string().contains("can hold"));
        assert!(
            error(1 << 30, 5 << 30)
                .to_string()
                .contains("limit of 4 GiB")
        );
    }
}
