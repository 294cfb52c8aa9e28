//! Signals to the launcher.

use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{getpgid, getsid};

use crate::common::{Run, wait_for};
use crate::{UP_AND_WAIT, from_shell, parent_of, shell, state_of};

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
    let script =
        format!("trap '[ $RANK = 1 ] && exit 143; sleep 0.5; echo saved' TERM; {UP_AND_WAIT}");
    let job = shell("-n 2 --grace-period 0 --save-grace-period 3", &script).start();
    job.wait_for_output("up", 2);
    let started = Instant::now();
    job.signal(Signal::SIGTERM);
    let job = job
        .finish()
        .says("instance 0 ")
        .says("did not stop in time");
    assert!(job.stdout.contains("[0] saved") && started.elapsed() >= Duration::from_secs(3));
}

#[test]
fn a_program_keeps_its_grace_period_when_its_wrapper_script_dies() {
    // A child that starts as the signal arrives can miss it, so none may outlast the grace period.
    let wait = "echo up; while :; do sleep 0.1; done";
    let script = format!(r#"sh -c 'trap "sleep 0.6; echo saved; exit" TERM; {wait}'; true"#);
    let job = shell("--grace-period 100", &script).start();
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
    let launcher = crate::hosts::over("localhost,far", "-n 2 --timeout 2");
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
    std::thread::sleep(Duration::from_secs(3));
    killpg(job.pid(), Signal::SIGCONT).unwrap();
    wait_for("the job to resume", || are_all(false));
    std::thread::sleep(Duration::from_millis(500));
    job.signal(Signal::SIGUSR1);
    assert_eq!(job.finish().succeeds().stderr, "");
}
