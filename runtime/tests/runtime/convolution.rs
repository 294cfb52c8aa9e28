//! Convolution and its gradients against a plain loop, and pooling against PyTorch.

use crate::support::{assert_close, bits, differentiate, mostly_zeros, random};
use poprun_runtime::ndarray::{ArrayD, Axis, arr0, arr3, indices};
use poprun_runtime::*;

#[test]
fn any_geometry_matches_a_plain_loop() {
    for seed in 0..60 {
        let mut draws = random(&[20], seed).into_iter();
        let mut pick = |choices: &[usize]| {
            choices[((draws.next().unwrap() + 1.0) / 2.0 * choices.len() as f32) as usize]
        };
        let (groups, channels, features) = (
            pick(&[1, 1, 2]),
            pick(&[1, 3, 16, 35]),
            pick(&[1, 5, 17, 32]),
        );
        let [kernel, strides, dilations] =
            [[1, 2, 3], [1, 1, 2], [1, 1, 2]].map(|choices| [pick(&choices), pick(&choices)]);
        let pads = [(); 4].map(|()| pick(&[0, 1, 1, 3]));
        let image = random(
            &[
                pick(&[1, 2]),
                groups * channels,
                pick(&[5, 6]),
                pick(&[5, 8]),
            ],
            seed + 100,
        );
        let filter = random(
            &[groups * features, channels, kernel[0], kernel[1]],
            seed + 200,
        );

        let geometry = Geometry {
            groups,
            strides,
            dilations,
            pads,
        };
        check(&image, &filter, geometry);
    }
}

#[test]
fn an_image_that_is_mostly_zeros_matches_it_too() {
    for (groups, channels, stride) in [(1, 48, 1), (2, 20, 2), (1, 7, 1)] {
        let image = mostly_zeros(&[2, groups * channels, 9, 10], 1);
        let filter = random(&[groups * 130, channels, 3, 3], 2);
        let geometry = Geometry {
            groups,
            strides: [stride; 2],
            dilations: [1; 2],
            pads: [1; 4],
        };
        check(&image, &filter, geometry);
    }
}

#[test]
fn depthwise_windows_match_it_too() {
    // The channels, the image, the window, the strides and the padding before each axis.
    for (channels, [height, width], [down, across], strides, [top, left]) in [
        (16, [9, 15], [3, 3], [1, 1], [1, 1]),
        (21, [8, 30], [3, 3], [2, 2], [0, 0]),
        (40, [7, 7], [5, 5], [1, 1], [2, 2]),
        (17, [11, 16], [5, 5], [2, 2], [1, 2]),
        (32, [2, 3], [7, 7], [1, 1], [3, 3]),
        (24, [6, 29], [1, 7], [3, 2], [2, 25]),
        (15, [6, 6], [3, 3], [1, 1], [1, 1]),
    ] {
        let geometry = Geometry {
            groups: channels,
            strides,
            dilations: [1; 2],
            pads: [top, left, down / 2, across / 2],
        };
        let image = random(&[2, channels, height, width], 1);
        check(&image, &random(&[channels, 1, down, across], 2), geometry);
    }
}

#[test]
fn winograd_tiles_match_it_at_every_edge() {
    // One strip and two, blocks of tiles, groups of features, and each kind of padding.
    for (image, features, pads) in [
        ([1, 16, 8, 8], 16, [1; 4]),
        ([1, 32, 4, 27], 48, [1; 4]),
        ([2, 16, 15, 14], 144, [1; 4]),
        ([3, 16, 13, 18], 32, [0; 4]),
        ([1, 48, 9, 10], 16, [2, 0, 1, 3]),
    ] {
        let geometry = Geometry {
            groups: 1,
            strides: [1; 2],
            dilations: [1; 2],
            pads,
        };
        check(
            &random(&image, 1),
            &random(&[features, image[1], 3, 3], 2),
            geometry,
        );
    }
}

/// docs/models.md states these errors. Run it with `--nocapture` to see them.
#[test]
fn the_error_of_winograd_against_f64_is_small() {
    for channels in [64, 256] {
        let image = random(&[1, channels, 14, 14], 1).mapv(|x| x.max(0.0));
        let filter = random(&[17, channels, 3, 3], 2);
        // With 17 features the sums are direct.
        let [winograd, direct] = [16, 17].map(|features| {
            let filter = filter.slice_axis(Axis(0), (..features).into()).to_owned();
            let got = differentiate(&[image.clone(), filter.clone()], &|builder, x| {
                builder.conv(x[0], x[1], None, 1, 0)
            });
            let (mut worst, mut largest) = (0f64, 0f64);
            for (at, &value) in got.output.indexed_iter() {
                let terms = indices((channels, 3, 3))
                    .into_iter()
                    .map(|(channel, row, column)| {
                        f64::from(image[[0, channel, at[2] + row, at[3] + column]])
                            * f64::from(filter[[at[1], channel, row, column]])
                    });
                let want: f64 = terms.sum();
                (worst, largest) = (
                    worst.max((want - f64::from(value)).abs()),
                    largest.max(want.abs()),
                );
            }
            worst / largest
        });
        println!("{channels} channels: Winograd {winograd:.1e}, direct {direct:.1e}");
        assert!(winograd < 1e-5 && winograd != direct, "{winograd}");
    }
}

