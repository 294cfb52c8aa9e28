//! What each supported Keras layer does, out of its class name and configuration.

use anyhow::{Result, bail, ensure};

use super::activation::Activation;
use super::arithmetic;
use super::config::{Config, Format};
use super::recurrent::Recurrent;
use super::resize::Resize;

pub enum Kind {
    Input,
    Identity,
    /// Noise or augmentation, which Keras adds only in training.
    Random,
    Activation(Activation),
    Dropout {
        rate: f32,
    },
    Dense {
        bias: bool,
        activation: Activation,
    },
    EinsumDense {
        equation: String,
        bias: bool,
        activation: Activation,
    },
    Embedding,
    Recurrent(Recurrent),
    Resize(Resize),
    Convolution {
        kernels: Kernels,
        window: Window,
        bias: bool,
        activation: Activation,
    },
    Pool {
        op: &'static str,
        window: Window,
    },
    GlobalPool {
        op: &'static str,
        keep_axes: bool,
    },
    BatchNorm {
        norm: Norm,
        momentum: f32,
    },
    LayerNorm(Norm),
    GroupNorm {
        norm: Norm,
        groups: i64,
    },
    RmsNorm(Norm),
    /// `x * scale + offset` along the last axis.
    Rescale {
        scale: Vec<f32>,
        offset: Vec<f32>,
    },
    /// Standardises along an axis, by a mean and a variance that are given here or are weights.
    Normalize {
        axis: i64,
        given: Option<[Vec<f32>; 2]>,
    },
    Flatten,
    Reshape(Vec<i64>),
    Permute(Vec<usize>),
    /// Zeros to add before and after each spatial axis.
    Pad(Vec<[u16; 2]>),
    Crop(Vec<[u16; 2]>),
    Merge {
        op: &'static str,
        average: bool,
    },
    Concatenate {
        axis: i64,
    },
}

#[derive(Clone, Copy)]
pub enum Kernels {
    Ordinary { groups: u32 },
    Depthwise,
    Separable,
    Transposed,
}

#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Padding {
    Valid,
    Same,
    Causal,
}

/// Each list has an entry for each spatial axis.
pub struct Window {
    pub size: Vec<u16>,
    pub strides: Vec<u16>,
    pub dilations: Vec<u16>,
    pub padding: Padding,
}

pub struct Norm {
    pub axis: i64,
    pub epsilon: f32,
    pub scale: bool,
    pub center: bool,
}

impl Config<'_> {
    /// Accepts what the layers that multiply by a kernel have in common, and gives their activation.
    fn kernel_activation(&self) -> Result<Activation> {
        self.ignore(&["depth_multiplier", "filters", "units"]);
        // A `.keras` file holds the kernel with its LoRA update added in.
        if self.writer.format == Format::Archive {
            self.ignore(&["lora_alpha", "lora_rank"]);
        }
        Activation::of_setting(self.value("activation"), self.writer)
    }

    fn window(&self, size_key: &'static str, axes: usize) -> Result<Window> {
        let each_axis = |key, default: &[u16]| {
            let numbers = match self.numbers(key)? {
                none if none.is_empty() => default.to_vec(),
                one if one.len() == 1 => one.repeat(axes),
                each => each,
            };
            ensure!(
                numbers.len() == axes && !numbers.contains(&0),
                "{key} is {numbers:?}"
            );
            Ok(numbers)
        };
        let (size, ones) = (each_axis(size_key, &[])?, vec![1; axes]);
        Ok(Window {
            strides: each_axis(
                "strides",
                if size_key == "pool_size" {
                    &size
                } else {
                    &ones
                },
            )?,
            dilations: each_axis("dilation_rate", &ones)?,
            padding: self.or("padding", Padding::Valid)?,
            size,
        })
    }

    fn convolution(&self, kernels: Kernels, axes: usize) -> Result<Kind> {
        if !matches!(kernels, Kernels::Ordinary { .. }) {
            self.only("groups", 1)?;
        }
        let (window, bias) = (
            self.window("kernel_size", axes)?,
            self.or("use_bias", true)?,
        );
        Ok(Kind::Convolution {
            kernels,
            window,
            bias,
            activation: self.kernel_activation()?,
        })
    }

    fn norm(&self) -> Result<Norm> {
        let [axis] = self.numbers("axis")?[..] else {
            bail!("it normalises over several axes")
        };
        let (scale, center) = (self.or("scale", true)?, self.or("center", true)?);
        Ok(Norm {
            axis,
            epsilon: self.or("epsilon", 1e-3)?,
            scale,
            center,
        })
    }

    fn margins(&self, key: &'static str, axes: usize) -> Result<Vec<[u16; 2]>> {
        let numbers = self.numbers(key)?;
        ensure!(numbers.len() == 2 * axes, "{key} is {numbers:?}");
        Ok(numbers.as_chunks().0.to_vec())
    }

    fn normalize(&self) -> Result<Kind> {
        self.only("invert", false)?;
        let given = [self.numbers("mean")?, self.numbers("variance")?];
        let axis = match self.numbers("axis")?[..] {
            [] => -1,
            [axis] => axis,
            _ => bail!("it has statistics along several axes"),
        };
        Ok(Kind::Normalize {
            axis,
            given: (!given[0].is_empty()).then_some(given),
        })
    }
}

