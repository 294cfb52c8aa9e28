//! Choosing by name the variables that training leaves alone.

use anyhow::{Result, ensure};
use poprun_runtime::{Graph, TensorId};

use crate::data::listed;
use crate::recovery::RecoveryOptions;

#[derive(Clone, Debug, PartialEq, clap::Args)]
pub struct FreezeOptions {
    /// Variables to leave as they are: names, layers such as `layer1`, or patterns with `*`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    freeze: Vec<String>,
    /// Freeze every variable but these; a new last layer is called `head`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    train_only: Vec<String>,
}

impl FreezeOptions {
    pub fn record(&self, options: RecoveryOptions) -> RecoveryOptions {
        let lists = [
            ("list of frozen variables", &self.freeze),
            ("list of trained variables", &self.train_only),
        ];
        let given = lists
            .into_iter()
            .filter(|(_, patterns)| !patterns.is_empty());
        given.fold(options, |options, (name, patterns)| {
            options.setting(name, patterns.join(","))
        })
    }

    pub fn frozen(&self, model: &Graph) -> Result<Vec<TensorId>> {
        let names = || model.variables().map(|variable| variable.name());
        for pattern in self.freeze.iter().chain(&self.train_only) {
            ensure!(
                names().any(|name| selects(pattern, name)),
                "no variable matches {pattern:?}; the model has {}",
                listed(names())
            );
        }
        let among =
            |patterns: &[String], name| patterns.iter().any(|pattern| selects(pattern, name));
        let is_frozen = |name| {
            among(&self.freeze, name)
                || !(self.train_only.is_empty() || among(&self.train_only, name))
        };
        ensure!(
            !names().all(is_frozen),
            "nothing is left to train: the model has no variable that is not frozen"
        );
        Ok(model
            .variables()
            .filter(|variable| is_frozen(variable.name()))
            .map(|variable| variable.id())
            .collect())
    }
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
