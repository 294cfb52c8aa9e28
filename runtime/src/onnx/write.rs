//! From a [`Model`] to the bytes of a file.

use super::branches::Branches;
use super::placement::ANNOTATION_KEY;
use super::proto::{
    AttributeProto, Dimension, GraphProto, ModelProto, NodeProto, Note, OperatorSetId, Shape,
    TensorProto, TensorType, TypeProto, ValueInfo, kind,
};
use super::read::MOST_BYTES;
use super::{BRANCHES, Initializer, MAIN_BRANCH, Model, Op, Port, Purpose, tensors};
use crate::error::{Result, ensure};
use crate::tensor::checked_len;
use crate::{Attribute, Attributes};
use prost::Message;

/// Two choices of the batch size and of any other symbolic size, which most models accept.
const TRIAL_SIZES: [[usize; 2]; 2] = [[2, 224], [3, 448]];
const MOST_TRIAL_ELEMENTS: usize = 1 << 26;

impl Model {
    /// The model as an ONNX file, weights included. Equal models give equal bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (weights, constants): (Vec<_>, Vec<_>) =
            self.initializers.iter().partition(|own| own.is_weight);
        // Constants are written as nodes, so that they are not taken for weights when the file is
        // read again.
        let constants = constants.into_iter().map(|own| {
            let value = Attributes::new().with("value", (*own.value).clone());
            write_op(&Op::new("Constant", &[], &[&own.name], value))
        });
        let nodes = self.write_branch(MAIN_BRANCH, &mut Branches::of(self))?;
        let graph = GraphProto {
            node: constants.chain(nodes).collect(),
            name: "main".to_owned(),
            initializer: weights.into_iter().map(write_weight).collect(),
            input: self.inputs.iter().map(write_port).collect(),
            output: self.declared_outputs()?.iter().map(write_port).collect(),
            ..GraphProto::default()
        };
        let model = ModelProto {
            ir_version: self.ir_version,
            producer_name: "poprun-rs".to_owned(),
            graph: Some(graph),
            opset_import: vec![OperatorSetId {
                domain: String::new(),
                version: self.opset,
            }],
            metadata: Vec::from_iter(self.annotation.clone().map(|text| Note {
                key: ANNOTATION_KEY.into(),
                value: text.into(),
            })),
            functions: Vec::new(),
        };
        ensure!(
            model.encoded_len() <= MOST_BYTES,
            "the model needs more than the 2 GiB that one ONNX file holds"
        );
        Ok(model.encode_to_vec())
    }

    fn write_branch(&self, branch: usize, branches: &mut Branches) -> Result<Vec<NodeProto>> {
        let ops = branches.take(branch);
        let write = |op: &Op| {
            let mut node = write_op(op);
            if op.op_type == "If" {
                node.input.truncate(1);
                let sides = (0..2).map(|side| self.write_side(op, side, branches));
                node.attribute = sides.collect::<Result<_>>()?;
            }
            Ok(node)
        };
        ops.into_iter().map(write).collect()
    }

    fn write_side(&self, op: &Op, side: usize, branches: &mut Branches) -> Result<AttributeProto> {
        let (branch, results) = op.side(side)?;
        let mut graph = GraphProto {
            node: self.write_branch(branch, branches)?,
            name: format!("branch_{branch}"),
            ..GraphProto::default()
        };
        for (index, result) in results.iter().enumerate() {
            let mut name = result.clone();
            // A branch must make each of its results itself.
            if results[..index].contains(result)
                || !graph.node.iter().any(|node| node.output.contains(result))
            {
                name = self.fresh_name(&format!("branch_{branch}.{index}"));
                let copy = Op::new("Identity", &[result], &[&name], Attributes::new());
                graph.node.push(write_op(&copy));
            }
            graph.output.push(ValueInfo { name, kind: None });
        }
        Ok(AttributeProto {
            name: BRANCHES[side].into(),
            kind: kind::GRAPH,
            graph: Some(graph.into()),
            ..AttributeProto::default()
        })
    }

    /// The outputs with types and shapes. A size is symbolic if it differs between two trials.
    pub(super) fn declared_outputs(&self) -> Result<Vec<Port>> {
        if self.outputs.iter().all(|port| port.declared) {
            return Ok(self.outputs.clone());
        }
        let has_open_sizes = self.inputs.iter().any(|port| port.shape.contains(&None));
        let trial = |sizes: [usize; 2]| {
            let shape = |port: &Port| {
                let axes = port.shape.iter().enumerate();
                axes.map(|(axis, size)| size.unwrap_or(sizes[axis.min(1)]))
                    .collect()
            };
            let shapes: Vec<Vec<usize>> = self.inputs.iter().map(shape).collect();
            for shape in &shapes {
                ensure!(
                    checked_len(shape)? <= MOST_TRIAL_ELEMENTS,
                    "its inputs have too many symbolic sizes to work out its outputs' shapes"
                );
            }
            self.graph(&shapes).map_err(|error| match has_open_sizes {
                true => error.within(format_args!(
                    "trying inputs of {shapes:?} to work out the outputs' shapes"
                )),
                false => error,
            })
        };
        let first = trial(TRIAL_SIZES[0])?;
        let second = has_open_sizes.then(|| trial(TRIAL_SIZES[1])).transpose()?;
        let second = second.as_ref().unwrap_or(&first);
        let declare = |(index, port): (usize, &Port)| {
            let one = first.info(first.outputs()[index])?;
            let other = second.info(second.outputs()[index])?;
            let sizes = one.shape().iter().zip(other.shape());
            let shape: Vec<_> = sizes.map(|(a, b)| (a == b).then_some(*a)).collect();
            let mut port = Port::new(&port.name, one.dtype(), &shape);
            if one.shape().first() != Some(&TRIAL_SIZES[0][0]) {
                port.symbols.fill(None);
            }
            Ok(port)
        };
        self.outputs.iter().enumerate().map(declare).collect()
    }
}

