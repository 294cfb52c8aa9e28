//! Keras models, from `.h5` and `.keras` files of Keras 2 and 3, translated to ONNX.

mod activation;
mod arithmetic;
mod config;
mod convolution;
mod emit;
mod layer;
mod network;
mod nodes;
mod normalization;
mod recurrent;
mod resize;
mod sharing;
mod translate;
mod weights;
mod wiring;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use poprun_runtime::onnx::Model;
use serde_json::Value;

use self::config::{Format, Writer};
use self::network::Network;
use self::weights::Store;
use crate::data::bytes::Bytes;
use crate::data::formats::zip;

const JSON_BYTES_MAX: u64 = 64 << 20;

/// Whether a file starts as Keras's do: it is HDF5 or a zip archive.
pub fn has_signature(file: &[u8]) -> bool {
    file.starts_with(b"\x89HDF") || file.starts_with(b"PK")
}

/// Reads a Keras model. Its inputs and outputs keep their names, and have their channels last.
pub fn read(path: &Path) -> Result<Model> {
    Bytes::read_file(path, |file| {
        let network = if file.starts_with(b"PK") {
            from_archive(file)
        } else {
            from_hdf5(file)
        }?;
        Ok(translate::translate(&network)?.finish())
    })
}

fn from_hdf5(file: &Bytes) -> Result<Network> {
    let mut store = Store::open(file)?;
    let Some(config) = store.text("model_config")? else {
        bail!(
            "it holds no model, at most its weights: save it with model.save(), not save_weights()"
        );
    };
    ensure!(
        config.len() as u64 <= JSON_BYTES_MAX,
        "its configuration is over the limit of 64 MiB"
    );
    let writer = Writer::new(store.text("keras_version")?.as_deref(), Format::Hdf5);
    let mut network = Network::parse(&json(&config)?, writer)?;
    store.load_by_name(&mut network)?;
    Ok(network)
}

fn from_archive(file: &Bytes) -> Result<Network> {
    let members = zip::members(file)?;
    let member = |name: &str| {
        let member = members.iter().find(|member| member.name == name);
        member.with_context(|| format!("it is a zip archive with no {name}, so not a .keras file"))
    };
    let json_member = |name: &str| {
        ensure!(
            member(name)?.size() <= JSON_BYTES_MAX,
            "its {name} is over the limit of 64 MiB"
        );
        json(str::from_utf8(&member(name)?.bytes()?)?)
    };
    let config = json_member("config.json")?;
    let metadata = json_member("metadata.json")?;
    let writer = Writer::new(metadata["keras_version"].as_str(), Format::Archive);
    let mut network = Network::parse(&config, writer)?;
    Store::open(&member("model.weights.h5")?.bytes()?)?.load_by_class(
        &mut network,
        "",
        "",
        None,
    )?;
    Ok(network)
}

/// Python writes `Infinity` and `NaN`, which JSON lacks, in settings such as clipping bounds.
fn json(text: &str) -> Result<Value> {
    let finite = || {
        text.replace(": Infinity", ": 3e38")
            .replace(": -Infinity", ": -3e38")
            .replace(": NaN", ": null")
    };
    serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&finite()))
        .context("its configuration is damaged")
}
