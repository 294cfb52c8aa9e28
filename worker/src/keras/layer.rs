//! What each supported Keras layer does, out of its class name and configuration.

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::activation::Activation;
use crate::data::excerpt;

pub enum Kind {
    Input,
    /// A layer that acts only in Keras's training, such as augmentation.
    Identity,
    Activation(Activation),
    Dropout {
        rate: f32,
    },
    Dense {
        bias: bool,
        activation: Activation,
    },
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

/// A layer's `config` object, and the major version of the Keras that wrote it.
#[derive(Clone, Copy)]
pub struct Config<'a> {
    pub values: &'a Value,
    pub version: u32,
}

impl Config<'_> {
    pub fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let value = plain(&self.values[key]);
        serde_json::from_value(value.clone())
            .with_context(|| format!("{key} is {}", excerpt(&value.to_string())))
    }

    pub fn or<T: DeserializeOwned>(self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    fn get<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.optional(key)?
            .with_context(|| format!("{key} is missing"))
    }

    /// A number, or numbers in lists of any depth.
    fn numbers<T: DeserializeOwned>(self, key: &str) -> Result<Vec<T>> {
        fn leaves(value: Value) -> Vec<Value> {
            match value {
                Value::Array(items) => items.into_iter().flat_map(leaves).collect(),
                Value::Null => vec![],
                number => vec![number],
            }
        }
        let numbers = leaves(plain(&self.values[key]));
        serde_json::from_value(numbers.into())
            .with_context(|| format!("{key} is not numbers in range"))
    }

    fn activation(self) -> Result<Activation> {
        Activation::of_setting(&self.values["activation"], self.version)
    }

    fn window(self, size_key: &str, axes: usize) -> Result<Window> {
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

    fn convolution(self, kernels: Kernels, axes: usize) -> Result<Kind> {
        let (window, bias) = (
            self.window("kernel_size", axes)?,
            self.or("use_bias", true)?,
        );
        Ok(Kind::Convolution {
            kernels,
            window,
            bias,
            activation: self.activation()?,
        })
    }

    fn norm(self) -> Result<Norm> {
        let [axis] = self.numbers("axis")?[..] else {
            bail!("it normalises over several axes")
        };
        ensure!(
            !self.or("renorm", false)? && !self.or("rms_scaling", false)?,
            "it is a variant of the layer"
        );
        let (scale, center) = (self.or("scale", true)?, self.or("center", true)?);
        Ok(Norm {
            axis,
            epsilon: self.or("epsilon", 1e-3)?,
            scale,
            center,
        })
    }

    fn margins(self, key: &str, axes: usize) -> Result<Vec<[u16; 2]>> {
        let numbers = self.numbers(key)?;
        ensure!(numbers.len() == 2 * axes, "{key} is {numbers:?}");
        Ok(numbers.as_chunks().0.to_vec())
    }

    fn normalize(self) -> Result<Kind> {
        ensure!(!self.or("invert", false)?, "it is inverted");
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

/// A value without the wrappers that Keras puts round tuples and arrays.
fn plain(value: &Value) -> Value {
    match (value, value["class_name"].as_str()) {
        (_, Some("__tuple__")) => plain(value.get("items").unwrap_or(&value["config"]["value"])),
        (_, Some("__numpy__" | "__tensor__")) => plain(&value["config"]["value"]),
        (_, Some("TensorShape")) => plain(&value["items"]),
        (Value::Array(items), _) => items.iter().map(plain).collect(),
        _ => value.clone(),
    }
}

const TRAINING_ONLY: [&str; 11] = [
    "ActivityRegularization",
    "AlphaDropout",
    "GaussianDropout",
    "GaussianNoise",
    "Identity",
    "RandomBrightness",
    "RandomContrast",
    "RandomFlip",
    "RandomRotation",
    "RandomTranslation",
    "RandomZoom",
];

impl Kind {
    /// `None` is a class that is not supported, and an error is a setting that is not.
    pub fn parse(class: &str, config: Config) -> Result<Option<Self>> {
        ensure!(
            config.values["data_format"] != "channels_first",
            "it has channels first"
        );
        ensure!(
            config.values["quantization_config"].is_null(),
            "it is quantized"
        );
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
            ("InputLayer", 0) => Self::Input,
            _ if TRAINING_ONLY.contains(&class) => Self::Identity,
            ("Dropout", 0) | ("SpatialDropout", 1..) => Self::Dropout {
                rate: config.get("rate")?,
            },
            ("Dense", 0) => Self::Dense {
                bias: config.or("use_bias", true)?,
                activation: config.activation()?,
            },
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
                Self::BatchNorm {
                    norm: config.norm()?,
                    momentum: config.or("momentum", 0.99)?,
                }
            }
            ("LayerNormalization", 0) => Self::LayerNorm(config.norm()?),
            ("Rescaling", 0) => Self::Rescale {
                scale: config.numbers("scale")?,
                offset: config.numbers("offset")?,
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
            _ => return Ok(Activation::of_layer(class, config)?.map(Self::Activation)),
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
            Self::Dense { bias: used, .. } | Self::Convolution { bias: used, .. } => {
                (vec![Some("kernel"), bias(*used)], &[])
            }
            Self::BatchNorm { norm, .. } => {
                (affine(norm).into(), &["moving_mean", "moving_variance"])
            }
            Self::LayerNorm(norm) => (affine(norm).into(), &[]),
            Self::Normalize { given: None, .. } => (vec![], &["mean", "variance", "count"]),
            _ => (vec![], &[]),
        };
        let trainable: Vec<_> = trainable.into_iter().flatten().collect();
        ([&trainable, others].concat(), trainable.len())
    }
}
