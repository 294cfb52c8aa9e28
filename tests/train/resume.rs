//! `--resume`: on any layout, after any damage, and never into another run.

use std::fs;

use crate::common::poprun;
use crate::harness::{SMALL, Sandbox, count, fixture, hash};

fn line(instances: usize, options: &str) -> String {
    format!("--num-instances {instances} --num-replicas 4 {SMALL} {options}")
}

#[test]
fn stops_in_the_warm_up_in_an_epoch_and_in_the_decay_change_nothing() {
    let sandbox = Sandbox::new();
    let job = "--epochs 3 --warmup-steps 20 --schedule cosine --keep-best";
    let whole = sandbox.result(&line(1, &format!("{job} --output whole")));
    let (mut done, mut last) = (0, None);
    // The last round finds the run finished.
    for (instances, steps) in [(2, 7), (3, 45), (1, 90), (4, 200), (2, 270), (1, 270)] {
        let options = format!("{job} --output parts --resume --max-steps {steps}");
        let result = sandbox.result(&line(instances, &options));
        assert_eq!(
            [count(&result, "resumed_from_step"), count(&result, "steps")],
            [done, steps]
        );
        (done, last) = (steps, Some(result));
    }
    for key in ["weights_sha256", "loss", "accuracy"] {
        assert_eq!(last.as_ref().unwrap()[key], whole[key], "{key}");
    }
    for field in ["step", "epoch", "loss", "learning_rate"] {
        assert_eq!(
            sandbox.metric("parts", field),
            sandbox.metric("whole", field),
            "{field}"
        );
    }
    let best = |run| fs::read(sandbox.path(run).join("best.safetensors")).unwrap();
    assert!(best("parts") == best("whole"));
    assert_eq!(sandbox.checkpoints("parts"), [200, 270]);
}

#[test]
fn a_finished_run_is_extended_with_other_kernels() {
    let sandbox = Sandbox::new();
    let job = "--num-replicas 2 train --json --precision f16 --stochastic-rounding";
    sandbox.result(&format!("{job} --epochs 1 --output run"));
    let mut command = poprun(&format!("{job} --epochs 2 --output run --resume"));
    let extended = sandbox
        .spawn(command.env("POPRUN_ISA", "portable"))
        .finish()
        .succeeds()
        .result();
    assert_eq!(count(&extended, "resumed_from_step"), 23);
    assert_eq!(
        hash(&extended),
        hash(&sandbox.result(&format!("{job} --epochs 2")))
    );
    sandbox
        .run(&format!("{job} --epochs 1 --output run --resume"))
        .fails_once_with("already at step 46");
}

#[test]
fn the_best_epoch_is_kept_when_later_ones_are_worse() {
    let sandbox = Sandbox::new();
    let job = "train --json --batch-size 200 --learning-rate 0.03";
    sandbox.result(&format!("{job} --epochs 8 --keep-best --output run"));
    let scores: Vec<f64> = sandbox
        .metric("run", "accuracy")
        .iter()
        .filter_map(|score| score.as_f64())
        .collect();
    let top = scores.iter().copied().fold(0.0, f64::max);
    let epoch = scores.iter().position(|&score| score == top).unwrap() + 1;
    assert!(
        epoch < 8,
        "this test needs a run that gets worse: {scores:?}"
    );
    sandbox.result(&format!("{job} --epochs {epoch} --output short"));
    let read = |name| fs::read(sandbox.path(name)).unwrap();
    assert!(read("run/best.safetensors") == read("short/model.safetensors"));
}

#[test]
fn a_damaged_newest_checkpoint_is_skipped_with_one_warning() {
    let sandbox = Sandbox::new();
    let line = line(
        2,
        "--max-steps 30 --checkpoint-every 10 --output run --resume",
    );
    let expected = hash(&sandbox.result(&line));
    let damages: [fn(&mut Vec<u8>); 3] = [
        Vec::clear,
        |bytes| bytes.truncate(50_000),
        |bytes| bytes[50_000] ^= 1,
    ];
    for damage in damages {
        let path = sandbox.checkpoint_path("run", 30);
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let outcome = sandbox.run(&line);
        assert_eq!(
            outcome
                .stderr
                .matches("warning: skipped the damaged checkpoint")
                .count(),
            1
        );
        let result = outcome.result();
        assert_eq!(
            (count(&result, "resumed_from_step"), hash(&result)),
            (20, expected.clone())
        );
        assert_eq!(sandbox.checkpoints("run"), [20, 30]);
        sandbox.assert_each_step_once("run", 30);
    }
}

#[test]
fn another_run_is_refused_with_the_difference_named() {
    let sandbox = Sandbox::new();
    sandbox.result("--num-replicas 2 train --json --max-steps 2 --output run");
    let before = fs::read(sandbox.path("run/metrics.jsonl")).unwrap();
    for (launch, job, difference) in [
        ("--num-replicas 3", "", "replica count was 2, and is now 3"),
        ("", "--model cnn", "model was mlp, and is now cnn"),
        ("", "--batch-size 8", "batch size was 32, and is now 8"),
        ("", "--seed 5", "seed was 0, and is now 5"),
        ("", "--holdout 0.5", "data was "),
        ("", "--optimizer sgd", "optimizer was adam, and is now sgd"),
    ] {
        let line = format!("--num-instances 2 {launch} train --output run --resume {job}");
        sandbox.run(&line).fails_once_with(difference);
    }
    assert_eq!(fs::read(sandbox.path("run/metrics.jsonl")).unwrap(), before);

    let slower = sandbox.run(
        "--num-replicas 2 train --json --max-steps 3 --output run --resume --learning-rate 0.0005",
    );
    assert!(
        slower
            .stderr
            .contains("learning rate was 0.001, and is now 0.0005"),
        "{}",
        slower.stderr
    );
    assert_eq!(
        sandbox.metric("run", "learning_rate"),
        [0.001, 0.001, 0.0005]
    );
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let sandbox = Sandbox::new();
    let line = line(
        2,
        "--max-steps 2 --checkpoint-every 1 --output run --resume",
    );
    sandbox.result(&line);
    let path = sandbox.checkpoint_path("run", 2);
    let mut bytes = fs::read(&path).unwrap();
    let field = b"\"format_version\":\"";
    let at = bytes
        .windows(field.len())
        .position(|window| window == field)
        .unwrap();
    bytes[at + field.len()] = b'7';
    fs::write(&path, bytes).unwrap();
    sandbox.run(&line).fails_once_with("format version 7");
    assert_eq!(sandbox.checkpoints("run"), [1, 2]);
}

/// The fixture is never made again: every later release must resume it.
#[test]
fn a_checkpoint_of_format_version_1_resumes() {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("run/checkpoints")).unwrap();
    fs::copy(
        fixture("version-1.safetensors"),
        sandbox.checkpoint_path("run", 5),
    )
    .unwrap();
    fs::copy(fixture("version-1.csv"), sandbox.path("data.csv")).unwrap();
    fs::copy(fixture("version-1.onnx"), sandbox.path("model.onnx")).unwrap();
    let job = "--num-replicas 2 train --json --model model.onnx --data data.csv --batch-size 2 --learning-rate 0.05 --epochs 4";
    let resumed = sandbox.result(&format!("--num-instances 2 {job} --output run --resume"));
    assert_eq!(count(&resumed, "resumed_from_step"), 5);
    // Kernels may be retuned between releases, so the bits may differ, but not the values.
    let [resumed, whole] =
        [resumed, sandbox.result(job)].map(|result| result["loss"].as_f64().unwrap());
    assert!((resumed - whole).abs() < 1e-5, "{resumed} against {whole}");
}
