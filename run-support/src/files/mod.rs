//! Writing and reading single files.

pub mod tensors;
pub mod whole;

use std::path::Path;

/// The folder that a file is in, which is `.` for a bare name.
pub fn folder_of(file: &Path) -> &Path {
    file.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}
