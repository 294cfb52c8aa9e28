//! Runs an ONNX model on the inputs in a safetensors file. The comparisons with ONNX Runtime and
//! PyTorch, in `tests/onnx` and `benches/inference.py`, go through it.

use poprun_runtime::half::f16;
use poprun_runtime::ndarray::ArrayD;
use poprun_runtime::onnx::Model;
use poprun_runtime::*;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Instant;

const USAGE: &str = "usage: onnx_runner MODEL INPUTS ACTION
  outputs FILE          write the outputs, named 0, 1, …
  gradients FILE        write each weight's gradient of sum(first output × the input `probe`)
  export FILE           write the graph for these inputs as a new model
  time THREADS SECONDS f32|bf16
                        print the median seconds of a run
  profile THREADS f32|bf16
                        print the milliseconds that each op, and each kind of op, takes in a run";

type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}

fn run(arguments: &[&str]) -> Outcome {
    let [model, inputs, action @ ..] = arguments else {
        return Err(USAGE.into());
    };
    let (model, inputs) = (Model::load(model)?, read(inputs)?);
    let shape = |name| Some(inputs.get(name)?.shape().to_vec());
    let shapes = model.inputs().iter().map(|port| shape(port.name()));
    let graph = model.graph(
        &shapes
            .collect::<Option<Vec<_>>>()
            .ok_or("an input is missing")?,
    )?;
    match action {
        ["outputs", file] => write(file, &outputs(&graph, &inputs)?),
        ["gradients", file] => write(file, &gradients(graph, &inputs)?),
        ["export", file] => Ok(std::fs::write(
            file,
            Model::from_graph(&graph)?.to_bytes()?,
        )?),
        ["time", threads, seconds, precision] => time(
            &graph,
            &inputs,
            options(threads, precision)?,
            seconds.parse()?,
        ),
        ["profile", threads, precision] => profile(&graph, &inputs, options(threads, precision)?),
        _ => Err(USAGE.into()),
    }
}

fn options(threads: &str, precision: &str) -> Outcome<SessionOptions> {
    let options = SessionOptions::default().threads(threads.parse()?);
    match precision {
        "f32" | "bf16" => Ok(options.bf16_products(precision == "bf16")),
        _ => Err(USAGE.into()),
    }
}

fn feed<Mode>(session: &mut Session<Mode>, graph: &Graph, inputs: &NamedTensors) -> Result<()> {
    graph
        .inputs()
        .try_for_each(|input| match &inputs[input.name()] {
            // One copy, where `set_input` would make three.
            Tensor::F32(array) if input.dtype() == DType::F32 => {
                let values = array.as_slice().expect("read in row-major order");
                session.input_mut(input.id())?.copy_from_slice(values);
                Ok(())
            }
            other => session.set_input(input.id(), other.clone()),
        })
}

fn inference(graph: &Graph, options: SessionOptions) -> Result<InferenceSession> {
    let anchor = |flow: DataFlow, &id| flow.anchor(id, AnchorKind::All);
    let flow = graph.outputs().iter().fold(DataFlow::new(1), anchor);
    InferenceSession::new(graph, flow, options, Local::new(1))
}

fn outputs(graph: &Graph, inputs: &NamedTensors) -> Result<NamedTensors> {
    let mut session = inference(graph, SessionOptions::default().threads(2))?;
    feed(&mut session, graph, inputs)?;
    session.run()?;
    let numbered = graph.outputs().iter().enumerate();
    numbered
        .map(|(number, &id)| Ok((number.to_string(), session.anchor(id)?)))
        .collect()
}

fn gradients(graph: Graph, inputs: &NamedTensors) -> Outcome<NamedTensors> {
    let output = graph.outputs()[0];
    let mut builder = Builder::from(graph);
    let probe = builder.constant(
        "probe",
        inputs.get("probe").ok_or("`probe` is missing")?.clone(),
    )?;
    let weighted = builder.mul(output, probe)?;
    let loss = builder.identity_loss(weighted, Reduction::Sum)?;
    let graph = builder.finish();

    // Running statistics are averaged, not trained.
    let norms = graph
        .nodes()
        .iter()
        .filter(|node| node.op_type() == "BatchNormalization");
    let averaged: Vec<_> = norms
        .flat_map(|node| &node.inputs()[3..])
        .flatten()
        .collect();
    let trained: Vec<_> = graph
        .variables()
        .filter(|it| !averaged.contains(&&it.id()))
        .collect();
    let flow = trained.iter().fold(DataFlow::new(1), |flow, weight| {
        flow.anchor(Anchor::Gradient(weight.id()), AnchorKind::All)
    });
    let options = SessionOptions::default().threads(2);
    let mut session =
        TrainingSession::new(&graph, loss, Sgd::new(0.0), flow, options, Local::new(1))?;
    feed(&mut session, &graph, inputs)?;
    session.run()?;
    let read = |it: &TensorInfo| {
        Ok((
            it.name().to_owned(),
            session.anchor(Anchor::Gradient(it.id()))?,
        ))
    };
    trained.into_iter().map(read).collect()
}

