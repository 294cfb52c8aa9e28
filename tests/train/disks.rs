//! Full disks, limits on a file's size, and checkpoints on another file system.

use std::fs;
use std::os::unix::fs::symlink;

use crate::common::{BINARY, Finished, command};
use crate::harness::{SMALL, Sandbox, count, file_names, hash};

/// Runs `line` with files limited to `blocks` of 512 bytes, so that a write fails part of the way.
fn run_limited(sandbox: &Sandbox, blocks: u32, line: &str) -> Finished {
    let script = format!("ulimit -f {blocks}; exec \"$0\" {line}");
    sandbox
        .spawn(command("sh", "").args(["-c", &script, BINARY]))
        .finish()
}

/// Runs `script` with a file system of its own at `disk`. `$0` is the binary.
fn run_with_disk(sandbox: &Sandbox, kibibytes: u32, script: &str) -> Finished {
    let script = format!("mkdir disk; mount -t tmpfs -o size={kibibytes}k none disk; {script}");
    sandbox
        .spawn(command("unshare", "").args(["--mount", "sh", "-c", &script, BINARY]))
        .finish()
}

fn line(options: &str) -> String {
    format!("--num-instances 2 --num-replicas 4 {SMALL} --checkpoint-every 10 {options}")
}

#[test]
fn a_failed_write_is_one_error_and_leaves_the_earlier_checkpoints_whole() {
    let sandbox = Sandbox::new();
    let line = |steps| {
        let job = line(&format!("--max-steps {steps} --output run --resume"));
        format!("--max-restarts 1 {job}")
    };
    sandbox.result(&line(20));
    run_limited(&sandbox, 200, &line(60))
        .fails_once_with("cannot write run/checkpoints/step-000000030.safetensors")
        .says("ulimit -f");
    assert_eq!(sandbox.checkpoints("run"), [10, 20]);
    assert_eq!(file_names(&sandbox.path("run/checkpoints")).len(), 2);
    assert_eq!(
        file_names(&sandbox.path("run/.writer")),
        ["has-saved", "lock", "restart-lock"]
    );
    assert_eq!(count(&sandbox.result(&line(60)), "resumed_from_step"), 20);
    sandbox.assert_each_step_once("run", 60);
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_one_error_and_leaves_the_earlier_checkpoints_whole() {
    let sandbox = Sandbox::new();
    // The disk holds two checkpoints, and not the third.
    let line = line("--max-steps 60 --output disk/run --resume");
    let script = format!("\"$0\" {line}; status=$?; cp -r disk/run run; exit $status");
    run_with_disk(&sandbox, 1700, &script).fails_once_with("No space left on device");
    assert_eq!(sandbox.checkpoints("run"), [10, 20]);
    let resumed = sandbox.result(&line.replace("disk/", ""));
    assert_eq!(count(&resumed, "resumed_from_step"), 20);
}

#[test]
fn every_job_names_the_file_that_passes_the_size_limit_and_keeps_the_old_one() {
    let sandbox = Sandbox::new();
    sandbox.result(&line("--max-steps 2 --output run"));
    for (job, file) in [
        ("report run", "run/report.html"),
        ("predict --model run --output out.npy", "out.npy"),
        ("predict --model run --output out.npz", "out.npz"),
        ("predict --model run --output out.csv", "out.csv"),
    ] {
        fs::write(sandbox.path(file), "old").unwrap();
        let listing = || ["", "run"].map(|folder| file_names(&sandbox.path(folder)));
        let before = listing();
        run_limited(&sandbox, 1, &format!("--max-restarts 1 {job}"))
            .exits_with(1)
            .fails_once_with(&format!("cannot write {file}"))
            .says("ulimit -f");
        assert_eq!(fs::read(sandbox.path(file)).unwrap(), b"old");
        assert_eq!(listing(), before);
    }
    for job in ["plan --json", "evaluate --model run --json"] {
        run_limited(&sandbox, 0, &format!("{job} > result"))
            .exits_with(1)
            .fails_once_with("cannot write to stdout");
    }
}

#[test]
fn a_trace_that_does_not_fit_is_a_warning() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("trace.json"), "old").unwrap();
    let outcome = run_limited(&sandbox, 1, &line("--max-steps 12 --trace trace.json"))
        .succeeds()
        .says("warning: cannot write the trace trace.json");
    assert_eq!(count(&outcome.result(), "steps"), 12);
    assert_eq!(fs::read(sandbox.path("trace.json")).unwrap(), b"old");
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_keeps_the_old_report_and_the_old_trace() {
    let sandbox = Sandbox::new();
    sandbox.result(&line("--max-steps 2 --output run"));
    let train = line("--max-steps 12 --trace disk/trace.json");
    let script = format!(
        "cp run/*.json* disk; echo old | tee disk/report.html > disk/trace.json
        cat /dev/zero > disk/filler
        ! \"$0\" report disk && \"$0\" {train} > result && cat disk/report.html disk/trace.json"
    );
    let outcome = run_with_disk(&sandbox, 64, &script)
        .succeeds()
        .says("error: cannot write disk/report.html: No space left")
        .says("warning: cannot write the trace disk/trace.json: No space left");
    assert_eq!(outcome.stdout, "old\nold\n");
}

#[test]
fn a_file_is_written_through_a_link_and_to_standard_output() {
    let sandbox = Sandbox::new();
    let train = line("--max-steps 2 --output run --trace /dev/stdout");
    assert!(
        sandbox
            .run(&train)
            .succeeds()
            .stdout
            .contains("traceEvents")
    );
    for (job, link) in [
        ("report run", "run/report.html"),
        ("predict --model run --output out.csv", "out.csv"),
    ] {
        fs::write(sandbox.path("target"), "").unwrap();
        symlink(sandbox.path("target"), sandbox.path(link)).unwrap();
        sandbox.run(job).succeeds();
        assert!(sandbox.path(link).is_symlink());
        assert!(!fs::read(sandbox.path("target")).unwrap().is_empty());
    }
}

#[test]
fn the_checkpoints_may_be_on_another_file_system() {
    let sandbox = Sandbox::new();
    let other = tempfile::tempdir_in("/dev/shm").unwrap();
    let checkpoints = other.path().join("checkpoints");
    fs::create_dir(sandbox.path("run")).unwrap();
    symlink(&checkpoints, sandbox.path("run/checkpoints")).unwrap();
    let job = line("--max-steps 30 --output run --resume");
    sandbox
        .run(&job)
        .fails_once_with("run/checkpoints is a link to a folder that does not exist");

    fs::create_dir(&checkpoints).unwrap();
    let whole = sandbox.result(&job);
    assert_eq!(sandbox.checkpoints("run"), [20, 30]);
    fs::write(sandbox.checkpoint_path("run", 30), "damaged").unwrap();
    assert_eq!(hash(&sandbox.result(&job)), hash(&whole));
    sandbox.result(&line("--max-steps 5 --output run --overwrite"));
    assert_eq!(
        file_names(&checkpoints),
        [
            "step-000000005.safetensors",
            "step-000000030.safetensors.damaged"
        ]
    );
}

#[test]
fn a_run_is_not_overwritten_by_one_that_cannot_be_saved() {
    let sandbox = Sandbox::new();
    sandbox.result(&line("--max-steps 2 --output run"));
    let before = sandbox.contents("run");
    run_limited(&sandbox, 200, &line("--output run --overwrite"))
        .fails_once_with("cannot write run/checkpoints/step-000000010.safetensors");
    assert!(sandbox.contents("run") == before);
}
