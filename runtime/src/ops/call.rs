//! One use of an op: checked access to its inputs and attributes.

use crate::cpu::walk::MAX_RANK;
use crate::error::{Error, Result, ensure, invalid, unsupported};
use crate::graph::{Attribute, Graph, Node, Role};
use crate::program::Value;
use crate::tensor::{DType, Words};

pub(crate) struct Call<'a> {
    pub(super) graph: &'a Graph,
    pub(super) node: &'a Node,
    pub(super) inputs: &'a [Option<Value>],
    pub(super) output_count: usize,
}

fn wrong_kind(name: &str, kind: &str) -> Error {
    invalid!("attribute `{name}` must be {kind}")
}

impl Call<'_> {
    pub(super) fn optional(&self, index: usize) -> Option<&Value> {
        self.inputs.get(index)?.as_ref()
    }

    pub(super) fn input(&self, index: usize) -> Result<&Value> {
        self.optional(index)
            .ok_or_else(|| invalid!("input {index} is missing"))
    }

    /// An input of a float type.
    pub(super) fn float_input(&self, index: usize) -> Result<&Value> {
        let value = self.input(index)?;
        ensure!(
            value.dtype.is_float(),
            "input {index} must hold floats, not {}",
            value.dtype
        );
        Ok(value)
    }

    /// An input of an integer type.
    pub(super) fn int_input(&self, index: usize) -> Result<&Value> {
        let value = self.input(index)?;
        ensure!(
            !value.dtype.is_float(),
            "input {index} must hold integers, not {}",
            value.dtype
        );
        Ok(value)
    }

    /// The float type that all inputs share.
    pub(super) fn float_type(&self) -> Result<DType> {
        self.float_input(0)?;
        self.shared_type()
    }

    /// The type that all inputs share.
    pub(super) fn shared_type(&self) -> Result<DType> {
        let dtype = self.input(0)?.dtype;
        for other in self.inputs.iter().flatten() {
            ensure!(
                other.dtype == dtype,
                "its inputs mix {dtype} and {}; cast one",
                other.dtype
            );
        }
        Ok(dtype)
    }

    /// The contents of an input that decides a shape, if it is given.
    pub(super) fn constant(&self, index: usize) -> Result<Option<Words>> {
        let Some(Some(id)) = self.node.inputs.get(index) else {
            return Ok(None);
        };
        match &self.graph.tensors[id.index].role {
            Role::Constant(value) => Ok(Some(value.to_words())),
            _ => Err(unsupported!(
                "input {index} must be a constant, since shapes are fixed"
            )),
        }
    }

    pub(super) fn constant_ints(&self, index: usize) -> Result<Option<Vec<i64>>> {
        match self.constant(index)? {
            Some(Words::Int(values)) => Ok(Some(values)),
            Some(Words::Float(_)) => Err(invalid!("input {index} must hold integers")),
            None => Ok(None),
        }
    }

    pub(super) fn constant_floats(&self, index: usize) -> Result<Option<Vec<f32>>> {
        match self.constant(index)? {
            Some(Words::Float(values)) => Ok(Some(values)),
            Some(Words::Int(_)) => Err(invalid!("input {index} must hold floats")),
            None => Ok(None),
        }
    }

    pub(super) fn constant_int(&self, index: usize) -> Result<Option<i64>> {
        let values = self.constant_ints(index)?;
        let is_single = values.as_ref().is_none_or(|values| values.len() == 1);
        ensure!(is_single, "input {index} must be one whole number");
        Ok(values.map(|values| values[0]))
    }

    pub(super) fn constant_shape(&self, index: usize) -> Result<Vec<usize>> {
        let sizes = self.constant_ints(index)?.unwrap_or_default();
        let shape: Result<Vec<usize>, _> = sizes.iter().map(|&size| size.try_into()).collect();
        let shape = shape.map_err(|_| invalid!("input {index} has a negative size: {sizes:?}"))?;
        self.checked_len(&shape)?;
        Ok(shape)
    }

    /// An input's value, if it is a constant of one element.
    pub(super) fn known_number(&self, index: usize) -> Option<f32> {
        self.optional(index).filter(|value| value.len() == 1)?;
        match self.constant(index).ok()?? {
            Words::Float(values) => Some(values[0]),
            Words::Int(values) => Some(values[0] as f32),
        }
    }

    /// The element count of a shape that the op is about to make, if it is within the limits.
    pub(super) fn checked_len(&self, shape: &[usize]) -> Result<usize> {
        self.graph.checked_len(shape)
    }

    pub(super) fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.node.attributes.get(name)
    }

    pub(super) fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        match self.attribute(name) {
            Some(Attribute::Int(value)) => Ok(Some(*value)),
            Some(_) => Err(wrong_kind(name, "a whole number")),
            None => Ok(None),
        }
    }

    pub(super) fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    /// A count of at least `least`.
    pub(super) fn count(&self, name: &str, default: usize, least: usize) -> Result<usize> {
        bounded(name, self.int(name, default as i64)?, least)
    }

    pub(super) fn float(&self, name: &str, default: f32) -> Result<f32> {
        match self.attribute(name) {
            Some(Attribute::Float(value)) => Ok(*value),
            Some(Attribute::Int(value)) => Ok(*value as f32),
            Some(_) => Err(wrong_kind(name, "a number")),
            None => Ok(default),
        }
    }

    pub(super) fn ints(&self, name: &str) -> Result<Option<&[i64]>> {
        match self.attribute(name) {
            Some(Attribute::Ints(values)) => Ok(Some(values)),
            Some(_) => Err(wrong_kind(name, "a list of whole numbers")),
            None => Ok(None),
        }
    }

    /// A list of `len` counts of at least `least`, which is also their default.
    pub(super) fn counts(&self, name: &str, len: usize, least: usize) -> Result<Vec<usize>> {
        let Some(values) = self.ints(name)? else {
            return Ok(vec![least; len]);
        };
        ensure!(
            values.len() == len,
            "attribute `{name}` needs {len} values, not {values:?}"
        );
        values
            .iter()
            .map(|&value| bounded(name, value, least))
            .collect()
    }

    /// One of `choices`; the first is the default.
    pub(super) fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let found = match self.attribute(name) {
            Some(Attribute::Text(text)) => choices.iter().find(|choice| *choice == text),
            Some(_) => None,
            None => choices.first(),
        };
        found
            .copied()
            .ok_or_else(|| wrong_kind(name, &format!("one of {choices:?}")))
    }

    /// The axes given as the attribute `axes` or as the constant input `index`.
    pub(super) fn named_axes(&self, index: usize) -> Result<Option<Vec<i64>>> {
        let from_attribute = self.ints("axes")?.map(<[i64]>::to_vec);
        let from_input = self.constant_ints(index)?;
        ensure!(
            from_attribute.is_none() || from_input.is_none(),
            "give its axes as the attribute `axes` or as input {index}, not both"
        );
        Ok(from_input.or(from_attribute))
    }

    /// [`named_axes`](Self::named_axes) of a tensor of `rank`.
    pub(super) fn axes(&self, index: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        let named = self.named_axes(index)?;
        named.map(|axes| resolve_axes(&axes, rank)).transpose()
    }
}

fn bounded(name: &str, value: i64, least: usize) -> Result<usize> {
    let most = i64::from(i32::MAX);
    ensure!(
        (least as i64..=most).contains(&value),
        "attribute `{name}` must be from {least} to {most}, not {value}"
    );
    Ok(value as usize)
}

/// An axis of a tensor of `rank`; a negative one counts from the end.
pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    ensure!(
        (-(rank as i64)..rank as i64).contains(&axis),
        "there is no axis {axis} among {rank}"
    );
    Ok(axis.rem_euclid(rank as i64) as usize)
}

pub(super) fn resolve_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    ensure!(
        rank <= MAX_RANK,
        "a tensor has at most {MAX_RANK} axes, not {rank}"
    );
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        ensure!(
            !resolved.contains(&axis),
            "axis {axis} is named twice in {axes:?}"
        );
        resolved.push(axis);
    }
    Ok(resolved)
}
