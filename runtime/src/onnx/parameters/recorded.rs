//! Finds the parameters of a file from PyTorch's default exporter.
//!
//! That exporter merges small initializers that are equal, so a name in the file says little. But
//! each op records the PyTorch call that it came from, whose arguments name the true tensors.

use super::binding::{Binding, Read};
use super::fx::{self, Call, Held};
use super::{Findings, Provenance, distinct, is_uniform};
use crate::onnx::{Initializer, Model, Op, Purpose};
use std::collections::{HashMap, HashSet};

/// What a read stands for.
#[derive(Clone, Copy)]
enum Meaning<'a> {
    /// A tensor of the module, perhaps transposed or reshaped.
    Held(Held<'a>),
    /// What the initializer's own name and records say.
    Own,
    /// The weight or bias of a layer that a batch norm was folded into.
    WithNorm,
    /// A value that the exporter computed, and then merged with an equal initializer. Only the
    /// value's name is left.
    Merged(&'a str),
    Constant,
}

struct Records<'a> {
    model: &'a Model,
    provenance: &'a Provenance,
    by_argument: HashMap<&'a str, Held<'a>>,
    by_name: HashMap<&'a str, Held<'a>>,
    /// How often each initializer is read.
    read_counts: HashMap<usize, usize>,
    /// The inputs of the model, and what its ops make.
    computed: HashSet<&'a str>,
}

impl Model {
    pub(super) fn follow_records(
        &mut self,
        signature: &str,
        provenance: &Provenance,
        findings: &mut Findings,
    ) {
        let reads = self.reads(|own| own.purpose == Purpose::Unknown);
        let records = Records::new(self, signature, provenance, &reads);
        let (mut bindings, mut merged, mut mentioned) = (Vec::new(), Vec::new(), Vec::new());
        for group in reads.chunk_by(|a, b| records.call_text(a.op) == records.call_text(b.op)) {
            let call = records.call_text(group[0].op).and_then(Call::parse);
            for (&read, meaning) in group.iter().zip(records.meanings(call.as_ref(), group)) {
                merged.push(matches!(meaning, Meaning::Merged(_)));
                bindings.push(records.binding(read, meaning, call.as_ref()));
            }
            // A recurrent layer's parameters are all trained, within the weights that hold them.
            let call = call.filter(|call| !matches!(call.function, "gru" | "lstm"));
            let held = call.iter().flat_map(|call| records.held_in(call));
            mentioned.extend(
                held.filter(|it| it.is_parameter)
                    .map(|it| it.name.to_owned()),
            );
        }
        let before = bindings.iter().zip(merged).map(|(binding, is_merged)| {
            let old = self.initializers[binding.read.initializer].name.clone();
            let is_new = !records.by_name.contains_key(&*old);
            (is_new.then_some(old), binding.tensor.purpose, is_merged)
        });
        let before: Vec<_> = before.collect();

        let names = self.bind(bindings);
        let found: HashSet<_> = names.iter().collect();
        findings.lost = distinct(mentioned.into_iter().filter(|name| !found.contains(name)));
        let (mut weights, mut constants) = (self.loose_weights(is_table), Vec::new());
        for (name, (old, purpose, is_merged)) in names.into_iter().zip(before) {
            match (purpose, is_merged) {
                (Purpose::Learned, true) => weights.push(name.clone()),
                (Purpose::Fixed, true) => constants.push(name.clone()),
                _ => {}
            }
            findings
                .renamed
                .extend(old.filter(|old| *old != name).map(|old| (name, old)));
        }
        (findings.assumed_weights, findings.assumed_constants) =
            (distinct(weights), distinct(constants));
    }
}

/// The records do not say whether a parameter had `requires_grad`. Those that lack it are mostly
/// tables of positions, which have several rows.
fn is_table(own: &Initializer) -> bool {
    let long_axes = own.value.shape().iter().filter(|&&size| size > 1);
    own.purpose == Purpose::Unknown || long_axes.count() > 1
}

impl<'a> Records<'a> {
    fn new(
        model: &'a Model,
        signature: &'a str,
        provenance: &'a Provenance,
        reads: &[Read],
    ) -> Self {
        let by_argument = fx::held_tensors(signature);
        let mut read_counts = HashMap::new();
        for read in reads {
            *read_counts.entry(read.initializer).or_default() += 1;
        }
        let made = model.ops.iter().flat_map(|op| &op.outputs);
        let computed = made.chain(model.inputs.iter().map(|port| &port.name));
        Self {
            by_name: by_argument
                .values()
                .map(|held| (held.name, *held))
                .collect(),
            computed: computed.map(String::as_str).collect(),
            by_argument,
            read_counts,
            model,
            provenance,
        }
    }

