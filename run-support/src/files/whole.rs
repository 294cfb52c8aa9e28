//! Writes a file that the user named, whole or not at all.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{PROC_SUPER_MAGIC, statfs};

use crate::files::folder_of;

/// Fills a new file beside `path` and renames it, so that a failure leaves the old one. A symbolic
/// link stays, and its target is replaced. A device or a pipe is written to directly.
pub fn write(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let old = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        old => Some(old?),
    };
    let is_replaceable = old.as_ref().is_none_or(|old| old.is_file());
    let Some(target) = is_replaceable.then(|| end_of_links(path)).flatten() else {
        return fill(&mut File::options().append(true).open(path)?);
    };
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder_of(&target))?;
    if let Some(old) = old {
        // A file system without permissions may refuse this.
        let _ = file.as_file().set_permissions(old.permissions());
    }
    fill(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(&target)?;
    Ok(())
}

/// The name that `path` leads to, which need not exist. It is `None` for the likes of
/// `/dev/stdout`, which stand for a file that is already open and not for its name.
fn end_of_links(path: &Path) -> Option<PathBuf> {
    let Ok(next) = fs::read_link(path) else {
        return Some(path.into());
    };
    let folder = folder_of(path);
    if statfs(folder).is_ok_and(|system| system.filesystem_type() == PROC_SUPER_MAGIC) {
        return None;
    }
    end_of_links(&folder.join(next))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    use super::*;

    fn put(path: impl AsRef<Path>, text: &str) -> io::Result<()> {
        write(path.as_ref(), |file| file.write_all(text.as_bytes()))
    }

    #[test]
    fn links_and_permissions_stay() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second, file] = ["first", "second", "file"].map(|it| folder.path().join(it));
        symlink("second", &first).unwrap();
        symlink(&file, &second).unwrap();
        put(&first, "old").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
        put(&first, "new").unwrap();
        assert!(first.is_symlink() && second.is_symlink());
        assert_eq!(fs::read_to_string(&file).unwrap(), "new");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_loop_of_links_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        symlink("loop", folder.path().join("loop")).unwrap();
        assert!(put(folder.path().join("loop"), "").is_err());
    }

    #[test]
    fn an_open_file_or_pipe_is_written_in_place() {
        let (mut reader, writer) = io::pipe().unwrap();
        put(format!("/dev/fd/{}", writer.as_raw_fd()), "piped").unwrap();
        let mut piped = [0; 5];
        reader.read_exact(&mut piped).unwrap();
        assert_eq!(&piped, b"piped");

        let mut log = tempfile::NamedTempFile::new().unwrap();
        log.write_all(b"before, ").unwrap();
        put(format!("/dev/fd/{}", log.as_raw_fd()), "after").unwrap();
        assert_eq!(fs::read_to_string(&log).unwrap(), "before, after");
    }
}