/// Layers that are random only in Keras's training.
const RANDOM: [&str; 9] = [
    "AlphaDropout",
    "GaussianDropout",
    "GaussianNoise",
    "RandomBrightness",
    "RandomContrast",
    "RandomFlip",
    "RandomRotation",
    "RandomTranslation",
    "RandomZoom",
];

const RANDOM_SETTINGS: [&str; 13] = [
    "factor",
    "fill_mode",
    "fill_value",
    "height_factor",
    "interpolation",
    "mode",
    "noise_shape",
    "rate",
    "rng_type",
    "seed",
    "stddev",
    "value_range",
    "width_factor",
];

impl Kind {
    /// `None` is a class that is not supported, and an error is a setting that is not.
    pub fn parse(class: &str, config: Config) -> Result<Option<Self>> {
        let Some(kind) = Self::read(class, &config)? else {
            return Ok(None);
        };
        config.only("data_format", "channels_last".to_owned())?;
        if kind.only_moves_values() {
            config.allow_integers();
        }
        config.finish()?;
        Ok(Some(kind))
    }

    fn only_moves_values(&self) -> bool {
        matches!(
            self,
            Self::Input
                | Self::Identity
                | Self::Flatten
                | Self::Reshape(_)
                | Self::Permute(_)
                | Self::Pad(_)
                | Self::Crop(_)
                | Self::Concatenate { .. }
        )
    }

