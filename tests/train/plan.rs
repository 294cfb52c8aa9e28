//! `plan`.

use ndarray::Array2;
use poprun_runtime::onnx::Model;
use poprun_runtime::{Attributes, DType};

use crate::fine_tune::{save, small_model};
use crate::harness::{Sandbox, count};

#[test]
fn plan_gives_each_op_of_a_model_its_ipu() {
    let sandbox = Sandbox::new();
    save(&sandbox, "model.onnx", &small_model(3, "Softmax"));
    let plan = sandbox.result("--ipus-per-replica 2 plan --json --model model.onnx");
    let ops = plan["maingraph"].as_array().unwrap();
    assert_eq!(ops[0]["inputs"][1]["name"], "body.weight");
    let placed = ops.iter().map(|op| {
        (
            op["type"].as_str().unwrap(),
            count(&op["attributes"], "__ipu_number"),
        )
    });
    assert_eq!(
        Vec::from_iter(placed),
        [("Gemm", 0), ("Relu", 1), ("MatMul", 1), ("Softmax", 1)]
    );

    // The three layers of `mlp` hold 20%, 79% and 2% of its weights.
    let middle_layer = |options| {
        let plan = sandbox.result(&format!("--ipus-per-replica 2 plan --json {options}"));
        count(&plan["maingraph"][3]["attributes"], "__ipu_number")
    };
    assert_eq!(
        [
            middle_layer("--split-ratios 0.2,0.8"),
            middle_layer("--split-ratios 0.9,0.1")
        ],
        [1, 0]
    );
    let state = |options| {
        count(
            &sandbox.result(&format!("plan --json {options}"))["ipu_bytes"][0],
            "optimizer_state",
        )
    };
    assert_eq!([state(""), state("--training")], [0, 2 * 4 * 167_178]);

    let text = sandbox
        .run("-n 2 --num-replicas 3 --ipus-per-replica 2 plan --model cnn")
        .stdout;
    assert!(
        text.contains("instance 1: replicas 2 to 2") && text.contains("IPU 1:"),
        "{text}"
    );
    sandbox
        .run("--ipus-per-replica 4 plan")
        .fails_once_with("Couldn't find enough splits");
    sandbox
        .run("--ipus-per-replica 2 plan --split-ratios 0.5,0.6")
        .fails_once_with("ratios");
    sandbox
        .run("plan --max-ipu-memory 1000")
        .fails_once_with("over the cap");
}

#[test]
fn plan_takes_a_model_with_no_batch_axis_as_it_is() {
    let sandbox = Sandbox::new();
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[Some(3), Some(5)]);
    for (weight, input, output) in [("v", "x", "y"), ("w", "y", "z")] {
        model.add_weight(weight, Array2::<f32>::zeros((3, 3)));
        model.add_node("MatMul", &[weight, input], &[output], Attributes::new());
    }
    model.add_output("z");
    save(&sandbox, "model.onnx", &model);
    for purpose in ["", "--training"] {
        let plan = sandbox.result(&format!(
            "--ipus-per-replica 2 plan --json --model model.onnx {purpose}"
        ));
        assert_eq!(
            [0, 1].map(|op| count(&plan["maingraph"][op]["attributes"], "__ipu_number")),
            [0, 1]
        );
    }
}
