//! `evaluate` and `predict` through the real binary, against plain loops.

#[path = "../common/mod.rs"]
mod common;
mod meanings;
mod metrics;
mod predictions;
mod runs;
mod several_labels;

use std::fs;
use std::path::PathBuf;

use common::{Finished, Run, poprun};
use ndarray::Array2;
use poprun_runtime::onnx::Model;
use poprun_runtime::{Attributes, DType};
use serde_json::{Value, json};

const LAYOUTS: [&str; 4] = [
    "--num-instances 1",
    "--num-instances 2 --num-replicas 8",
    "--num-instances 3 --num-replicas 4 --transport tcp",
    "--num-instances 1 --num-replicas 3 --threads 2",
];
const FEATURES: usize = 3;
const CLASSES: usize = 40;

// Small multiples of 1/8, so that every logit is exact whatever the order of its sum.
fn feature(sample: usize, index: usize) -> f32 {
    ((sample * sample + 7 * sample * index + index) % 23) as f32 / 8.0 - 1.0
}

fn weight(index: usize, class: usize) -> f32 {
    ((class * (index + 2) + class * class * index) % 41) as f32 / 8.0 - 2.5
}

fn logits(sample: usize) -> Vec<f32> {
    let logit = |class| {
        (0..FEATURES)
            .map(|index| feature(sample, index) * weight(index, class))
            .sum()
    };
    (0..CLASSES).map(logit).collect()
}

/// The classes from the likeliest down.
fn ranking(sample: usize) -> Vec<usize> {
    let (logits, mut classes) = (logits(sample), Vec::from_iter(0..CLASSES));
    classes.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
    classes
}

fn label(sample: usize) -> usize {
    ranking(sample)[[0, 0, 3, 0, 9, 4, 5][sample % 7]]
}

fn log_probability(sample: usize, class: usize) -> f64 {
    let logits = logits(sample);
    f64::from(logits[class])
        - logits
            .iter()
            .map(|&logit| f64::from(logit).exp())
            .sum::<f64>()
            .ln()
}

/// A `.npy` file of bytes.
fn npy(shape: &str, values: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({shape}), }}");
    [
        b"\x93NUMPY\x01\x00\x76\x00",
        format!("{header:117}\n").as_bytes(),
        values,
    ]
    .concat()
}

/// A folder that jobs run in.
struct Workspace(tempfile::TempDir);

impl Workspace {
    /// With `data.csv`, and `model.onnx`, whose outputs are `probabilities` and `logits`.
    fn new(samples: usize) -> Self {
        let mut model = Model::new();
        model.add_input("x", DType::F32, &[None, Some(FEATURES)]);
        model.add_weight(
            "w",
            Array2::from_shape_fn((FEATURES, CLASSES), |(i, c)| weight(i, c)),
        );
        model.add_node("MatMul", &["x", "w"], &["logits"], Attributes::new());
        model.add_node(
            "Softmax",
            &["logits"],
            &["probabilities"],
            Attributes::new(),
        );
        model.add_output("probabilities");
        model.add_output("logits");
        let row = |sample| {
            let [a, b, c] = [0, 1, 2].map(|index| feature(sample, index));
            format!("{a},{b},{c},{}\n", label(sample))
        };
        let workspace = Self(tempfile::tempdir().unwrap());
        workspace.write("model.onnx", model.to_bytes().unwrap());
        workspace.write(
            "data.csv",
            format!("a,b,c,label\n{}", String::from_iter((0..samples).map(row))),
        );
        workspace
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn lines(&self, name: &str) -> Vec<String> {
        String::from_utf8(self.read(name))
            .unwrap()
            .lines()
            .map(String::from)
            .collect()
    }

    fn run(&self, line: &str) -> Finished {
        poprun(line).current_dir(self.0.path()).run()
    }

    fn result(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).succeeds().result()
    }
}

/// A result without what the layout may change.
fn scores(mut result: Value) -> Value {
    result["plan"].take();
    assert!(result["samples_per_second"].take().as_f64().unwrap() > 0.0);
    result
}

#[track_caller]
fn assert_close(value: &Value, expected: f64) {
    assert!(
        (value.as_f64().unwrap() - expected).abs() < 1e-9,
        "{value} for {expected}"
    );
}
