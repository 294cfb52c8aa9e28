//! Reads an ONNX file, builds its graph, runs it forwards and backwards, and writes it again.

#![no_main]

use poprun_runtime::onnx::{Model, Port};
use poprun_runtime::*;

/// The inputs' shapes are the caller's choice, not the file's, so they stay small.
const MOST_INPUT_ELEMENTS: usize = 1 << 10;
/// Larger graphs are built, but would take too long to run.
const MOST_COMPUTED_ELEMENTS: usize = 1 << 14;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = exercise(bytes);
});

fn len(shape: &[usize]) -> usize {
    shape
        .iter()
        .fold(1, |len, &size| size.max(1).saturating_mul(len))
}

fn exercise(bytes: &[u8]) -> Result<()> {
    let mut model = Model::from_bytes(bytes)?;
    let shape = |port: &Port| Vec::from_iter(port.shape().iter().map(|size| size.unwrap_or(2)));
    let mut shapes: Vec<_> = model.inputs().iter().map(shape).collect();
    if shapes.iter().any(|shape| len(shape) > MOST_INPUT_ELEMENTS) {
        return Ok(());
    }
    let graph = model.graph(&shapes)?;
    let computed = graph
        .nodes()
        .iter()
        .flat_map(Node::outputs)
        .chain(graph.outputs());
    if computed
        .map(|&id| len(graph.info(id).unwrap().shape()))
        .sum::<usize>()
        > MOST_COMPUTED_ELEMENTS
    {
        return Ok(());
    }
    let _ = run(graph);
    let _ = model.replace_head(&shapes, 3, 0);
    let _ = model.to_bytes();
    shapes
        .iter_mut()
        .filter_map(|shape| shape.first_mut())
        .for_each(|batch| *batch = 3);
    model.graph(&shapes).map(drop)
}

fn run(graph: Graph) -> Result<()> {
    let (output, options) = (graph.outputs()[0], SessionOptions::default());
    let anchor = |flow: DataFlow, &id| flow.anchor(id, AnchorKind::All);
    let flow = graph.outputs().iter().fold(DataFlow::new(1), anchor);
    let mut session = InferenceSession::new(&graph, flow, options.clone(), Local::new(1))?;
    fill(&mut session, &graph)?;
    session.run()?;

    let mut builder = Builder::from(graph);
    let loss = builder.identity_loss(output, Reduction::Sum)?;
    let (graph, flow) = (builder.finish(), DataFlow::new(1));
    let mut session =
        TrainingSession::new(&graph, loss, Sgd::new(0.1), flow, options, Local::new(1))?;
    fill(&mut session, &graph)?;
    session.run()
}

fn fill<Mode>(session: &mut Session<Mode>, graph: &Graph) -> Result<()> {
    for input in graph.inputs() {
        if input.dtype().is_float() {
            session.input_mut(input.id())?.fill(0.5f32);
        } else {
            session.input_mut(input.id())?.fill(1i64);
        }
    }
    Ok(())
}
