//! Finding each layer's weights in an HDF5 file.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use hdf5_reader::group::Group;
use hdf5_reader::{Datatype, Hdf5File, OpenOptions};
use ndarray::ArrayD;

use super::network::{Body, Layer, Network};
use crate::data::bytes::{Bytes, DEFLATE_RATIO_MAX, EXPANDED_BYTES_MAX};
use crate::data::excerpt;

pub struct Store {
    file: Hdf5File,
    /// How many more bytes of weights the file could hold.
    room: u64,
}

impl Store {
    pub fn open(bytes: &Bytes) -> Result<Self> {
        let length = bytes.len() as u64;
        let room = (length * DEFLATE_RATIO_MAX)
            .min(EXPANDED_BYTES_MAX)
            .max(length);
        let options = OpenOptions::default().with_chunk_cache_bytes(0);
        let options = options
            .with_max_read_bytes(room as usize)
            .with_max_chunk_bytes(room as usize);
        let file = Hdf5File::from_owner(bytes.clone(), options)
            .context("it is truncated, or not an HDF5 file")?;
        Ok(Self { file, room })
    }

    /// A text attribute of the root group.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let attributes = self
            .file
            .root_group()
            .and_then(|root| root.attributes())
            .context("it is truncated or damaged")?;
        let attribute = attributes
            .into_iter()
            .find(|attribute| attribute.name == name);
        Ok(attribute
            .map(|attribute| attribute.read_string())
            .transpose()?)
    }

    fn read(&mut self, path: &str) -> Result<ArrayD<f32>> {
        let dataset = self.file.dataset(path)?;
        let bytes = dataset.raw_byte_len()? as u64;
        self.room = self
            .room
            .checked_sub(bytes)
            .context("it claims more than the file can hold")?;
        Ok(match dataset.dtype() {
            Datatype::FloatingPoint { size: 4, .. } => dataset.read_array()?,
            Datatype::FloatingPoint { size: 8, .. } => {
                dataset.read_array::<f64>()?.mapv(|value| value as f32)
            }
            Datatype::FloatingPoint { size: 2, .. } => {
                let bytes = dataset.read_native_bytes()?;
                let values = bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&pair| half::f16::from_ne_bytes(pair).to_f32());
                let shape: Vec<usize> = dataset.shape().iter().map(|&axis| axis as usize).collect();
                ArrayD::from_shape_vec(shape, values.collect())?
            }
            _ => bail!("it does not hold floats"),
        })
    }

    fn fill(&mut self, layer: &mut Layer, paths: impl IntoIterator<Item = String>) -> Result<()> {
        let Body::Single(kind, weights) = &mut layer.body else {
            return Ok(());
        };
        // A normalisation layer's count of samples is of no use.
        for (name, path) in kind
            .weights()
            .0
            .into_iter()
            .zip(paths)
            .filter(|(name, _)| *name != "count")
        {
            let weight = self
                .read(&path)
                .with_context(|| format!("cannot read {}/{name}", excerpt(&layer.name)))?;
            weights.push(weight);
        }
        Ok(())
    }

    /// Reads the weights of a `.keras` file, where layers go by class and position, not by name.
    pub fn load_by_class(&mut self, network: &mut Network, folder: &str) -> Result<()> {
        let mut seen = HashMap::new();
        for layer in &mut network.layers {
            let class = snake_case(&layer.class);
            let earlier = *seen
                .entry(class.clone())
                .and_modify(|count| *count += 1)
                .or_insert(0);
            let name = if earlier == 0 {
                class
            } else {
                format!("{class}_{earlier}")
            };
            // Some releases of Keras 2 had the second name, and wrote backslashes on Windows.
            let places = ["layers", "_layer_checkpoint_dependencies"]
                .into_iter()
                .flat_map(|list| {
                    let windows = format!("{folder}\\{list}\\{name}")
                        .trim_start_matches('\\')
                        .into();
                    [format!("{folder}/{list}/{name}"), windows]
                });
            let places: Vec<String> = places.collect();
            let place = places
                .iter()
                .find(|place| self.file.group(place).is_ok())
                .unwrap_or(&places[0]);
            match &mut layer.body {
                Body::Nested(inner) => self.load_by_class(inner, place)?,
                Body::Single(..) => {
                    self.fill(layer, (0..).map(|index| format!("{place}/vars/{index}")))?
                }
            }
        }
        Ok(())
    }

    /// Reads the weights of an `.h5` file, where each top-level layer has a list of them.
    pub fn load_by_name(&mut self, network: &mut Network) -> Result<()> {
        for layer in &mut network.layers {
            let (place, name) = (
                format!("model_weights/{}", layer.name),
                excerpt(&layer.name),
            );
            let mut leaves = Vec::new();
            collect_leaves(layer, true, &mut leaves);
            let wanted: usize = leaves.iter().map(|leaf| leaf.count).sum();
            if wanted == 0 {
                continue;
            }
            let listed = self
                .file
                .group(&place)
                .map_err(Into::into)
                .and_then(|group| weight_names(&group));
            let listed =
                listed.with_context(|| format!("cannot read the weights of layer {name}"))?;
            ensure!(
                listed.len() == wanted,
                "layer {name} has {} weights instead of {wanted}",
                listed.len()
            );
            let shares = share_by_name(&leaves, &listed)
                .unwrap_or_else(|| share_by_position(&leaves, &listed));
            for (leaf, names) in leaves.into_iter().zip(shares) {
                self.fill(
                    leaf.layer,
                    names.iter().map(|name| format!("{place}/{name}")),
                )?;
            }
        }
        Ok(())
    }
}

