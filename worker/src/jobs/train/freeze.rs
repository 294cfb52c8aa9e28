//! Choosing the variables that training changes: those that the model's author would train, unless
//! an option names others.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use poprun_runtime::{Graph, TensorId, onnx};

use crate::data::{listed, listed_up_to};
use poprun_run::recovery::RecoveryOptions;

/// A message about assumptions shows so many names.
const SHOWN_NAMES: usize = 6;

#[derive(Clone, Debug, PartialEq, clap::Args)]
pub struct FreezeOptions {
    /// Variables to leave as they are: names, layers such as `layer1`, or patterns with `*`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    freeze: Vec<String>,
    /// Freeze every variable but these; a new last layer is called `head`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    train_only: Vec<String>,
    /// Train these too, though the model's file has them as buffers, frozen layers or constants
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    unfreeze: Vec<String>,
    /// Give each layer that shares one of these variables a copy of its own
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    untie: Vec<String>,
}

/// What a model's file says about its variables.
#[derive(Clone, Debug, Default)]
pub struct Authored {
    /// The values that are not to be trained.
    pub fixed: HashSet<String>,
    /// The variables that the file calls something else, with those names.
    renamed: Vec<(String, String)>,
    /// What was assumed, for the user to read.
    pub notes: Vec<String>,
}

impl FreezeOptions {
    pub fn record(&self, options: RecoveryOptions) -> RecoveryOptions {
        let lists = [
            ("list of frozen variables", &self.freeze),
            ("list of trained variables", &self.train_only),
            ("list of unfrozen variables", &self.unfreeze),
            ("list of untied variables", &self.untie),
        ];
        let given = lists
            .into_iter()
            .filter(|(_, patterns)| !patterns.is_empty());
        given.fold(options, |options, (name, patterns)| {
            options.setting(name, patterns.join(","))
        })
    }

    /// A built-in model has nothing for these options to act on.
    pub fn check_built_in(&self) -> Result<()> {
        ensure!(
            self.unfreeze.is_empty() && self.untie.is_empty(),
            "--unfreeze and --untie apply only to a run folder or a model file"
        );
        Ok(())
    }

    /// Makes the model's weights the parameters of its author, and applies `--untie` and `--unfreeze`.
    pub fn find_parameters(&self, model: &mut onnx::Model) -> Result<Authored> {
        let findings = model.find_parameters();
        for name in chosen("--untie", &self.untie, model.weight_names())? {
            model.untie(&name)?;
        }
        let mut thawed = chosen("--unfreeze", &self.unfreeze, model.fixed())?;
        // Whoever asks to train only what is fixed means to unfreeze it.
        let fixed: HashSet<_> = model.fixed().collect();
        for pattern in &self.train_only {
            let mut free = model.weight_names().filter(|name| !fixed.contains(name));
            if !free.any(|name| selects(pattern, name)) {
                thawed.extend(
                    model
                        .fixed()
                        .filter(|name| selects(pattern, name))
                        .map(String::from),
                );
            }
        }
        thawed.iter().try_for_each(|name| model.unfreeze(name))?;
        let mut authored = Authored {
            fixed: model.fixed().map(String::from).collect(),
            renamed: findings.renamed.clone(),
            notes: Vec::new(),
        };
        authored.notes = self.assumptions(&findings, &authored);
        Ok(authored)
    }

    /// A sentence for each kind of assumption that no option has settled.
    fn assumptions(&self, findings: &onnx::Findings, authored: &Authored) -> Vec<String> {
        let note = |names: &[String], is_open: &dyn Fn(&str) -> bool, text: &str| {
            let mut open = names.iter().filter(|name| is_open(name)).peekable();
            open.peek()?;
            Some(text.replace("{}", &listed_up_to(SHOWN_NAMES, open)))
        };
        let is_trained = |name: &str| !self.is_frozen(name, authored);
        let notes = [
            note(
                &findings.assumed_weights,
                &is_trained,
                "the file does not say whether these are trained, and they are taken for weights: \
                 {}. If they are buffers or fixed tables, give --freeze NAMES",
            ),
            note(
                &findings.assumed_constants,
                &|name| authored.fixed.contains(name),
                "the file does not say whether these are trained, and they are taken for \
                 constants: {}. If they are parameters, give --unfreeze NAMES",
            ),
            note(
                &findings.assumed_ties,
                &|name| is_trained(name) && !self.untie.iter().any(|it| selects(it, name)),
                "several layers read each of these, and they are taken for tied weights: {}. If \
                 the exporter only merged equal ones, give --untie NAMES",
            ),
            note(
                &findings.lost,
                &is_trained,
                "the exporter folded or dropped these parameters, so they are not trained by \
                 themselves: {}. To keep them, export with optimize=False",
            ),
        ];
        notes.into_iter().flatten().collect()
    }

