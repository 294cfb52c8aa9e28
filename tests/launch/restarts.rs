//! `--max-restarts` and `--min-instances`, for any program.

use std::path::Path;

use nix::sys::signal::{Signal, kill};

use crate::common::Run;
use crate::{UP_AND_WAIT, in_shell, parent_of, shell};

const SHOW_LAYOUT: &str = "echo $WORLD_SIZE $POPDIST_REPLICA_INDEX_OFFSET+$POPDIST_NUM_LOCAL_REPLICAS/$POPDIST_NUM_TOTAL_REPLICAS $HOST";

/// Waits on the first `restarts` starts, or fails on `failing_rank`, and then shows the layout.
fn until_restart(restarts: u32, failing_rank: i32) -> String {
    format!(
        "[ $TORCHELASTIC_RESTART_COUNT -ge {restarts} ] && {{ {SHOW_LAYOUT}; exit; }}
        [ $RANK = {failing_rank} ] && exit 5; echo waiting >&2; exec sleep 600"
    )
}

#[test]
fn a_job_restarts_whole_and_counts_its_restarts() {
    let job = shell("-n 2 --max-restarts 3", &until_restart(2, 1))
        .run()
        .succeeds();
    assert_eq!(job.sorted_lines(), ["[0] 2 0+1/2", "[1] 2 1+1/2"]);
    assert_eq!(job.stderr.matches("instance 1 ").count(), 2);
    job.says("restart 2 of 3, with 2 instances");
}

#[test]
fn when_the_restarts_run_out_the_last_failure_is_the_status() {
    let job = shell("--max-restarts 2", "exit $((10 + POPDIST_RESTART_COUNT))").run();
    job.exits_with(12).says("giving up after 2 restarts");
}

#[test]
fn the_failed_instance_is_left_out_and_the_replicas_are_divided_again() {
    let job = shell(
        "-n 4 --num-replicas 8 --max-restarts 3 --min-instances 2",
        &until_restart(1, 0),
    )
    .run();
    assert_eq!(
        job.succeeds().sorted_lines(),
        ["[0] 3 0+3/8", "[1] 3 3+3/8", "[2] 3 6+2/8"]
    );
}

#[test]
fn below_the_minimum_the_job_fails() {
    let job = shell(
        "-n 3 --max-restarts 9 --min-instances 2",
        &until_restart(9, 0),
    )
    .run();
    job.exits_with(5)
        .says("restart 1 of 9")
        .says("below the minimum of 2");
}

#[test]
fn a_lost_host_is_left_out_or_else_reached_again() {
    let alone = ["[0] 2 0+2/4 b", "[1] 2 2+2/4 b"];
    let both = [
        "[0] 4 0+1/4 a",
        "[1] 4 1+1/4 a",
        "[2] 4 2+1/4 b",
        "[3] 4 3+1/4 b",
    ];
    for (options, expected) in [("--min-instances 2", &alone[..]), ("", &both)] {
        let launcher = crate::hosts::over("a,b", &format!("-n 4 --max-restarts 1 {options}"));
        let job = in_shell(launcher, &until_restart(1, -1)).start();
        job.wait_for_output("waiting", 4);
        kill(parent_of(job.instance(0, 0)), Signal::SIGKILL).unwrap();
        assert_eq!(
            job.finish().succeeds().says("host a ").sorted_lines(),
            expected
        );
    }
}

#[test]
fn each_start_has_its_own_secret_and_the_same_run_id() {
    let job = shell(
        "--no-tags --max-restarts 1",
        "echo id $TORCHELASTIC_RUN_ID; echo secret $POPDIST_SECRET; exit 1",
    )
    .run();
    let lines = job.sorted_lines();
    assert!(lines[0] == lines[1] && lines[2] != lines[3], "{lines:?}");
}

#[test]
fn the_scratch_folder_lasts_through_restarts_and_no_longer() {
    let script =
        r#"cd "$POPRUN_SCRATCH"; [ -e kept ] && pwd && stat -c %a . || { touch kept; exit 1; }"#;
    let job = shell("--no-tags --max-restarts 1", script).run().succeeds();
    let (folder, mode) = job.stdout.split_once('\n').unwrap();
    assert_eq!(mode, "700\n");
    assert!(!Path::new(folder).exists());
}

#[test]
fn each_hosts_scratch_folder_goes_when_the_launcher_is_killed() {
    let launcher = crate::hosts::over("localhost,far", "-n 2 --no-tags --max-restarts 1");
    let job = in_shell(
        launcher,
        &format!(r#"touch "$POPRUN_SCRATCH/file"; echo "$POPRUN_SCRATCH" >&2; {UP_AND_WAIT}"#),
    )
    .start();
    job.wait_for_output("\n", 4);
    let folders: Vec<_> = job.stderr().lines().map(std::path::PathBuf::from).collect();
    assert!(folders[0] != folders[1] && folders.iter().all(|folder| folder.join("file").exists()));
    job.signal(Signal::SIGKILL);
    job.finish();
    assert!(!folders.iter().any(|folder| folder.exists()));
}
