//! What `train` chooses for a model file, and that a resumed run keeps the choices it began with.

use std::fs;

use ndarray::{Array2, arr1};
use poprun_runtime::onnx::Model;
use poprun_runtime::{Attributes, DType};
use serde_json::Value;

use crate::fine_tune::{save, small_model, weights};
use crate::harness::{Sandbox, count, fixture, hash};

const JOB: &str = "train --json --model model.onnx --data data.csv --batch-size 4";

fn with_table() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::copy(fixture("version-1.csv"), sandbox.path("data.csv")).unwrap();
    sandbox
}

/// Uniform within ±0.05, as fresh weights are.
fn fresh(index: usize) -> f32 {
    (index * 37 % 101) as f32 / 1000.0 - 0.05
}

/// With a heavy tail, as trained weights have. The root mean square is 0.06.
fn trained(index: usize) -> f32 {
    [0.0, 0.12, 0.0, 0.0, 0.0, 0.0, -0.12, 0.0][index % 8]
}

/// Two hidden layers of `width`, perhaps with a batch norm after them, and `outputs` logits.
fn wide_model(
    width: usize,
    value: fn(usize) -> f32,
    has_batch_norm: bool,
    outputs: usize,
) -> Model {
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, Some(2)]);
    for (name, shape) in [
        ("a", (2, width)),
        ("b", (width, width)),
        ("c", (width, outputs)),
    ] {
        model.add_weight(
            name,
            Array2::from_shape_fn(shape, |(row, column)| value(3 * row + column)),
        );
    }
    let mut inputs = vec!["second"];
    for name in ["scale", "bias", "mean", "variance"]
        .iter()
        .filter(|_| has_batch_norm)
    {
        model.add_weight(name, arr1(&vec![1f32; width]));
        inputs.push(name);
    }
    let middle = if has_batch_norm {
        "BatchNormalization"
    } else {
        "Identity"
    };
    model.add_node("MatMul", &["x", "a"], &["first"], Attributes::new());
    model.add_node("MatMul", &["first", "b"], &["second"], Attributes::new());
    model.add_node(middle, &inputs, &["third"], Attributes::new());
    model.add_node("MatMul", &["third", "c"], &["y"], Attributes::new());
    model.add_output("y");
    model
}

#[test]
fn the_defaults_spare_a_pretrained_model() {
    let sandbox = with_table();
    let pretrained = wide_model(512, trained, true, 5);
    for (model, options, rate, statistics_move) in [
        (&pretrained, "", 0.06 / 1000.0, false),
        (&pretrained, "--batch-norm train", 0.06 / 1000.0, true),
        (&pretrained, "--train-only head", 0.001, false),
        (&pretrained, "--learning-rate 0.01", 0.01, true),
        (
            &pretrained,
            "--learning-rate 0.01 --batch-norm frozen",
            0.01,
            false,
        ),
        (&pretrained, "--optimizer sgd", 0.001, true),
        (&wide_model(512, fresh, true, 5), "", 0.001, true),
        (&wide_model(64, trained, true, 5), "", 0.001, true),
    ] {
        save(&sandbox, "model.onnx", model);
        let finished = sandbox
            .run(&format!(
                "{JOB} {options} --max-steps 1 --output run --overwrite"
            ))
            .succeeds();
        let used = sandbox.metric("run", "learning_rate")[0].as_f64().unwrap();
        assert!((used / rate - 1.0).abs() < 1e-6, "{options}: {used}");
        assert_eq!(finished.stderr.contains("looks pretrained"), rate < 0.001);
        let still = [1f32.to_le_bytes(); 64].concat();
        assert_eq!(
            !weights(&sandbox, "run")["mean"].1.starts_with(&still),
            statistics_move,
            "{options}"
        );
    }
    save(&sandbox, "model.onnx", &wide_model(8, fresh, false, 2));
    sandbox
        .run(&format!("{JOB} --batch-norm frozen"))
        .fails_once_with("no batch norm");
}

#[test]
fn a_run_resumes_with_the_defaults_that_it_began_with() {
    let sandbox = with_table();
    save(&sandbox, "model.onnx", &wide_model(512, trained, true, 5));
    let job = format!("--num-replicas 2 {JOB} --epochs 2");
    sandbox.result(&format!("{job} --max-steps 1 --output run"));
    let resumed = sandbox
        .run(&format!("-n 2 {job} --output run --resume"))
        .succeeds();
    assert!(
        !resumed.stderr.contains("learning rate was"),
        "{}",
        resumed.stderr
    );
    assert_eq!(hash(&resumed.result()), hash(&sandbox.result(&job)));

    let before = weights(&sandbox, "run");
    let extended = sandbox.run(&format!(
        "--num-replicas 2 {JOB} --learning-rate 1e-5 --output run --resume"
    ));
    extended
        .succeeds()
        .says("learning rate was 0.00006, and is now 0.00001");
    assert_eq!(weights(&sandbox, "run")["mean"], before["mean"]);
}