    fn call_text(&self, op: usize) -> Option<&'a str> {
        let text = self.provenance.calls.get(self.model.ops[op].output());
        text.map(String::as_str)
    }

    fn held_in(&self, call: &Call<'a>) -> impl Iterator<Item = Held<'a>> {
        call.tensors
            .iter()
            .filter_map(|name| self.by_argument.get(name).copied())
    }

    fn initializer(&self, read: Read) -> &'a Initializer {
        &self.model.initializers[read.initializer]
    }

    /// The tensors of the module that an initializer was computed from.
    fn sources(&self, own: &Initializer) -> Option<Vec<Held<'a>>> {
        let names = fx::list_items(self.provenance.folded_from.get(&own.name)?);
        Some(
            names
                .filter_map(|name| self.by_name.get(name).copied())
                .collect(),
        )
    }

    /// The meaning of each read of the ops that came from one call.
    fn meanings(&self, call: Option<&Call<'a>>, reads: &[Read]) -> Vec<Meaning<'a>> {
        let Some(call) = call else {
            return vec![Meaning::Own; reads.len()];
        };
        let certain = |&read: &Read| {
            self.by_position(call, read)
                .or(self.by_own_name(call, read))
        };
        let mut meanings: Vec<_> = reads.iter().map(certain).collect();
        let is_used = |held: &Held| {
            let mut meanings = meanings.iter().flatten();
            meanings.any(|meaning| matches!(meaning, Meaning::Held(used) if used == held))
        };
        let unused: Vec<_> = self.held_in(call).filter(|held| !is_used(held)).collect();
        // A merged tensor takes the place of an argument that no op reads. A single number is more
        // likely to be one that the call spells out, so those come last.
        let mut open = Vec::from_iter((0..reads.len()).filter(|&at| meanings[at].is_none()));
        open.retain(|&at| self.read_counts[&reads[at].initializer] > 1);
        open.sort_by_key(|&at| self.initializer(reads[at]).value.shape().is_empty());
        for (at, held) in open.into_iter().zip(unused) {
            meanings[at] = Some(Meaning::Held(held));
        }
        let reads = meanings.into_iter().zip(reads);
        reads
            .map(|(meaning, &read)| meaning.unwrap_or_else(|| self.unnamed(call, read)))
            .collect()
    }

    /// The meaning of a read by one of PyTorch's layers, whose arguments have fixed places.
    fn by_position(&self, call: &Call<'a>, read: Read) -> Option<Meaning<'a>> {
        let op = &self.model.ops[read.op];
        let is_batch_norm = call.function.contains("batch_norm");
        // The places of the weight and the bias, and then of the running mean and variance.
        let places: &[usize] = match call.function {
            _ if is_batch_norm && matches!(&*op.op_type, "Conv" | "ConvTranspose" | "Gemm") => {
                return Some(Meaning::WithNorm);
            }
            // Each of its weights is put together from several parameters, and a state from none.
            _ if op.is_recurrent() => return Some(Meaning::Own),
            _ if is_batch_norm && op.op_type == "BatchNormalization" => &[1, 2, 3, 4],
            "group_norm" if op.op_type == "InstanceNormalization" => {
                return Some(Meaning::Constant);
            }
            "conv1d" | "conv2d" | "conv3d" | "convolution" | "instance_norm" | "linear"
            | "conv_transpose1d" | "conv_transpose2d" | "conv_transpose3d" | "prelu" => &[1, 2],
            "rms_norm" => &[2],
            "group_norm" | "layer_norm" | "native_layer_norm" => &[2, 3],
            "addmm" => &[2, 0],
            _ => return None,
        };
        let is_scalar = self.initializer(read).value.shape().is_empty();
        let place = places.get(role(op, read.slot).filter(|_| !is_scalar)?)?;
        match call.tensor_at(*place) {
            Some(argument) => self.by_argument.get(argument).copied().map(Meaning::Held),
            None => Some(Meaning::Constant),
        }
    }

    /// The meaning of a read whose initializer the call names.
    fn by_own_name(&self, call: &Call<'a>, read: Read) -> Option<Meaning<'a>> {
        let name = &*self.initializer(read).name;
        let held = self.held_in(call).find(|held| held.name == name);
        held.map(Meaning::Held)
            .or(call.tensors.contains(&name).then_some(Meaning::Own))
    }

    /// The meaning of a read that no argument of the call stands for.
    fn unnamed(&self, call: &Call<'a>, read: Read) -> Meaning<'a> {
        let own = self.initializer(read);
        let from_parameter = self
            .by_name
            .get(&*own.name)
            .is_some_and(|it| it.is_parameter)
            || self
                .sources(own)
                .is_some_and(|all| all.iter().any(|it| it.is_parameter));
        // The call may have read the tensor through a view or a cast that the exporter removed.
        if self.read_counts[&read.initializer] == 1 || !from_parameter || !is_uniform(&own.value) {
            return Meaning::Own;
        }
        let is_gone =
            |name: &&&str| !self.computed.contains(*name) && !self.by_argument.contains_key(*name);
        match call.tensors.iter().rfind(is_gone) {
            Some(name) => Meaning::Merged(name),
            None => Meaning::Constant,
        }
    }

    fn binding(&self, read: Read, meaning: Meaning, call: Option<&Call>) -> Binding {
        let (own, op) = (self.initializer(read).clone(), &self.model.ops[read.op]);
        let function = call.map_or("", |call| call.function);
        match meaning {
            Meaning::Held(held) => {
                let binding = self.held(read, held);
                let is_plain_product =
                    op.op_type == "MatMul" || (op.op_type == "Gemm" && !op.is_set("transB"));
                match function {
                    "linear" if is_plain_product && read.slot == 1 => binding.transposed(),
                    "group_norm" | "prelu" => binding.flattened(),
                    _ => binding,
                }
            }
            Meaning::Own => self.own(read),
            Meaning::WithNorm => {
                let name = match self.read_counts[&read.initializer] {
                    1 => own.name.clone(),
                    _ => format!("{}.{}.{}", op.input(1), op.output(), read.slot),
                };
                Binding::new(read, own.named(name).with_purpose(Purpose::Learned, true))
            }
            // Equal values that were computed alike are likely to be of one kind.
            Meaning::Merged(name) if self.sources(&own).is_some() => self.folded(read, name),
            Meaning::Merged(name) => {
                Binding::new(read, own.named(name).with_purpose(Purpose::Fixed, false))
            }
            Meaning::Constant => Binding::new(read, own.with_purpose(Purpose::Unstated, false)),
        }
    }

    fn held(&self, read: Read, held: Held) -> Binding {
        let own = self.initializer(read).clone().named(held.name);
        let tensor = match own.is_weight {
            _ if held.is_parameter || self.model.is_statistic(read) => {
                own.with_purpose(Purpose::Learned, true)
            }
            is_weight => own.with_purpose(Purpose::Fixed, is_weight),
        };
        Binding::new(read, tensor)
    }

    fn own(&self, read: Read) -> Binding {
        let own = self.initializer(read);
        if let Some(&held) = self.by_name.get(&*own.name) {
            return self.held(read, held);
        }
        let Some(sources) = self.sources(own) else {
            return Binding::new(read, own.clone());
        };
        // An op's result is named after the op, and then perhaps numbered.
        let made_by = own
            .name
            .trim_end_matches(|it: char| it.is_ascii_digit() || it == '_');
        let is_transposed = ["numpy_t", "permute", "t", "transpose"].contains(&made_by)
            && own.value.shape().len() == 2
            && fx::list_items(&self.provenance.folded_from[&own.name]).count() == 1;
        match sources.iter().find(|held| held.is_parameter) {
            Some(&held) if is_transposed => self.held(read, held).transposed(),
            Some(held) => self.folded(read, &format!("{}.{}", held.name, own.name)),
            None => Binding::new(read, own.clone().with_purpose(Purpose::Unstated, false)),
        }
    }

    /// A value that the exporter computed from a parameter is trained in its place. Where that
    /// repeated the parameter for each sample or token, the repeats must stay equal.
    fn folded(&self, read: Read, name: &str) -> Binding {
        let own = self.initializer(read).clone();
        let shape = own.value.shape();
        let batch_size = self
            .model
            .inputs
            .first()
            .and_then(|port| *port.shape.first()?);
        let axes = match is_uniform(&own.value) {
            true => usize::from(shape.len() > 1 && shape.first().copied() == batch_size),
            false => shape.len().saturating_sub(1),
        };
        Binding::new(read, own.named(name).with_purpose(Purpose::Learned, true))
            .without_repeats(axes)
    }
}

/// What an op of a layer reads in `slot`: 0 is the weight, 1 the bias, and 2 and 3 the statistics.
fn role(op: &Op, slot: usize) -> Option<usize> {
    match &*op.op_type {
        _ if op.is_layer() => slot.checked_sub(1),
        "Mul" => Some(0),
        "Add" => Some(1),
        _ => None,
    }
}
