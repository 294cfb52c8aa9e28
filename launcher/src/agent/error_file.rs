//! `TORCHELASTIC_ERROR_FILE`, in which PyTorch's `@record` leaves an instance's exception.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Host, make_scratch};

const MAX_BYTES: u64 = 64 << 10;

/// Where the files of this host go. A job can do without them.
pub(super) fn folder(host: &Host) -> Option<PathBuf> {
    let scratch = || {
        make_scratch(&host.scratch)
            .ok()
            .map(|()| host.scratch.clone())
    };
    (host.setup.is_torchrun_line).then(|| host.setup.log_dir.clone().or_else(scratch))?
}

/// The path for a new process, with no record of an earlier one.
pub(super) fn clear(folder: &Path, instance: u32) -> PathBuf {
    let path = folder.join(format!("instance-{instance}.error.json"));
    let _ = std::fs::remove_file(&path);
    path
}

pub(super) fn traceback(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .ok()?
        .take(MAX_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    let record: serde_json::Value = serde_json::from_slice(&bytes).ok()?;
    Some(
        record["message"]["extraInfo"]["py_callstack"]
            .as_str()?
            .into(),
    )
}
