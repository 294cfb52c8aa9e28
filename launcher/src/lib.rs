//! Places, starts and supervises the instances of a job.
//!
//! This crate serves the `poprun-rs` binary alone. The command line is the stable interface.
//!
//! ```text
//! launcher ── agent (this host) ── instance, instance, …
//!          └─ ssh ── guard ── agent (another host) ── instance, …
//! ```
//!
//! The launcher decides, and holds the rendezvous. Agents are the same binary, forked or run again:
//! its `main` must begin with [`serve_if_agent`]. A launcher takes over its process's signals and
//! children, so it must be started on the main thread, before any other.

#![deny(missing_docs)]

mod agent;
mod config;
mod hosts;
mod layout;
mod link;
mod nodes;
mod options;
mod output;
mod program;
mod protocol;
mod scheduled;
mod secret;
mod silence;
mod supervisor;
mod sys;

use std::io::{self, Write};
use std::process::ExitCode;

pub use config::BadOptions;
pub use options::Options;
pub use program::Program;

use agent::Place;
use config::Config;

const LOCAL_AGENT_FLAG: &str = "--internal-local-agent";
const REMOTE_AGENT_FLAG: &str = "--internal-agent";
const GUARD_FLAG: &str = "--internal-guard";

/// Serves a launcher, if one started this process to do so.
pub fn serve_if_agent() -> Option<ExitCode> {
    let mut arguments = std::env::args_os()
        .skip(1)
        .map(|argument| argument.into_string().ok());
    let (flag, name) = (arguments.next()??, arguments.next()??);
    let served = match flag.as_str() {
        LOCAL_AGENT_FLAG => agent::run(&name, Place::Local),
        REMOTE_AGENT_FLAG => agent::run(&name, Place::Remote),
        GUARD_FLAG => agent::guard::watch(&name),
        _ => return None,
    };
    Some(status_of(served.map(|()| 0)).into())
}

/// The layout that `--dry-run` would print, as instance 0 sees it.
pub fn topology(mut options: Options) -> Result<popdist::Topology, BadOptions> {
    options.dry_run = true;
    Ok(Config::resolve(options, Program::External(Vec::new()))?.topology())
}

/// Runs the job to its end, and returns the status to exit with.
pub fn launch(options: Options, program: Program) -> Result<ExitCode, BadOptions> {
    let config = Config::resolve(options, program)?;
    print_without_effect(&config.without_effect);
    if config.options.dry_run {
        let table = config.table(&config.layout);
        let written = match config.program.keeps_stdout_for_json() {
            true => io::stderr().write_all(table.as_bytes()),
            false => io::stdout().write_all(table.as_bytes()),
        };
        let outcome = match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(io::Error::other(
                format!("cannot print the layout: {error}"),
            )),
            _ => Ok(0),
        };
        return Ok(status_of(outcome).into());
    }
    let outcome = match config.node_rank {
        None | Some(0) => supervisor::run(config),
        Some(rank) => block_on(nodes::follow(config, rank)),
    };
    Ok(status_of(outcome).into())
}

fn print_without_effect(names: &[String]) {
    for name in names {
        let _ = writeln!(io::stderr(), "poprun-rs: {name} has no effect here");
    }
}

fn block_on<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A name lookup that is still running must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn status_of(outcome: io::Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error}");
        1
    })
}
