//! Finding the parameters of a file that has no exporter's records. `tests/onnx` covers the files
//! that have them, beside PyTorch.

use poprun_runtime::ndarray::{Array2, arr0, arr1, arr2};
use poprun_runtime::onnx::{Findings, Model};
use poprun_runtime::*;

/// A model that reads `[batch, 2]`, and whose ops each take the last one's result first.
fn chain(weights: &[(&str, Tensor)], ops: &[(&str, &[&str])]) -> Result<(Model, Findings)> {
    let mut model = Model::new();
    model.add_input("0", DType::F32, &[None, Some(2)]);
    for (name, value) in weights {
        model.add_weight(name, value.clone());
    }
    for (index, (op_type, others)) in ops.iter().enumerate() {
        let [input, output] = [index, index + 1].map(|number| number.to_string());
        let inputs = [&[&input[..]], *others].concat();
        model.add_node(op_type, &inputs, &[&output], Attributes::new());
    }
    model.add_output(&ops.len().to_string());
    let stored = Model::from_bytes(&model.to_bytes()?)?;
    let mut found = stored.clone();
    let findings = found.find_parameters();
    assert_eq!(output(&found)?, output(&stored)?);
    Ok((found, findings))
}

fn output(model: &Model) -> Result<Tensor> {
    let graph = model.graph(&[vec![2, 2]])?;
    let (x, y) = (graph.tensor("0")?, graph.outputs()[0]);
    let flow = DataFlow::new(1).anchor(y, AnchorKind::All);
    let mut session =
        InferenceSession::new(&graph, flow, SessionOptions::default(), Local::new(1))?;
    session.set_input(x, arr2(&[[1f32, 2.0], [5.0, -3.0]]))?;
    session.run()?;
    session.anchor(y)
}

fn pair(first: f32, second: f32) -> Tensor {
    arr1(&[first, second]).into()
}

fn sorted<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    names
}

#[test]
fn a_scale_that_is_a_variance_too_shows_that_equal_weights_were_merged() -> Result<()> {
    let weights = [("one", pair(1.0, 1.0)), ("zero", pair(0.0, 0.0))];
    let ops: [(_, &[_]); 2] = [
        ("BatchNormalization", &["one", "zero", "zero", "one"]),
        ("LayerNormalization", &["one"]),
    ];
    let (model, findings) = chain(&weights, &ops)?;
    assert_eq!(
        sorted(model.weight_names()),
        ["one", "one.2", "one.3", "zero", "zero.2"]
    );
    assert!(findings.assumed_ties.is_empty());
    Ok(())
}

#[test]
fn a_shared_weight_stays_tied_until_it_is_untied() -> Result<()> {
    let weights = [
        ("one", pair(1.0, 1.0)),
        ("w", arr2(&[[1f32, 2.0], [3.0, 5.0]]).into()),
    ];
    let layer: [(_, &[_]); 2] = [("MatMul", &["w"]), ("LayerNormalization", &["one"])];
    let (mut model, findings) = chain(&weights, &[layer, layer].concat())?;
    assert_eq!(sorted(model.weight_names()), ["one", "w"]);
    assert_eq!(findings.assumed_ties, ["one"]);
    let tied = output(&model)?;
    model.untie("one")?;
    assert_eq!(sorted(model.weight_names()), ["one", "one.2", "w"]);
    assert_eq!(output(&model)?, tied);
    Ok(())
}

#[test]
fn what_no_layer_owns_is_named_and_a_saved_model_remembers_the_choice() -> Result<()> {
    let weights = [
        ("mean", pair(0.5, 0.25)),
        ("w", Array2::<f32>::eye(2).into()),
        ("gain", pair(2.0, 3.0)),
        ("temperature", arr0(2f32).into()),
    ];
    let ops: [(_, &[_]); 4] = [
        ("Sub", &["mean"]),
        ("MatMul", &["w"]),
        ("Mul", &["gain"]),
        ("Div", &["temperature"]),
    ];
    let (mut model, findings) = chain(&weights, &ops)?;
    assert_eq!(findings.assumed_weights, ["gain"]);
    assert_eq!(findings.assumed_constants, ["mean", "temperature"]);
    model.unfreeze("temperature")?;

    let mut again = Model::from_bytes(&model.to_bytes()?)?;
    let findings = again.find_parameters();
    assert!(findings.assumed_weights.is_empty() && findings.assumed_constants.is_empty());
    assert_eq!(
        sorted(again.weight_names()),
        ["gain", "mean", "temperature", "w"]
    );
    assert_eq!(sorted(again.fixed()), ["mean"]);
    Ok(())
}

#[test]
fn constant_statistics_become_fixed_weights() {
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, Some(2)]);
    model.add_constant("c", pair(1.0, 1.0));
    model.add_node(
        "BatchNormalization",
        &["x", "c", "c", "c", "c"],
        &["y"],
        Attributes::new(),
    );
    model.add_output("y");
    model.find_parameters();
    assert_eq!(sorted(model.fixed()), ["c_2"]);
    assert_eq!(sorted(model.weight_names()), ["c_2"]);
}