    fn read(class: &str, config: &Config) -> Result<Option<Self>> {
        let (class, is_transposed) = class
            .strip_suffix("Transpose")
            .filter(|stem| stem.starts_with("Conv"))
            .map_or((class, false), |stem| (stem, true));
        let (family, axes) = match (class.strip_suffix("1D"), class.strip_suffix("2D")) {
            (Some(family), _) => (family, 1),
            (_, Some(family)) => (family, 2),
            _ => (class, 0),
        };
        let merge = |op| Self::Merge {
            op,
            average: class == "Average",
        };
        let pool = |op| {
            anyhow::Ok(Self::Pool {
                op,
                window: config.window("pool_size", axes)?,
            })
        };
        let global_pool = |op| {
            anyhow::Ok(Self::GlobalPool {
                op,
                keep_axes: config.or("keepdims", false)?,
            })
        };
        Ok(Some(match (family, axes) {
            ("InputLayer", 0) => {
                config.ignore(&["batch_shape", "optional", "sparse"]);
                config.only("ragged", false)?;
                Self::Input
            }
            ("Identity" | "ActivityRegularization", 0) => {
                config.ignore(&["l1", "l2"]);
                Self::Identity
            }
            _ if RANDOM.contains(&class) => {
                config.ignore(&RANDOM_SETTINGS);
                Self::Random
            }
            ("Dropout", 0) | ("SpatialDropout", 1..) => {
                config.ignore(&["noise_shape", "seed"]);
                Self::Dropout {
                    rate: config.get("rate")?,
                }
            }
            ("Dense", 0) => Self::Dense {
                bias: config.or("use_bias", true)?,
                activation: config.kernel_activation()?,
            },
            ("EinsumDense", 0) => {
                config.ignore(&["output_shape"]);
                Self::EinsumDense {
                    equation: config.get("equation")?,
                    bias: !config.value("bias_axes").is_null(),
                    activation: config.kernel_activation()?,
                }
            }
            ("Embedding", 0) => {
                config.only("mask_zero", false)?;
                config.ignore(&["input_dim", "input_length", "output_dim"]);
                Self::Embedding
            }
            ("Bidirectional" | "GRU" | "LSTM", 0) => {
                Self::Recurrent(Recurrent::read(class, config)?)
            }
            ("UpSampling", 1..) => Self::Resize(Resize::by_factors(config, axes)?),
            ("Resizing", 0) => Self::Resize(Resize::to_size(config)?),
            ("GroupNormalization", 0) => Self::GroupNorm {
                norm: config.norm()?,
                groups: config.get("groups")?,
            },
            ("RMSNormalization", 0) => Self::RmsNorm(config.norm()?),
            ("Conv", 1..) if is_transposed => config.convolution(Kernels::Transposed, axes)?,
            ("Conv", 1..) => config.convolution(
                Kernels::Ordinary {
                    groups: config.or("groups", 1)?,
                },
                axes,
            )?,
            ("DepthwiseConv", 1..) => config.convolution(Kernels::Depthwise, axes)?,
            ("SeparableConv", 1..) => config.convolution(Kernels::Separable, axes)?,
            ("MaxPooling", 1..) => pool("MaxPool")?,
            ("AveragePooling", 1..) => pool("AveragePool")?,
            ("GlobalMaxPooling", 1..) => global_pool("GlobalMaxPool")?,
            ("GlobalAveragePooling", 1..) => global_pool("GlobalAveragePool")?,
            ("BatchNormalization" | "BatchNormalizationV1" | "SyncBatchNormalization", 0) => {
                config.only("renorm", false)?;
                config.ignore(&[
                    "fused",
                    "renorm_clipping",
                    "renorm_momentum",
                    "synchronized",
                ]);
                Self::BatchNorm {
                    norm: config.norm()?,
                    momentum: config.or("momentum", 0.99)?,
                }
            }
            ("LayerNormalization", 0) => {
                config.only("rms_scaling", false)?;
                Self::LayerNorm(config.norm()?)
            }
            ("Rescaling", 0) => Self::Rescale {
                scale: config.vector("scale")?,
                offset: config.vector("offset")?,
            },
            ("Normalization", 0) => config.normalize()?,
            ("Flatten", 0) => Self::Flatten,
            ("Reshape", 0) => Self::Reshape(config.get("target_shape")?),
            ("Permute", 0) => Self::Permute(config.get("dims")?),
            ("ZeroPadding", 1..) => Self::Pad(config.margins("padding", axes)?),
            ("Cropping", 1..) => Self::Crop(config.margins("cropping", axes)?),
            ("Add" | "Average", 0) => merge("Add"),
            ("Subtract", 0) => merge("Sub"),
            ("Multiply", 0) => merge("Mul"),
            ("Maximum", 0) => merge("Max"),
            ("Minimum", 0) => merge("Min"),
            ("Concatenate", 0) => Self::Concatenate {
                axis: config.or("axis", -1)?,
            },
            _ => match Activation::of_layer(class, config)? {
                Some(activation) => Self::Activation(activation),
                None => return arithmetic::operation(class, config),
            },
        }))
    }

    /// The names of the layer's weights, in the order that Keras stores them, and how many of the
    /// first are trainable.
    pub fn weights(&self) -> (Vec<&'static str>, usize) {
        let bias = |used: bool| used.then_some("bias");
        let affine = |norm: &Norm| [norm.scale.then_some("gamma"), norm.center.then_some("beta")];
        let (trainable, others): (Vec<_>, &[_]) = match self {
            Self::Convolution {
                kernels: Kernels::Separable,
                bias: used,
                ..
            } => (
                vec![
                    Some("depthwise_kernel"),
                    Some("pointwise_kernel"),
                    bias(*used),
                ],
                &[],
            ),
            Self::Dense { bias: used, .. }
            | Self::EinsumDense { bias: used, .. }
            | Self::Convolution { bias: used, .. } => (vec![Some("kernel"), bias(*used)], &[]),
            Self::BatchNorm { norm, .. } => {
                (affine(norm).into(), &["moving_mean", "moving_variance"])
            }
            Self::LayerNorm(norm) | Self::GroupNorm { norm, .. } => (affine(norm).into(), &[]),
            Self::RmsNorm(_) => (vec![Some("scale")], &[]),
            Self::Embedding => (vec![Some("embeddings")], &[]),
            Self::Recurrent(layer) => (
                layer
                    .weights()
                    .iter()
                    .map(|(name, _)| Some(*name))
                    .collect(),
                &[],
            ),
            Self::Normalize { given: None, .. } => (vec![], &["mean", "variance", "count"]),
            _ => (vec![], &[]),
        };
        let trainable: Vec<_> = trainable.into_iter().flatten().collect();
        ([&trainable, others].concat(), trainable.len())
    }
}
