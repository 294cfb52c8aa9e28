//! The ONNX model under construction.
//!
//! Keras has channels last and ONNX has them first. A tensor stays in whichever order its last
//! operator gave it, and is transposed only when the next one needs the other.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use ndarray::{ArrayD, ArrayViewD, arr0, arr1};
use poprun_runtime::onnx::Model;
use poprun_runtime::{Attribute, DType, Tensor};

const RANK_MAX: usize = 8;

pub type Attributes = Vec<(&'static str, Attribute)>;

/// A tensor, by its place in [`Nodes::names`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(usize);

/// A tensor that passes between layers.
#[derive(Clone, Copy)]
pub struct Flow {
    pub id: Id,
    pub rank: usize,
    /// Whether the axis that Keras has last is stored second.
    pub channels_first: bool,
}

impl Flow {
    /// A tensor whose axes are in Keras's order.
    pub fn plain(id: Id, rank: usize) -> Self {
        Self {
            id,
            rank,
            channels_first: false,
        }
    }

    /// A Keras axis, counted from the front.
    pub fn axis(self, axis: i64) -> Result<usize> {
        let from_front = if axis < 0 {
            axis + self.rank as i64
        } else {
            axis
        };
        ensure!(
            (1..self.rank as i64).contains(&from_front),
            "axis {axis} is no axis of a sample"
        );
        Ok(from_front as usize)
    }

    /// Where a Keras axis is stored.
    pub fn stored_axis(self, axis: i64) -> Result<i64> {
        Ok(match self.axis(axis)? {
            axis if !self.channels_first => axis as i64,
            axis if axis == self.rank - 1 => 1,
            axis => axis as i64 + 1,
        })
    }
}

struct Node {
    op: &'static str,
    inputs: Vec<Id>,
    output: Id,
    attributes: Attributes,
}

pub struct Nodes {
    model: Model,
    /// These join the model at the end, when the outputs have their names.
    nodes: Vec<Node>,
    inputs: Vec<(Id, Vec<Option<usize>>)>,
    outputs: Vec<Id>,
    names: Vec<String>,
    taken: HashSet<String>,
    /// The path of the layer that is being written.
    layer: String,
    /// Whether Keras trains that layer.
    is_trainable: bool,
    variables: HashMap<String, Id>,
}

impl Nodes {
    pub fn new() -> Self {
        Self {
            model: Model::new(),
            nodes: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            names: Vec::new(),
            taken: HashSet::new(),
            layer: String::new(),
            is_trainable: true,
            variables: HashMap::new(),
        }
    }

    pub fn enter(&mut self, layer: &str, is_trainable: bool) {
        (self.layer, self.is_trainable) = (layer.into(), is_trainable);
    }

    fn claim(&mut self, mut name: String) -> String {
        while !self.taken.insert(name.clone()) {
            name = format!("{name}_{}", self.taken.len());
        }
        name
    }

    fn tensor(&mut self, name: String) -> Id {
        let name = self.claim(name);
        self.names.push(name);
        Id(self.names.len() - 1)
    }

    pub fn input(&mut self, name: &str, batch_shape: &[Option<usize>]) -> Result<Flow> {
        let rank = batch_shape.len();
        ensure!((1..=RANK_MAX).contains(&rank), "an input has {rank} axes");
        let (id, shape) = (
            self.tensor(name.into()),
            [&[None], &batch_shape[1..]].concat(),
        );
        self.inputs.push((id, shape));
        Ok(Flow::plain(id, rank))
    }

    pub fn output(&mut self, name: &str, flow: Flow) {
        let mut flow = self.arrange(flow, false);
        if self.outputs.contains(&flow.id) || !self.nodes.iter().any(|node| node.output == flow.id)
        {
            flow = self.map("Identity", flow, &[], vec![]);
        }
        self.names[flow.id.0] = self.claim(name.into());
        self.outputs.push(flow.id);
    }

    /// A weight of the present layer. Every call of a shared layer gets the same one.
    pub fn variable(&mut self, name: &str, value: ArrayViewD<f32>) -> Id {
        let name = format!("{}/{name}", self.layer);
        if let Some(&id) = self.variables.get(&name) {
            return id;
        }
        let id = self.tensor(name.clone());
        self.model.add_weight(
            &self.names[id.0],
            Tensor::from(value.as_standard_layout().into_owned()),
        );
        if !self.is_trainable {
            self.freeze(id);
        }
        self.variables.insert(name, id);
        id
    }

    /// Marks a variable as one that Keras does not change in training.
    pub fn freeze(&mut self, variable: Id) {
        let frozen = self.model.freeze(&self.names[variable.0]);
        frozen.expect("a variable is a weight of the model");
    }

    fn fixed(&mut self, value: Tensor) -> Id {
        let id = self.tensor(format!("{}/constant", self.layer));
        self.model.add_constant(&self.names[id.0], value);
        id
    }

    pub fn constant(&mut self, shape: &[usize], values: Vec<f32>) -> Id {
        self.fixed(
            ArrayD::from_shape_vec(shape, values)
                .expect("a value for each place")
                .into(),
        )
    }

    pub fn scalar(&mut self, value: f32) -> Id {
        self.fixed(arr0(value).into())
    }

    pub fn integers(&mut self, values: Vec<i64>) -> Id {
        self.fixed(arr1(&values).into())
    }

    pub fn index(&mut self, value: i64) -> Id {
        self.fixed(arr0(value).into())
    }

    /// An optional input that is left out.
    pub fn absent(&mut self) -> Id {
        self.names.push(String::new());
        Id(self.names.len() - 1)
    }

    /// A node whose result has the rank and order of its first input.
    pub fn map(
        &mut self,
        op: &'static str,
        x: Flow,
        others: &[Id],
        attributes: Attributes,
    ) -> Flow {
        let output = self.tensor(format!("{}/{op}", self.layer));
        self.nodes.push(Node {
            op,
            inputs: [&[x.id], others].concat(),
            output,
            attributes,
        });
        Flow { id: output, ..x }
    }

    pub fn arrange(&mut self, x: Flow, channels_first: bool) -> Flow {
        if x.rank <= 2 || x.channels_first == channels_first {
            return x;
        }
        let mut order: Vec<i64> = (0..x.rank as i64).collect();
        if channels_first {
            order[1..].rotate_right(1)
        } else {
            order[1..].rotate_left(1)
        }
        Flow {
            channels_first,
            ..self.map("Transpose", x, &[], vec![("perm", order.into())])
        }
    }

    pub fn finish(mut self) -> Model {
        let name = |id: &Id| self.names[id.0].as_str();
        for (id, shape) in &self.inputs {
            // Only an embedding casts. Token numbers must not be scaled as pixels are.
            let readers = Vec::from_iter(self.nodes.iter().filter(|node| node.inputs.contains(id)));
            let holds_tokens = !readers.is_empty() && readers.iter().all(|node| node.op == "Cast");
            let dtype = if holds_tokens { DType::I64 } else { DType::F32 };
            self.model.add_input(name(id), dtype, shape);
        }
        for Node {
            op,
            inputs,
            output,
            attributes,
        } in self.nodes
        {
            let settings = poprun_runtime::Attributes::new();
            let settings = attributes
                .into_iter()
                .fold(settings, |all, (key, value)| all.with(key, value));
            self.model.add_node(
                op,
                &Vec::from_iter(inputs.iter().map(name)),
                &[name(&output)],
                settings,
            );
        }
        for output in &self.outputs {
            self.model.add_output(name(output));
        }
        self.model
    }
}
