//! From the bytes of a file to a [`Model`].

use super::external::ExternalData;
use super::parameters::Provenance;
use super::placement::ANNOTATION_KEY;
use super::proto::{AttributeProto, GraphProto, ModelProto, NodeProto, Note, ValueInfo, kind};
use super::{Initializer, Model, Op, Port, Purpose, inline, tensors};
use crate::error::{Result, ensure, invalid, unsupported};
use crate::{Attribute, Attributes, Tensor};
use ndarray::{arr0, arr1};
use prost::Message;
use prost::bytes::Bytes;
use std::collections::BTreeSet;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

pub(super) const OPSETS: RangeInclusive<i64> = 7..=29;
/// These ops have not changed since opset 1, so a model that uses no others may declare that opset.
const NEVER_CHANGED: [&str; 3] = ["Constant", "Identity", "Not"];
/// The importer rewrites these ops, so they are supported though the builder does not know them.
const REWRITTEN: [&str; 6] = [
    "Attention",
    "Constant",
    "GroupNormalization",
    "If",
    "RMSNormalization",
    "RotaryEmbedding",
];

/// Protocol Buffers' own limit. Larger models keep their weights in other files.
pub(super) const MOST_BYTES: usize = i32::MAX as usize;

impl Model {
    /// Reads a file, and the external data that it names in its own folder.
    ///
    /// If it has ops that are not supported, the error lists them all.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read_file(path)
            .and_then(|bytes| decode(bytes.into(), ExternalData::beside(path)))
            .map_err(|error| error.within(path.display()))
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        check_size(bytes.len() as u64)?;
        decode(Bytes::copy_from_slice(bytes), ExternalData::default())
    }
}

fn check_size(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= MOST_BYTES as u64,
        "an ONNX file holds at most 2 GiB; save the weights as external data"
    );
    Ok(())
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error| invalid!("cannot read it: {error}");
    let metadata = path.metadata().map_err(unreadable)?;
    ensure!(metadata.is_file(), "it is not a plain file");
    check_size(metadata.len())?;
    let mut bytes = super::room_for(metadata.len() as usize)?;
    std::fs::File::open(path)
        .and_then(|file| file.take(metadata.len()).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    Ok(bytes)
}

fn decode(bytes: Bytes, mut external: ExternalData) -> Result<Model> {
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer, not the model; run `git lfs pull`"
    );
    let proto = ModelProto::decode(bytes)
        .map_err(|error| invalid!("it is not an ONNX model, or is cut short ({error})"))?;
    let mut graph = proto
        .graph
        .ok_or_else(|| invalid!("it is not an ONNX model: it holds no graph"))?;
    let branches = inline::flatten(&mut graph, &proto.functions)?;
    check_ops(&graph.node)?;
    let opset = proto
        .opset_import
        .iter()
        .chain(proto.functions.iter().flat_map(|it| &it.opset_import))
        .find(|set| is_standard(&set.domain))
        .ok_or_else(|| invalid!("it names no opset; it may be cut short"))?
        .version;
    let never_changed = |node: &NodeProto| NEVER_CHANGED.contains(&node.op_type.as_str());
    if !(OPSETS.contains(&opset) || (opset == 1 && graph.node.iter().all(never_changed))) {
        return Err(unsupported!(
            "its opset is {opset}; export it with one from {} to {}",
            OPSETS.start(),
            OPSETS.end()
        ));
    }
    let mut model = Model {
        opset,
        // Before version 4, every initializer had to be an input too.
        ir_version: proto.ir_version.max(4),
        annotation: note(&proto.metadata, ANNOTATION_KEY),
        provenance: Some(Arc::new(read_provenance(&graph))),
        ..Model::new()
    };
    model.read_graph(graph, branches, &mut external)?;
    model.follow_the_session();
    model.untie_copies();
    model.keep_architecture_constant();
    Ok(model)
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

fn check_ops(nodes: &[NodeProto]) -> Result<()> {
    let unsupported = nodes.iter().filter_map(|node| {
        let NodeProto {
            op_type, domain, ..
        } = node;
        if !is_standard(domain) {
            return Some(format!("{domain}.{op_type}"));
        }
        let is_known = REWRITTEN.contains(&op_type.as_str()) || crate::ops::find(op_type).is_ok();
        (!is_known).then(|| op_type.clone())
    });
    let names = Vec::from_iter(unsupported.collect::<BTreeSet<_>>());
    if !names.is_empty() {
        return Err(unsupported!(
            "it uses ops that are not supported: {}. A model from PyTorch can run there instead, \
             under popdist.torch.Job",
            names.join(", ")
        ));
    }
    Ok(())
}

