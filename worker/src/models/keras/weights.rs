//! Finding each layer's weights in an HDF5 file.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use hdf5_reader::group::Group;
use hdf5_reader::{Datatype, Hdf5File, OpenOptions};
use ndarray::ArrayD;

use super::layer::Kind;
use super::network::{Body, Layer, Network, Weights};
use super::sharing::Earlier;
use crate::data::bytes::{Bytes, DEFLATE_RATIO_MAX, EXPANDED_BYTES_MAX};
use crate::data::excerpt;

pub struct Store {
    file: Hdf5File,
    /// How many more bytes of weights the file could hold.
    room: u64,
    earlier: Earlier,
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
        Ok(Self {
            file,
            room,
            earlier: Earlier::default(),
        })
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

    /// Reads the weights of the layer at `path`, which are at `places` in the file.
    fn fill(
        &mut self,
        layer: &mut Layer,
        path: &str,
        places: impl IntoIterator<Item = String>,
    ) -> Result<()> {
        let values = weight_roles(layer).0.into_iter().zip(places);
        // A normalisation layer's count of samples is of no use.
        let values = values
            .filter(|(name, _)| *name != "count")
            .map(|(name, place)| {
                self.read(&place)
                    .with_context(|| format!("cannot read {}/{name}", excerpt(&layer.name)))
            });
        let (owner, values) = (path.into(), values.collect::<Result<_>>()?);
        self.give(layer, path, Weights { owner, values });
        Ok(())
    }

    /// Gives a layer the weights that the file holds only where it is first used.
    fn fill_from_earlier(&mut self, layer: &mut Layer, path: &str, tail: &str) -> Result<()> {
        self.give(layer, path, self.earlier.find(layer, tail)?);
        Ok(())
    }

    fn give(&mut self, layer: &mut Layer, path: &str, weights: Weights) {
        self.earlier.note(layer, path, &weights);
        if let Body::Single(_, own) = &mut layer.body {
            *own = weights;
        }
    }

    /// Reads the weights of a `.keras` file, where layers go by class and position, not by name.
    ///
    /// `folder` is the model's place in the file, and `scope` starts the paths of its layers. If the
    /// file leaves out this model or one around it, `left_out` is where that starts in `scope`.
    pub fn load_by_class(
        &mut self,
        network: &mut Network,
        folder: &str,
        scope: &str,
        left_out: Option<usize>,
    ) -> Result<()> {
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
            let place = places
                .into_iter()
                .find(|place| self.file.group(place).is_ok());
            let left_out = left_out.or(place.is_none().then_some(scope.len()));
            let (place, path) = (place.unwrap_or_default(), format!("{scope}{}", layer.name));
            let count = weight_roles(layer).0.len();
            let variable = |index| format!("{place}/vars/{index}");
            match (&mut layer.body, left_out) {
                (Body::Nested(inner), _) => {
                    self.load_by_class(inner, &place, &format!("{path}/"), left_out)?
                }
                _ if count == 0 => {}
                (Body::Single(Kind::Recurrent(cells), _), None) => {
                    // Those releases joined the names of the layer's parts with backslashes too.
                    let joint = if place.contains('\\') { "\\" } else { "/" };
                    let places = cells.weights().into_iter().map(|(_, within)| {
                        format!(
                            "{place}{joint}{}",
                            within.replace("/cell", &format!("{joint}cell"))
                        )
                    });
                    self.fill(layer, &path, places)?
                }
                (_, Some(start)) => self.fill_from_earlier(layer, &path, &path[start..])?,
                (_, None) => {
                    ensure!(
                        self.file.dataset(&variable(count)).is_err(),
                        "layer {} has more weights than the {count} of Keras's own",
                        excerpt(&layer.name)
                    );
                    self.fill(layer, &path, (0..count).map(variable))?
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
            collect_leaves(layer, "", true, &mut leaves);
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
            // A layer that is used at several depths of a nested model is listed once.
            let (mut seen, lacks_some) = (HashSet::new(), listed.len() < wanted);
            let (leaves, repeats): (Vec<_>, Vec<_>) = leaves
                .into_iter()
                .partition(|leaf| !lacks_some || seen.insert(leaf.layer.name.clone()));
            ensure!(
                listed.len() == leaves.iter().map(|leaf| leaf.count).sum::<usize>(),
                "layer {name} has {} weights instead of {wanted}",
                listed.len()
            );
            let shares = share_by_name(&leaves, &listed)
                .unwrap_or_else(|| share_by_position(&leaves, &listed));
            for (leaf, names) in leaves.into_iter().zip(shares) {
                let places = names.iter().map(|name| format!("{place}/{name}"));
                self.fill(leaf.layer, &leaf.path, places)?;
            }
            for leaf in repeats {
                self.fill_from_earlier(leaf.layer, &leaf.path, &leaf.layer.name.clone())?;
            }
        }
        Ok(())
    }
}

/// [`Kind::weights`], of which a model has none of its own.
fn weight_roles(layer: &Layer) -> (Vec<&'static str>, usize) {
    match &layer.body {
        Body::Single(kind, _) => kind.weights(),
        Body::Nested(_) => (Vec::new(), 0),
    }
}

/// A layer that has weights.
struct Leaf<'a> {
    layer: &'a mut Layer,
    path: String,
    count: usize,
    trainable: usize,
}

fn collect_leaves<'a>(
    layer: &'a mut Layer,
    scope: &str,
    trainable: bool,
    leaves: &mut Vec<Leaf<'a>>,
) {
    let (path, trainable) = (
        format!("{scope}{}", layer.name),
        trainable && layer.trainable,
    );
    let (names, can_train) = weight_roles(layer);
    if !names.is_empty() {
        leaves.push(Leaf {
            layer,
            path,
            count: names.len(),
            trainable: if trainable { can_train } else { 0 },
        });
    } else if let Body::Nested(inner) = &mut layer.body {
        for layer in &mut inner.layers {
            collect_leaves(layer, &format!("{path}/"), trainable, leaves);
        }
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
    let (mut name, letters) = (String::new(), Vec::from_iter(class.chars()));
    let is_lower_case = |at: usize| letters.get(at).is_some_and(char::is_ascii_lowercase);
    for (at, letter) in letters.iter().enumerate() {
        if letter.is_ascii_uppercase() && at > 0 && (is_lower_case(at - 1) || is_lower_case(at + 1))
        {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}