fn write_weight(own: &Initializer) -> TensorProto {
    let mark = Purpose::MARKS
        .iter()
        .find(|(purpose, _)| *purpose == own.purpose);
    TensorProto {
        doc_string: mark.map_or("", |(_, mark)| mark).into(),
        ..tensors::encode(&own.name, &own.value)
    }
}

fn write_port(port: &Port) -> ValueInfo {
    let axes = port.shape.iter().zip(&port.symbols);
    let dim = axes.map(|(size, symbol)| Dimension {
        value: size.map(|size| size as i64),
        symbol: symbol.clone().filter(|_| size.is_none()),
    });
    let tensor = TensorType {
        elem_type: port.dtype.onnx_code() as i32,
        shape: Some(Shape { dim: dim.collect() }),
    };
    ValueInfo {
        name: port.name.clone(),
        kind: Some(TypeProto {
            tensor_type: Some(tensor),
        }),
    }
}

fn write_op(op: &Op) -> NodeProto {
    NodeProto {
        input: op.inputs.clone(),
        output: op.outputs.clone(),
        op_type: op.op_type.clone(),
        attribute: op.attributes.0.iter().map(write_attribute).collect(),
        ..NodeProto::default()
    }
}

fn write_attribute((name, value): (&String, &Attribute)) -> AttributeProto {
    let mut proto = AttributeProto {
        name: name.clone(),
        ..AttributeProto::default()
    };
    match value {
        // The builder takes a whole number for these, but ONNX does not.
        Attribute::Int(value) if FLOAT_ATTRIBUTES.contains(&name.as_str()) => {
            (proto.kind, proto.float) = (kind::FLOAT, Some(*value as f32));
        }
        Attribute::Int(value) => (proto.kind, proto.int) = (kind::INT, Some(*value)),
        Attribute::Float(value) => (proto.kind, proto.float) = (kind::FLOAT, Some(*value)),
        Attribute::Text(text) => (proto.kind, proto.text) = (kind::TEXT, Some(text.clone().into())),
        Attribute::Ints(values) => (proto.kind, proto.ints) = (kind::INTS, values.clone()),
        Attribute::Floats(values) => (proto.kind, proto.floats) = (kind::FLOATS, values.clone()),
        Attribute::Texts(texts) => {
            proto.kind = kind::TEXTS;
            proto.texts = texts.iter().map(|text| text.clone().into()).collect();
        }
        Attribute::Tensor(value) => {
            (proto.kind, proto.tensor) = (kind::TENSOR, Some(tensors::encode("", value).into()));
        }
    }
    proto
}

const FLOAT_ATTRIBUTES: [&str; 9] = [
    "alpha",
    "beta",
    "clip",
    "cubic_coeff_a",
    "epsilon",
    "extrapolation_value",
    "gamma",
    "momentum",
    "spatial_scale",
];
