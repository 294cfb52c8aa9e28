//! Tensors that lie in files beside the model, and never anywhere else.

use super::proto::Entry;
use crate::error::{Result, ensure, invalid};
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

/// Several tensors may point to the same bytes. This limit keeps a small file from filling the
/// memory that way.
const MOST_READS_OF_A_FILE: u64 = 4;

/// Reads a model's external data. The default value has no folder, and refuses every read.
#[derive(Default)]
pub(super) struct ExternalData {
    /// The folder that the model was named in. If the model is a symbolic link, as in the cache of
    /// a model hub, the folder of its target comes second.
    folders: Vec<PathBuf>,
    bytes_read: HashMap<PathBuf, u64>,
}

impl ExternalData {
    pub(super) fn beside(model: &Path) -> Self {
        let folder_of = |file: PathBuf| file.parent()?.canonicalize().ok();
        let files = [std::path::absolute(model), model.canonicalize()];
        Self {
            folders: files.into_iter().flatten().filter_map(folder_of).collect(),
            bytes_read: HashMap::new(),
        }
    }

    /// The `len` bytes that `entries` point to.
    pub(super) fn read(&mut self, entries: &[Entry], len: usize) -> Result<Vec<u8>> {
        let entry = |key: &str| entries.iter().find(|entry| entry.key == key);
        let number = |key: &str, default: u64| match entry(key) {
            Some(Entry { value, .. }) => value
                .parse()
                .map_err(|_| invalid!("the {key} of its external data is {value:?}")),
            None => Ok(default),
        };
        let location = entry("location").ok_or_else(|| invalid!("it names no external file"))?;
        let (location, wanted) = (&location.value, len as u64);
        let path = self.locate(location)?;
        let (offset, length) = (number("offset", 0)?, number("length", wanted)?);
        ensure!(
            length == wanted,
            "its shape needs {len} bytes, but its external data has {length}"
        );

        let unreadable = |error| invalid!("cannot read its external data `{location}`: {error}");
        let metadata = path.metadata().map_err(unreadable)?;
        ensure!(
            metadata.is_file(),
            "its external data `{location}` is not a plain file"
        );
        let size = metadata.len();
        ensure!(
            offset.saturating_add(wanted) <= size,
            "it needs {len} bytes at {offset} of `{location}`, which has only {size}"
        );
        let total = self.bytes_read.entry(path.clone()).or_default();
        *total += wanted;
        ensure!(
            *total <= size.saturating_mul(MOST_READS_OF_A_FILE),
            "the model claims more than {MOST_READS_OF_A_FILE} times what `{location}` holds"
        );
        let mut bytes = super::room_for(len)?;
        bytes.resize(len, 0);
        File::open(path)
            .and_then(|file| file.read_exact_at(&mut bytes, offset))
            .map_err(unreadable)?;
        Ok(bytes)
    }

    fn locate(&self, location: &str) -> Result<PathBuf> {
        let folder = self.folders.first().ok_or_else(|| {
            invalid!("its external data `{location}` needs a model that is loaded from a path")
        })?;
        let descends = Path::new(location)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let outside = || invalid!("its external data `{location}` lies outside the model's folder");
        if !descends {
            return Err(outside());
        }
        let path = folder.join(location).canonicalize().map_err(|error| {
            invalid!("its external data `{location}` must lie beside the model: {error}")
        })?;
        if self.folders.iter().any(|folder| path.starts_with(folder)) {
            Ok(path)
        } else {
            Err(outside())
        }
    }
}
