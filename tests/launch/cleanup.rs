//! No process outlives its job. `finish` is what checks that.

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::common::{Run, Running, command};
use crate::{parent_of, shell};

/// Leaves a grandchild and a daemon that ignore SIGTERM and hold the output pipe open.
pub const LITTER: &str = r#"
    (sh -c "trap '' TERM HUP; echo up; exec sleep 600" &)
    setsid sh -c "trap '' TERM HUP; sleep 600 & echo up; wait" &
    trap 'exit 0' USR1; echo up; wait"#;

fn littering_job() -> Running {
    let job = shell("-n 2 --grace-period 0.3", LITTER).start();
    job.wait_for_output("up", 6);
    job
}

#[test]
fn after_success() {
    let job = littering_job();
    job.signal(Signal::SIGUSR1);
    job.finish().succeeds();
}

#[test]
fn after_a_failure() {
    let job = littering_job();
    kill(job.instance(1, 0), Signal::SIGKILL).unwrap();
    job.finish().exits_with(137);
}

#[test]
fn after_sigkill_of_the_launchers_process_group() {
    let job = littering_job();
    killpg(job.pid(), Signal::SIGKILL).unwrap();
    job.finish().exits_with(-9);
}

#[test]
fn after_sigkill_of_the_launcher_while_it_is_suspended() {
    let job = littering_job();
    job.signal(Signal::SIGTSTP);
    crate::common::wait_for("it to stop", || {
        (crate::state_of(job.pid()) == Some('T')).then_some(())
    });
    job.signal(Signal::SIGKILL);
    job.finish().exits_with(-9);
}

#[test]
fn after_sigkill_of_the_agent() {
    let job = littering_job();
    kill(parent_of(job.instance(0, 0)), Signal::SIGKILL).unwrap();
    job.finish().exits_with(1).says("instance 0 to instance 1");
}

#[test]
fn after_sigkill_of_all_that_share_the_launchers_name_or_the_programs_words() {
    let job = littering_job();
    let instances = [0, 1].map(|index| job.instance(index, 0));
    let matches = |pid: &Pid| {
        let read = |file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let words = read("comm") + &read("cmdline");
        words.contains("poprun-rs") || words.contains("trap 'exit 0' USR1")
    };
    let everyone = [job.pid(), parent_of(instances[0])]
        .into_iter()
        .chain(instances);
    let doomed: Vec<Pid> = everyone.filter(matches).collect();
    // Stopping them first lets none react to the death of another.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        for &pid in &doomed {
            let _ = kill(pid, signal);
        }
    }
    job.finish().exits_with(-9);
}

#[test]
fn a_child_that_the_launcher_inherited_is_not_the_jobs() {
    let mut bash = command("bash", "-c");
    bash.args([
        r#"exec "$0" sh -c 'kill -KILL $PPID; sleep 600' 2> >(cat; echo survived)"#,
        crate::common::BINARY,
    ]);
    bash.start().wait_for_output("survived", 1);
}
