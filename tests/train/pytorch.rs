//! Ten optimizer steps against PyTorch's. `fixtures/ten_steps.py` made the expected values.

use std::collections::BTreeMap;

use safetensors::SafeTensors;
use serde_json::{Value, from_value};

use crate::harness::{Sandbox, fixture};

#[test]
fn ten_steps_match_pytorch() {
    let cases: Vec<Value> =
        serde_json::from_slice(&std::fs::read(fixture("ten_steps.json")).unwrap()).unwrap();
    assert!(cases.len() >= 4);
    for case in cases {
        let (sandbox, options) = (Sandbox::new(), case["options"].as_str().unwrap());
        sandbox.result(&format!(
            "--num-instances 2 --num-replicas 4 train --json --output run {options}"
        ));
        let assert_close = |what: &str, ours: f64, theirs: f64, tolerance: f64| {
            assert!(
                (ours - theirs).abs() <= tolerance,
                "{options}: {what} is {ours}, not {theirs}"
            );
        };

        let losses = sandbox.metric("run", "loss");
        assert_eq!(losses.len(), 10);
        for (ours, theirs) in losses.iter().zip(case["losses"].as_array().unwrap()) {
            assert_close(
                "a loss",
                ours.as_f64().unwrap(),
                theirs.as_f64().unwrap(),
                5e-5,
            );
        }

        let bytes = std::fs::read(sandbox.path("run/model.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let expected: BTreeMap<String, (Vec<usize>, Vec<f64>)> =
            from_value(case["weights"].clone()).unwrap();
        assert_eq!(file.len(), expected.len());
        for (name, (shape, sample)) in expected {
            let tensor = file.tensor(&name).unwrap();
            assert_eq!(tensor.shape(), shape);
            let ours = tensor.data().as_chunks().0;
            for (index, &theirs) in sample.iter().enumerate() {
                let ours = f32::from_le_bytes(ours[index * ours.len() / sample.len()]);
                assert_close(&name, ours.into(), theirs, 5e-5);
            }
        }
    }
}
