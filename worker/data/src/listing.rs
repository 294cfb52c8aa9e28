//! The names of files, and what a folder holds.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub fn extension(path: &Path) -> String {
    path.extension()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase()
}

pub fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// What a folder holds, sorted, without what editors and file managers leave behind.
pub struct Listing {
    pub files: Vec<PathBuf>,
    pub folders: Vec<PathBuf>,
}

impl Listing {
    pub fn of(folder: &Path) -> Result<Self> {
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        let context = || format!("cannot read {}", folder.display());
        for entry in fs::read_dir(folder).with_context(context)? {
            let entry = entry.with_context(context)?;
            if is_clutter(&entry.file_name().to_string_lossy()) {
                continue;
            }
            let (kind, path) = (entry.file_type().with_context(context)?, entry.path());
            let is_folder = kind.is_dir() || (kind.is_symlink() && path.is_dir());
            if is_folder { &mut folders } else { &mut files }.push(path);
        }
        for paths in [&mut files, &mut folders] {
            paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        }
        Ok(Self { files, folders })
    }
}

fn is_clutter(name: &str) -> bool {
    const FOLDERS: [&str; 5] = [
        "__MACOSX",
        "__pycache__",
        "@eaDir",
        "$RECYCLE.BIN",
        "lost+found",
    ];
    name.starts_with('.') || name.starts_with("~$") || FOLDERS.contains(&name)
}