/// The gradients of a convolution and a max pool, with its zeros left out and then with all terms.
/// The second form is the dense one that the tests above hold to a plain loop.
fn pooled_gradients(values: &[ArrayD<f32>], attributes: &Attributes) -> [Vec<ArrayD<f32>>; 2] {
    let axes = values[0].ndim() - 2;
    let pool = Attributes::new()
        .with("kernel_shape", vec![3i64; axes])
        .with("strides", vec![3i64; axes]);
    [false, true].map(|hides_the_pool| {
        let got = differentiate(values, &|builder, x| {
            let mut y = builder.op("Conv", x, attributes.clone())?;
            if hides_the_pool {
                let one = builder.variable("one", arr0(1.0f32))?;
                y = builder.mul(y, one)?;
            }
            builder.op("MaxPool", &[y], pool.clone())
        });
        got.gradients
    })
}

#[test]
fn leaving_out_the_zeros_of_a_max_pool_changes_no_bit() {
    let cases: [(&[usize], &[usize], [i64; 3]); 8] = [
        // The image, the filter, the stride, the dilation and the padding.
        (&[5, 32, 14, 14], &[64, 32, 3, 2], [1, 1, 1]),
        (&[3, 16, 15, 13], &[131, 16, 5, 5], [1, 1, 2]),
        (&[4, 48, 23, 19], &[7, 48, 3, 2], [2, 1, 3]),
        (&[4, 16, 14, 15], &[70, 16, 3, 3], [1, 2, 0]),
        (&[5, 112, 9, 12], &[33, 112, 3, 3], [1, 1, 1]),
        (&[4, 80, 25, 25], &[20, 80, 1, 1], [2, 1, 0]),
        (&[7, 16, 90], &[40, 16, 7], [1, 1, 3]),
        (&[2, 16, 6, 7, 8], &[9, 16, 3, 3, 3], [1, 1, 1]),
    ];
    for (image, filter, [stride, dilation, pad]) in cases {
        let axes = image.len() - 2;
        let attributes = Attributes::new()
            .with("strides", vec![stride; axes])
            .with("dilations", vec![dilation; axes])
            .with("pads", vec![pad; 2 * axes]);
        let [got, want] = pooled_gradients(&[random(image, 1), random(filter, 2)], &attributes);
        assert!(got.iter().map(bits).eq(want.iter().map(bits)), "{filter:?}");
    }
}

#[test]
fn a_zero_of_a_max_pool_times_an_infinity_is_a_nan() {
    for operand in [0, 1] {
        let mut values = [random(&[5, 16, 14, 14], 1), random(&[20, 16, 3, 3], 2)];
        values[operand][[1, 2, 1, 2]] = f32::INFINITY;
        let [got, want] = pooled_gradients(&values, &Attributes::new());
        assert!(want[1 - operand].iter().any(|value| value.is_nan()));
        let alike = |y: &ArrayD<f32>| y.mapv(|y| Some(y.to_bits()).filter(|_| !y.is_nan()));
        assert!(got.iter().map(alike).eq(want.iter().map(alike)));
    }
}

#[test]
fn a_gradient_that_underflows_behind_a_max_pool_is_a_positive_zero() {
    let tiny = |shape: &[usize], seed| random(shape, seed) * f32::from_bits(1);
    let values = [tiny(&[64, 16, 3, 3], 1), tiny(&[3, 16, 1, 1], 2)];
    let [got, want] = pooled_gradients(&values, &Attributes::new());
    assert!(got.iter().map(bits).eq(want.iter().map(bits)));
    assert!(!got.iter().flat_map(bits).any(|it| it == (-0f32).to_bits()));
}

/// A pool that rounds up, over an image of one axis: its kernel, stride and padding.
fn rounding_up([kernel, stride, pad]: [i64; 3]) -> Attributes {
    Attributes::new()
        .with("kernel_shape", [kernel])
        .with("strides", [stride])
        .with("pads", [pad, pad])
        .with("ceil_mode", true)
}