/// A timed run copies the inputs in and the first output out, as ONNX Runtime's does.
fn time(graph: &Graph, inputs: &NamedTensors, options: SessionOptions, seconds: f64) -> Outcome {
    let mut session = inference(graph, options)?;
    let mut run = || -> Result<f64> {
        let start = Instant::now();
        feed(&mut session, graph, inputs)?;
        session.run()?;
        std::hint::black_box(session.anchor(graph.outputs()[0])?);
        Ok(start.elapsed().as_secs_f64())
    };
    run()?;
    let mut times = vec![run()?];
    while times.iter().sum::<f64>() < seconds {
        times.push(run()?);
    }
    times.sort_by(f64::total_cmp);
    println!("{}", times[times.len() / 2]);
    Ok(())
}

fn profile(graph: &Graph, inputs: &NamedTensors, options: SessionOptions) -> Outcome {
    const RUNS: usize = 50;
    let mut session = inference(graph, options)?;
    feed(&mut session, graph, inputs)?;
    session.run()?;
    session.start_trace();
    (0..RUNS).try_for_each(|_| session.run())?;
    let (mut kinds, mut ops) = (BTreeMap::<_, f64>::new(), Vec::<(String, f64)>::new());
    for span in session.finish_trace() {
        let milliseconds = span.duration.as_secs_f64() * 1e3 / RUNS as f64;
        *kinds.entry(span.name).or_default() += milliseconds;
        let tensor = span.tensor.unwrap_or_default();
        let shape = graph.info(graph.tensor(&tensor)?)?.shape();
        let op = format!("{} {tensor} {shape:?}", span.name);
        match ops.iter_mut().find(|(known, _)| *known == op) {
            Some((_, total)) => *total += milliseconds,
            None => ops.push((op, milliseconds)),
        }
    }
    for (op, milliseconds) in ops {
        println!("{milliseconds:8.3}   {op}");
    }
    for (kind, milliseconds) in kinds {
        println!("{milliseconds:8.3} {kind}");
    }
    Ok(())
}

fn read(path: &str) -> Outcome<NamedTensors> {
    fn array<T: Element, const N: usize>(
        view: &TensorView,
        convert: fn([u8; N]) -> T,
    ) -> Outcome<Tensor> {
        let elements = view.data().as_chunks().0.iter().copied().map(convert);
        Ok(ArrayD::from_shape_vec(view.shape(), elements.collect())?.into())
    }
    let bytes = std::fs::read(path)?;
    let tensors = SafeTensors::deserialize(&bytes)?
        .tensors()
        .into_iter()
        .map(|(name, view)| {
            let tensor = match view.dtype() {
                Dtype::F64 => array(&view, |bytes| f64::from_le_bytes(bytes) as f32),
                Dtype::F32 => array(&view, f32::from_le_bytes),
                Dtype::F16 => array(&view, f16::from_le_bytes),
                Dtype::I64 => array(&view, i64::from_le_bytes),
                Dtype::I32 => array(&view, i32::from_le_bytes),
                Dtype::U8 => array(&view, u8::from_le_bytes),
                Dtype::BOOL => array(&view, |[byte]| byte != 0),
                other => Err(format!("`{name}` holds {other}").into()),
            };
            Ok((name, tensor?))
        });
    tensors.collect()
}

fn write(path: &str, tensors: &NamedTensors) -> Outcome {
    fn bytes<T: Copy, const N: usize>(array: &ArrayD<T>, convert: fn(T) -> [u8; N]) -> Vec<u8> {
        array.iter().copied().flat_map(convert).collect()
    }
    let encode = |tensor: &Tensor| match tensor {
        Tensor::F16(array) => (Dtype::F16, bytes(array, f16::to_le_bytes)),
        Tensor::I64(array) => (Dtype::I64, bytes(array, i64::to_le_bytes)),
        Tensor::I32(array) => (Dtype::I32, bytes(array, i32::to_le_bytes)),
        Tensor::U8(array) => (Dtype::U8, bytes(array, u8::to_le_bytes)),
        Tensor::Bool(array) => (Dtype::BOOL, bytes(array, |flag| [u8::from(flag)])),
        other => (Dtype::F32, bytes(&other.to_f32(), f32::to_le_bytes)),
    };
    let encoded: Vec<_> = tensors.values().map(encode).collect();
    let mut views = Vec::new();
    for ((name, tensor), (dtype, data)) in tensors.iter().zip(&encoded) {
        views.push((
            name,
            TensorView::new(*dtype, tensor.shape().to_vec(), data)?,
        ));
    }
    Ok(std::fs::write(path, safetensors::serialize(views, None)?)?)
}
