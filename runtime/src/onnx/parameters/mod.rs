//! Works out which of a file's tensors the model's author trains.
//!
//! An ONNX file is written for inference. Its initializers hold parameters, buffers and constants
//! alike, and an exporter may merge equal ones or compute new ones from them.

mod binding;
mod fx;
mod guessed;
mod recorded;
mod traced;

use super::{Initializer, Model, Purpose};
use crate::Tensor;
use crate::error::{Result, invalid};
use binding::Binding;
use std::collections::HashMap;

/// What [`Model::find_parameters`] had to assume, and what it changed. The lists hold names.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Findings {
    /// These tensors are trained, though they may be buffers or fixed tables.
    pub assumed_weights: Vec<String>,
    /// These tensors are fixed, though they may be parameters. [`Model::unfreeze`] changes that.
    pub assumed_constants: Vec<String>,
    /// Each of these tensors is read by several layers, though it may stand for equal parameters
    /// that an exporter merged. [`Model::untie`] changes that.
    pub assumed_ties: Vec<String>,
    /// Parameters that the exporter folded into others or dropped.
    pub lost: Vec<String>,
    /// Each tensor that has a new name, with its name in the file.
    pub renamed: Vec<(String, String)>,
}

/// What an exporter wrote about where a file's nodes and tensors came from.
#[derive(Debug, Default)]
pub(super) struct Provenance {
    /// The list of parameters and buffers that PyTorch's default exporter writes.
    pub(super) signature: Option<String>,
    /// The PyTorch call behind each op, by the op's output.
    pub(super) calls: HashMap<String, String>,
    /// The name of each op, by its output.
    pub(super) node_names: HashMap<String, String>,
    /// The tensors that each initializer was computed from, as a Python list.
    pub(super) folded_from: HashMap<String, String>,
}

impl Model {
    /// Prepares a model from a file for training: each parameter becomes a weight of its own, under
    /// its author's name, and true ties stay. No output changes.
    ///
    /// Buffers remain weights, so the optimizer must freeze the [`fixed`](Self::fixed) ones.
    pub fn find_parameters(&mut self) -> Findings {
        let mut findings = Findings::default();
        if let Some(provenance) = self.provenance.take() {
            self.prune();
            // A tool that rewrites the ops may keep the signature and drop their records.
            let has_calls = !provenance.calls.is_empty();
            match provenance.signature.as_ref().filter(|_| has_calls) {
                Some(signature) => self.follow_records(signature, &provenance, &mut findings),
                None => self.guess_parameters(&provenance, &mut findings),
            }
        }
        self.fix_constant_statistics();
        for own in self.initializers.iter_mut().filter(|own| own.is_weight) {
            if own.purpose != Purpose::Fixed {
                own.purpose = Purpose::Learned;
            }
        }
        findings
    }

    /// The names of the stored values that the author does not train, or is taken not to.
    pub fn fixed(&self) -> impl Iterator<Item = &str> {
        let fixed = self.initializers.iter();
        let fixed = fixed.filter(|own| own.purpose == Purpose::Fixed);
        fixed.map(|own| own.name.as_str())
    }

    /// The names of the weights, which become the graph's variables.
    pub fn weight_names(&self) -> impl Iterator<Item = &str> {
        let weights = self.initializers.iter().filter(|own| own.is_weight);
        weights.map(|own| own.name.as_str())
    }

    /// Adds a weight to the [`fixed`](Self::fixed) ones.
    pub fn freeze(&mut self, name: &str) -> Result<()> {
        self.stored_float(name)?.purpose = Purpose::Fixed;
        Ok(())
    }

    /// Makes a stored value a weight that is trained.
    pub fn unfreeze(&mut self, name: &str) -> Result<()> {
        let own = self.stored_float(name)?;
        (own.is_weight, own.purpose) = (true, Purpose::Learned);
        Ok(())
    }

    /// Gives each op that reads a weight a copy of its own: `NAME`, `NAME.2`, `NAME.3` and so on.
    pub fn untie(&mut self, name: &str) -> Result<()> {
        self.stored_float(name)?;
        let bindings = self.separate_copies(|own| own.name == name);
        self.bind(bindings);
        Ok(())
    }

    fn stored_float(&mut self, name: &str) -> Result<&mut Initializer> {
        self.initializers
            .iter_mut()
            .find(|own| own.name == name && own.value.dtype().is_float())
            .ok_or_else(|| invalid!("the model stores no floats called `{name}`"))
    }

    /// Bindings that give each read of the chosen initializers its own copy.
    fn separate_copies(&self, is_chosen: impl Fn(&Initializer) -> bool) -> Vec<Binding> {
        let mut counts = HashMap::new();
        let reads = self.reads(is_chosen).into_iter().map(|read| {
            let own = &self.initializers[read.initializer];
            let count = counts.entry(read.initializer).or_insert(0);
            *count += 1;
            let name = match count {
                1 => own.name.clone(),
                _ => format!("{}.{count}", own.name),
            };
            Binding::new(
                read,
                Initializer {
                    name,
                    ..own.clone()
                },
            )
        });
        reads.collect()
    }

    /// Statistics that are constants cannot follow the batches. As fixed weights, they are used in
    /// training too, so that the layer is one function in training and in scoring.
    fn fix_constant_statistics(&mut self) {
        let constants = self.reads(|own| !own.is_weight && own.value.dtype().is_float());
        let statistics = constants
            .into_iter()
            .filter(|&read| self.is_statistic(read));
        let bindings = statistics.map(|read| {
            let own = self.initializers[read.initializer].clone();
            Binding::new(read, own.with_purpose(Purpose::Fixed, true))
        });
        self.bind(bindings.collect());
    }
}

impl Initializer {
    fn with_purpose(self, purpose: Purpose, is_weight: bool) -> Self {
        Self {
            purpose,
            is_weight,
            ..self
        }
    }

    fn named(self, name: impl Into<String>) -> Self {
        let name = name.into();
        Self { name, ..self }
    }
}

/// Whether all elements are equal, as in a fresh bias or scale. Exporters merge those by chance.
pub(super) fn is_uniform(value: &Tensor) -> bool {
    let values = value.to_f32();
    values.iter().all(|it| Some(it) == values.first())
}

/// The names without repeats, in their order.
fn distinct(names: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    let names = names.into_iter();
    names.filter(|name| seen.insert(name.clone())).collect()
}
