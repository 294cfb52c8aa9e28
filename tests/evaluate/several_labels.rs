//! A class for each pixel, and several labels for a sample, against figures worked by hand.

use ndarray::{Array4, arr1};

use super::meanings::{assert_quiet, write_chain};
use super::*;

/// A 1×1 convolution of images of `[1, 2, 2]`, and then `endings`. Class c of `classes` scores
/// `c × (pixel - c / 2)`, so the best is the pixel's own value. A single class scores `pixel - 0.5`.
fn write_segmenter(workspace: &Workspace, classes: std::ops::Range<u8>, endings: &[&str]) {
    let (mut model, slopes) = (Model::new(), Vec::from_iter(classes.map(f32::from)));
    model.add_input("x", DType::F32, &[None, Some(1), Some(2), Some(2)]);
    model.add_weight("b", arr1(&slopes).mapv(|class| -class * class / 2.0));
    model.add_weight(
        "w",
        Array4::from_shape_vec([slopes.len(), 1, 1, 1], slopes).unwrap(),
    );
    model.add_node("Conv", &["x", "w", "b"], &["0"], Attributes::new());
    for (index, &op_type) in endings.iter().enumerate() {
        let attributes = match op_type {
            "Softmax" | "LogSoftmax" => Attributes::new().with("axis", 1),
            "Transpose" => Attributes::new().with("perm", [0, 2, 3, 1]),
            _ => Attributes::new(),
        };
        model.add_node(
            op_type,
            &[&index.to_string()],
            &[&(index + 1).to_string()],
            attributes,
        );
    }
    model.add_output(&endings.len().to_string());
    workspace.write("m.onnx", model.to_bytes().unwrap());
}

const PIXELS: [u8; 8] = [0, 1, 1, 0, 1, 1, 0, 0];
const ON_MASKS: &str = "--model m.onnx --data masks --scale 1";

fn write_masks(workspace: &Workspace, masks: [u8; 8]) {
    workspace.write("masks/x.npy", npy("2, 1, 2, 2", &PIXELS));
    workspace.write("masks/y.npy", npy("2, 2, 2", &masks));
}

#[track_caller]
fn assert_near(got: &Value, want: f64) {
    assert!(
        (got.as_f64().unwrap() - want).abs() < 1e-6,
        "{got} for {want}"
    );
}

#[test]
fn masks_are_scored_pixel_by_pixel_however_the_model_ends() {
    let (workspace, masks) = (Workspace::new(0), [0, 1, 0, 255, 1, 1, 1, 0]);
    write_masks(&workspace, masks);
    let cases: [(_, &[&str]); 6] = [
        (0..3, &[]),
        (0..3, &["Softmax", "Transpose"]),
        (0..3, &["LogSoftmax", "Exp"]),
        (0..2, &["Transpose"]),
        (1..2, &[]),
        (1..2, &["Sigmoid", "Transpose"]),
    ];
    for (classes, endings) in cases {
        write_segmenter(&workspace, classes.clone(), endings);
        let loss = |(&pixel, &label): (&u8, &u8)| {
            let score = |class: u8| f64::from(class) * (f64::from(pixel) - f64::from(class) / 2.0);
            (0..classes.end)
                .map(|class| score(class).exp())
                .sum::<f64>()
                .ln()
                - score(label)
        };
        let counted = PIXELS
            .iter()
            .zip(&masks)
            .filter(|(_, label)| **label != 255);
        let loss = counted.map(loss).sum::<f64>() / 7.0;
        let result = workspace.result(&format!("-n 2 evaluate {ON_MASKS}"));
        assert_eq!(
            [&result["samples"], &result["labels"], &result["correct"]],
            [2, 7, 5]
        );
        assert_near(&result["loss"], loss);
        assert_near(&result["mean_iou"], (2.0 / 4.0 + 3.0 / 5.0) / 2.0);
        assert_near(
            &workspace.result(&format!("train --epochs 1 {ON_MASKS}"))["loss"],
            loss,
        );
    }
}

