//! The built-in models. Their variables have the names, layouts and initial distribution of the
//! same layers in a PyTorch `nn.Sequential`, which can load them.

use std::path::Path;

use anyhow::{Result, ensure};
use ndarray::ArrayD;
use poprun_runtime::{Builder, DType, Graph, TensorId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BuiltIn {
    Mlp,
    Cnn,
}

impl BuiltIn {
    /// The model that `--model` names, unless that is a path.
    pub fn named(name: &Path) -> Option<Self> {
        [Self::Mlp, Self::Cnn]
            .into_iter()
            .find(|model| model.name() == name.as_os_str())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mlp => "mlp",
            Self::Cnn => "cnn",
        }
    }

    /// The model in `f32`, from the input `input` to the output `logits`.
    pub fn graph(
        self,
        batch_size: usize,
        sample_shape: &[usize],
        outputs: usize,
        seed: u64,
    ) -> Result<Graph> {
        let mut builder = Builder::new();
        let input = builder.input("input", DType::F32, &[&[batch_size], sample_shape].concat())?;
        let mut layers = Layers {
            builder: &mut builder,
            seed,
        };
        let logits = match self {
            Self::Mlp => mlp(&mut layers, input, outputs)?,
            Self::Cnn => cnn(&mut layers, input, outputs)?,
        };
        builder.rename(logits, "logits")?;
        builder.output(logits)?;
        Ok(builder.finish())
    }
}

fn mlp(layers: &mut Layers, input: TensorId, outputs: usize) -> Result<TensorId> {
    let mut x = layers.builder.flatten(input)?;
    for (name, width) in [("1", 512), ("3", 256)] {
        x = layers.linear(name, x, width)?;
        x = layers.builder.relu(x)?;
    }
    layers.linear("5", x, outputs)
}

fn cnn(layers: &mut Layers, mut x: TensorId, outputs: usize) -> Result<TensorId> {
    let sample = &layers.shape(x)?[1..];
    ensure!(
        matches!(sample, [_, (4..), (4..)]),
        "cnn needs images of at least 4×4, and these samples have the shape {sample:?}: try --model mlp"
    );
    for (name, channels) in [("0", 32), ("3", 64)] {
        x = layers.convolution_3x3(name, x, channels)?;
        x = layers.builder.relu(x)?;
        x = layers.builder.max_pool(x, 2)?;
    }
    x = layers.builder.flatten(x)?;
    x = layers.linear("7", x, 128)?;
    x = layers.builder.relu(x)?;
    layers.linear("9", x, outputs)
}

/// Adds layers with fresh variables, `NAME.weight` and `NAME.bias`.
struct Layers<'a> {
    builder: &'a mut Builder,
    seed: u64,
}

impl Layers<'_> {
    fn linear(&mut self, name: &str, x: TensorId, outputs: usize) -> Result<TensorId> {
        let [weight, bias] = self.variables(name, &[outputs, self.shape(x)?[1]])?;
        Ok(self.builder.linear(x, weight, bias)?)
    }

    fn convolution_3x3(&mut self, name: &str, x: TensorId, channels: usize) -> Result<TensorId> {
        let [weight, bias] = self.variables(name, &[channels, self.shape(x)?[1], 3, 3])?;
        Ok(self.builder.conv(x, weight, Some(bias), 1, 1)?)
    }

    fn shape(&self, x: TensorId) -> Result<&[usize]> {
        Ok(self.builder.graph().info(x)?.shape())
    }

    fn variables(&mut self, layer: &str, shape: &[usize]) -> Result<[TensorId; 2]> {
        let fan_in: usize = shape[1..].iter().product();
        ensure!(
            fan_in.saturating_mul(shape[0]) <= 1 << 31,
            "layer {layer} would have {shape:?} weights, which is over the limit of 2^31: use smaller samples"
        );
        let mut add = |part: &str, shape: &[usize]| {
            let name = format!("{layer}.{part}");
            self.builder.variable(
                &name,
                uniform(self.seed, &name, shape, (fan_in as f32).sqrt().recip()),
            )
        };
        Ok([add("weight", shape)?, add("bias", &shape[..1])?])
    }
}

/// Values within ±`bound`. Each is a function of the seed, the variable's name and its own index.
fn uniform(seed: u64, name: &str, shape: &[usize], bound: f32) -> ArrayD<f32> {
    let key = name
        .bytes()
        .fold(split_mix(seed, 0), |key, byte| split_mix(key, byte.into()));
    let value =
        |index| ((split_mix(key, index as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0) * bound;
    let values = (0..shape.iter().product::<usize>()).map(value).collect();
    ArrayD::from_shape_vec(shape, values).expect("a value for each element")
}

/// Word number `counter` of the SplitMix64 stream that starts at `key`.
fn split_mix(key: u64, counter: u64) -> u64 {
    let mut word = key.wrapping_add((counter + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_uniform_within_one_over_the_root_of_the_fan_in() {
        let graph = BuiltIn::Cnn.graph(1, &[1, 28, 28], 10, 0).unwrap();
        for (name, fan_in) in [("3.weight", 288f32), ("7.weight", 3136.0)] {
            let info = graph.info(graph.tensor(name).unwrap()).unwrap();
            let scaled = info.value().unwrap().to_f32() * fan_in.sqrt();
            assert!(scaled.iter().all(|value| value.abs() <= 1.0 + 1e-6));
            assert!(scaled.mean().unwrap().abs() < 0.02);
            assert!((scaled.var(0.0) - 1.0 / 3.0).abs() < 0.01);
        }
    }
}
