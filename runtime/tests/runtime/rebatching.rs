//! A model whose shapes cannot grow with the batch runs several times at its own size.

use crate::onnx_models::predict;
use crate::support::{assert_close, assert_refused, random};
use poprun_runtime::ndarray::{Array1, ArrayD, arr1};
use poprun_runtime::onnx::Model;
use poprun_runtime::*;

const TOKENS: usize = 3;

/// A dense layer, a batch norm and a softmax. If the batch is fixed, the dense layer reads its rows
/// token by token, as PyTorch's attention does.
fn model(batch: Option<usize>) -> Model {
    let (mut model, none) = (Model::new(), Attributes::new);
    model.add_input("x", DType::F32, &[batch, Some(TOKENS), Some(2)]);
    model.add_weight("w", random(&[2, 2], 1));
    for (name, value) in [
        ("scale", 2f32),
        ("bias", 0.5),
        ("mean", 0.1),
        ("variance", 1.5),
    ] {
        model.add_weight(name, Array1::from_elem(TOKENS, value));
    }
    if let Some(batch) = batch {
        let swap = || none().with("perm", [1, 0, 2]);
        model.add_constant("rows", arr1(&[-1i64, 2]));
        model.add_constant("tokens", arr1(&[TOKENS as i64, batch as i64, 2]));
        model.add_node("Transpose", &["x"], &["a"], swap());
        model.add_node("Reshape", &["a", "rows"], &["b"], none());
        model.add_node("MatMul", &["b", "w"], &["c"], none());
        model.add_node("Reshape", &["c", "tokens"], &["d"], none());
        model.add_node("Transpose", &["d"], &["dense"], swap());
    } else {
        model.add_node("MatMul", &["x", "w"], &["dense"], none());
    }
    let inputs = ["dense", "scale", "bias", "mean", "variance"];
    model.add_node("BatchNormalization", &inputs, &["logits"], none());
    model.add_node("Softmax", &["logits"], &["y"], none());
    model.add_output("y");
    model
}

#[test]
fn it_predicts_the_same_bits() -> Result<()> {
    for (saved, rows) in [(1, 5), (2, 11), (4, 1), (2, 6)] {
        let x = random(&[rows, TOKENS, 2], 2);
        assert_eq!(
            predict(&model(Some(saved)), x.clone())?,
            predict(&model(None), x)?
        );
    }
    Ok(())
}

/// The weights after a step on a batch of 5, of which 4 rows are real.
fn trained(model: &Model) -> Result<Vec<ArrayD<f32>>> {
    let graph = model.graph(&[vec![5, TOKENS, 2]])?;
    let (x, y) = (graph.tensor("x")?, graph.outputs()[0]);
    assert_eq!(
        graph
            .nodes()
            .iter()
            .rfind(|node| node.outputs() == [y])
            .map(Node::op_type),
        Some("Softmax")
    );
    let mut builder = Builder::from(graph);
    let target = builder.constant("target", random(&[5, TOKENS, 2], 3))?;
    let loss = builder.mse_loss(y, target, Reduction::Mean)?;
    let (graph, options) = (builder.finish(), SessionOptions::default());
    let mut session = TrainingSession::new(
        &graph,
        loss,
        Sgd::new(1.0),
        DataFlow::new(1),
        options,
        Local::new(1),
    )?;
    session.set_input(x, random(&[5, TOKENS, 2], 2))?;
    session.set_rows(&[4])?;
    session.run()?;
    Ok(session.weights()?.values().map(Tensor::to_f32).collect())
}

#[test]
fn its_batch_norm_trains_on_the_whole_batch() -> Result<()> {
    let expected = trained(&model(None))?;
    for saved in [1, 2] {
        for (got, want) in trained(&model(Some(saved)))?.iter().zip(&expected) {
            assert_close(got, want, 1e-5);
        }
    }
    Ok(())
}

#[test]
fn a_result_that_depends_on_a_samples_place_is_refused() {
    let mut model = model(Some(2));
    model.add_constant("offsets", random(&[2, 1, 1], 4));
    model.add_node("Add", &["y", "offsets"], &["z"], Attributes::new());
    model.add_output("z");
    assert_refused(
        model.graph(&[vec![4, TOKENS, 2]]),
        &["batches of 2", "symbolic"],
    );
}
