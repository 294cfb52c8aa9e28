//! The launcher, with real processes on this host.

#[path = "../common/mod.rs"]
mod common;

mod bench;
mod cleanup;
mod elastic;
mod environment;
mod failures;
mod hosts;
mod mpi;
mod nodes;
mod options;
mod output;
mod rendezvous;
mod restarts;
mod scheduled;
mod signals;
mod status;
mod torchrun;

use std::net::TcpListener;
use std::process::Command;

use nix::unistd::Pid;

use common::{Run, free_port, stat_fields};

/// Starts a long-lived child, and waits in a way that lets traps run.
///
/// It is the child that prints "up". If the parent did, a test could signal the group while the
/// child was still being forked, and the child would miss that signal.
const UP_AND_WAIT: &str =
    r#"sh -c "echo up; exec sleep 600" & until wait; do :; done; exec sleep 600"#;

/// The `--timeout`, in seconds, of the tests that are about it. All others keep the default.
/// A healthy process must never go this long without a turn, even on a busy machine.
const TIMEOUT: u32 = 5;

/// Returns once a job that starts now has run into [`TIMEOUT`].
///
/// A launcher counts ticks, which fall behind the clock on a busy machine. So a sleep would not
/// show that another launcher has had the time to notice a silence.
fn outlast_the_timeout() {
    shell(&format!("--timeout {TIMEOUT}"), "kill -STOP $$")
        .run()
        .exits_with(1)
        .says("(--timeout)");
}

/// Each instance runs `script` in a shell, where `$POPRUN` is the binary.
fn shell(options: &str, script: &str) -> Command {
    in_shell(common::poprun(options), script)
}

fn in_shell(mut launcher: Command, script: &str) -> Command {
    launcher.args([
        "-x",
        &format!("POPRUN={}", common::BINARY),
        "sh",
        "-c",
        script,
    ]);
    launcher
}

/// A user's own shell runs `script`, where `$0` is the binary.
fn from_shell(script: &str) -> Command {
    let mut command = common::command("sh", "-c");
    command.args([script, common::BINARY]);
    command
}

/// The kernel's letter for what a process is doing: `T` is stopped.
fn state_of(pid: Pid) -> Option<char> {
    stat_fields(pid)?[0].chars().next()
}

fn parent_of(pid: Pid) -> Pid {
    Pid::from_raw(stat_fields(pid).unwrap()[1].parse().unwrap())
}

fn occupy_port() -> (TcpListener, u16) {
    let port = free_port();
    (TcpListener::bind(("127.0.0.1", port)).unwrap(), port)
}
