//! The folders through which a writer renames every change, and the fence that they make.
//!
//! Every start of a job has a token. The instance that creates the folder `.writer/TOKEN` is that
//! start's writer, so hosts that share a file system elect one without talking. A new writer removes
//! the folders of older tokens. So a straggler's writes fail, even if it was stopped in the middle
//! of one.
//!
//! `checkpoints` may be on another file system, which a rename cannot cross. Its changes go through
//! `checkpoints/.writer-TOKEN`, which exists only while one is being made.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::store::SUBFOLDER as CHECKPOINTS;

pub const PRIVATE: &str = ".writer";
const CHECKPOINTS_PREFIX: &str = ".writer-";

/// A token's folders, which go when its writer does.
#[derive(Debug)]
pub struct Staging {
    main: PathBuf,
    for_checkpoints: PathBuf,
}

/// Whether the instance that holds `token` writes to `root`, and not to another host's folder.
pub fn exists(root: &Path, token: &str) -> bool {
    root.join(PRIVATE).join(token).is_dir()
}

impl Staging {
    /// `None` means that another instance with this token was first.
    pub fn create(root: &Path, token: &str) -> io::Result<Option<Self>> {
        fs::create_dir_all(root.join(PRIVATE))?;
        let main = root.join(PRIVATE).join(token);
        match fs::create_dir(&main) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            created => created?,
        }
        let name = format!("{CHECKPOINTS}/{CHECKPOINTS_PREFIX}{token}");
        Ok(Some(Self {
            main,
            for_checkpoints: root.join(name),
        }))
    }

    pub fn fence_off_others(&self, root: &Path) -> io::Result<()> {
        self.remove_others(&root.join(PRIVATE), "")?;
        if root.join(CHECKPOINTS).is_dir() {
            self.remove_others(&root.join(CHECKPOINTS), CHECKPOINTS_PREFIX)?;
        }
        // The last holder of the lock may have removed ours while we waited.
        fs::create_dir_all(&self.main)
    }

    fn remove_others(&self, parent: &Path, prefix: &str) -> io::Result<()> {
        for entry in fs::read_dir(parent)? {
            let entry = entry?;
            let path = entry.path();
            let has_prefix = entry.file_name().to_string_lossy().starts_with(prefix);
            if has_prefix && path.is_dir() && path != self.main {
                // The rename is the fence. Removal may fail while a straggler has a file open on NFS.
                let fenced = path.with_extension("old");
                match fs::rename(&path, &fenced) {
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                    _ => drop(fs::remove_dir_all(&fenced)),
                }
            }
        }
        Ok(())
    }

    /// Gives `change` a path from which a file can be renamed to `name`, and leaves nothing there.
    pub fn through<T>(
        &self,
        name: &str,
        state: &str,
        change: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        let is_checkpoint = Path::new(name).starts_with(CHECKPOINTS);
        let folder = match is_checkpoint {
            true => &self.for_checkpoints,
            false => &self.main,
        };
        if is_checkpoint {
            fs::create_dir_all(folder)?;
        }
        let staged = folder.join(disguise(name, state));
        // A straggler can make the checkpoints' folder again after the fence, but not the main one.
        let changed = fs::metadata(&self.main).and_then(|_| change(&staged));
        let _ = fs::remove_file(&staged);
        if is_checkpoint {
            let _ = fs::remove_dir(folder);
        }
        changed
    }

    /// Where the file `name` waits while the folder still shows another run.
    pub fn waiting_place(&self, name: &str) -> PathBuf {
        self.main.join(disguise(name, "waiting"))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.main);
    }
}

/// Keeps a search for `*.safetensors`, or TensorBoard's for `tfevents`, from finding a staged file.
fn disguise(name: &str, state: &str) -> String {
    format!("{:08x}.{state}", crc32fast::hash(name.as_bytes()))
}
