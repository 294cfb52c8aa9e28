//! `--log-dir`: each instance's streams, byte for byte.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::Piece;

/// Beyond this many, files are opened for each write, to leave descriptors for the instances.
const MAX_OPEN_FILES: usize = 128;

pub(super) struct Logs {
    folder: PathBuf,
    files: HashMap<String, File>,
    filters: [Vec<String>; 2],
}

impl Logs {
    /// A line of `--tee` that has one of its stream's `filters` is also copied to a file of such lines.
    pub fn create(folder: &Path, filters: [Vec<String>; 2]) -> io::Result<Self> {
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
            filters,
        })
    }

    pub fn append(&mut self, piece: &Piece) -> Result<(), String> {
        let stream = piece.stream.name();
        self.write(
            format!("instance-{}.{stream}.log", piece.instance),
            &piece.bytes,
        )?;
        let filters = &self.filters[piece.stream as usize];
        let is_copied = |_: &&String| piece.is_shown && !filters.is_empty();
        let Some(tag) = piece.tee_tag.as_ref().filter(is_copied) else {
            return Ok(());
        };
        let text = String::from_utf8_lossy(&piece.bytes);
        let lines = text
            .lines()
            .filter(|line| filters.iter().any(|it| line.contains(it)));
        let copy = String::from_iter(lines.flat_map(|line| [tag, line, "\n"]));
        self.write(format!("filtered_{stream}.log"), copy.as_bytes())
    }

    /// Earlier contents are kept, so neither a restart nor a requeued job loses any.
    fn write(&mut self, name: String, bytes: &[u8]) -> Result<(), String> {
        let path = self.folder.join(&name);
        let open = || File::options().create(true).append(true).open(&path);
        let has_room = self.files.len() < MAX_OPEN_FILES;
        let written = match self.files.entry(name) {
            Entry::Occupied(mut file) => file.get_mut().write_all(bytes),
            Entry::Vacant(place) if has_room => {
                open().and_then(|file| place.insert(file).write_all(bytes))
            }
            Entry::Vacant(_) => open().and_then(|mut file| file.write_all(bytes)),
        };
        written.map_err(|error| format!("cannot write to {}: {error}", path.display()))
    }
}
