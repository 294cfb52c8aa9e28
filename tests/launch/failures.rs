//! One instance fails, and the report names it.

use std::time::Instant;

use nix::sys::signal::{Signal, kill};

use crate::common::Run;
use crate::{TIMEOUT, UP_AND_WAIT, outlast_the_timeout, shell};

#[test]
fn the_report_comes_last_and_names_the_first_to_fail() {
    let script = format!(
        "trap 'echo knock-on >&2; exit 9' TERM; trap 'seq 30 >&2; echo cause >&2; exit 7' USR1; {UP_AND_WAIT}"
    );
    let job = shell("-n 3", &script).start();
    job.wait_for_output("up", 3);
    let pid = job.instance(1, 0);
    kill(pid, Signal::SIGUSR1).unwrap();
    let job = job.finish().exits_with(7).fails_once_with("failed first");
    let (before, report) = job.stderr.split_once("poprun-rs: ").unwrap();
    assert_eq!(
        before.matches("knock-on").count(),
        2,
        "the others get SIGTERM"
    );
    assert!(report.starts_with("instance 1 (host localhost"), "{report}");
    assert!(
        report.contains(&format!("pid {pid}) failed first: it exited with status 7")),
        "{report}"
    );
    assert!(
        report.ends_with("  | 30\n  | cause\n") && !report.contains("| 1\n"),
        "{report}"
    );
}

#[test]
fn a_signal_is_named_and_only_sigkill_hints_at_memory() {
    for (signal, status, name) in [
        ("KILL", 137, "SIGKILL"),
        ("SEGV", 139, "SIGSEGV"),
        ("40", 168, "signal 40"),
    ] {
        let job = shell(
            "-n 2",
            &format!("ulimit -c 0; [ $RANK = 1 ] && kill -{signal} $$; sleep 600"),
        )
        .run();
        let job = job.exits_with(status).says("instance 1 ").says(name);
        assert_eq!(job.stderr.contains("OOM killer"), signal == "KILL");
    }
}

#[test]
fn the_report_shows_what_a_hidden_instance_said() {
    let script = "[ $RANK = 0 ] || { echo why >&2; exit 3; }";
    shell("-n 2 --only-output-from-instance 0", script)
        .run()
        .exits_with(3)
        .fails_once_with("why");
}

#[test]
fn an_instance_that_ignores_sigterm_is_killed_after_the_grace_period() {
    let job = shell(
        "-n 2 --grace-period 0.7",
        &format!("trap '' TERM; {UP_AND_WAIT}"),
    )
    .start();
    job.wait_for_output("up", 2);
    let started = Instant::now();
    kill(job.instance(0, 0), Signal::SIGHUP).unwrap();
    job.finish().exits_with(129).says("instance 0 ");
    assert!(started.elapsed().as_secs_f64() >= 0.7);
}

#[test]
fn a_peer_that_sees_a_death_at_once_is_not_blamed_for_it() {
    let folder = tempfile::tempdir().unwrap();
    nix::unistd::mkfifo(&folder.path().join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let script =
        "if [ $RANK = 1 ]; then exec 3>pipe; kill -KILL $$; else read word <pipe; exit 1; fi";
    for _ in 0..20 {
        shell("-n 2", script)
            .current_dir(&folder)
            .run()
            .exits_with(137)
            .says("instance 1 ");
    }
}

#[test]
fn a_peer_that_lost_its_connection_is_not_blamed_though_it_exits_sooner() {
    let folder = tempfile::tempdir().unwrap();
    nix::unistd::mkfifo(&folder.path().join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let script =
        "if [ $RANK = 0 ]; then echo $$ >pipe; echo Connection closed by peer >&2; exit 1; fi
        read peer <pipe; while [ -e /proc/$peer ]; do :; done; echo ValueError >&2; exit 4";
    shell("-n 2", script)
        .current_dir(&folder)
        .run()
        .exits_with(4)
        .says("instance 1 ");
}

#[test]
fn a_stopped_instance_is_named_after_the_timeout() {
    let started = Instant::now();
    let script = "[ $RANK = 1 ] && kill -STOP $$; sleep 600";
    shell(&format!("-n 2 --timeout {TIMEOUT}"), script)
        .run()
        .exits_with(1)
        .says("instance 1 ")
        .says(&format!("stopped for {TIMEOUT} s"));
    // The first tick may come at once. A busy machine can only make this longer.
    assert!(started.elapsed().as_secs() >= u64::from(TIMEOUT - 1));
}

#[test]
fn being_quiet_or_finishing_early_is_no_failure() {
    let script = format!("[ $RANK = 0 ] && exit; trap 'echo late; exit 0' USR1; {UP_AND_WAIT}");
    let job = shell(&format!("-n 2 --timeout {TIMEOUT}"), &script).start();
    job.wait_for_output("up", 1);
    outlast_the_timeout();
    job.signal(Signal::SIGUSR1);
    assert_eq!(job.finish().succeeds().stdout, "[1] up\n[1] late\n");
}

#[test]
fn an_agent_that_is_stopped_is_named_as_a_silent_host() {
    let script = "kill -STOP $PPID; sleep 600";
    shell(&format!("--timeout {TIMEOUT}"), script)
        .run()
        .exits_with(1)
        .says("host localhost")
        .says(&format!("silent for {TIMEOUT} s"));
}