    fn is_frozen(&self, name: &str, authored: &Authored) -> bool {
        let among = |patterns: &[String]| {
            patterns
                .iter()
                .any(|pattern| authored.selects(pattern, name))
        };
        authored.fixed.contains(name)
            || among(&self.freeze)
            || !(self.train_only.is_empty() || among(&self.train_only))
    }

    pub fn frozen(&self, model: &Graph, authored: &Authored) -> Result<Vec<TensorId>> {
        let names = || model.variables().map(|variable| variable.name());
        let in_file = || {
            authored
                .renamed
                .iter()
                .map(|(_, old)| old)
                .chain(&authored.fixed)
                .map(String::as_str)
        };
        for pattern in self.freeze.iter().chain(&self.train_only) {
            ensure!(
                names().chain(in_file()).any(|name| selects(pattern, name)),
                "no variable matches {pattern:?}; the model has {}",
                listed(names())
            );
        }
        ensure!(
            !names().all(|name| self.is_frozen(name, authored)),
            "nothing is left to train: the model has no variable that is not frozen{}",
            if authored.fixed.is_empty() {
                ""
            } else {
                "; name some with --unfreeze"
            }
        );
        Ok(model
            .variables()
            .filter(|variable| self.is_frozen(variable.name(), authored))
            .map(|variable| variable.id())
            .collect())
    }
}

impl Authored {
    /// Whether `pattern` selects a variable, by its own name or by the file's.
    fn selects(&self, pattern: &str, name: &str) -> bool {
        let mut in_file = self.renamed.iter().filter(|(new, _)| new == name);
        selects(pattern, name) || in_file.any(|(_, old)| selects(pattern, old))
    }
}

/// The names that the patterns of an option select. Each pattern must select some.
fn chosen<'a>(
    option: &str,
    patterns: &[String],
    names: impl Iterator<Item = &'a str>,
) -> Result<Vec<String>> {
    let names = Vec::from_iter(names);
    for pattern in patterns {
        ensure!(
            names.iter().any(|name| selects(pattern, name)),
            "{option}: nothing matches {pattern:?}; it can name {}",
            if names.is_empty() {
                "nothing in this model".into()
            } else {
                listed(&names)
            }
        );
    }
    let is_chosen = |name: &&str| patterns.iter().any(|pattern| selects(pattern, name));
    Ok(names
        .into_iter()
        .filter(is_chosen)
        .map(String::from)
        .collect())
}

/// Whether `pattern` matches all of `name`, or its part before a `.` or `/`.
fn selects(pattern: &str, name: &str) -> bool {
    let layers = name.match_indices(['.', '/']).map(|(end, _)| &name[..end]);
    layers.chain([name]).any(|text| matches(pattern, text))
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text
        .strip_prefix(first)
        .and_then(|text| text.strip_suffix(last));
    between.is_some_and(|text| {
        middle
            .split('*')
            .try_fold(text, |text, part| Some(text.split_once(part)?.1))
            .is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_selects_a_name_or_a_whole_layer() {
        for (pattern, name, expected) in [
            ("fc.bias", "fc.bias", true),
            ("layer1", "layer1.0.conv1.weight", true),
            ("layer1", "layer10.weight", false),
            ("dense", "dense/kernel", true),
            ("*.bias", "a.b.bias", true),
            ("*.bias", "a.weight", false),
            ("layer*conv*t", "layer1.0.conv1.weight", true),
            ("ab*ba", "aba", false),
            ("*", "x", true),
        ] {
            assert_eq!(selects(pattern, name), expected, "{pattern} on {name}");
        }
    }
}
