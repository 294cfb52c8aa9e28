//! From a [`Graph`] to a [`Model`] that uses only ONNX's own ops.

use super::{MAIN_BRANCH, Model, OWN_LOSSES, Op, Port, tensors};
use crate::error::{Result, ensure};
use crate::graph::Role;
use crate::{Attribute, Attributes, DType, Graph, TensorId, TensorInfo};
use ndarray::{Array1, arr0, arr1};
use std::collections::HashSet;
use std::sync::Arc;

impl Model {
    /// What the marked outputs of `graph` depend on, with its variables' initial values.
    ///
    /// The batch size is symbolic, unless the graph works for its own alone.
    pub fn from_graph(graph: &Graph) -> Result<Self> {
        ensure!(
            !graph.outputs().is_empty(),
            "the graph has no output; mark one with `Builder::output`"
        );
        let fixed = Self::transcribe(graph)?;
        if !fixed.takes_another_batch_size(graph.batch_size()) {
            return Ok(fixed);
        }
        let mut open = fixed.clone();
        open.open_batch(graph);
        Ok(match open.declared_outputs() {
            Ok(outputs) => Self { outputs, ..open },
            Err(_) => fixed,
        })
    }

    fn transcribe(graph: &Graph) -> Result<Self> {
        let name = |id: TensorId| graph.tensors[id.index].name.clone();
        let port = |info: &TensorInfo| {
            let shape: Vec<_> = info.shape.iter().copied().map(Some).collect();
            Port::new(&info.name, info.dtype, &shape)
        };
        let mut model = Self::new();
        let outputs = graph.outputs().iter();
        model.outputs = outputs.map(|id| port(&graph.tensors[id.index])).collect();
        model.ops = Vec::from_iter(graph.nodes.iter().map(|node| {
            Op {
                op_type: node.op_type().to_owned(),
                inputs: node
                    .inputs
                    .iter()
                    .map(|id| id.map(name).unwrap_or_default())
                    .collect(),
                outputs: node.outputs.iter().copied().map(name).collect(),
                attributes: node.attributes.clone(),
                branch: MAIN_BRANCH,
            }
        }));
        let needed = model.needed();
        for info in graph
            .tensors
            .iter()
            .filter(|info| needed.contains(&info.name))
        {
            match &info.role {
                Role::Input => model.inputs.push(port(info)),
                Role::Variable(value, _) | Role::Constant(value) => {
                    ensure!(
                        value.shape() == info.shape,
                        "variable `{}` has a value for each group, which ONNX cannot hold",
                        info.name
                    );
                    model.add_initializer(&info.name, Arc::clone(value), info.is_variable());
                }
                Role::Computed => {}
            }
        }
        model.prune();
        for op in std::mem::take(&mut model.ops) {
            model.add_standard(op, graph)?;
        }
        Ok(model)
    }

    fn takes_another_batch_size(&self, own: usize) -> bool {
        let grown = |port: &Port| {
            let sizes = port.shape.iter().flatten().enumerate();
            sizes
                .map(|(axis, &size)| size + usize::from(axis == 0 && size == own))
                .collect()
        };
        self.rebatches(&self.inputs.iter().map(grown).collect::<Vec<_>>())
    }

    /// Makes the first axis of the inputs symbolic, and has reshapes follow it.
    fn open_batch(&mut self, graph: &Graph) {
        let mut batched = HashSet::new();
        for port in &mut self.inputs {
            if port.shape.first() == Some(&Some(graph.batch_size())) {
                port.shape[0] = None;
                *port = Port::new(&port.name, port.dtype, &port.shape);
                batched.insert(port.name.clone());
            }
        }
        for index in 0..self.ops.len() {
            let op = &self.ops[index];
            if !op.inputs.iter().any(|input| batched.contains(input)) {
                continue;
            }
            batched.extend(op.outputs.iter().cloned());
            let result = graph.tensor(op.output()).and_then(|id| graph.info(id));
            if let (true, Ok([_, rest @ ..])) =
                (op.op_type == "Reshape", result.map(TensorInfo::shape))
            {
                let shape = [-1].into_iter().chain(rest.iter().map(|&size| size as i64));
                let stem = format!("{}.shape", op.output());
                self.ops[index].inputs[1] =
                    self.append_constant(&stem, Array1::from_iter(shape).into());
            }
        }
        for port in &mut self.outputs {
            *port = Port::undeclared(&port.name);
        }
        self.prune();
    }