/// A layer that has weights.
struct Leaf<'a> {
    layer: &'a mut Layer,
    count: usize,
    trainable: usize,
}

fn collect_leaves<'a>(layer: &'a mut Layer, trainable: bool, leaves: &mut Vec<Leaf<'a>>) {
    let trainable = trainable && layer.trainable;
    if let Body::Single(kind, _) = &layer.body {
        let (names, can_train) = kind.weights();
        let leaf = Leaf {
            layer,
            count: names.len(),
            trainable: if trainable { can_train } else { 0 },
        };
        leaves.extend((leaf.count > 0).then_some(leaf));
    } else if let Body::Nested(inner) = &mut layer.body {
        inner
            .layers
            .iter_mut()
            .for_each(|layer| collect_leaves(layer, trainable, leaves));
    }
}

/// Each layer's weights, if their names show whose they are: `block/dense/kernel:0`.
fn share_by_name<'a>(leaves: &[Leaf], listed: &'a [String]) -> Option<Vec<Vec<&'a String>>> {
    let mut owned = HashMap::<_, Vec<_>>::new();
    for name in listed {
        owned
            .entry(name.rsplit('/').nth(1)?)
            .or_default()
            .push(name);
    }
    leaves
        .iter()
        .map(|leaf| {
            owned
                .remove(&*leaf.layer.name)
                .filter(|names| names.len() == leaf.count)
        })
        .collect()
}

/// Keras lists the trainable weights of every layer, then the others of every layer.
fn share_by_position<'a>(leaves: &[Leaf], listed: &'a [String]) -> Vec<Vec<&'a String>> {
    let (trainable, others) = listed.split_at(leaves.iter().map(|leaf| leaf.trainable).sum());
    let (mut trainable, mut others) = (trainable.iter(), others.iter());
    let share = |leaf: &Leaf| {
        trainable
            .by_ref()
            .take(leaf.trainable)
            .chain(others.by_ref().take(leaf.count - leaf.trainable))
            .collect()
    };
    leaves.iter().map(share).collect()
}

/// A list too long for one attribute is cut into `weight_names0`, `weight_names1` and so on.
fn weight_names(group: &Group) -> Result<Vec<String>> {
    let mut parts = group.attributes()?;
    parts.retain(|attribute| attribute.name.starts_with("weight_names"));
    parts.sort_by_key(|attribute| (attribute.name.len(), attribute.name.clone()));
    let parts: Result<Vec<_>, _> = parts
        .iter()
        .map(|attribute| attribute.read_strings())
        .collect();
    Ok(parts?.concat())
}

/// `DepthwiseConv2D` gives `depthwise_conv2d`, for the classes that have weights.
fn snake_case(class: &str) -> String {
    let (mut name, mut after_lower_case) = (String::new(), false);
    for letter in class.chars() {
        if letter.is_ascii_uppercase() && after_lower_case {
            name.push('_');
        }
        after_lower_case = letter.is_ascii_lowercase();
        name.push(letter.to_ascii_lowercase());
    }
    name
}
