//! The settings of a layer or a model. Whichever of them nothing has read is refused.

use std::cell::RefCell;
use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::data::excerpt;

/// What wrote a file. The same words mean different things from one to the next.
#[derive(Clone, Copy)]
pub struct Writer {
    pub major: u32,
    pub minor: u32,
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Archive,
    Hdf5,
}

impl Writer {
    pub fn new(keras_version: Option<&str>, format: Format) -> Self {
        let number = |place| keras_version?.split('.').nth(place)?.parse().ok();
        Self {
            major: number(0).unwrap_or(2),
            minor: number(1).unwrap_or(0),
            format,
        }
    }
}

/// Any layer may have these, and they change no value that it computes.
const HARMLESS: [&str; 6] = [
    "autocast",
    "batch_input_shape",
    "dynamic",
    "input_dtype",
    "name",
    "trainable",
];
/// These say how Keras would start and train a weight, which `train`'s options say here.
const HARMLESS_ENDINGS: [&str; 3] = ["_constraint", "_initializer", "_regularizer"];

/// All of these are computed in `float32`.
const FLOAT_POLICIES: [&str; 6] = [
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "mixed_bfloat16",
    "mixed_float16",
];

/// A `config` object, and which of its settings have been read.
pub struct Config<'a> {
    values: &'a Value,
    pub writer: Writer,
    read: RefCell<HashSet<&'static str>>,
}

impl<'a> Config<'a> {
    pub fn new(values: &'a Value, writer: Writer) -> Self {
        Self {
            values,
            writer,
            read: RefCell::default(),
        }
    }

    pub fn value(&self, key: &'static str) -> &'a Value {
        self.ignore(&[key]);
        &self.values[key]
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &'static str) -> Result<Option<T>> {
        let value = plain(self.value(key));
        serde_json::from_value(value.clone())
            .with_context(|| format!("{key} is {}", excerpt(&value.to_string())))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &'static str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &'static str) -> Result<T> {
        self.optional(key)?
            .with_context(|| format!("{key} is missing"))
    }

    /// A number, or a list of them that may be wrapped in more lists.
    pub fn vector<T: DeserializeOwned>(&self, key: &'static str) -> Result<Vec<T>> {
        let value = plain(self.value(key));
        let mut inner = &value;
        while let Some([only]) = inner.as_array().map(Vec::as_slice) {
            inner = only;
        }
        ensure!(!inner[0].is_array(), "{key} is not along the last axis");
        self.numbers(key)
    }

    /// A number, or numbers in lists of any depth.
    pub fn numbers<T: DeserializeOwned>(&self, key: &'static str) -> Result<Vec<T>> {
        fn leaves(value: Value) -> Vec<Value> {
            match value {
                Value::Array(items) => items.into_iter().flat_map(leaves).collect(),
                Value::Null => vec![],
                number => vec![number],
            }
        }
        let numbers = leaves(plain(self.value(key)));
        serde_json::from_value(numbers.into())
            .with_context(|| format!("{key} is not numbers in range"))
    }

    /// Accepts settings that change no value, or that the shapes of the weights repeat.
    pub fn ignore(&self, keys: &[&'static str]) {
        self.read.borrow_mut().extend(keys);
    }

    /// Refuses any other value of a setting whose default alone is implemented.
    pub fn only<T: DeserializeOwned + PartialEq>(
        &self,
        key: &'static str,
        default: T,
    ) -> Result<()> {
        ensure!(
            self.optional(key)?.is_none_or(|value: T| value == default),
            "{key} is {}",
            excerpt(&self.values[key].to_string())
        );
        Ok(())
    }

    /// Accepts a type of whole numbers, for a layer that computes nothing with its input.
    pub fn allow_integers(&self) {
        let name = self.policy().trim_start_matches('u');
        if ["bool", "int8", "int16", "int32", "int64"].contains(&name) {
            self.ignore(&["dtype"]);
        }
    }

    /// The name of the dtype policy, or of its class if it has none.
    fn policy(&self) -> &'a str {
        let policy = &self.values["dtype"];
        [policy, &policy["config"]["name"], &policy["class_name"]]
            .into_iter()
            .find_map(Value::as_str)
            .unwrap_or("float32")
    }

    /// Refuses the first setting that has a value and was not read.
    pub fn finish(self) -> Result<()> {
        let read = self.read.borrow();
        for (key, value) in self.values.as_object().into_iter().flatten() {
            let is_harmless = HARMLESS.contains(&&**key)
                || HARMLESS_ENDINGS.iter().any(|ending| key.ends_with(ending));
            match &**key {
                key if value.is_null() || is_harmless || read.contains(key) => {}
                "dtype" if FLOAT_POLICIES.contains(&self.policy()) => {}
                "dtype" => bail!("dtype is {}", excerpt(self.policy())),
                key if value.is_object() => bail!("it has a {}", excerpt(key)),
                key => bail!("{} is {}", excerpt(key), excerpt(&value.to_string())),
            }
        }
        Ok(())
    }
}

/// The package that a saved class or function is from, if the file tells. A script's own is `""`.
pub fn package(object: &Value) -> Option<&str> {
    let module = object.get("module")?.as_str().unwrap_or_default();
    // Many releases give this as the module of every function.
    module.split('.').next().filter(|&name| name != "builtins")
}

/// Whether a saved class or function is the user's or another library's, whatever its name.
pub fn is_custom(object: &Value) -> bool {
    package(object).is_some_and(|name| !["keras", "tf_keras", "tensorflow"].contains(&name))
}

/// A value without the wrappers that Keras puts round tuples and arrays.
pub fn plain(value: &Value) -> Value {
    match (value, value["class_name"].as_str()) {
        (_, Some("__tuple__")) => plain(value.get("items").unwrap_or(&value["config"]["value"])),
        (_, Some("__numpy__" | "__tensor__")) => plain(&value["config"]["value"]),
        (_, Some("TensorShape")) => plain(&value["items"]),
        (Value::Array(items), _) => items.iter().map(plain).collect(),
        _ => value.clone(),
    }
}
