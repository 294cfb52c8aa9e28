//! CIFAR-10's binary batches: records of one label byte, then a red, a green and a blue plane.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::array::Array;
use crate::bytes::Bytes;
use crate::listing::file_name;
use crate::number::{ByteOrder, Element};
use crate::preparation::Channels;
use crate::raw::{RawInput, RawLabels, RawSplit, Request, refuse_label_option};
use crate::source::{Source, Split, SplitReader};

const IMAGE: [usize; 3] = [3, 32, 32];
const RECORD_BYTES: usize = 1 + 3 * 32 * 32;
const CLASSES: usize = 10;

/// The splits of a folder, if it holds batches.
pub fn source(folder: &Path, files: &[PathBuf]) -> Result<Option<Source>> {
    let number = |file: &PathBuf| {
        file_name(file)
            .strip_prefix("data_batch_")?
            .strip_suffix(".bin")?
            .parse::<u8>()
            .ok()
    };
    // Counting up to the last batch makes a gap an error that names the missing file.
    let last = files.iter().filter_map(number).max().unwrap_or(0);
    let train = (1..=last).map(|number| folder.join(format!("data_batch_{number}.bin")));
    let test = files
        .iter()
        .filter(|file| file_name(file) == "test_batch.bin")
        .cloned();

    let mut splits: Vec<(Split, SplitReader)> = Vec::new();
    for (split, batches) in [
        (Split::Train, Vec::from_iter(train)),
        (Split::Test, test.collect()),
    ] {
        let folder = folder.to_owned();
        if !batches.is_empty() {
            splits.push((
                split,
                Box::new(move |request| read(&folder, &batches, request)),
            ));
        }
    }
    if splits.is_empty()
        && files
            .iter()
            .any(|file| ["test_batch", "data_batch_1"].contains(&&*file_name(file)))
    {
        bail!(
            "{} holds CIFAR-10's pickled batches, which are never loaded: use its binary version",
            folder.display()
        );
    }
    Ok(Source::new(splits))
}

pub fn read(origin: &Path, batches: &[PathBuf], request: Request) -> Result<RawSplit> {
    refuse_label_option(request, "CIFAR-10 batches")?;
    let mut all = Bytes::read_file(&batches[0], records)?;
    for batch in &batches[1..] {
        all.append(Bytes::read_file(batch, records)?);
    }
    let names = class_names(&batches[0].with_file_name("batches.meta.txt"));
    let labels = RawLabels::new(origin.display(), all.field(0, &[]));
    let labels = RawLabels {
        names,
        names_in_class_order: true,
        ..labels
    };
    let images = RawInput::Array(all.field(1, &IMAGE), Some(Channels::First));
    Ok(RawSplit::new(origin.display(), vec![images], Some(labels)))
}

fn records(file: &Bytes) -> Result<Array> {
    ensure!(
        file.len().is_multiple_of(RECORD_BYTES),
        "it is truncated, or not a CIFAR-10 batch: {} bytes are not whole records of {RECORD_BYTES}",
        file.len()
    );
    let mut labels = file.iter().step_by(RECORD_BYTES).enumerate();
    if let Some((row, label)) = labels.find(|&(_, &label)| usize::from(label) >= CLASSES) {
        bail!("label {label} of sample {row} is out of range: CIFAR-10 has classes 0 to 9");
    }
    Array::new(
        file,
        Element::U8,
        ByteOrder::Little,
        &[file.len() / RECORD_BYTES, RECORD_BYTES],
    )
}

fn class_names(path: &Path) -> Option<Vec<String>> {
    let text = Bytes::read_file(path, |file| Ok(poprun_text::decode(file).into_owned())).ok()?;
    let lines = text.lines().map(str::trim);
    let names: Vec<String> = lines
        .filter(|line| !line.is_empty())
        .map(String::from)
        .collect();
    (names.len() == CLASSES).then_some(names)
}
