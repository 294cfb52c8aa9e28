//! The ops of a model by the branch of an `If` that they are in.

use super::{BRANCHES, Model, Op};
use crate::Attribute;
use crate::error::{Result, invalid};
use std::collections::HashMap;

pub(super) struct Branches<'a>(HashMap<usize, Vec<&'a Op>>);

impl<'a> Branches<'a> {
    pub(super) fn of(model: &'a Model) -> Self {
        let mut ops = HashMap::<_, Vec<_>>::new();
        for op in &model.ops {
            ops.entry(op.branch).or_default().push(op);
        }
        Self(ops)
    }

    /// The ops of a branch, in order. They are handed out once, so no walk can go round in a circle.
    pub(super) fn take(&mut self, branch: usize) -> Vec<&'a Op> {
        self.0.remove(&branch).unwrap_or_default()
    }
}

impl Op {
    /// The number and the results of an `If`'s branch: 0 is for a true condition, and 1 for a false.
    pub(super) fn side(&self, side: usize) -> Result<(usize, &[String])> {
        let count = self.outputs.len();
        let results = self.inputs.get(1 + side * count..1 + (side + 1) * count);
        match (self.attributes.get(BRANCHES[side]), results) {
            (Some(&Attribute::Int(number)), Some(results)) => Ok((number as usize, results)),
            _ => Err(invalid!("an If can only come from a file")),
        }
    }
}
