//! The settings of an op, by ONNX's names.

use crate::tensor::Tensor;
use std::collections::BTreeMap;

/// One setting of an op.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// A whole number, or a switch as 0 or 1.
    Int(i64),
    /// A number.
    Float(f32),
    /// A word.
    Text(String),
    /// A list of whole numbers.
    Ints(Vec<i64>),
    /// A list of numbers.
    Floats(Vec<f32>),
    /// A tensor.
    Tensor(Tensor),
    /// A list of words.
    Texts(Vec<String>),
}

macro_rules! attribute_from {
    ($($source:ty => $variant:ident),+) => {$(
        impl From<$source> for Attribute {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )+};
}

attribute_from!(
    i64 => Int, i32 => Int, bool => Int, f32 => Float, &str => Text, String => Text,
    Vec<i64> => Ints, &[i64] => Ints, Vec<f32> => Floats, Tensor => Tensor,
    Vec<String> => Texts
);

impl<const N: usize> From<[i64; N]> for Attribute {
    fn from(values: [i64; N]) -> Self {
        Self::Ints(values.into())
    }
}

/// The settings of an op: `Attributes::new().with("pads", [1, 1, 1, 1])`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes(pub(crate) BTreeMap<String, Attribute>);

impl Attributes {
    /// No settings: the op's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds or replaces a setting.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.0.insert(name.to_owned(), value.into());
        self
    }

    /// The setting of this name.
    pub fn get(&self, name: &str) -> Option<&Attribute> {
        self.0.get(name)
    }
}