    /// Adds `op` in the form that ONNX gives it.
    fn add_standard(&mut self, mut op: Op, graph: &Graph) -> Result<()> {
        if OWN_LOSSES.contains(&op.op_type.as_str()) {
            return self.add_loss(&op, graph);
        }
        if let Some(Attribute::Ints(axes)) = op.attributes.0.remove("axes") {
            let axes = self.append_constant(&format!("{}.axes", op.output()), arr1(&axes).into());
            op.inputs.resize(1, String::new());
            op.inputs.push(axes);
        }
        // This attribute is newer than the opset that is written, and applies to no type that the
        // runtime has.
        op.attributes.0.remove("round_mode");
        if op.op_type == "Split" && op.input(1).is_empty() {
            op.attributes = op.attributes.with("num_outputs", op.outputs.len() as i64);
        }
        if op.op_type == "Swish" {
            return self.add_swish(&op, graph);
        }
        if op.op_type == "RoiAlign" {
            op.inputs[2] = self.append_cast(op.input(2), DType::I64);
        }
        self.ops.push(op);
        Ok(())
    }

    /// `Swish` is newer than the opset that is written.
    fn add_swish(&mut self, op: &Op, graph: &Graph) -> Result<()> {
        let (x, stem) = (op.input(0), format!("{}.part", op.output()));
        let alpha = self.append_scalar(
            &stem,
            op.number("alpha").unwrap_or(1.0),
            graph.info(graph.tensor(x)?)?.dtype,
        );
        let scaled = self.append("Mul", &[x, &alpha], &stem, Attributes::new());
        let gate = self.append("Sigmoid", &[&scaled], &stem, Attributes::new());
        self.add_node("Mul", &[x, &gate], &[op.output()], Attributes::new());
        Ok(())
    }

    fn append_scalar(&mut self, stem: &str, value: f32, dtype: DType) -> String {
        self.append_constant(stem, tensors::floats_as(arr0(value).into_dyn(), dtype))
    }

    fn append_cast(&mut self, x: &str, to: DType) -> String {
        let attributes = Attributes::new().with("to", to.onnx_code());
        self.append("Cast", &[x], &format!("{x}.{to}"), attributes)
    }

    fn add_loss(&mut self, op: &Op, graph: &Graph) -> Result<()> {
        let info = graph.info(graph.tensor(op.input(0))?)?;
        let (x, stem) = (op.input(0), format!("{}.part", op.output()));
        let plain = |model: &mut Self, op_type, inputs: &[&str]| {
            model.append(op_type, inputs, &stem, Attributes::new())
        };
        let losses = match op.op_type.as_str() {
            "IdentityLoss" => x.to_owned(),
            "L1Loss" => {
                let lambda =
                    self.append_scalar(&stem, op.number("lambda").unwrap_or(1.0), info.dtype);
                let magnitudes = plain(self, "Abs", &[x]);
                plain(self, "Mul", &[&magnitudes, &lambda])
            }
            "MseLoss" => {
                let errors = plain(self, "Sub", &[x, op.input(1)]);
                plain(self, "Mul", &[&errors, &errors])
            }
            labelled => {
                let logarithms = if labelled == "CrossEntropyLoss" {
                    plain(self, "LogSoftmax", &[x])
                } else if op.is_set("input_is_log_probability") {
                    x.to_owned()
                } else {
                    let floor = self.append_scalar(
                        &stem,
                        crate::ops::probability_floor(info.dtype),
                        info.dtype,
                    );
                    let floored = plain(self, "Max", &[x, &floor]);
                    plain(self, "Log", &[&floored])
                };
                return self.add_labelled_loss(op, &logarithms, graph);
            }
        };
        let drop_axes = Attributes::new().with("keepdims", false);
        let (reduction, attributes) = match op.attributes.get("reduction") {
            Some(Attribute::Text(name)) if name == "none" => ("Identity", Attributes::new()),
            Some(Attribute::Text(name)) if name == "sum" => ("ReduceSum", drop_axes),
            _ => ("ReduceMean", drop_axes),
        };
        self.add_node(reduction, &[&losses], &[op.output()], attributes);
        Ok(())
    }

    /// ONNX has the classes on the second axis, and no axis of length 1 on the labels.
    fn add_labelled_loss(&mut self, op: &Op, logarithms: &str, graph: &Graph) -> Result<()> {
        let rank = |index| {
            Ok::<_, crate::Error>(graph.info(graph.tensor(op.input(index))?)?.shape.len() as i64)
        };
        let (last, stem) = (rank(0)? - 1, format!("{}.part", op.output()));
        ensure!(last > 0, "{} needs a batch axis in ONNX", op.describe());
        let order: Vec<i64> = [0, last].into_iter().chain(1..last).collect();
        let scores = self.append(
            "Transpose",
            &[logarithms],
            &stem,
            Attributes::new().with("perm", order),
        );
        let mut labels = self.append_cast(op.input(1), DType::I64);
        if rank(1)? > last {
            let axes = self.append_constant(&stem, arr1(&[last]).into());
            labels = self.append("Squeeze", &[&labels, &axes], &stem, Attributes::new());
        }
        let mut attributes = op.attributes.clone();
        attributes.0.remove("input_is_log_probability");
        self.add_node(
            "NegativeLogLikelihoodLoss",
            &[&scores, &labels],
            &[op.output()],
            attributes,
        );
        Ok(())
    }
}
