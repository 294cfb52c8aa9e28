//! The command line: launch options, then a program or a built-in job.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use poprun_launcher::{Options, StatusOptions};
use poprun_worker::Job;

const USAGE: &str = "\
poprun-rs [OPTIONS] [--] PROGRAM [ARGS]...
       poprun-rs [OPTIONS] JOB [JOB OPTIONS]
       poprun-rs status [--stacks] [--json] [PID]";

const EXAMPLES: &str = "\
Examples:
  Train on the embedded digits, 4 replicas in 2 processes:
    poprun-rs --num-instances 2 --num-replicas 4 train
  Run any program once for each instance:
    poprun-rs --num-instances 4 python train.py --epochs 3
  Use two hosts, and carry on if one of them is lost:
    poprun-rs --host a,b --num-instances 4 --max-restarts 3 --min-instances 2 train --output run
  Stand in for torchrun:
    poprun-rs --standalone --nproc-per-node 2 train.py
  Stand in for mpirun:
    poprun-rs -np 4 ./hello
  See where a running job hangs:
    poprun-rs status --stacks";

pub enum Request {
    Completions(Shell),
    Status(StatusOptions),
    /// With the program and its arguments.
    Program(Options, Vec<OsString>),
    /// With the words that the job was parsed from.
    Job(Options, Job, Vec<OsString>),
}

#[derive(Args)]
struct Common {
    /// The program to run once for each instance, and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    words: Vec<OsString>,

    /// Print the completion script for a shell
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<Shell>,

    #[command(flatten)]
    options: Options,
}

/// The first reading, which only finds where the launch options end.
#[derive(Parser)]
#[command(args_override_self = true, allow_negative_numbers = true)]
struct WithoutJobs {
    #[command(flatten)]
    common: Common,
}

#[derive(Parser)]
#[command(name = "poprun-rs", version, about, long_about = None, override_usage = USAGE, after_help = EXAMPLES)]
#[command(
    subcommand_help_heading = "Jobs",
    disable_help_subcommand = true,
    arg_required_else_help = true
)]
#[command(args_override_self = true, allow_negative_numbers = true)]
struct WithJobs {
    #[command(flatten)]
    common: Common,

    #[command(subcommand)]
    job: Option<Job>,
}

/// Only as the first word does `status` mean this. After a launch option it is a program.
#[derive(Parser)]
#[command(name = "poprun-rs")]
enum WithStatus {
    Status(StatusOptions),
}

/// Exits with help, or with status 2 and an error, where that is the answer.
pub fn parse(arguments: Vec<OsString>) -> Request {
    if arguments.get(1).is_some_and(|word| word == "status") {
        let WithStatus::Status(options) = WithStatus::parse_from(arguments);
        return Request::Status(options);
    }
    let first_reading = WithoutJobs::try_parse_from(&arguments)
        .ok()
        .filter(|_| arguments.len() > 1);
    let Common {
        words,
        completions,
        options,
    } = first_reading.map_or_else(|| parse_with_jobs(&arguments).common, |line| line.common);
    if let Some(shell) = completions {
        return Request::Completions(shell);
    }
    let follows_dashes = arguments[arguments.len() - words.len() - 1] == "--";
    let names_a_job = words
        .first()
        .and_then(|word| word.to_str())
        .is_some_and(Job::has_subcommand);
    if follows_dashes || !names_a_job || options.names_a_program() {
        return Request::Program(options, words);
    }
    let job = parse_with_jobs(&arguments)
        .job
        .expect("the first word names a job");
    Request::Job(options, job, words)
}

fn parse_with_jobs(arguments: &[OsString]) -> WithJobs {
    WithJobs::try_parse_from(arguments).unwrap_or_else(|mut error| {
        // clap may suggest an alias, which the help does not show.
        if let Some(ContextValue::String(suggested)) = error.get(ContextKind::SuggestedArg)
            && let Some(name) = option_with_alias(suggested.trim_start_matches('-'))
        {
            error.insert(ContextKind::SuggestedArg, ContextValue::String(name));
        }
        error.exit()
    })
}

fn option_with_alias(alias: &str) -> Option<String> {
    let command = WithJobs::command();
    let has_it = |option: &&Arg| {
        option
            .get_aliases()
            .is_some_and(|aliases| aliases.contains(&alias))
    };
    Some(format!(
        "--{}",
        command.get_arguments().find(has_it)?.get_long()?
    ))
}

pub fn print_completions(shell: Shell) -> ExitCode {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut WithJobs::command(), "poprun-rs", &mut script);
    // A closed pipe is no reason to panic.
    std::io::stdout()
        .write_all(&script)
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
