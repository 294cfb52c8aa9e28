//! Each mistake gives one clear error, however many instances meet it, and is not retried.

use std::fs;

use crate::common::poprun;
use crate::harness::{SMALL, Sandbox, file_names, hash};

const LAYOUT: &str = "--num-instances 3 --max-restarts 2";

/// Writes an IDX data set of 2×2 images, with the same training labels each time.
fn write_data(sandbox: &Sandbox, test_labels: [u8; 4]) {
    fs::create_dir_all(sandbox.path("data")).unwrap();
    for (split, labels) in [("train", [0, 1, 0, 1]), ("t10k", test_labels)] {
        let images = [
            &[0, 0, 8, 3, 0, 0, 0, 4, 0, 0, 0, 2, 0, 0, 0, 2],
            &[7; 16][..],
        ]
        .concat();
        fs::write(
            sandbox.path(&format!("data/{split}-images-idx3-ubyte")),
            images,
        )
        .unwrap();
        let labels = [&[0, 0, 8, 1, 0, 0, 0, 4], &labels[..]].concat();
        fs::write(
            sandbox.path(&format!("data/{split}-labels-idx1-ubyte")),
            labels,
        )
        .unwrap();
    }
}

#[track_caller]
fn assert_job_fails_once(sandbox: &Sandbox, options: &str, text: &str) {
    sandbox
        .run(&format!("{LAYOUT} train {options}"))
        .fails_once_with(text);
}

#[test]
fn bad_options_are_refused_with_status_2() {
    let sandbox = Sandbox::new();
    for (line, text) in [
        ("--num-instances 0 train", "--num-instances"),
        ("--num-instances 3 --num-replicas 2 train", "--num-replicas"),
        ("train --batch-size 0", "at least 1"),
        ("train --learning-rate nan", "--learning-rate"),
        ("train --learning-rate 0", "above 0"),
        ("train --momentum 0.9", "--optimizer sgd"),
        ("train --stochastic-rounding", "--precision f16"),
        ("train --resume", "--output"),
        ("train --resume --overwrite --output run", "--overwrite"),
    ] {
        let outcome = sandbox.run(line);
        assert_eq!(outcome.status, 2, "{line}");
        assert_eq!(
            outcome.stderr.matches("error").count(),
            1,
            "{}",
            outcome.stderr
        );
        assert!(outcome.stderr.contains(text), "{}", outcome.stderr);
    }
}

#[test]
fn bad_data() {
    let sandbox = Sandbox::new();
    assert_job_fails_once(&sandbox, "--data nowhere --output run", "nowhere");
    assert!(
        !sandbox.path("run").exists(),
        "the corrected command must find no folder in its way"
    );
    write_data(&sandbox, [0, 1, 0, 77]);
    assert_job_fails_once(&sandbox, "--data data", "label 77");
    write_data(&sandbox, [0, 1, 0, 1]);
    let images = sandbox.path("data/train-images-idx3-ubyte");
    fs::write(&images, &fs::read(&images).unwrap()[..20]).unwrap();
    assert_job_fails_once(&sandbox, "--data data", "train-images-idx3-ubyte");
}

#[test]
fn a_model_that_does_not_exist_or_does_not_fit() {
    let sandbox = Sandbox::new();
    assert_job_fails_once(&sandbox, "--model cnm", "mlp, cnn");
    write_data(&sandbox, [0, 1, 0, 1]);
    assert_job_fails_once(&sandbox, "--data data --model cnn", "at least 4×4");
}

#[test]
fn a_kernel_set_that_the_cpu_lacks() {
    let sandbox = Sandbox::new();
    let foreign = if cfg!(target_arch = "aarch64") {
        "avx2"
    } else {
        "neon"
    };
    let mut command = poprun(&format!("{LAYOUT} train"));
    sandbox
        .spawn(command.env("POPRUN_ISA", foreign))
        .finish()
        .fails_once_with("POPRUN_ISA");
}

#[test]
fn an_unwritable_output_folder() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("file"), "").unwrap();
    assert_job_fails_once(
        &sandbox,
        "--output file/run",
        "cannot write to the run folder file/run",
    );
}

#[test]
fn a_loss_that_turns_nan_is_never_saved() {
    let sandbox = Sandbox::new();
    let options = "--optimizer sgd --learning-rate 1e30 --checkpoint-every 1 --output run";
    assert_job_fails_once(&sandbox, options, "lower --learning-rate");
    assert!(sandbox.saved_step("run") <= 1);
    assert!(!sandbox.path("run/model.safetensors").exists());
}

#[test]
fn an_existing_run_is_replaced_only_on_request() {
    let sandbox = Sandbox::new();
    let first = sandbox.result(&format!("{SMALL} --max-steps 9 --output run"));
    fs::write(sandbox.path("run/notes.txt"), "mine").unwrap();
    let weights = || fs::read(sandbox.path("run/model.safetensors")).unwrap();
    let (files, old_weights) = (file_names(&sandbox.path("run")), weights());

    assert_job_fails_once(&sandbox, "--output run", "already holds a run");
    assert_eq!(file_names(&sandbox.path("run")), files);
    assert!(weights() == old_weights);

    let second = sandbox.result(&format!(
        "{SMALL} --max-steps 3 --seed 1 --output run --overwrite"
    ));
    assert_ne!(hash(&second), hash(&first));
    assert_eq!(sandbox.checkpoints("run"), [3]);
    sandbox.assert_each_step_once("run", 3);
    let now = file_names(&sandbox.path("run"));
    assert!(
        files.iter().all(|file| now.contains(file)),
        "other files stay"
    );
}
