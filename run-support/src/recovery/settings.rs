//! The settings that a checkpoint remembers, and how two sets of them differ.

use std::collections::{BTreeMap, BTreeSet};

/// Values by the name that a user knows them by, such as `batch size`.
pub type Settings = BTreeMap<String, String>;

/// A phrase for each setting that is not as it was saved.
pub fn differences(saved: &Settings, given: &Settings) -> Vec<String> {
    let value = |settings: &Settings, name| settings.get(name).cloned().unwrap_or("none".into());
    let names: BTreeSet<_> = saved.keys().chain(given.keys()).collect();
    names
        .into_iter()
        .filter(|&name| saved.get(name) != given.get(name))
        .map(|name| {
            format!(
                "{name} was {}, and is now {}",
                value(saved, name),
                value(given, name)
            )
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_added_and_dropped_settings_are_named() {
        let settings = |pairs: [(&str, &str); 3]| pairs.map(|(k, v)| (k.into(), v.into())).into();
        let saved = settings([("model", "mlp"), ("seed", "0"), ("momentum", "0.9")]);
        let given = settings([("model", "mlp"), ("seed", "1"), ("frozen", "a")]);
        assert_eq!(
            differences(&saved, &given),
            [
                "frozen was none, and is now a",
                "momentum was 0.9, and is now none",
                "seed was 0, and is now 1"
            ]
        );
    }
}
