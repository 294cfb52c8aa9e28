//! What a job prints. Instance 0 speaks for the job; on the others every call does nothing.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use anyhow::{Context, Result};

/// The code of the first error that lost a part of the result.
static STDOUT_ERROR: OnceLock<i32> = OnceLock::new();

/// The job's standard output and standard error.
#[derive(Clone, Copy, Debug)]
pub struct Console {
    speaks: bool,
    json: bool,
    columns: Option<usize>,
}

impl Console {
    pub fn new(speaks: bool, json: bool) -> Self {
        Self {
            speaks,
            json,
            columns: terminal_columns().filter(|_| speaks),
        }
    }

    pub fn speaks(&self) -> bool {
        self.speaks
    }

    /// The width of the terminal that shows standard error, if one does.
    pub fn columns(&self) -> Option<usize> {
        self.columns
    }

    /// A line of progress, on standard error.
    pub fn note(&self, text: impl Display) {
        if self.speaks {
            let erase_bar = if self.columns.is_some() {
                "\r\x1b[K"
            } else {
                ""
            };
            // A closed pipe must not panic a job that may still have a checkpoint to write.
            let _ = io::stderr().write_all(format!("{erase_bar}{text}\n").as_bytes());
        }
    }

    pub fn warn(&self, text: impl Display) {
        self.note(format_args!("warning: {text}"));
    }

    /// A line of the result, for people: on standard output, unless JSON has that to itself.
    pub fn say(&self, text: impl Display) {
        if self.json {
            self.note(text);
        } else if self.speaks {
            print_result(&format!("{text}\n"));
        }
    }

    /// A line of the result, for programs. It is printed only under `--json`.
    pub fn json(&self, value: &impl serde::Serialize) {
        if self.speaks && self.json {
            let line = serde_json::to_string(value).expect("results have string keys");
            print_result(&format!("{line}\n"));
        }
    }
}

/// A reader that has gone away wants no more, so that is no error.
fn print_result(text: &str) {
    if let Err(error) = io::stdout().write_all(text.as_bytes())
        && error.kind() != io::ErrorKind::BrokenPipe
        && let Some(code) = error.raw_os_error()
    {
        STDOUT_ERROR.get_or_init(|| code);
    }
}

/// Fails if a part of the result could not be written, as on a full disk.
pub fn check_stdout() -> Result<()> {
    let error = STDOUT_ERROR.get().copied();
    error
        .map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(code)))
        .context("cannot write to stdout")
}

fn terminal_columns() -> Option<usize> {
    // Under the launcher, standard error is a pipe, and the variable tells what lies behind it.
    match std::env::var("POPRUN_TERMINAL_COLUMNS") {
        Ok(columns) => columns.parse().ok(),
        Err(_) => io::stderr().is_terminal().then_some(80),
    }
}
