//! `train --model FILE`.

use std::collections::BTreeMap;
use std::fs;

use ndarray::{Array2, arr1, arr2};
use poprun_runtime::onnx::Model;
use poprun_runtime::{Attributes, DType};
use safetensors::SafeTensors;

use crate::harness::{Sandbox, count, hash};

/// `x -> Gemm -> Relu -> Gemm -> ending`, from 2 numbers to `outputs`.
pub fn small_model(outputs: usize, ending: &str) -> Model {
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, Some(2)]);
    model.add_weight(
        "body.weight",
        arr2(&[[1f32, -1.0, 0.5, -0.5], [0.5, 0.25, -1.0, 1.0]]),
    );
    model.add_weight("body.bias", arr1(&[0.1f32; 4]));
    model.add_weight(
        "last.weight",
        Array2::from_shape_fn((4, outputs), |(i, j)| ((i + 2 * j) % 3) as f32 - 1.0),
    );
    model.add_node(
        "Gemm",
        &["x", "body.weight", "body.bias"],
        &["a"],
        Attributes::new(),
    );
    model.add_node("Relu", &["a"], &["b"], Attributes::new());
    model.add_node("MatMul", &["b", "last.weight"], &["c"], Attributes::new());
    model.add_node(ending, &["c"], &["y"], Attributes::new());
    model.add_output("y");
    model
}

pub fn save(sandbox: &Sandbox, name: &str, model: &Model) {
    fs::write(sandbox.path(name), model.to_bytes().unwrap()).unwrap();
}

/// Writes `data.csv`: points on a grid, with the label that `label` gives them.
fn write_table(sandbox: &Sandbox, label: fn(f32, f32) -> String) {
    let points = (0..100).map(|index| {
        (
            (index / 10) as f32 / 4.0 - 1.1,
            (index % 10) as f32 / 4.0 - 1.1,
        )
    });
    let rows: String = points
        .map(|(a, b)| format!("{a},{b},{}\n", label(a, b)))
        .collect();
    fs::write(sandbox.path("data.csv"), format!("a,b,label\n{rows}")).unwrap();
}

fn sign_of_a(a: f32, _: f32) -> String {
    u8::from(a > 0.0).to_string()
}

pub fn weights(sandbox: &Sandbox, run: &str) -> BTreeMap<String, (Vec<usize>, Vec<u8>)> {
    let bytes = fs::read(sandbox.path(run).join("model.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    file.iter()
        .map(|(name, view)| (name.into(), (view.shape().into(), view.data().into())))
        .collect()
}

const TUNE: &str = "train --json --data data.csv --batch-size 8 --learning-rate 0.03 --model";

#[test]
fn a_final_softmax_is_not_applied_twice() {
    let sandbox = Sandbox::new();
    write_table(&sandbox, sign_of_a);
    let [logits, softmax, log_softmax] = ["Identity", "Softmax", "LogSoftmax"].map(|ending| {
        save(&sandbox, "model.onnx", &small_model(2, ending));
        let result = sandbox.result(&format!("{TUNE} model.onnx --output {ending}"));
        assert!(result["accuracy"].is_null(), "the data has one split");
        hash(&result)
    });
    assert!(softmax == logits && log_softmax == logits);
    let saved = Model::load(sandbox.path("Softmax/model.onnx"))
        .unwrap()
        .graph(&[vec![1, 2]])
        .unwrap();
    assert_eq!(saved.nodes().last().unwrap().op_type(), "Softmax");
}

#[test]
fn one_sigmoid_output_trains_with_binary_cross_entropy() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("data.csv"), "a,b,label\n1,0,1\n0,1,0\n").unwrap();
    save(&sandbox, "model.onnx", &small_model(1, "Sigmoid"));
    let result = sandbox.result(&format!("{TUNE} model.onnx --max-steps 1 --output run"));
    // The hidden rows are (1.1, 0, 0.6, 0) and (0.6, 0.35, 0, 1.1), and the last layer (-1, 0, 1, -1).
    let expected = (0.5f64.exp().ln_1p() + (-1.7f64).exp().ln_1p()) / 2.0;
    assert!(
        (result["loss"].as_f64().unwrap() - expected).abs() < 1e-6,
        "{result}"
    );
    assert_eq!(weights(&sandbox, "run")["last.weight"].0, [4, 1]);
}

