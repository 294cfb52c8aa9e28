//! Parses the command line, and hands over to the launcher or to a built-in job.

mod cli;

use std::process::ExitCode;

use poprun_launcher::{Launch, Options, Program};
use poprun_worker::Job;

use crate::cli::Request;

fn main() -> ExitCode {
    if let Some(status) = poprun_launcher::serve_if_agent() {
        return status;
    }
    let ran = match cli::parse(std::env::args_os().collect()) {
        Request::Completions(shell) => Ok(cli::print_completions(shell)),
        Request::Program(options, words) => {
            launch(options, Program::External(words)).map(Launch::run)
        }
        Request::Job(options, job, words) => run_job(options, job, Program::BuiltIn(words)),
    };
    ran.unwrap_or_else(|bad_options| {
        eprintln!("error: {bad_options}");
        ExitCode::from(2)
    })
}

fn launch(options: Options, program: Program) -> Result<Launch, String> {
    Launch::new(options, program).map_err(|error| error.to_string())
}

fn run_job(options: Options, job: Job, program: Program) -> Result<ExitCode, String> {
    job.validate()?;
    if job.is_local() {
        return Ok(poprun_worker::run_locally(
            job,
            &launch(options, program)?.topology(),
        ));
    }
    if let Some(variables) = options.as_scheduled_instance() {
        for (name, value) in variables {
            // SAFETY: no other thread has been started, so none is reading the environment.
            unsafe { std::env::set_var(name, value) };
        }
        return Ok(poprun_worker::run(job));
    }
    Ok(launch(options, program)?.run())
}