#[test]
fn masks_that_cannot_be_meant_are_refused() {
    let workspace = Workspace::new(0);
    write_segmenter(&workspace, 0..3, &[]);
    for (masks, options, message) in [
        ([0, 1, 2, 0, 0, 3, 0, 0], "", "label 3 of sample 1"),
        ([0, 255, 255, 0, 0, 0, 0, 0], "", "with 0 and 1"),
        ([255; 8], "", "marked to be ignored"),
        ([0, 1, 2, 0, 0, 1, 0, 0], "--classes a,b", "2 names"),
        (
            [0, 1, 2, 0, 0, 1, 0, 0],
            "--task tagging --new-head",
            "needs a model file",
        ),
    ] {
        write_masks(&workspace, masks);
        workspace
            .run(&format!("train {ON_MASKS} {options}"))
            .fails_once_with(message);
    }
}

#[test]
fn a_run_on_masks_keeps_its_head_and_its_names() {
    let workspace = Workspace::new(0);
    write_segmenter(&workspace, 0..3, &[]);
    // These look like one-hot rows.
    write_masks(&workspace, [0, 1, 0, 0, 0, 0, 0, 1]);
    assert_quiet(workspace.run(&format!(
        "train --epochs 1 {ON_MASKS} --classes sky,road,car --output run"
    )));
    workspace
        .run("evaluate --model run --data masks")
        .succeeds()
        .says("3 classes for each of 4 pixels");
    assert_eq!(
        workspace.result("evaluate --model run --data masks")["class_names"][2],
        "car"
    );
    workspace
        .run("predict --model run --data masks --output out.csv")
        .succeeds();
    assert_eq!(workspace.lines("out.csv")[1].split(',').count(), 1 + 12);
}

const FLAGS: &str = "--data flags.csv --label p,q";

fn write_flags(workspace: &Workspace) {
    workspace.write("flags.csv", "a,b,p,q\n2,1,1,1\n-1,3,0,0\n-2,-1,1,0\n");
}

#[test]
fn several_labels_for_a_sample_have_binary_cross_entropy() {
    let workspace = Workspace::new(0);
    write_flags(&workspace);
    let margins = [2f64, 1.0, 1.0, -3.0, -2.0, 1.0];
    let loss = margins
        .iter()
        .map(|margin| (-margin).exp().ln_1p())
        .sum::<f64>()
        / 6.0;
    for ending in ["Identity", "Sigmoid"] {
        write_chain(&workspace, "m.onnx", &[2], &[(ending, None)]);
        let result = workspace.result(&format!("-n 2 evaluate --model m.onnx {FLAGS}"));
        assert_near(&result["loss"], loss);
        assert_near(&result["accuracy"], 4.0 / 6.0);
        assert_near(&result["f1"], 2.0 / 3.0);
    }
    write_chain(&workspace, "m.onnx", &[2], &[("Softmax", None)]);
    workspace
        .run(&format!("evaluate --model m.onnx {FLAGS}"))
        .fails_once_with("ends in a softmax");
}

#[test]
fn a_run_that_regressed_its_labels_goes_on_doing_so() {
    let workspace = Workspace::new(0);
    write_flags(&workspace);
    let hash = |options: &str| {
        workspace.result(&format!("train {FLAGS} {options}"))["weights_sha256"].clone()
    };
    hash("--task regression --epochs 1 --output run");
    let resumed = hash("--epochs 2 --output run --resume");
    assert_eq!(resumed, hash("--task regression --epochs 2"));
    assert_ne!(resumed, hash("--epochs 2"));
}

#[test]
fn values_are_matched_to_the_outputs_channels() {
    let workspace = Workspace::new(0);
    write_chain(&workspace, "m.onnx", &[3, 2, 4], &[("Identity", None)]);
    let pixels = npy("1, 2, 4, 3", &Vec::from_iter(0..24));
    workspace.write("images/x.npy", &pixels);
    workspace.write("images/y.npy", &pixels);
    let line = "evaluate --model m.onnx --data images --scale 1";
    assert_eq!(workspace.result(line)["mse"], 0.0);
    workspace.write("images/y.npy", npy("1, 6, 4", &Vec::from_iter(0..24)));
    workspace.run(line).fails_once_with("transpose them");
}
