//! Copying a graph into a new one, with changes on the way. Tensors keep their names.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use poprun_runtime::{Builder, Graph, Node, Tensor, TensorId, TensorInfo};

/// The ops that `results` depend on, in their order, and every tensor that those read.
pub fn needed_by<'a>(graph: &'a Graph, results: &[TensorId]) -> (Vec<&'a Node>, HashSet<TensorId>) {
    let mut needed: HashSet<TensorId> = results.iter().copied().collect();
    let mut nodes = Vec::new();
    for node in graph.nodes().iter().rev() {
        if node.outputs().iter().any(|output| needed.contains(output)) {
            needed.extend(node.inputs().iter().flatten());
            nodes.push(node);
        }
    }
    nodes.reverse();
    (nodes, needed)
}

pub struct Rewriter<'a> {
    source: &'a Graph,
    pub builder: Builder,
    copies: HashMap<TensorId, TensorId>,
}

impl<'a> Rewriter<'a> {
    /// Copies every input, and the weights that `results` need, each with the value that `value`
    /// gives it. Returns the ops that `results` need, for [`Self::add`].
    pub fn new(
        source: &'a Graph,
        results: &[TensorId],
        value: impl Fn(&TensorInfo, &Tensor) -> Tensor,
    ) -> Result<(Self, Vec<&'a Node>)> {
        let (nodes, _) = needed_by(source, results);
        let mut this = Self {
            source,
            builder: Builder::new(),
            copies: HashMap::new(),
        };
        for input in source.inputs() {
            let copy = this
                .builder
                .input(input.name(), input.dtype(), input.shape())?;
            this.copies.insert(input.id(), copy);
        }
        for &id in nodes
            .iter()
            .flat_map(|node| node.inputs().iter().flatten())
            .chain(results)
        {
            let info = source.info(id)?;
            if let Some(old) = info.value().filter(|_| !this.copies.contains_key(&id)) {
                let copy = match info.is_variable() {
                    true => this.builder.variable(info.name(), value(info, old))?,
                    false => this.builder.constant(info.name(), old.clone())?,
                };
                this.copies.insert(id, copy);
            }
        }
        Ok((this, nodes))
    }

    /// The copy of a tensor of the source.
    pub fn copy_of(&self, id: TensorId) -> Result<TensorId> {
        self.copies
            .get(&id)
            .copied()
            .context("a tensor is used before it is made")
    }

    /// Copies `node`. `feed` gets each input of the source and its copy, and gives the one to use.
    pub fn add(
        &mut self,
        node: &Node,
        mut feed: impl FnMut(&mut Builder, &TensorInfo, TensorId) -> Result<TensorId>,
    ) -> Result<()> {
        let mut input = |id| {
            let copy = self.copy_of(id)?;
            feed(&mut self.builder, self.source.info(id)?, copy)
        };
        let inputs: Vec<_> = node
            .inputs()
            .iter()
            .map(|id| id.map(&mut input).transpose())
            .collect::<Result<_>>()?;
        let outputs = self.builder.node(
            node.op_type(),
            &inputs,
            node.attributes().clone(),
            node.outputs().len(),
        )?;
        for (&id, copy) in node.outputs().iter().zip(outputs) {
            self.builder.rename(copy, self.source.info(id)?.name())?;
            self.copies.insert(id, copy);
        }
        Ok(())
    }
}
