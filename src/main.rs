//! Parses the command line, and hands over to the launcher or to a built-in job.

mod cli;

use std::error::Error;
use std::process::ExitCode;

use nix::sys::signal::{SigSet, Signal};
use poprun_launcher::{Options, Program};
use poprun_worker::Job;

use crate::cli::Request;

fn main() -> ExitCode {
    // A write past `ulimit -f` then fails, and its error names the file. Blocking the signal, unlike
    // ignoring it, does not reach the user's programs: the launcher clears their mask.
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
    if let Some(status) = poprun_launcher::serve_if_agent() {
        return status;
    }
    run().unwrap_or_else(|bad_options| {
        eprintln!("error: {bad_options}");
        ExitCode::from(2)
    })
}

/// Fails only for bad options. Whatever goes wrong later is printed where it happens.
fn run() -> Result<ExitCode, Box<dyn Error>> {
    match cli::parse(Options::respell(std::env::args_os().collect())?) {
        Request::Status(options) => Ok(poprun_launcher::show_status(&options)),
        Request::Completions(shell) => Ok(cli::print_completions(shell)),
        Request::Program(options, words) => {
            Ok(poprun_launcher::launch(options, Program::External(words))?)
        }
        Request::Job(options, job, words) => run_job(options, job, Program::BuiltIn(words)),
    }
}

fn run_job(options: Options, job: Job, program: Program) -> Result<ExitCode, Box<dyn Error>> {
    job.validate()?;
    if job.is_local() && !options.dry_run {
        let topology = poprun_launcher::topology(options)?;
        return Ok(poprun_worker::run_locally(job, &topology));
    }
    if let Some(variables) = options.as_scheduled_instance() {
        for (name, value) in variables {
            // SAFETY: no other thread has been started, so none is reading the environment.
            unsafe { std::env::set_var(name, value) };
        }
        return Ok(poprun_worker::run(job));
    }
    Ok(poprun_launcher::launch(options, program)?)
}
