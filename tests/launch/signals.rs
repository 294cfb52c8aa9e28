//! Signals to the launcher.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{getpgid, getsid};

use crate::common::{Run, wait_for};
use crate::{TIMEOUT, UP_AND_WAIT, from_shell, outlast_the_timeout, parent_of, shell, state_of};

#[test]
fn signals_that_end_a_job_reach_every_instance_once() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        let job = shell(
            "-n 3",
            &format!("trap 'echo got; exit 0' {}; {UP_AND_WAIT}", signal as i32),
        )
        .start();
        job.wait_for_output("up", 3);
        // As a terminal does.
        killpg(job.pid(), signal).unwrap();
        assert_eq!(
            job.finish().succeeds().stdout.matches("got").count(),
            3,
            "{signal}"
        );
    }
}

#[test]
fn instances_lead_groups_in_one_session_that_is_not_the_terminals() {
    let job = shell("-n 2", "echo up; exec sleep 600").start();
    job.wait_for_output("up", 2);
    let instances = [0, 1].map(|index| job.instance(index, 0));
    let session = |pid| getsid(Some(pid)).unwrap();
    assert_eq!(instances.map(|pid| getpgid(Some(pid)).unwrap()), instances);
    assert_eq!(session(instances[0]), session(instances[1]));
    assert_ne!(session(instances[0]), session(job.pid()));
    job.signal(Signal::SIGTERM);
    job.finish().exits_with(143);
}

#[test]
fn a_job_that_dies_of_the_signal_gets_no_report_and_no_restart() {
    let job = shell("-n 2 --max-restarts 3", "echo up; exec sleep 600").start();
    job.wait_for_output("up", 2);
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().exits_with(143).stderr, "");
}

#[test]
fn user_signals_reach_every_instance_and_the_job_goes_on() {
    let job = shell(
        "-n 2",
        &format!("trap 'echo one' USR1; trap 'echo two; exit 0' USR2; {UP_AND_WAIT}"),
    )
    .start();
    job.wait_for_output("up", 2);
    job.signal(Signal::SIGUSR1);
    job.wait_for_output("one", 2);
    job.signal(Signal::SIGUSR2);
    job.wait_for_output("two", 2);
}

#[test]
fn a_second_ctrl_c_kills_at_once() {
    let job = shell(
        "-n 2 --grace-period 3000",
        &format!("trap 'echo no' INT; trap '' TERM; {UP_AND_WAIT}"),
    )
    .start();
    job.wait_for_output("up", 2);
    job.signal(Signal::SIGINT);
    job.wait_for_output("no", 2);
    job.signal(Signal::SIGINT);
    job.finish().exits_with(137);
}

#[test]
fn saving_has_a_grace_period_of_its_own() {
    let traps =
        "trap '[ $RANK = 1 ] && exit 143; echo saving' TERM; trap 'echo saved; exit 0' USR1";
    // Its child is to outlive SIGTERM, so that the shell goes on waiting for its traps.
    let script =
        format!("{traps}; (trap '' TERM; echo up; exec sleep 600) & until wait; do :; done");
    let job = shell("-n 2 --grace-period 0 --save-grace-period 3000", &script).start();
    job.wait_for_output("up", 2);
    let quick = job.instance(1, 0);
    job.signal(Signal::SIGTERM);
    job.wait_for_output("saving", 1);
    wait_for("instance 1 to be reaped", || {
        state_of(quick).is_none().then_some(())
    });
    job.signal(Signal::SIGUSR1);
    job.wait_for_output("[0] saved", 1);
}

#[test]
fn an_instance_that_does_not_save_in_time_is_killed() {
    let script = format!("trap '' TERM; {UP_AND_WAIT}");
    let job = shell("--grace-period 3000 --save-grace-period 0.5", &script).start();
    job.wait_for_output("up", 1);
    let started = Instant::now();
    job.signal(Signal::SIGTERM);
    job.finish()
        .says("instance 0 ")
        .says("did not stop in time");
    assert!(started.elapsed() >= Duration::from_millis(500));
}

#[test]
fn a_program_keeps_its_grace_period_when_its_wrapper_script_dies() {
    // Saving takes longer than the 250 ms that any other leftover process would get.
    let program = format!(r#"trap "sleep 0.6; echo saved; exit" TERM; {UP_AND_WAIT}"#);
    let job = shell("--grace-period 100", &format!("sh -c '{program}'; true")).start();
    job.wait_for_output("up", 1);
    job.signal(Signal::SIGTERM);
    assert!(job.finish().stdout.contains("saved"));
}

#[test]
fn an_agent_outlasts_a_scheduler_that_signals_every_process() {
    let job = shell(
        "",
        &format!("trap 'echo saved; exit 0' TERM; {UP_AND_WAIT}"),
    )
    .start();
    job.wait_for_output("up", 1);
    kill(parent_of(job.instance(0, 0)), Signal::SIGTERM).unwrap();
    job.signal(Signal::SIGTERM);
    assert!(job.finish().succeeds().stdout.contains("saved"));
}

#[test]
fn nohup_is_respected() {
    let job = from_shell(&format!(
        r#"exec nohup "$0" sh -c 'trap "exit 0" USR1; {UP_AND_WAIT}'"#
    ))
    .start();
    job.wait_for_output("up", 1);
    job.signal(Signal::SIGHUP);
    job.signal(Signal::SIGUSR1);
    job.finish().succeeds();
}

#[test]
fn ctrl_z_stops_the_whole_job_and_fg_resumes_it_without_a_timeout() {
    let launcher = crate::hosts::over("localhost,far", &format!("-n 2 --timeout {TIMEOUT}"));
    let script = "trap 'exit 0' USR1; setsid sh -c 'echo up; exec sleep 600' & wait";
    let job = crate::in_shell(launcher, script).start();
    job.wait_for_output("up", 2);
    let mut members = job.processes_with(&["WORLD_SIZE=2"]);
    members.push(job.pid());
    let are_all = |stopped| {
        members
            .iter()
            .all(|&pid| (state_of(pid) == Some('T')) == stopped)
            .then_some(())
    };

    killpg(job.pid(), Signal::SIGTSTP).unwrap();
    wait_for("the job to stop", || are_all(true));
    outlast_the_timeout();
    killpg(job.pid(), Signal::SIGCONT).unwrap();
    wait_for("the job to resume", || are_all(false));
    // A launcher or an agent that had counted the pause would end the job on its next tick.
    outlast_the_timeout();
    job.signal(Signal::SIGUSR1);
    assert_eq!(job.finish().succeeds().stderr, "");
}