/// The fixture is never made again: every later release must resume it.
#[test]
fn a_run_that_trained_merged_weights_and_buffers_carries_on_with_them() {
    let sandbox = with_table();
    fs::create_dir_all(sandbox.path("run/checkpoints")).unwrap();
    fs::copy(
        fixture("first-rules.safetensors"),
        sandbox.checkpoint_path("run", 5),
    )
    .unwrap();
    fs::copy(fixture("first-rules.onnx"), sandbox.path("model.onnx")).unwrap();
    let job = format!("{JOB} --epochs 4");
    sandbox.result(&format!("{job} --max-steps 7 --output run --resume"));
    let resumed = sandbox.run(&format!("{job} --output run --resume"));
    let resumed = resumed
        .succeeds()
        .says("values 32 trained, 0 fixed")
        .result();
    assert_eq!(count(&resumed, "resumed_from_step"), 7);
    let then: Value =
        serde_json::from_slice(&fs::read(fixture("first-rules.json")).unwrap()).unwrap();
    let [now, then] = [resumed, then].map(|result| result["loss"].as_f64().unwrap());
    assert!((now - then).abs() < 1e-5, "{now} against {then}");
    sandbox.result("evaluate --json --model run --data data.csv");

    // Two linear layers and two layer norms have 12 + 10 + 8 + 8 parameters.
    for (options, said) in [
        ("", "values 38 trained, 2 fixed"),
        ("--freeze mean,2", "values 30 trained, 10 fixed"),
        ("--unfreeze mean", "values 40 trained, 0 fixed"),
        ("--train-only mean", "values 2 trained, 38 fixed"),
    ] {
        sandbox
            .run(&format!("{job} {options}"))
            .succeeds()
            .says(said);
    }
    sandbox
        .run(&format!("{job} --unfreeze 0.weight"))
        .fails_once_with("it can name mean");
}

#[test]
fn a_run_that_has_collapsed_says_so() {
    let sandbox = with_table();
    let mut dead = small_model(2, "Identity");
    let bias = [("body.bias".into(), arr1(&[-100f32; 4]).into())];
    dead.set_weights(&bias.into()).unwrap();
    save(&sandbox, "model.onnx", &dead);
    for split in ["", "--holdout 0.5"] {
        let finished = sandbox.run(&format!("-n 2 {JOB} {split}")).succeeds();
        finished
            .says("collapsed to one class")
            .says("--learning-rate 1e-4");
    }
    save(&sandbox, "model.onnx", &small_model(2, "Identity"));
    let healthy = sandbox
        .run(&format!("{JOB} --learning-rate 0.05"))
        .succeeds();
    assert!(!healthy.stderr.contains("warning"), "{}", healthy.stderr);
}

#[test]
fn a_batch_norm_of_single_values_is_named() {
    let sandbox = with_table();
    save(&sandbox, "model.onnx", &wide_model(8, fresh, true, 2));
    let job = "train --model model.onnx --data data.csv --batch-size 1 --epochs 1";
    sandbox.run(job).succeeds().says("raise --batch-size");
}

#[test]
fn what_keras_has_frozen_stays_frozen() {
    let sandbox = with_table();
    fs::copy(fixture("frozen-base.keras"), sandbox.path("model.keras")).unwrap();
    let job = "train --json --model model.keras --data data.csv --max-steps 1";
    let trained = sandbox
        .run(job)
        .succeeds()
        .says("values 18 trained, 36 fixed\n")
        .result();
    // One step takes all the samples, and its loss comes before its update.
    let scored = sandbox.result("evaluate --json --model model.keras --data data.csv");
    let [trained, scored] = [trained, scored].map(|result| result["loss"].as_f64().unwrap());
    assert!(
        (trained - scored).abs() < 1e-6,
        "{trained} against {scored}"
    );
    let thawed = sandbox.run(&format!("{job} --unfreeze base"));
    thawed
        .succeeds()
        .says("values 38 trained, 8 fixed, 8 running statistics");
}
