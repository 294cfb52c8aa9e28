//! Seeded data, and ways to run a small graph forwards and backwards.

use poprun_runtime::half::f16;
use poprun_runtime::ndarray::{ArrayD, IxDyn};
use poprun_runtime::*;

/// Values from -1 to 1, a function of `seed`.
pub fn random(shape: &[usize], seed: u64) -> ArrayD<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ 0x2545_f491_4f6c_dd1d;
    ArrayD::from_shape_simple_fn(IxDyn(shape), || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    })
}

/// [`random`] values, two thirds of which are zeros of either sign.
pub fn mostly_zeros(shape: &[usize], seed: u64) -> ArrayD<f32> {
    random(shape, seed).mapv(|value| {
        if value.abs() < 0.67 {
            value * 0.0
        } else {
            value
        }
    })
}

pub fn bits(array: &ArrayD<f32>) -> Vec<u32> {
    array.iter().map(|value| value.to_bits()).collect()
}

/// Each element must be within `tolerance` times the larger of 1 and its expected size.
#[track_caller]
pub fn assert_close(got: &ArrayD<f32>, want: &ArrayD<f32>, tolerance: f32) {
    assert_eq!(got.shape(), want.shape());
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        let close = (got - want).abs() <= tolerance * want.abs().max(1.0);
        assert!(close, "element {index}: {got}, not {want}");
    }
}

/// Every kernel set with one thread, and the best with three.
pub fn machines() -> Vec<SessionOptions> {
    let each = Isa::available()
        .into_iter()
        .map(|isa| SessionOptions::default().isa(isa));
    each.chain([SessionOptions::default().threads(3)]).collect()
}

pub type Build<'a> = &'a dyn Fn(&mut Builder, &[TensorId]) -> Result<TensorId>;

/// Calls `build` on `values` as the variables `x0`, `x1`, …, and returns their ids and its output.
fn on_variables(values: &[ArrayD<f32>], build: Build) -> (Builder, Vec<TensorId>, TensorId) {
    let mut builder = Builder::new();
    let named = values.iter().enumerate();
    let ids: Vec<_> = named
        .map(|(index, value)| {
            builder
                .variable(&format!("x{index}"), value.clone())
                .unwrap()
        })
        .collect();
    let output = build(&mut builder, &ids).unwrap();
    (builder, ids, output)
}

/// A graph's output, and its inputs' gradients for the loss `sum(output * probe)`.
pub struct Outcome {
    pub output: ArrayD<f32>,
    pub probe: ArrayD<f32>,
    pub gradients: Vec<ArrayD<f32>>,
}

/// Runs `build` on `values` as variables. Every machine must give the same bits.
pub fn differentiate(values: &[ArrayD<f32>], build: Build) -> Outcome {
    differentiate_on(machines(), values, build)
}

pub fn differentiate_on(
    machines: Vec<SessionOptions>,
    values: &[ArrayD<f32>],
    build: Build,
) -> Outcome {
    let (mut builder, ids, output) = on_variables(values, build);
    let probe = random(builder.graph().info(output).unwrap().shape(), 99);
    let weights = builder.constant("probe", probe.clone()).unwrap();
    let weighted = builder.mul(output, weights).unwrap();
    let loss = builder.identity_loss(weighted, Reduction::Sum).unwrap();
    let graph = builder.finish();

    let anchors: Vec<_> = ids
        .iter()
        .map(|&id| Anchor::Gradient(id))
        .chain([output.into()])
        .collect();
    let flow = anchors.iter().fold(DataFlow::new(1), |flow, &anchor| {
        flow.anchor(anchor, AnchorKind::All)
    });
    let runs = machines.into_iter().map(|options| {
        let mut session = TrainingSession::new(
            &graph,
            loss,
            Sgd::new(0.0),
            flow.clone(),
            options,
            Local::new(1),
        )
        .unwrap();
        session.run().unwrap();
        anchors
            .iter()
            .map(|&anchor| session.anchor(anchor).unwrap().to_f32())
            .collect::<Vec<_>>()
    });
    let mut runs: Vec<_> = runs.collect();
    let mut gradients = runs.pop().unwrap();
    for other in runs {
        assert!(
            other.iter().map(bits).eq(gradients.iter().map(bits)),
            "the machines disagree"
        );
    }
    Outcome {
        output: gradients.pop().unwrap(),
        probe,
        gradients,
    }
}

/// Holds the gradients of `build` at `values` to central differences.
pub fn check_gradients(values: &[ArrayD<f32>], build: Build) {
    const STEP: f32 = 1.0 / 256.0;
    let Outcome {
        probe, gradients, ..
    } = differentiate(values, build);
    let (mut builder, _, output) = on_variables(values, build);
    // A training session, so that ops with two forms take the one that was differentiated.
    let loss = builder.identity_loss(output, Reduction::Sum).unwrap();
    let (graph, flow) = (
        builder.finish(),
        DataFlow::new(1).anchor(output, AnchorKind::All),
    );
    let mut session = TrainingSession::new(
        &graph,
        loss,
        Sgd::new(0.0),
        flow,
        SessionOptions::default(),
        Local::new(1),
    )
    .unwrap();
    let start = session.state().unwrap();
    for (index, (value, gradient)) in values.iter().zip(&gradients).enumerate() {
        let estimate = ArrayD::from_shape_fn(value.raw_dim(), |at| {
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut moved = value.clone();
                moved[&at] += step;
                session.load_state(&start).unwrap();
                session
                    .set_weights(&[(format!("x{index}"), moved.into())].into())
                    .unwrap();
                session.run().unwrap();
                let outputs = session.anchor_slice::<f32>(output).unwrap().iter();
                outputs
                    .zip(&probe)
                    .map(|(&y, &weight)| f64::from(y) * f64::from(weight))
                    .sum::<f64>()
            });
            ((above - below) / f64::from(2.0 * STEP)) as f32
        });
        assert_close(gradient, &estimate, 3e-3);
    }
}

/// Distinct values from -1 to 1, so far from each other and from 0 that no small step crosses a kink.
pub fn spaced(shape: &[usize], seed: u64) -> ArrayD<f32> {
    let noise = random(shape, seed);
    let len = noise.len().next_multiple_of(2) as f32;
    noise.mapv(|value| {
        (2.0 * noise.iter().filter(|&&other| other < value).count() as f32 + 1.0) / len - 1.0
    })
}

/// An array that `fixtures/make_references.py` wrote.
pub fn reference(name: &str) -> ArrayD<f32> {
    let file =
        safetensors::SafeTensors::deserialize(include_bytes!("../fixtures/references.safetensors"))
            .unwrap();
    let view = file.tensor(name).unwrap();
    let values = match view.dtype() {
        safetensors::Dtype::F16 => view
            .data()
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f16::from_le_bytes(bytes).to_f32())
            .collect(),
        _ => view
            .data()
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f32::from_le_bytes(bytes))
            .collect(),
    };
    ArrayD::from_shape_vec(view.shape(), values).unwrap()
}

pub fn to_half(array: &ArrayD<f32>) -> ArrayD<f16> {
    array.mapv(f16::from_f32)
}

/// The outcome must be an error whose text has all these parts.
#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, parts: &[&str]) {
    let message = outcome.err().expect("an error").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}
