//! Convolutions, and the windows that they share with pooling.

use anyhow::Result;

use super::emit::Call;
use super::layer::{Kernels, Padding, Window};
use super::nodes::{Attributes, Flow, Id};

impl Call<'_> {
    pub fn convolution(&mut self, x: Flow, kernels: Kernels, window: &Window) -> Result<Flow> {
        let axes = window.size.len();
        let (mut x, bias) = (self.image(x, axes)?, self.vector("bias")?);
        let mut attributes = window_attributes(window);
        attributes.push(("dilations", integers(&window.dilations).into()));
        let (kernel, groups) = match kernels {
            Kernels::Ordinary { groups } => (self.kernel("kernel", axes)?, groups.into()),
            Kernels::Transposed => {
                let inputs = Vec::from_iter([self.kernel("kernel", axes)?].into_iter().chain(bias));
                return Ok(self.nodes.map(
                    "ConvTranspose",
                    x,
                    &inputs,
                    transposed_attributes(window),
                ));
            }
            Kernels::Depthwise => self.depthwise_kernel("kernel", axes)?,
            Kernels::Separable => {
                let (kernel, groups) = self.depthwise_kernel("depthwise_kernel", axes)?;
                attributes.push(("group", groups.into()));
                x = self
                    .nodes
                    .map("Conv", x, &[kernel], std::mem::take(&mut attributes));
                (self.kernel("pointwise_kernel", axes)?, 1)
            }
        };
        attributes.push(("group", groups.into()));
        Ok(self.nodes.map(
            "Conv",
            x,
            &Vec::from_iter([kernel].into_iter().chain(bias)),
            attributes,
        ))
    }

    /// Keras has `[window…, inputs, outputs]`, and ONNX `[outputs, inputs, window…]`.
    fn kernel(&mut self, name: &str, axes: usize) -> Result<Id> {
        let kernel = self.weight(name, axes + 2)?;
        Ok(self
            .nodes
            .variable(name, kernel.permuted_axes(kernel_order(axes))))
    }

    /// Keras has `[window…, channels, multiplier]`: a convolution with a group for each channel.
    fn depthwise_kernel(&mut self, name: &str, axes: usize) -> Result<(Id, i64)> {
        let kernel = self.weight(name, axes + 2)?;
        let (window, channels) = kernel.shape().split_at(axes);
        let merged = kernel.to_shape([window, &[1, channels[0] * channels[1]]].concat())?;
        Ok((
            self.nodes
                .variable(name, merged.view().permuted_axes(kernel_order(axes))),
            channels[0] as i64,
        ))
    }
}

fn kernel_order(axes: usize) -> Vec<usize> {
    [axes + 1, axes].into_iter().chain(0..axes).collect()
}

fn integers(values: &[u16]) -> Vec<i64> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn window_attributes(window: &Window) -> Attributes {
    let Window {
        size,
        strides,
        dilations,
        padding,
    } = window;
    let spans = size
        .iter()
        .zip(dilations)
        .map(|(&size, &dilation)| i64::from(size - 1) * i64::from(dilation));
    let pads = |before: fn(i64) -> i64| {
        let pads = spans
            .clone()
            .map(before)
            .chain(spans.clone().map(|span| span - before(span)));
        ("pads", Vec::from_iter(pads).into())
    };
    let padding = match padding {
        Padding::Valid => None,
        Padding::Causal => Some(pads(|span| span)),
        Padding::Same if strides.iter().all(|&stride| stride == 1) => Some(pads(|span| span / 2)),
        // With a stride, the padding depends on the input's size, which may be left open.
        Padding::Same => Some(("auto_pad", "SAME_UPPER".into())),
    };
    [
        ("kernel_shape", integers(size).into()),
        ("strides", integers(strides).into()),
    ]
    .into_iter()
    .chain(padding)
    .collect()
}

/// Each input position makes at least a stride of outputs, even where the window is shorter.
fn transposed_attributes(window: &Window) -> Attributes {
    let (strides, dilations) = (integers(&window.strides), integers(&window.dilations));
    let spans = window
        .size
        .iter()
        .zip(&dilations)
        .map(|(&size, dilation)| i64::from(size - 1) * dilation + 1);
    let overlaps = Vec::from_iter(spans.zip(&strides).map(|(span, stride)| span - stride));
    let is_same = i64::from(window.padding == Padding::Same);
    let side = |extra| {
        overlaps
            .iter()
            .map(move |overlap| (overlap.max(&0) * is_same + extra) / 2)
    };
    let gaps = overlaps.iter().map(|overlap| -overlap.min(&0));
    vec![
        ("dilations", dilations.into()),
        ("output_padding", Vec::from_iter(gaps).into()),
        ("pads", Vec::from_iter(side(0).chain(side(1))).into()),
        ("strides", strides.into()),
    ]
}
