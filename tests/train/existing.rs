//! The run that a folder holds is not lost to `--resume`, or to an `--overwrite` that fails early.

use std::fs;

use nix::sys::signal::{Signal, kill};

use crate::common::wait_for;
use crate::harness::{SMALL, Sandbox, count, hash};

fn line(options: &str) -> String {
    format!("--num-instances 2 {SMALL} --output run {options}")
}

#[track_caller]
fn assert_resuming_is_refused(sandbox: &Sandbox, reason: &str) {
    let before = sandbox.contents("run");
    let job = line("--resume --max-steps 1 --seed 7");
    sandbox
        .run(&format!("--max-restarts 1 {job}"))
        .fails_once_with(reason)
        .says("--overwrite");
    assert!(sandbox.contents("run") == before);
}

#[test]
fn a_run_with_no_good_checkpoint_is_not_trained_again_from_nothing() {
    let sandbox = Sandbox::new();
    sandbox.result(&line("--max-steps 2 --checkpoint-every 1 --keep-best"));
    for step in [1, 2] {
        fs::write(sandbox.checkpoint_path("run", step), "damaged").unwrap();
    }
    assert_resuming_is_refused(&sandbox, "every checkpoint is damaged");
    fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    assert_resuming_is_refused(&sandbox, "would replace its model.safetensors");

    // What is left is a run that had not finished.
    for name in ["model.safetensors", "model.onnx", "result.json"] {
        fs::remove_file(sandbox.path("run").join(name)).unwrap();
    }
    assert_resuming_is_refused(&sandbox, "would replace its best.safetensors");
    sandbox.result(&line("--overwrite --max-steps 1"));
}

#[test]
fn a_folder_with_only_a_model_is_not_resumed() {
    for name in ["model.safetensors", "model.onnx", "best.safetensors"] {
        let sandbox = Sandbox::new();
        fs::create_dir(sandbox.path("run")).unwrap();
        fs::write(sandbox.path("run").join(name), "mine").unwrap();
        assert_resuming_is_refused(&sandbox, &format!("would replace its {name}"));
    }
}

#[test]
fn a_run_that_was_killed_before_its_first_checkpoint_starts_again() {
    let sandbox = Sandbox::new();
    sandbox.result(&line("--max-steps 1 --seed 7"));
    let endless = "--epochs 100000 --checkpoint-every 100000000 --keep-best";
    // With checkpoints so far apart, the old run goes before the first of them.
    for how in ["--overwrite", "--resume"] {
        let job = sandbox.start(&line(&format!("{endless} {how}")));
        job.wait_for_output("test accuracy", 2);
        job.signal(Signal::SIGKILL);
        job.finish();
        assert!(sandbox.path("run/best.safetensors").exists());
        assert_eq!(sandbox.saved_step("run"), 0);
    }
    let result = sandbox.result(&line("--resume --max-steps 3"));
    assert_eq!(count(&result, "resumed_from_step"), 0);
    sandbox.assert_each_step_once("run", 3);
}

#[test]
fn a_run_is_not_overwritten_by_one_that_fails_early() {
    let sandbox = Sandbox::new();
    sandbox.result(&line("--max-steps 2 --keep-best"));
    let before = sandbox.contents("run");
    for (options, error) in [
        ("--optimizer sgd --learning-rate 1e30", "NaN"),
        ("--trace no/trace.json", "cannot write the trace"),
    ] {
        let job = line(&format!("--overwrite --checkpoint-every 50 {options}"));
        sandbox.run(&job).fails_once_with(error);
        assert!(sandbox.contents("run") == before, "{options}");
    }
}

#[test]
fn a_restart_does_not_resume_the_run_that_it_is_to_overwrite() {
    let sandbox = Sandbox::new();
    sandbox.result(&line("--max-steps 2 --seed 7"));
    // The first start cannot get past step 8, where it waits for a reader of its trace.
    nix::unistd::mkfifo(&sandbox.path("trace"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let lock = || fs::read(sandbox.path("run/.writer/lock")).unwrap();
    let old_signature = lock();
    let options = "--overwrite --max-steps 20 --checkpoint-every 10";
    let job = sandbox.start(&format!("--max-restarts 1 {} --trace trace", line(options)));
    wait_for("the job's signature", || {
        (lock() != old_signature).then_some(())
    });
    kill(job.instance(0, 0), Signal::SIGKILL).unwrap();
    job.wait_for_output("restart 1 of 1", 1);
    // The survivor may wait there by now. Whoever comes later writes a plain file.
    fs::rename(sandbox.path("trace"), sandbox.path("pipe")).unwrap();
    let pipe = fs::File::options()
        .read(true)
        .write(true)
        .open(sandbox.path("pipe"));
    let mut pipe = pipe.unwrap();
    std::thread::spawn(move || std::io::copy(&mut pipe, &mut std::io::sink()));
    let result = job.finish().succeeds().result();
    assert_eq!(hash(&result), hash(&sandbox.result(&line(options))));
}
