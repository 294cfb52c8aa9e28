//! An error's variant tells a program whether to mend its input, change its model or try again.

use poprun_runtime::onnx::Model;
use poprun_runtime::*;

fn model_with(op_type: &str, attributes: Attributes) -> Result<Graph> {
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, Some(2)]);
    model.add_node(op_type, &["x"], &["y"], attributes);
    model.add_output("y");
    model.graph(&[vec![1, 2]])
}

#[test]
fn bad_input_is_invalid() {
    let outcomes = [
        model_with("Softmax", Attributes::new().with("axis", 5)).map(drop),
        Model::from_bytes(b"not a model").map(drop),
        Builder::new().op("Rellu", &[], Attributes::new()).map(drop),
    ];
    for outcome in outcomes {
        assert!(matches!(outcome, Err(Error::Invalid(_))), "{outcome:?}");
    }
}

#[test]
fn what_the_runtime_lacks_is_unsupported() {
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, Some(2)]);
    model.add_node("Tanh", &["x"], &["y"], Attributes::new());
    model.add_output("y");
    let mut bytes = model.to_bytes().unwrap();
    let at = bytes.windows(4).position(|name| name == b"Tanh").unwrap();
    bytes[at..at + 4].copy_from_slice(b"Sinh");

    const COMPLEX64: i64 = 14;
    let outcomes = [
        (Model::from_bytes(&bytes).map(drop), "Sinh"),
        (
            model_with("Cast", Attributes::new().with("to", COMPLEX64)).map(drop),
            "Cast",
        ),
    ];
    for (outcome, op) in outcomes {
        assert!(
            matches!(&outcome, Err(Error::Unsupported(text)) if text.contains(op)),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_refused_allocation_is_out_of_memory() {
    // The input of one run takes 2^57 bytes, which no address space has room for.
    let mut builder = Builder::new();
    builder.input("x", DType::F32, &[1 << 31]).unwrap();
    let (flow, options) = (DataFlow::new(1 << 24), SessionOptions::default());
    let outcome = InferenceSession::new(&builder.finish(), flow, options, Local::new(1)).map(drop);
    assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{outcome:?}");
}
