//! RoIAlign against torchvision and ONNX's reference.

use crate::support::*;
use poprun_runtime::ndarray::{Array, ArrayD, arr1, arr2, s};
use poprun_runtime::*;

fn settings(bins: [i64; 2], scale: f32, ratio: i64, aligned: bool) -> Attributes {
    Attributes::new()
        .with("output_height", bins[0])
        .with("output_width", bins[1])
        .with("spatial_scale", scale)
        .with("sampling_ratio", ratio)
        .with(
            "coordinate_transformation_mode",
            if aligned {
                "half_pixel"
            } else {
                "output_half_pixel"
            },
        )
}

fn alternating(count: usize) -> Tensor {
    Array::from_iter((0..count as i32).map(|index| index % 2)).into()
}

/// The output, the images' gradient and the output's gradient, with all three tensors as inputs.
fn run(
    values: [Tensor; 3],
    attributes: &Attributes,
    options: SessionOptions,
) -> Result<[Tensor; 3]> {
    let mut builder = Builder::new();
    let named = ["images", "boxes", "indices"].into_iter().zip(&values);
    let inputs: Vec<_> = named
        .map(|(name, value)| builder.input(name, value.dtype(), value.shape()).unwrap())
        .collect();
    let pooled = builder.op("RoiAlign", &inputs, attributes.clone())?;
    let probe = builder.constant("probe", random(builder.graph().info(pooled)?.shape(), 99))?;
    let wide = builder.cast(pooled, DType::F32)?;
    let weighted = builder.mul(wide, probe)?;
    let loss = builder.identity_loss(weighted, Reduction::Sum)?;
    let anchors = [
        Anchor::Value(pooled),
        Anchor::Gradient(inputs[0]),
        Anchor::Gradient(pooled),
    ];
    let flow = anchors.iter().fold(DataFlow::new(1), |flow, &anchor| {
        flow.anchor(anchor, AnchorKind::All)
    });
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Sgd::new(0.1),
        flow,
        options,
        Local::new(1),
    )?;
    for (input, value) in inputs.into_iter().zip(values) {
        session.set_input(input, value)?;
    }
    session.run()?;
    Ok(anchors.map(|anchor| session.anchor(anchor).unwrap()))
}

#[test]
fn many_boxes_match_torchvision_in_both_precisions() {
    let (images, boxes) = (
        random(&[2, 4, 50, 50], 1) + 1.0,
        (random(&[256, 4], 2) + 1.0) * 50.0,
    );
    let single: [Tensor; 3] = [
        images.clone().into(),
        boxes.clone().into(),
        alternating(256),
    ];
    let half = [
        to_half(&images).into(),
        to_half(&boxes).into(),
        alternating(256),
    ];
    for (values, tolerance) in [(single, 1e-3), (half, 1e-2)] {
        let dtype = values[0].dtype();
        let got = run(
            values,
            &settings([6, 6], 0.05, 2, false),
            SessionOptions::default(),
        )
        .unwrap();
        assert!(got.iter().all(|tensor| tensor.dtype() == dtype));
        // These boxes reach only a corner of the images, and the reference holds no more.
        let mut gradient = ArrayD::zeros(images.raw_dim());
        gradient
            .slice_mut(s![.., .., ..8, ..8])
            .assign(&reference(&format!("roi/{dtype}/gradient")));
        assert_close(
            &got[0].to_f32(),
            &reference(&format!("roi/{dtype}/output")),
            tolerance,
        );
        assert_close(&got[1].to_f32(), &gradient, tolerance);
        assert_close(&got[2].to_f32(), &random(&[256, 4, 6, 6], 99), tolerance);
    }
}

fn odd_boxes() -> [Tensor; 3] {
    [
        random(&[2, 3, 7, 9], 3).into(),
        reference("roi/odd/boxes").into(),
        alternating(8),
    ]
}

#[test]
fn inverted_empty_and_outside_boxes_match_torchvision() {
    for (aligned, ratio) in [(false, 0), (false, 3), (true, 0), (true, 3)] {
        let [output, gradient, _] = run(
            odd_boxes(),
            &settings([2, 3], 0.5, ratio, aligned),
            SessionOptions::default(),
        )
        .unwrap();
        assert_close(
            &output.to_f32(),
            &reference(&format!("roi/odd/{aligned}/{ratio}/output")),
            1e-5,
        );
        assert_close(
            &gradient.to_f32(),
            &reference(&format!("roi/odd/{aligned}/{ratio}/gradient")),
            1e-5,
        );
    }
}

#[test]
fn max_mode_matches_onnx_and_finite_differences() {
    let attributes = settings([2, 3], 0.5, 3, true).with("mode", "max");
    let [output, ..] = run(odd_boxes(), &attributes, SessionOptions::default()).unwrap();
    assert_close(&output.to_f32(), &reference("roi/odd/max"), 1e-5);
    for mode in ["avg", "max"] {
        check_gradients(&[spaced(&[2, 2, 3, 3], 4)], &|builder, x| {
            let boxes = builder.constant(
                "boxes",
                arr2(&[[0.3f32, 0.2, 1.9, 1.7], [0.6, 0.1, 2.9, 2.2]]),
            )?;
            let indices = builder.constant("indices", alternating(2))?;
            builder.op(
                "RoiAlign",
                &[x[0], boxes, indices],
                settings([2, 1], 1.0, 1, false).with("mode", mode),
            )
        });
    }
}

#[test]
fn threads_and_kernel_sets_change_no_bit() {
    let values = [
        random(&[2, 19, 20, 21], 1).into(),
        (random(&[40, 4], 2) * 12.0 + 10.0).into(),
        alternating(40),
    ];
    for mode in ["avg", "max"] {
        let attributes = settings([3, 4], 1.0, 0, false).with("mode", mode);
        let all = machines()
            .into_iter()
            .chain([SessionOptions::default().threads(7)]);
        let runs: Vec<_> = all
            .map(|options| {
                run(values.clone(), &attributes, options)
                    .unwrap()
                    .map(|it| bits(&it.to_f32()))
            })
            .collect();
        assert!(runs.iter().all(|run| *run == runs[0]));
    }
}

#[test]
fn no_boxes_give_no_output_and_no_gradient() {
    let values = [
        random(&[2, 3, 4, 4], 1).into(),
        random(&[0, 4], 2).into(),
        alternating(0),
    ];
    let [output, gradient, _] = run(
        values,
        &settings([2, 2], 1.0, 2, true),
        SessionOptions::default(),
    )
    .unwrap();
    assert_eq!(output.shape(), [0, 3, 2, 2]);
    assert_eq!(gradient.to_f32(), ArrayD::<f32>::zeros(vec![2, 3, 4, 4]));
}

#[test]
fn bad_boxes_are_errors() {
    let cases = [
        (2, 1.0, "batch index 2"),
        (-1, 1.0, "batch index -1"),
        (0, f32::NAN, "not finite"),
        (0, f32::INFINITY, "not finite"),
        (0, 1e12, "samples"),
    ];
    for (index, edge, message) in cases {
        let values = [
            random(&[2, 3, 4, 4], 1).into(),
            arr2(&[[0.0, 0.0, edge, 2.0]]).into(),
            arr1(&[index]).into(),
        ];
        let outcome = run(
            values,
            &settings([2, 2], 1.0, 0, false),
            SessionOptions::default(),
        );
        assert_refused(outcome, &["RoiAlign", "`boxes`", "box 0", message]);
    }
}
