//! Judges the initializers of a file that has no records, by how its ops use them.

use super::binding::Read;
use super::{Findings, Provenance, distinct, is_uniform};
use crate::onnx::weights::is_mask;
use crate::onnx::{Initializer, Model, Op, Purpose};
use std::collections::{HashMap, HashSet};

impl Model {
    pub(super) fn guess_parameters(&mut self, provenance: &Provenance, findings: &mut Findings) {
        self.separate_merged();
        self.name_anonymous_weights(provenance, findings);

        let (settings, standardising) = (self.settings(), self.standardising());
        let is_fixed = |own: &Initializer| match own.is_weight {
            true => standardising.contains(&*own.name),
            false => !settings.contains(&*own.name) && !is_mask(&own.value),
        };
        let unknown = self
            .initializers
            .iter()
            .filter(|own| own.purpose == Purpose::Unknown);
        let fixed: HashSet<_> = unknown
            .filter(|own| is_fixed(own))
            .map(|own| own.name.clone())
            .collect();
        for own in self
            .initializers
            .iter_mut()
            .filter(|own| fixed.contains(&own.name))
        {
            own.purpose = Purpose::Fixed;
            findings.assumed_constants.push(own.name.clone());
        }
        findings.assumed_weights = self.loose_weights(|own| own.purpose == Purpose::Unknown);
        let mut shared = Vec::from_iter(self.perhaps_merged().into_keys());
        shared.sort_unstable();
        let names = shared
            .into_iter()
            .map(|at| self.initializers[at].name.clone());
        findings.assumed_ties = names.collect();
    }

    /// The reads of each weight that several ops share and whose elements are all equal.
    fn perhaps_merged(&self) -> HashMap<usize, Vec<Read>> {
        let mut reads: HashMap<usize, Vec<Read>> = HashMap::new();
        for read in self.reads(|own| own.is_weight && own.purpose == Purpose::Unknown) {
            reads.entry(read.initializer).or_default().push(read);
        }
        reads.retain(|&at, reads| reads.len() > 1 && is_uniform(&self.initializers[at].value));
        reads
    }

    /// No author ties a running statistic to a scale or a bias. If a file does, its exporter has
    /// merged equal initializers. Then no shared initializer whose elements are all equal is taken
    /// for a true tie.
    fn separate_merged(&mut self) {
        let shared = self.perhaps_merged();
        let has_two_roles = |reads: &Vec<Read>| {
            let statistic = reads.iter().find(|&&read| self.is_statistic(read));
            statistic.is_some_and(|first| {
                reads
                    .iter()
                    .any(|&read| !self.is_statistic(read) || read.slot != first.slot)
            })
        };
        if shared.values().any(has_two_roles) {
            let names: HashSet<_> = shared
                .keys()
                .map(|&at| &self.initializers[at].name)
                .collect();
            let bindings = self.separate_copies(|own| names.contains(&own.name));
            self.bind(bindings);
        }
    }

    /// What is subtracted from an input, or divides it, before any weight has acted on it.
    fn standardising(&self) -> HashSet<&str> {
        let weights: HashSet<_> = self.weight_names().collect();
        let mut raw: HashSet<_> = self.inputs.iter().map(|port| port.name.as_str()).collect();
        let mut found = HashSet::new();
        for op in &self.ops {
            let standardises = matches!(&*op.op_type, "Sub" | "Div");
            if !raw.contains(op.input(0)) {
                continue;
            } else if standardises && weights.contains(op.input(1)) {
                found.insert(op.input(1));
            } else if op.inputs.iter().any(|name| weights.contains(&**name)) {
                continue;
            }
            raw.insert(op.output());
        }
        found
    }

    /// The chosen weights that are trained and that no layer owns.
    pub(super) fn loose_weights(&self, is_chosen: impl Fn(&Initializer) -> bool) -> Vec<String> {
        let mut owned = self.of_layers();
        let mut varies: HashSet<_> = self.inputs.iter().map(|port| port.name.as_str()).collect();
        for op in &self.ops {
            let reads_data = op.inputs.iter().any(|name| varies.contains(&**name));
            if reads_data && op.op_type != "Shape" {
                varies.extend(op.outputs.iter().map(String::as_str));
            }
            let is_embedding = op.op_type == "Gather" && varies.contains(op.input(1));
            if is_embedding || (is_adapter(op) && owned.contains(op.output())) {
                owned.insert(op.input(0));
            }
        }
        let trained = self
            .initializers
            .iter()
            .filter(|own| own.is_weight && own.purpose != Purpose::Fixed);
        let loose = trained.filter(|own| !owned.contains(&*own.name) && is_chosen(own));
        distinct(loose.map(|own| own.name.clone()))
    }
}

/// Whether the op only hands a weight on to its layer in another form.
fn is_adapter(op: &Op) -> bool {
    matches!(&*op.op_type, "Cast" | "Reshape" | "Transpose" | "Unsqueeze")
}
