//! Sending instance 0's model to the hosts that lack it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use popdist::Communicator;

use super::{ModelFile, ModelOptions};
use crate::data::bytes::Bytes;
use crate::data::listing::extension;
use poprun_run::folder as run_folder;

impl ModelFile {
    /// Opens instance 0's model on every instance. Those whose host lacks it, or has another under
    /// that name, get a copy.
    pub(crate) fn open_everywhere(
        path: &Path,
        options: ModelOptions,
        communicator: &Communicator,
    ) -> Result<Self> {
        let first = (communicator.index() == 0)
            .then(|| Self::open_with(path, options))
            .transpose()?;
        if communicator.size() == 1 {
            return Ok(first.expect("the only instance is the first"));
        }
        let files = files_of(path, options);
        let checksums = communicator.all_gather_values(&checksums(&files))?;
        let lacking = (1..checksums.len()).filter(|&instance| checksums[instance] != checksums[0]);
        let lacking: Vec<usize> = lacking.collect();
        match first {
            Some(first) => lacking
                .iter()
                .try_for_each(|&to| send(&files, to, communicator))
                .map(|()| first),
            None if lacking.contains(&communicator.index()) => {
                let folder =
                    tempfile::tempdir().context("cannot make a temporary folder for the model")?;
                let copy = receive(
                    path,
                    folder.path(),
                    checksums[0].len(),
                    options,
                    communicator,
                )?;
                Ok(Self {
                    origin: path.display().to_string(),
                    ..Self::open_with(&copy, options)?
                })
            }
            None => Self::open_with(path, options),
        }
    }
}

/// A checksum of each file of a model; `None` stands for one that cannot be read.
fn checksums(files: &[PathBuf]) -> Vec<Option<u32>> {
    let checksum = |file: &PathBuf| Bytes::read_file(file, |bytes| Ok(crc32fast::hash(bytes))).ok();
    files.iter().map(checksum).collect()
}

fn files_of(path: &Path, options: ModelOptions) -> Vec<PathBuf> {
    if path.is_dir() {
        [run_folder::INFO, run_folder::ONNX, options.weights_file()]
            .map(|name| path.join(name))
            .into()
    } else {
        vec![path.into()]
    }
}

fn send(files: &[PathBuf], to: usize, communicator: &Communicator) -> Result<()> {
    for file in files {
        let bytes = Bytes::read_file(file, |bytes| Ok(bytes.clone()))?;
        communicator.send(&[bytes.len() as i64], to)?;
        communicator.send(&bytes, to)?;
    }
    Ok(())
}

/// Takes `count` files into `folder`, and gives the path of the model that they make.
fn receive(
    path: &Path,
    folder: &Path,
    count: usize,
    options: ModelOptions,
    communicator: &Communicator,
) -> Result<PathBuf> {
    let copy = folder.join("model").with_extension(extension(path));
    let (model, files) = match count {
        1 => (copy.clone(), vec![copy]),
        _ => (folder.into(), files_of(folder, options)),
    };
    for file in files {
        let mut length = [0i64];
        communicator.receive(&mut length, 0)?;
        let mut bytes = vec![0u8; length[0] as usize];
        communicator.receive(&mut bytes, 0)?;
        std::fs::write(&file, bytes).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(model)
}
