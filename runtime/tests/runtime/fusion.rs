//! Fused steps give the bits of separate ones.

use crate::support::{Build, bits, machines, random};
use poprun_runtime::ndarray::{Array1, ArrayD, arr0, arr1};
use poprun_runtime::*;

/// Runs `build` on inputs of `shapes`, fused and with every tensor anchored, which keeps its steps
/// apart. In the fused f32 run, no op of the types `merged` may have a step of its own.
fn check(shapes: &[&[usize]], build: Build, merged: &[&str]) {
    let mut builder = Builder::new();
    let named = shapes.iter().enumerate();
    let inputs = Vec::from_iter(
        named.map(|(at, it)| builder.input(&format!("x{at}"), DType::F32, it).unwrap()),
    );
    let output = build(&mut builder, &inputs).unwrap();
    let graph = builder.finish();
    let all = Vec::from_iter(graph.nodes().iter().map(|node| node.outputs()[0]));
    let run = |options: SessionOptions, anchors: &[TensorId]| {
        let flow = anchors.iter().fold(DataFlow::new(1), |flow, &id| {
            flow.anchor(id, AnchorKind::All)
        });
        let mut session = InferenceSession::new(&graph, flow, options, Local::new(1)).unwrap();
        for (seed, (&id, shape)) in (0..).zip(inputs.iter().zip(shapes)) {
            session.set_input(id, random(shape, seed)).unwrap();
        }
        session.start_trace();
        session.run().unwrap();
        let steps = Vec::from_iter(session.finish_trace().iter().map(|span| span.name));
        (bits(&session.anchor(output).unwrap().to_f32()), steps)
    };
    for is_bf16 in [false, true] {
        let (want, _) = run(SessionOptions::default().bf16_products(is_bf16), &all);
        for options in machines() {
            let (got, steps) = run(options.bf16_products(is_bf16), &[output]);
            assert!(got == want, "{shapes:?}, bf16 {is_bf16}");
            assert!(
                is_bf16 || !steps.iter().any(|it| merged.contains(it)),
                "{steps:?}"
            );
        }
    }
}

fn weight(builder: &mut Builder, shape: &[usize]) -> Result<TensorId> {
    let seed = builder.graph().variables().count() as u64 + 50;
    builder.variable(&format!("w{seed}"), random(shape, seed) / 3.0)
}

fn constant(builder: &mut Builder, value: impl Into<Tensor>) -> Result<TensorId> {
    let mut names = (0..).map(|number| format!("c{number}"));
    let unused = names.find(|name| builder.graph().tensor(name).is_err());
    builder.constant(&unused.unwrap(), value)
}

fn plain(builder: &mut Builder, op: &str, inputs: &[TensorId]) -> Result<TensorId> {
    builder.op(op, inputs, Attributes::new())
}

fn transposed(builder: &mut Builder, x: TensorId, order: &[i64]) -> Result<TensorId> {
    builder.op(
        "Transpose",
        &[x],
        Attributes::new().with("perm", order.to_vec()),
    )
}

/// A convolution with a bias, whose result has the size of its image at a stride of 1.
fn conv(
    builder: &mut Builder,
    x: TensorId,
    filter: [usize; 3],
    groups: usize,
    stride: i64,
) -> Result<TensorId> {
    let [features, channels, side] = filter;
    let (filter, bias) = (
        weight(builder, &[features, channels, side, side])?,
        weight(builder, &[features])?,
    );
    let attributes = Attributes::new()
        .with("group", groups as i64)
        .with("strides", [stride; 2])
        .with("pads", [side as i64 / 2; 4]);
    builder.op("Conv", &[x, filter, bias], attributes)
}

#[test]
fn a_mobile_block_with_squeeze_and_excite() {
    for (activation, width, side, stride) in [
        ("HardSwish", 72, 5, 1),
        ("Relu", 20, 3, 2),
        ("Sigmoid", 96, 3, 1),
    ] {
        let build: Build = &|builder, x| {
            let activated =
                |builder: &mut Builder, y| match (activation, plain(builder, activation, &[y])?) {
                    ("Sigmoid", gate) => builder.mul(y, gate),
                    (_, result) => Ok(result),
                };
            let mut y = conv(builder, x[0], [width, 24, 1], 1, 1)?;
            y = activated(builder, y)?;
            y = conv(builder, y, [width, 1, side], width, stride)?;
            y = activated(builder, y)?;
            let mut gate = plain(builder, "GlobalAveragePool", &[y])?;
            gate = conv(builder, gate, [width, width, 1], 1, 1)?;
            gate = plain(builder, "HardSigmoid", &[gate])?;
            y = builder.mul(y, gate)?;
            conv(builder, y, [80, width, 1], 1, 1)
        };
        check(
            &[&[3, 24, 9, 16]],
            build,
            &[activation, "Mul", "HardSigmoid"],
        );
    }
}