#[test]
fn other_classes_get_a_new_head_and_frozen_variables_stay() {
    let sandbox = Sandbox::new();
    write_table(&sandbox, |a, _| {
        ["left", "middle", "right"][usize::from(a > -0.5) + usize::from(a > 0.5)].into()
    });
    save(&sandbox, "model.onnx", &small_model(5, "Softmax"));
    let job = format!("{TUNE} model.onnx --holdout 0.25 --epochs 40");
    sandbox.result(&format!("{job} --max-steps 0 --output start"));
    let start = weights(&sandbox, "start");
    assert_eq!(
        Vec::from_iter(start.keys()),
        ["body.bias", "body.weight", "head.bias", "head.weight"]
    );
    assert_eq!(start["head.weight"].0, [3, 4]);
    for (options, changed) in [
        ("--freeze body.weight", 3),
        ("--freeze *.bias", 2),
        ("--train-only head", 2),
    ] {
        sandbox.result(&format!(
            "{job} --max-steps 3 --weight-decay 0.1 {options} --output run --overwrite"
        ));
        let tuned = weights(&sandbox, "run");
        assert_eq!(
            start
                .iter()
                .filter(|(name, old)| tuned[*name] != **old)
                .count(),
            changed,
            "{options}"
        );
        assert_eq!(
            tuned["body.weight"] == start["body.weight"],
            options != "--freeze *.bias"
        );
    }
    sandbox
        .run(&format!("-n 2 {job} --freeze boddy"))
        .fails_once_with("body.weight");

    let tuned = sandbox.result(&format!("-n 2 {job} --output tuned"));
    assert!(tuned["accuracy"].as_f64().unwrap() >= 0.9, "{tuned}");
    let scored = sandbox.result("evaluate --json --model tuned --data data.csv --holdout 0.25");
    assert_eq!(
        (&scored["accuracy"], &scored["loss"]),
        (&tuned["accuracy"], &tuned["test_loss"])
    );
}

#[test]
fn values_train_with_the_mean_squared_error() {
    let sandbox = Sandbox::new();
    write_table(&sandbox, |a, b| (a - b / 2.0 + 0.01).to_string());
    save(&sandbox, "model.onnx", &small_model(1, "Identity"));
    for precision in ["f32", "f16"] {
        let result = sandbox.result(&format!(
            "{TUNE} model.onnx --holdout 0.2 --epochs 40 --new-head --precision {precision}"
        ));
        assert!(
            result["accuracy"].is_null() && result["test_loss"].as_f64().unwrap() < 0.01,
            "{result}"
        );
    }
}

#[test]
fn a_run_folder_is_a_model_to_start_from_but_not_to_write_over() {
    let sandbox = Sandbox::new();
    let first = sandbox.result("train --json --epochs 1 --output run");
    let again = sandbox.result("train --json --model run --max-steps 0");
    assert_eq!(
        (hash(&again), &again["accuracy"]),
        (hash(&first), &first["accuracy"])
    );
    sandbox
        .run("train --model run --output run --overwrite")
        .fails_once_with("would replace the model");
}

#[test]
fn batch_norm_and_dropout_keep_the_same_bits_over_layouts_and_a_resume() {
    let sandbox = Sandbox::new();
    write_table(&sandbox, sign_of_a);
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, Some(2)]);
    for (name, value) in [
        ("scale", 1f32),
        ("shift", 0.0),
        ("mean", 0.0),
        ("variance", 1.0),
    ] {
        model.add_weight(name, arr1(&[value; 2]));
    }
    model.add_constant("ratio", ndarray::arr0(0.25f32));
    model.add_node(
        "BatchNormalization",
        &["x", "scale", "shift", "mean", "variance"],
        &["a"],
        Attributes::new(),
    );
    model.add_node("Dropout", &["a", "ratio"], &["y"], Attributes::new());
    model.add_output("y");
    save(&sandbox, "model.onnx", &model);

    for precision in ["f32", "f16"] {
        let line = |launch, options| {
            format!(
                "--num-replicas 4 {launch} {TUNE} model.onnx --epochs 3 --precision {precision} {options}"
            )
        };
        sandbox.result(&line("", "--max-steps 0 --output start --overwrite"));
        sandbox.result(&line("-n 3", "--max-steps 5 --output run --overwrite"));
        let resumed = sandbox.result(&line("-n 2", "--output run --resume"));
        assert_eq!(
            (count(&resumed, "resumed_from_step"), hash(&resumed)),
            (5, hash(&sandbox.result(&line("", ""))))
        );
        assert_ne!(
            weights(&sandbox, "run")["mean"],
            weights(&sandbox, "start")["mean"]
        );
        sandbox.result(&line("", "--train-only shift --output frozen --overwrite"));
        assert_eq!(
            weights(&sandbox, "frozen")["mean"],
            weights(&sandbox, "start")["mean"]
        );
    }
}
