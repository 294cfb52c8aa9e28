//! `--log-dir`: each instance's streams, byte for byte.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::protocol::Stream;

/// Beyond this many, files are opened for each write, to leave descriptors for the instances.
const MAX_OPEN_FILES: usize = 128;

pub(super) struct Logs {
    folder: PathBuf,
    files: HashMap<(u32, Stream), File>,
}

impl Logs {
    pub fn create(folder: &Path) -> io::Result<Self> {
        let is_writable = || Ok(nix::unistd::access(folder, nix::unistd::AccessFlags::W_OK)?);
        std::fs::create_dir_all(folder)
            .and_then(|()| is_writable())
            .map_err(|error| {
                io::Error::other(format!(
                    "cannot write to --log-dir {}: {error}",
                    folder.display()
                ))
            })?;
        Ok(Self {
            folder: folder.into(),
            files: HashMap::new(),
        })
    }

    /// Earlier contents are kept, so neither a restart nor a requeued job loses any.
    pub fn append(&mut self, instance: u32, stream: Stream, bytes: &[u8]) -> Result<(), String> {
        let path = self
            .folder
            .join(format!("instance-{instance}.{}.log", stream.name()));
        let open = || File::options().create(true).append(true).open(&path);
        let has_room = self.files.len() < MAX_OPEN_FILES;
        let written = match self.files.entry((instance, stream)) {
            Entry::Occupied(mut file) => file.get_mut().write_all(bytes),
            Entry::Vacant(place) if has_room => {
                open().and_then(|file| place.insert(file).write_all(bytes))
            }
            Entry::Vacant(_) => open().and_then(|mut file| file.write_all(bytes)),
        };
        written.map_err(|error| format!("cannot write to {}: {error}", path.display()))
    }
}