#[test]
fn a_large_image_that_is_made_row_by_row() {
    for (side, stride) in [(3, 2), (5, 1)] {
        let build: Build = &|builder, x| {
            let mut y = conv(builder, x[0], [72, 3, 1], 1, 1)?;
            y = builder.relu(y)?;
            y = conv(builder, y, [72, 1, side], 72, stride)?;
            y = plain(builder, "HardSwish", &[y])?;
            y = conv(builder, y, [24, 72, 1], 1, 1)?;
            y = builder.relu(y)?;
            // Channels first would take a copy, in the name of the last op.
            transposed(builder, y, &[0, 2, 3, 1])
        };
        check(&[&[2, 3, 39, 31]], build, &["Relu", "HardSwish"]);
    }
}

#[test]
fn activations_in_registers_keep_nans_and_the_signs_of_zeros() {
    let specials = [
        f32::NAN,
        f32::INFINITY,
        f32::NEG_INFINITY,
        -0.0,
        -4.0,
        7.0,
        0.0,
        1.0,
    ];
    // Whole vectors, and rows that end inside one.
    for (op, width) in ["Relu", "HardSwish", "Clip"]
        .into_iter()
        .flat_map(|op| [(op, 32), (op, 19)])
    {
        let build: Build = &|builder, x| {
            let first = weight(builder, &[5, width])?;
            let bias = constant(builder, Array1::from_shape_fn(width, |at| specials[at % 8]))?;
            let mut y = builder.matmul(x[0], first)?;
            y = builder.add(y, bias)?;
            let [low, high] = [-0.0f32, 6.0].map(|it| constant(builder, arr0(it)).unwrap());
            plain(
                builder,
                op,
                &[y, low, high][..if op == "Clip" { 3 } else { 1 }],
            )
        };
        check(&[&[9, 5]], build, &[op]);
    }
}

#[test]
fn a_residual_block_of_winograd_convolutions() {
    let build: Build = &|builder, x| {
        let mut y = conv(builder, x[0], [80, 16, 3], 1, 1)?;
        let skip = builder.relu(y)?;
        y = conv(builder, skip, [80, 80, 3], 1, 1)?;
        y = builder.add(y, skip)?;
        y = plain(builder, "LeakyRelu", &[y])?;
        // Channels first would take a copy, in the name of the last op.
        transposed(builder, y, &[0, 2, 3, 1])
    };
    check(&[&[2, 16, 11, 14]], build, &["Relu", "Add", "LeakyRelu"]);
}

#[test]
fn attention_as_exporters_write_it() {
    // The samples, the tokens, and the mask: for each sample's keys, causal, and one that is not fused.
    let cases: [(usize, usize, &[usize], &[&str]); 4] = [
        (
            2,
            37,
            &[2, 1, 1, 37],
            &["Softmax", "Slice", "Squeeze", "Mul", "Add", "Reshape"],
        ),
        (1, 260, &[260, 260], &["Softmax", "Mul", "Add"]),
        (2, 9, &[2, 1, 9, 9], &["Softmax", "Add"]),
        (2, 9, &[1, 3, 9, 1], &["Slice"]),
    ];
    for (samples, tokens, mask, merged) in cases {
        let build: Build = &|builder, x| {
            let (samples, tokens) = (samples as i64, tokens as i64);
            let all = builder.reshape(x[0], &[samples, tokens, 3, 3, 10])?;
            let all = transposed(builder, all, &[2, 0, 3, 1, 4])?;
            let mut parts = Vec::new();
            for index in 0..3i64 {
                let [start, end, axis] =
                    [index, index + 1, 0].map(|it| constant(builder, arr1(&[it])).unwrap());
                let part = plain(builder, "Slice", &[all, start, end, axis])?;
                parts.push(plain(builder, "Squeeze", &[part, axis])?);
            }
            let scale = constant(builder, arr0(0.56f32))?;
            let mut keys = builder.reshape(parts[1], &[-1, tokens, 10])?;
            keys = transposed(builder, keys, &[0, 2, 1])?;
            keys = builder.reshape(keys, &[samples, 3, 10, tokens])?;
            let (queries, keys) = (builder.mul(parts[0], scale)?, builder.mul(scale, keys)?);
            let mut y = builder.matmul(queries, keys)?;
            y = builder.add(y, x[1])?;
            y = plain(builder, "Softmax", &[y])?;
            y = builder.matmul(y, parts[2])?;
            y = transposed(builder, y, &[0, 2, 1, 3])?;
            y = builder.reshape(y, &[samples, tokens, 30])?;
            let last = weight(builder, &[30, 17])?;
            builder.matmul(y, last)
        };
        check(&[&[samples, tokens, 90], mask], build, merged);
    }
}