#[test]
fn a_pool_that_rounds_up_takes_a_window_larger_than_its_image() {
    // Each row ends with the weights of the pixels 1 and 2 in the one result. PyTorch and ONNX
    // Runtime agree on them.
    let with_padding = |window| rounding_up(window).with("count_include_pad", true);
    let dilated = rounding_up([2, 2, 0]).with("dilations", [2]);
    for (op, attributes, weights) in [
        ("MaxPool", rounding_up([3, 2, 0]), [0.0, 1.0]),
        ("MaxPool", rounding_up([4, 3, 0]), [0.0, 1.0]),
        ("MaxPool", rounding_up([5, 2, 1]), [0.0, 1.0]),
        ("MaxPool", dilated, [1.0, 0.0]),
        ("AveragePool", rounding_up([3, 2, 0]), [0.5, 0.5]),
        ("AveragePool", rounding_up([5, 2, 1]), [0.5, 0.5]),
        ("AveragePool", with_padding([3, 2, 0]), [0.5, 0.5]),
        ("AveragePool", with_padding([5, 2, 1]), [0.25, 0.25]),
    ] {
        let got = differentiate(&[arr3(&[[[1.0, 2.0]]]).into_dyn()], &|builder, x| {
            builder.op(op, x, attributes.clone())
        });
        let output = arr3(&[[[weights[0] + 2.0 * weights[1]]]]).into_dyn();
        assert_close(&got.output, &output, 1e-6);
        let gradient = arr3(&[[weights]]).into_dyn() * got.probe[[0, 0, 0]];
        assert_close(&got.gradients[0], &gradient, 1e-6);
    }
}

#[test]
fn a_window_that_pytorch_finds_too_large_is_refused() {
    let rounding_down = Attributes::new()
        .with("kernel_shape", [3])
        .with("strides", [2]);
    for attributes in [
        rounding_up([3, 1, 0]),
        rounding_up([4, 2, 0]),
        rounding_down,
    ] {
        let mut builder = Builder::new();
        let x = builder.variable("x", random(&[1, 1, 2], 0)).unwrap();
        let error = builder.op("MaxPool", &[x], attributes).unwrap_err();
        assert!(error.to_string().contains("does not fit"), "{error}");
    }
}

struct Geometry {
    groups: usize,
    strides: [usize; 2],
    dilations: [usize; 2],
    pads: [usize; 4],
}

fn check(image: &ArrayD<f32>, filter: &ArrayD<f32>, geometry: Geometry) {
    let Geometry {
        groups,
        strides,
        dilations,
        pads,
    } = geometry;
    let (features, channels, kernel) = (
        filter.shape()[0] / groups,
        filter.shape()[1],
        &filter.shape()[2..],
    );
    let ints = |values: &[usize]| values.iter().map(|&value| value as i64).collect::<Vec<_>>();
    let attributes = Attributes::new()
        .with("group", groups as i64)
        .with("strides", ints(&strides))
        .with("dilations", ints(&dilations))
        .with("pads", ints(&pads));
    eprintln!("{:?} {:?} {attributes:?}", image.shape(), filter.shape());
    let got = differentiate(&[image.clone(), filter.clone()], &|builder, x| {
        builder.op("Conv", x, attributes.clone())
    });

    let extent = |axis: usize| {
        let padded = image.shape()[2 + axis] + pads[axis] + pads[2 + axis];
        (padded - (kernel[axis] - 1) * dilations[axis] - 1) / strides[axis] + 1
    };
    let shape = (image.shape()[0], groups * features, extent(0), extent(1));
    let mut output = ArrayD::<f32>::zeros(vec![shape.0, shape.1, shape.2, shape.3]);
    let (mut of_image, mut of_filter) = (
        ArrayD::zeros(image.raw_dim()),
        ArrayD::zeros(filter.raw_dim()),
    );
    for (sample, feature, y, x) in indices(shape) {
        for (channel, row, column) in indices((channels, kernel[0], kernel[1])) {
            let source = |axis: usize, at: usize, tap: usize| {
                (at * strides[axis] + tap * dilations[axis]).wrapping_sub(pads[axis])
            };
            let pixel = [
                sample,
                feature / features * channels + channel,
                source(0, y, row),
                source(1, x, column),
            ];
            let (tap, target) = ([feature, channel, row, column], [sample, feature, y, x]);
            if let Some(value) = image.get(pixel) {
                output[target] += value * filter[tap];
                of_image[pixel] += got.probe[target] * filter[tap];
                of_filter[tap] += got.probe[target] * value;
            }
        }
    }
    assert_close(&got.output, &output, 1e-4);
    assert_close(&got.gradients[0], &of_image, 1e-4);
    assert_close(&got.gradients[1], &of_filter, 1e-4);
}
