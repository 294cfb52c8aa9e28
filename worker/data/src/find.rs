//! Finding out what `--data` holds, and which splits it has, without reading them yet.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::bytes::Bytes;
use super::catalog::Catalog;
use super::formats::{Format, cifar, idx, image_folder};
use super::listing::{Listing, extension, file_name};
use super::raw::{RawInput, RawLabels, RawSplit, Request, refuse_label_option};
use super::source::{Source, Split, SplitReader};
use super::table::{csv, json_lines, parquet};

pub fn source(request: Request) -> Result<Source> {
    match &request.options.data {
        Some(path) => open(path, request),
        None => Ok(digits()),
    }
}

fn open(path: &Path, request: Request) -> Result<Source> {
    let metadata = path
        .metadata()
        .with_context(|| format!("cannot read {}", path.display()))?;
    if metadata.is_dir() {
        open_folder(path, request)
    } else {
        open_file(path, request)
    }
}

fn open_file(path: &Path, request: Request) -> Result<Source> {
    let owned = path.to_owned();
    Ok(
        match Bytes::read_file(path, |file| Format::of(path, file))? {
            Format::Npz => Catalog::npz(path)?.source_or_whole(request),
            Format::Safetensors => Catalog::safetensors(path)?.source_or_whole(request),
            Format::Npy | Format::Idx => Catalog::lone_file(path),
            Format::Cifar => Source::whole(move |request| {
                cifar::read(&owned, std::slice::from_ref(&owned), request)
            }),
            Format::Image => Source::whole(move |request| image_folder::read_one(&owned, request)),
            Format::Csv => Source::whole(move |request| csv::read(&owned, request)),
            Format::JsonLines => Source::whole(move |request| json_lines::read(&owned, request)),
            Format::Parquet => {
                Source::whole(move |request| parquet::read(std::slice::from_ref(&owned), request))
            }
        },
    )
}

fn open_folder(folder: &Path, request: Request) -> Result<Source> {
    let Listing { files, folders } = Listing::of(folder)?;
    let unpacked = folder.join("cifar-10-batches-bin");
    if folders.contains(&unpacked) {
        return open_folder(&unpacked, request);
    }
    if let Some(source) = cifar::source(folder, &files)? {
        return Ok(source);
    }
    if let Some(source) = Catalog::folder(folder, &files).source(request) {
        return Ok(source);
    }
    let data_files = Format::whole_data_sets(&files);
    let split_folders = folders
        .iter()
        .filter(|folder| Split::named(&file_name(folder)).is_some());
    let split_folders: Vec<_> = split_folders.cloned().collect();
    // A lone "train" among other folders is more likely the vehicle than a split.
    let folders_are_splits = split_folders.len() > 1 || split_folders.len() == folders.len();
    if folders_are_splits && let Some(source) = split_paths(folder, &split_folders)? {
        return Ok(source);
    }
    // Loose images beside a table that has the labels are plots, not the data.
    let has_loose_images = files.iter().any(|file| image_folder::names_image(file));
    let table_is_the_data = data_files
        .iter()
        .any(|file| request.labelled || Split::take_from(&file_name(file)).0 != Split::Whole);
    if image_folder::any_holds_images(&folders)? || (has_loose_images && !table_is_the_data) {
        let folder = folder.to_owned();
        return Ok(Source::whole(move |request| {
            image_folder::read_folder(&folder, request)
        }));
    }
    if let Some(source) = shards(&data_files)? {
        return Ok(source);
    }
    if let [file] = &data_files[..] {
        return open_file(file, request);
    }
    split_paths(folder, &data_files)?.with_context(|| match data_files.len() {
        0 => format!(
            "found no data in {}: expected IDX, CIFAR-10, .npy, .npz, .safetensors, CSV, \
             Parquet or JSON Lines files, or a folder of PNG or JPEG images for each class",
            folder.display()
        ),
        _ => format!(
            "{} holds several data files ({}): give one of them to --data",
            folder.display(),
            super::listed(data_files.iter().map(|file| file_name(file)))
        ),
    })
}

/// The source made of Parquet files that are all named as Hugging Face names the parts of a split:
/// `train-00000-of-00002.parquet`.
fn shards(files: &[PathBuf]) -> Result<Option<Source>> {
    let mut groups = BTreeMap::<_, Vec<PathBuf>>::new();
    for file in files {
        let Some(group) = shard_of(file) else {
            return Ok(None);
        };
        groups.entry(group).or_default().push(file.clone());
    }
    let mut splits: Vec<(Split, SplitReader)> = Vec::new();
    let is_alone = groups.len() == 1;
    for ((name, count), files) in groups {
        let (split, _) = Split::take_from(&name);
        if split == Split::Whole && !is_alone {
            continue;
        }
        if splits.iter().any(|(other, _)| *other == split) {
            return Ok(None);
        }
        ensure!(
            files.len() == count,
            "{} is one of {count} files, and its folder has {}: fetch the rest, or give one file to --data",
            files[0].display(),
            files.len()
        );
        splits.push((split, Box::new(move |it| parquet::read(&files, it))));
    }
    Ok(Source::new(splits))
}

/// The name of a file's group of shards, and the count of files in it.
fn shard_of(file: &Path) -> Option<(String, usize)> {
    let (start, end) = file.file_stem()?.to_str()?.rsplit_once("-of-")?;
    let (name, _) = start.rsplit_once('-')?;
    let count = end.split('-').next()?.parse().ok()?;
    (extension(file) == "parquet").then(|| (name.into(), count))
}

/// The source made of those paths that have a split in their name.
fn split_paths(folder: &Path, paths: &[PathBuf]) -> Result<Option<Source>> {
    let mut splits: Vec<(Split, SplitReader)> = Vec::new();
    for path in paths {
        let path = path.clone();
        let (split, _) = Split::take_from(&file_name(&path));
        if split == Split::Whole {
            continue;
        }
        if splits.iter().any(|(other, _)| *other == split) {
            bail!(
                "{} has two {split} splits: give one of them to --data",
                folder.display()
            );
        }
        splits.push((
            split,
            Box::new(move |request| open(&path, request)?.train()(request)),
        ));
    }
    Ok(Source::new(splits))
}

fn digits() -> Source {
    let reader = |images: &'static [u8], labels: &'static [u8]| -> SplitReader {
        Box::new(move |request| {
            let origin = "digits (E. Alpaydin and C. Kaynak, UCI, CC BY 4.0)";
            refuse_label_option(request, "the embedded digits")?;
            let inputs = vec![RawInput::Array(idx::read(&Bytes::new(images))?, None)];
            let labels = RawLabels::new(origin, idx::read(&Bytes::new(labels))?);
            Ok(RawSplit::new(origin, inputs, Some(labels)))
        })
    };
    let train = reader(
        include_bytes!("digits/train-images-idx3-ubyte.gz"),
        include_bytes!("digits/train-labels-idx1-ubyte.gz"),
    );
    let test = reader(
        include_bytes!("digits/t10k-images-idx3-ubyte.gz"),
        include_bytes!("digits/t10k-labels-idx1-ubyte.gz"),
    );
    Source::new(vec![(Split::Train, train), (Split::Test, test)]).expect("it has two splits")
}
