//! Finding out what `--data` holds, and which splits it has, without reading them yet.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::bytes::Bytes;
use super::catalog::{Catalog, Split};
use super::formats::{Format, cifar, idx};
use super::raw::{RawInput, RawLabels, RawSplit, Request};
use super::{image, table};

pub type SplitReader = Box<dyn Fn(Request) -> Result<RawSplit>>;

/// The splits of a data set, in the order of [`Split`]. There is at least one.
pub struct Source(Vec<(Split, SplitReader)>);

impl Source {
    pub fn new(mut splits: Vec<(Split, SplitReader)>) -> Option<Self> {
        splits.sort_by_key(|(split, _)| *split);
        (!splits.is_empty()).then_some(Self(splits))
    }

    pub fn whole(read: impl Fn(Request) -> Result<RawSplit> + 'static) -> Self {
        Self(vec![(Split::Whole, Box::new(read))])
    }

    pub fn find(request: Request) -> Result<Self> {
        match &request.options.data {
            Some(path) => open(path, request),
            None => Ok(digits()),
        }
    }

    /// The training split, or the only one.
    pub fn train(&self) -> &SplitReader {
        &self.0[0].1
    }

    /// The test split, or the only one.
    pub fn test(&self) -> &SplitReader {
        self.separate_test().unwrap_or(self.train())
    }

    pub fn separate_test(&self) -> Option<&SplitReader> {
        let last = self.0[1..]
            .last()
            .filter(|(split, _)| *split >= Split::Validation);
        last.map(|(_, read)| read)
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
            Format::Image => Source::whole(move |request| image::read_one(&owned, request)),
            Format::Table => Source::whole(move |request| table::read(&owned, request)),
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
    let data_files: Vec<_> = files
        .iter()
        .filter(|file| Format::names_whole_data_set(file))
        .cloned()
        .collect();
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
    let has_loose_images = files.iter().any(|file| image::names_image(file));
    let table_is_the_data = data_files
        .iter()
        .any(|file| request.labelled || Split::take_from(&file_name(file)).0 != Split::Whole);
    if image::any_holds_images(&folders)? || (has_loose_images && !table_is_the_data) {
        let folder = folder.to_owned();
        return Ok(Source::whole(move |request| {
            image::read_folder(&folder, request)
        }));
    }
    if let [file] = &data_files[..] {
        return open_file(file, request);
    }
    split_paths(folder, &data_files)?.with_context(|| match data_files.len() {
        0 => format!(
            "found no data in {}: expected IDX, CIFAR-10, .npy, .npz, .safetensors or CSV files, \
             or a folder of PNG or JPEG images for each class",
            folder.display()
        ),
        _ => format!(
            "{} holds several data files ({}): give one of them to --data",
            folder.display(),
            super::listed(data_files.iter().map(|file| file_name(file)))
        ),
    })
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
    Source(vec![(Split::Train, train), (Split::Test, test)])
}

pub fn refuse_label_option(request: Request, data: &str) -> Result<()> {
    ensure!(
        request.options.label.is_none(),
        "--label names a column or an array, and {data} have neither"
    );
    Ok(())
}

pub fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// What a folder holds, sorted, without what editors and file managers leave behind.
pub struct Listing {
    pub files: Vec<PathBuf>,
    pub folders: Vec<PathBuf>,
}

impl Listing {
    pub fn of(folder: &Path) -> Result<Self> {
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        let context = || format!("cannot read {}", folder.display());
        for entry in fs::read_dir(folder).with_context(context)? {
            let entry = entry.with_context(context)?;
            if is_clutter(&entry.file_name().to_string_lossy()) {
                continue;
            }
            let (kind, path) = (entry.file_type().with_context(context)?, entry.path());
            let is_folder = kind.is_dir() || (kind.is_symlink() && path.is_dir());
            if is_folder { &mut folders } else { &mut files }.push(path);
        }
        for paths in [&mut files, &mut folders] {
            paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        }
        Ok(Self { files, folders })
    }
}

fn is_clutter(name: &str) -> bool {
    const FOLDERS: [&str; 5] = [
        "__MACOSX",
        "__pycache__",
        "@eaDir",
        "$RECYCLE.BIN",
        "lost+found",
    ];
    name.starts_with('.') || name.starts_with("~$") || FOLDERS.contains(&name)
}
