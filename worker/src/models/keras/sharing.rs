//! Finding the layers that several of a file's models share, so that each has one set of weights.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::network::{Layer, Weights};
use crate::data::excerpt;

/// The layers with weights that have been read so far, by class and name, each with its path.
#[derive(Default)]
pub struct Earlier(HashMap<(String, String), Vec<(String, Weights)>>);

impl Earlier {
    pub fn note(&mut self, layer: &Layer, path: &str, weights: &Weights) {
        let key = (layer.class.clone(), layer.name.clone());
        let alike = self.0.entry(key).or_default();
        alike.push((format!("/{path}"), weights.clone()));
    }

    /// The weights of a layer that Keras left out because it had saved them already. `tail` is the
    /// layer's path from the outermost model that was left out, or else its name.
    pub fn find(&self, layer: &Layer, tail: &str) -> Result<Weights> {
        let (key, tail) = (
            (layer.class.clone(), layer.name.clone()),
            format!("/{tail}"),
        );
        let alike = self.0.get(&key).into_iter().flatten();
        let mut found = alike.filter(|(path, _)| path.ends_with(&tail));
        let name = excerpt(&layer.name);
        let Some((_, first)) = found.next() else {
            bail!("the weights of layer {name} are missing");
        };
        if found.any(|(_, other)| other.owner != first.owner) {
            bail!("layer {name} is shared, and others have its name: give it a name of its own");
        }
        Ok(first.clone())
    }
}