/// A transformer's layer over `[2, 7, 12]`, with a mask.
fn encoder_layer(builder: &mut Builder, x: TensorId, mask: TensorId) -> Result<TensorId> {
    let dense = |builder: &mut Builder, x| {
        let (matrix, bias) = (weight(builder, &[12, 12])?, weight(builder, &[12])?);
        let product = builder.matmul(x, matrix)?;
        builder.add(product, bias)
    };
    let mut heads = |order: [i64; 4]| {
        let all = dense(builder, x)?;
        let split = builder.reshape(all, &[2, 7, 3, 4])?;
        transposed(builder, split, &order)
    };
    let (queries, keys) = (heads([0, 2, 1, 3])?, heads([0, 2, 3, 1])?);
    let values = heads([0, 2, 1, 3])?;
    let mut y = builder.matmul(queries, keys)?;
    y = builder.add(y, mask)?;
    y = plain(builder, "Softmax", &[y])?;
    y = builder.matmul(y, values)?;
    y = transposed(builder, y, &[0, 2, 1, 3])?;
    y = builder.reshape(y, &[2, 7, 12])?;
    y = dense(builder, y)?;
    let (sum, scale) = (builder.add(x, y)?, weight(builder, &[12])?);
    y = plain(builder, "LayerNormalization", &[sum, scale])?;
    y = dense(builder, y)?;
    let gate = plain(builder, "Sigmoid", &[y])?;
    y = builder.mul(y, gate)?;
    builder.add(sum, y)
}

fn picked(builder: &mut Builder, x: TensorId, axis: i64, index: i64) -> Result<TensorId> {
    let index = constant(builder, arr0(index))?;
    builder.op("Gather", &[x, index], Attributes::new().with("axis", axis))
}

#[test]
fn only_the_token_that_is_read_is_computed() {
    // A `Gather` of all that was computed has no step.
    for (mask, axis, index, merged) in [
        ([2, 1, 1, 7], 1, 0, &["Gather"][..]),
        ([1, 1, 7, 7], -2, -1, &["Gather"]),
        ([2, 1, 7, 7], 0, 1, &[]),
        ([2, 1, 7, 7], 2, 5, &[]),
    ] {
        let build: Build = &|builder, x| {
            let mut y = encoder_layer(builder, x[0], x[1])?;
            y = encoder_layer(builder, y, x[1])?;
            y = picked(builder, y, axis, index)?;
            plain(builder, "Tanh", &[y])
        };
        check(&[&[2, 7, 12], &mask], build, merged);
    }
}

#[test]
fn tokens_that_mix_or_have_another_reader_are_all_computed() {
    let endings: [Build; 4] = [
        &|builder, y| builder.op("Softmax", y, Attributes::new().with("axis", 1)),
        &|builder, y| {
            let (scale, along) = (weight(builder, &[12])?, Attributes::new().with("axis", 1));
            builder.op("LayerNormalization", &[y[0], scale], along)
        },
        &|builder, y| builder.reshape(y[0], &[12, 7, 2]),
        &|builder, y| {
            let mut other = picked(builder, y[0], 1, 2)?;
            other = builder.reshape(other, &[2, 1, 12])?;
            builder.add(y[0], other)
        },
    ];
    for ending in endings {
        let build: Build = &|builder, x| {
            let mut y = encoder_layer(builder, x[0], x[1])?;
            y = ending(builder, &[y])?;
            picked(builder, y, 1, 3)
        };
        check(&[&[2, 7, 12], &[7, 7]], build, &[]);
    }
}

#[test]
fn a_product_reads_through_a_copy_only_where_that_finds_the_same_elements() {
    // Rows that straddle the slice's gaps or span them, rows in reverse, and every other column.
    let cases: [([i64; 4], [i64; 2]); 4] = [
        ([2, 8, 1, 1], [9, 4]),
        ([2, 8, 1, 1], [3, 12]),
        ([5, 0, 0, -1], [5, 10]),
        ([1, 9, 1, 2], [6, 4]),
    ];
    for (slice, shape) in cases {
        let build: Build = &|builder, x| {
            let [start, end, axis, step] = slice.map(|it| constant(builder, arr1(&[it])).unwrap());
            let part = plain(builder, "Slice", &[x[0], start, end, axis, step])?;
            let part = builder.reshape(part, &shape)?;
            let flipped = transposed(builder, part, &[1, 0])?;
            builder.matmul(part, flipped)
        };
        check(&[&[6, 10]], build, &[]);
    }
}

#[test]
fn an_image_that_becomes_tokens_keeps_its_values() -> Result<()> {
    let image = random(&[2, 5, 3, 4], 1);
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[2, 3, 4, 5])?;
    let channels_first = transposed(&mut builder, x, &[0, 3, 1, 2])?;
    let tokens = builder.reshape(channels_first, &[2, 5, 12])?;
    let flow = DataFlow::new(1).anchor(tokens, AnchorKind::All);
    let mut session = InferenceSession::new(
        &builder.finish(),
        flow,
        SessionOptions::default(),
        Local::new(1),
    )?;
    session.set_input(x, image.clone().permuted_axes(vec![0, 2, 3, 1]))?;
    session.run()?;
    let want = ArrayD::from_shape_vec(vec![2, 5, 12], image.into_iter().collect()).unwrap();
    assert_eq!(session.anchor(tokens)?.to_f32(), want);
    Ok(())
}
