//! What each instance runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::options::Options;
use crate::sys::spawn::{find_program, is_executable};

/// What each instance runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Program {
    /// Any program, and its arguments.
    External(Vec<OsString>),
    /// The `poprun-rs` binary of the instance's host, with these arguments.
    BuiltIn(Vec<OsString>),
}

impl Program {
    pub(crate) fn is_built_in(&self) -> bool {
        matches!(self, Program::BuiltIn(_))
    }

    /// Any other program has to say so itself.
    pub(crate) fn is_known_to_heal(&self) -> bool {
        matches!(self, Program::BuiltIn(words) if words.first().is_some_and(|job| job == "train"))
    }

    pub(crate) fn keeps_stdout_for_json(&self) -> bool {
        matches!(self, Program::BuiltIn(words) if words.iter().any(|word| word == "--json"))
    }

    pub(crate) fn command_line(&self) -> String {
        let (Program::External(words) | Program::BuiltIn(words)) = self;
        words.join(" ".as_ref()).to_string_lossy().into()
    }

    /// Whether torchrun could have run this command line: it has an option that only torchrun has,
    /// or leaves the choice of Python to the launcher.
    pub(crate) fn is_torchruns(&self, options: &Options) -> bool {
        let torchrun = &options.torchrun;
        let is_marked = torchrun.is_used() || torchrun.no_python;
        !self.is_built_in() && (is_marked || !self.interpreter(options).is_empty())
    }

    /// Puts Python before a script or a module, as torchrun does.
    pub(crate) fn with_interpreter(self, options: &Options) -> Self {
        let prefix = self.interpreter(options);
        match self {
            Program::External(words) => Program::External([prefix, words].concat()),
            built_in => built_in,
        }
    }

    fn interpreter(&self, options: &Options) -> Vec<OsString> {
        let torchrun = &options.torchrun;
        let first = match self {
            Program::External(words) if !words.is_empty() => Path::new(&words[0]),
            _ => return Vec::new(),
        };
        if torchrun.run_path {
            vec![python()]
        } else if torchrun.module {
            vec![python(), "-m".into()]
        } else if !torchrun.no_python && needs_python(first, options) {
            vec![python()]
        } else {
            Vec::new()
        }
    }
}

/// Outside a torchrun command line, a script that a shell could run keeps its own `#!` line.
fn needs_python(program: &Path, options: &Options) -> bool {
    let file = options
        .mpirun
        .wdir
        .as_deref()
        .unwrap_or(Path::new(""))
        .join(program);
    let shell_could_run_it = || match program.components().count() {
        1 => !file.exists() && on_path(program).is_some(),
        _ => is_executable(&file),
    };
    program
        .extension()
        .is_some_and(|extension| extension == "py")
        && (options.torchrun.is_used() || !shell_could_run_it())
}

fn python() -> OsString {
    let on_the_path = || {
        if on_path(Path::new("python")).is_some() {
            "python"
        } else {
            "python3"
        }
    };
    std::env::var_os("PYTHON_EXEC")
        .or_else(|| python_of_own_environment().map(Into::into))
        .unwrap_or_else(|| on_the_path().into())
}

/// The interpreter of the virtual or conda environment that this binary is installed in.
fn python_of_own_environment() -> Option<PathBuf> {
    let binary = std::env::current_exe().ok()?;
    let prefix = binary.ancestors().nth(2)?;
    let is_environment = ["pyvenv.cfg", "conda-meta"]
        .iter()
        .any(|mark| prefix.join(mark).exists());
    Some(binary.with_file_name("python")).filter(|python| is_environment && is_executable(python))
}

fn on_path(name: &Path) -> Option<PathBuf> {
    find_program(name, std::env::var_os("PATH").as_deref())
}