impl Model {
    fn read_graph(
        &mut self,
        graph: GraphProto,
        branches: Vec<usize>,
        external: &mut ExternalData,
    ) -> Result<()> {
        if !graph.sparse_initializer.is_empty() {
            return Err(unsupported!("sparse initializers are not supported"));
        }
        ensure!(!graph.output.is_empty(), "its graph has no output");
        let stored: BTreeSet<_> = graph.initializer.iter().map(|own| &own.name).collect();
        for input in graph.input.iter().filter(|it| !stored.contains(&it.name)) {
            let within = |error: crate::Error| error.within(format_args!("input `{}`", input.name));
            self.inputs.push(read_port(input).map_err(within)?);
        }
        for output in &graph.output {
            let port = read_port(output).unwrap_or_else(|_| Port::undeclared(&output.name));
            self.outputs.push(port);
        }
        for proto in &graph.initializer {
            let value = tensors::decode(proto, external)
                .map_err(|error| error.within(format_args!("tensor `{}`", proto.name)))?;
            let is_weight = value.dtype().is_float();
            let mut marks = Purpose::MARKS.iter();
            let purpose = match marks.find(|(_, mark)| proto.doc_string == mark) {
                _ if !is_weight => Purpose::Unstated,
                Some(&(purpose, _)) => purpose,
                None => Purpose::Unknown,
            };
            self.initializers.push(Initializer {
                name: proto.name.clone(),
                value: Arc::new(value),
                is_weight,
                purpose,
            });
        }
        for (node, branch) in graph.node.into_iter().zip(branches) {
            let mut op = Op {
                op_type: node.op_type,
                inputs: node.input,
                outputs: node.output,
                attributes: Attributes::new(),
                branch,
            };
            let place = op.describe();
            read_attributes(&mut op, node.attribute, external)
                .and_then(|()| self.add_op(op))
                .map_err(|error| error.within(place))?;
        }
        Ok(())
    }

    fn add_op(&mut self, mut op: Op) -> Result<()> {
        if op.op_type != "Constant" {
            self.ops.push(op);
            return Ok(());
        }
        let value: Tensor = match op.attributes.0.pop_first().map(|(_, value)| value) {
            Some(Attribute::Tensor(value)) => value,
            Some(Attribute::Int(value)) => arr0(value).into(),
            Some(Attribute::Float(value)) => arr0(value).into(),
            Some(Attribute::Ints(values)) => arr1(&values).into(),
            Some(Attribute::Floats(values)) => arr1(&values).into(),
            _ => return Err(invalid!("it holds no numbers")),
        };
        self.add_constant(op.output(), value);
        Ok(())
    }
}

fn text(bytes: &Bytes) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn note(notes: &[Note], key: &str) -> Option<String> {
    Some(text(&notes.iter().find(|it| it.key == key)?.value))
}

fn read_provenance(graph: &GraphProto) -> Provenance {
    let nodes = || {
        graph
            .node
            .iter()
            .filter_map(|node| Some((node.output.first()?.clone(), node)))
    };
    let calls = nodes().filter_map(|(output, node)| {
        Some((output, note(&node.metadata, "pkg.torch.onnx.fx_node")?))
    });
    let folded = graph.value_info.iter().filter_map(|info| {
        let sources = note(&info.metadata, "pkg.onnxscript.optimizer.folded_from")?;
        Some((text(&info.name), sources))
    });
    Provenance {
        signature: note(
            &graph.metadata,
            "pkg.torch.export.ExportedProgram.graph_signature",
        ),
        calls: calls.collect(),
        node_names: nodes()
            .map(|(output, node)| (output, text(&node.name)))
            .collect(),
        folded_from: folded.collect(),
    }
}

fn read_port(info: &ValueInfo) -> Result<Port> {
    let tensor = info.kind.as_ref().and_then(|it| it.tensor_type.as_ref());
    let tensor = tensor.ok_or_else(|| invalid!("it is not a tensor"))?;
    let shape = tensor.shape.as_ref();
    let axes = &shape.ok_or_else(|| invalid!("it declares no shape"))?.dim;
    Ok(Port {
        name: info.name.clone(),
        dtype: tensors::element_type(tensor.elem_type.into())?,
        // Some exporters write a symbolic size as -1.
        shape: axes
            .iter()
            .map(|axis| axis.value?.try_into().ok())
            .collect(),
        symbols: axes.iter().map(|axis| axis.symbol.clone()).collect(),
        declared: true,
    })
}

fn read_attributes(
    op: &mut Op,
    protos: Vec<AttributeProto>,
    external: &mut ExternalData,
) -> Result<()> {
    for proto in protos {
        let (name, int) = (proto.name, proto.int.unwrap_or(0));
        let value = match (proto.kind, proto.tensor) {
            (kind::INT, _) if op.op_type == "Cast" && name == "to" => {
                tensors::element_type(int)?.onnx_code().into()
            }
            (kind::INT, _) => int.into(),
            (kind::FLOAT, _) => proto.float.unwrap_or(0.0).into(),
            (kind::TEXT, _) => (*String::from_utf8_lossy(&proto.text.unwrap_or_default())).into(),
            (kind::INTS, _) => proto.ints.into(),
            (kind::FLOATS, _) => proto.floats.into(),
            (kind::TEXTS, _) => Vec::from_iter(proto.texts.iter().map(text)).into(),
            (kind::TENSOR, Some(tensor)) => tensors::decode(&tensor, external)?.into(),
            _ => return Err(unsupported!("attribute `{name}` is of an unsupported kind")),
        };
        op.attributes.0.insert(name, value);
    }
    Ok(())
}
