//! Names the weights that PyTorch's older, tracing exporter computed.
//!
//! It calls a transposed or folded weight `onnx::MatMul_278`, so no layer's name would select it.
//! But the op that reads it is named after the layer's place in the module.

use super::binding::{Binding, Read};
use super::{Findings, Provenance};
use crate::onnx::{Model, Purpose};
use std::collections::HashMap;

const ANONYMOUS: &str = "onnx::";

impl Model {
    pub(super) fn name_anonymous_weights(
        &mut self,
        provenance: &Provenance,
        findings: &mut Findings,
    ) {
        let reads = self.reads(|own| {
            own.is_weight && own.purpose == Purpose::Unknown && own.name.starts_with(ANONYMOUS)
        });
        let biases = self.weights_of_biases();
        let mut first_reads: HashMap<usize, Read> = HashMap::new();
        let bindings = reads.iter().map(|&read| {
            // A layer that is called twice has two places, and one weight.
            let first = *first_reads.entry(read.initializer).or_insert(read);
            let (own, op) = (
                self.initializers[read.initializer].clone(),
                &self.ops[first.op],
            );
            let node_name = provenance.node_names.get(op.output());
            let layer = node_name.and_then(|name| layer_of(name));
            let in_layer = |part: &str| Some(format!("{}.{part}", layer.as_ref()?));
            let is_linear = own.name.starts_with("onnx::MatMul") && first.slot == 1;
            let name = match (&*op.op_type, first.slot) {
                ("MatMul", _) if is_linear => {
                    biases.get(op.output()).cloned().or(in_layer("weight"))
                }
                ("Conv", 1) => in_layer("weight"),
                ("Conv", 2) => in_layer("bias"),
                _ => in_layer(&own.name),
            };
            match name {
                Some(name) if is_linear => Binding::new(read, own.named(name)).transposed(),
                Some(name) => Binding::new(read, own.named(name)),
                None => Binding::new(read, own),
            }
        });
        let bindings = bindings.collect();
        let old = reads
            .iter()
            .map(|read| self.initializers[read.initializer].name.clone());
        let old: Vec<_> = old.collect();
        let names = self.bind(bindings).into_iter().zip(old);
        findings
            .renamed
            .extend(names.filter(|(new, old)| new != old));
    }

    /// For each tensor that a bias such as `fc.bias` is added to, the name `fc.weight`.
    fn weights_of_biases(&self) -> HashMap<&str, String> {
        let reads = self.reads(|own| own.is_weight).into_iter();
        let named = reads.filter_map(|read| {
            let op = Some(&self.ops[read.op]).filter(|op| op.op_type == "Add")?;
            let layer = op.input(read.slot).strip_suffix("bias")?;
            Some((
                op.input(usize::from(read.slot == 0)),
                format!("{layer}weight"),
            ))
        });
        named.collect()
    }
}

/// `layer1.0.conv1` for the node `/layer1/layer1.0/conv1/Conv`.
fn layer_of(node_name: &str) -> Option<String> {
    let (scope, _) = node_name.strip_prefix('/')?.rsplit_once('/')?;
    let mut parts: Vec<&str> = Vec::new();
    for part in scope.split('/') {
        // A numbered child such as `layer1.0` already includes the name of its list.
        parts.pop_if(|list| {
            part.strip_prefix(*list)
                .is_some_and(|rest| rest.starts_with('.'))
        });
        parts.push(part);
    }
    Some(parts.join("."))
}

#[cfg(test)]
mod tests {
    use super::layer_of;

    #[test]
    fn a_node_is_named_after_its_layer() {
        let layer = layer_of("/layer1/layer1.0/downsample/downsample.0/Conv");
        assert_eq!(layer.as_deref(), Some("layer1.0.downsample.0"));
        assert_eq!(
            layer_of("/encoder/layer.3/fc/MatMul").as_deref(),
            Some("encoder.layer.3.fc")
        );
        assert_eq!([layer_of("/MatMul"), layer_of("MatMul_3")], [None, None]);
    }
}
