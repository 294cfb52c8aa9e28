//! Keeps unpacked data for a job's restarts, which would spend most of their time unpacking it.

use std::io::Write;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;

use crate::bytes::Bytes;

/// Smaller arrays unpack at once, and larger ones could fill the disk that checkpoints go to.
const KEPT_BYTES: RangeInclusive<usize> = 1 << 20..=256 << 20;

/// The result of `unpack`, which depends only on `packed`: from an earlier start, if one kept it.
pub fn or_kept(packed: &[u8], unpack: impl FnOnce() -> Result<Bytes>) -> Result<Bytes> {
    let Some(scratch) = poprun_run::recovery::scratch_folder() else {
        return unpack();
    };
    let is_first_on_host =
        std::env::var("POPDIST_LOCAL_INSTANCE_INDEX").is_ok_and(|index| index == "0");
    through(&scratch, is_first_on_host, packed, unpack)
}

fn through(
    folder: &Path,
    keeps: bool,
    packed: &[u8],
    unpack: impl FnOnce() -> Result<Bytes>,
) -> Result<Bytes> {
    let path = folder.join(format!(
        "unpacked-{}-{:08x}",
        packed.len(),
        crc32fast::hash(packed)
    ));
    if let Ok(kept) = Bytes::read_file(&path, |bytes| Ok(bytes.clone())) {
        return Ok(kept);
    }
    let bytes = unpack()?;
    if keeps && KEPT_BYTES.contains(&bytes.len()) {
        // Without the copy, a restart is only slower.
        let _ = keep(&bytes, folder, &path);
    }
    Ok(bytes)
}

fn keep(bytes: &[u8], folder: &Path, path: &Path) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_packed_bytes_are_spared_their_unpacking() {
        let folder = tempfile::tempdir().unwrap();
        let first_byte = |packed: &[u8], fresh: u8| {
            through(folder.path(), true, packed, || {
                Ok(Bytes::new(vec![fresh; 1 << 20]))
            })
            .unwrap()[0]
        };
        assert_eq!(
            [
                first_byte(b"a", 1),
                first_byte(b"a", 2),
                first_byte(b"b", 3)
            ],
            [1, 1, 3]
        );
    }
}
