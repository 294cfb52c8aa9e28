//! The end of a run that a signal has stopped.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use nix::sys::signal::Signal;

use super::options::{Existing, Wording};

/// A signal stopped the run, at the same step on every instance. Its text says how to resume.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Stopped {
    pub(super) signal: Signal,
    pub(super) step: u64,
    pub(super) folder: Option<PathBuf>,
    pub(super) existing: Existing,
    pub(super) wording: Wording,
}

impl Stopped {
    /// The status to exit with: 128 and the signal's number, so that a scheduler runs the job again.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(128 + self.signal as u8)
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "stopped by {} after step {}", self.signal, self.step)?;
        let Wording {
            resume,
            overwrite,
            folder: a_folder,
        } = self.wording;
        let Some(folder) = &self.folder else {
            return write!(
                out,
                "; nothing was kept: a run needs {a_folder} to resume from"
            );
        };
        let how = match self.existing {
            _ if resume.is_empty() => "again".into(),
            Existing::Overwrite => format!("with {resume} in place of {overwrite}"),
            _ => format!("with {resume}"),
        };
        write!(
            out,
            " and saved in {}; to carry on, run the same command {how}",
            folder.display()
        )
    }
}
