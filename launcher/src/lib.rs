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
mod connections;
mod error;
mod hosts;
mod keyboard;
mod layout;
mod mpi;
mod nodes;
mod options;
mod output;
mod printable;
mod program;
mod protocol;
mod route;
mod scheduled;
mod secret;
mod silence;
mod snapshot;
mod stacks;
mod status;
mod supervisor;
mod sys;

use std::io::{self, Write};
use std::process::ExitCode;

pub use error::BadOptions;
pub use options::Options;
pub use program::Program;
pub use status::{StatusOptions, show_status};

use agent::{GUARD_FLAG, LOCAL_AGENT_FLAG, Place, REMOTE_AGENT_FLAG};
use config::Config;
use error::status_of;
use options::print_without_effect;
use sys::event_loop::block_on;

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
        mpi::pmix::FLAG => mpi::pmix::serve(),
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
pub fn launch(mut options: Options, program: Program) -> Result<ExitCode, BadOptions> {
    if let Some(status) = scheduled::become_instance(&options, &program)? {
        return Ok(status);
    }
    scheduled::take_place_as_launcher(&mut options);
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
    let _terminal = sys::terminal::Restorer::new();
    let outcome = match config.node_rank.map(|_| nodes::Entrance::claim(&config)) {
        None => supervisor::run(config, None),
        Some(Ok(None)) => block_on(nodes::follow(config)),
        Some(claimed) => claimed.and_then(|entrance| supervisor::run(config, entrance)),
    };
    Ok(status_of(outcome).into())
}
