//! Named arrays, in one file or in a folder, and which of them are a split's inputs and labels.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};

use super::bytes::Bytes;
use super::formats::{self, Format, Stored, npy, safetensors, zip};
use super::listed;
use super::listing::{Listing, extension, file_name};
use super::raw::{RawInput, RawLabels, RawSplit, Request};
use super::source::{Source, Split, SplitReader};

const INPUT_NAMES: [&str; 7] = [
    "x", "images", "image", "inputs", "input", "features", "data",
];
const LABEL_NAMES: [&str; 6] = ["y", "labels", "label", "targets", "target", "class"];

struct Entry {
    name: String,
    /// Where it is, for messages.
    origin: String,
    split: Split,
    /// The name without its split.
    role: String,
    read: Box<dyn Fn() -> Result<Stored>>,
}

impl Entry {
    fn member(path: &Path, name: &str, read: impl Fn() -> Result<Stored> + 'static) -> Self {
        let (split, role) = Split::take_from(name);
        let origin = format!("array {name:?} of {}", path.display());
        let context = format!("cannot read {origin}");
        let read = Box::new(move || read().context(context.clone()));
        Self {
            name: name.into(),
            origin,
            split,
            role,
            read,
        }
    }

    fn file(path: &Path) -> Self {
        let name = file_name(path);
        let (split, role) = Split::take_from(&name);
        let role = match ["images", "labels"]
            .into_iter()
            .find(|word| role.contains(word))
        {
            Some(word) if Format::names_idx(path) => word.into(),
            _ => role.trim_end_matches("_npy").into(),
        };
        let (origin, path) = (path.display().to_string(), path.to_owned());
        let read = Box::new(move || Bytes::read_file(&path, formats::read_array));
        Self {
            name,
            origin,
            split,
            role,
            read,
        }
    }

    fn input(&self) -> Result<RawInput> {
        match (self.read)()? {
            Stored::Numbers(array) => Ok(RawInput::Array(array, None)),
            Stored::Text(_) => bail!("{} holds text, and a model takes numbers", self.origin),
        }
    }

    fn labels(&self) -> Result<RawLabels> {
        match (self.read)()? {
            Stored::Numbers(array) => Ok(RawLabels::new(&self.origin, array)),
            Stored::Text(labels) => labels.finish(&self.origin),
        }
    }
}

pub struct Catalog {
    origin: String,
    entries: Vec<Entry>,
}

impl Catalog {
    fn new(path: &Path, entries: impl Iterator<Item = Entry>) -> Self {
        Self {
            origin: path.display().to_string(),
            entries: entries.collect(),
        }
    }

    pub fn npz(path: &Path) -> Result<Self> {
        let members = Bytes::read_file(path, zip::members)?.into_iter();
        let entries = members.filter_map(|member| {
            let name = member.name.strip_suffix(".npy")?.to_owned();
            Some(Entry::member(path, &name, move || {
                npy::read(&member.bytes()?)
            }))
        });
        Ok(Self::new(path, entries))
    }

    pub fn safetensors(path: &Path) -> Result<Self> {
        let tensors = Bytes::read_file(path, safetensors::tensors)?.into_iter();
        let entries = tensors.map(|(name, tensor)| {
            Entry::member(path, &name, move || tensor.array().map(Stored::Numbers))
        });
        Ok(Self::new(path, entries))
    }

    pub fn folder(folder: &Path, files: &[PathBuf]) -> Self {
        let is_array = |file: &&PathBuf| Format::names_idx(file) || extension(file) == "npy";
        Self::new(
            folder,
            files.iter().filter(is_array).map(|file| Entry::file(file)),
        )
    }

    /// One file of inputs. If it is named like `x_test.npy`, its labels are `y_test.npy` beside it.
    pub fn lone_file(path: &Path) -> Source {
        let (entry, path) = (Entry::file(path), path.to_owned());
        Source::whole(move |request| {
            let inputs = vec![entry.input()?];
            let folder = poprun_run::files::folder_of(&path);
            let has_siblings =
                INPUT_NAMES.contains(&&*entry.role) || request.options.label.is_some();
            let files = if has_siblings {
                Listing::of(folder)?.files
            } else {
                Vec::new()
            };
            let siblings = Self {
                origin: entry.origin.clone(),
                ..Self::folder(folder, &files)
            };
            Ok(RawSplit::new(
                &entry.origin,
                inputs,
                siblings.labels(entry.split, &[&entry], request)?,
            ))
        })
    }

    /// The splits, if any array has a name that is understood.
    pub fn source(self, request: Request) -> Option<Source> {
        let splits = self.splits(request);
        self.into_source(splits)
    }

    /// The splits, or else the whole catalog as one, whose reading will say what is missing.
    pub fn source_or_whole(self, request: Request) -> Source {
        let mut splits = self.splits(request);
        if splits.is_empty() {
            splits.push(Split::Whole);
        }
        self.into_source(splits).expect("there is a split")
    }

    fn splits(&self, request: Request) -> Vec<Split> {
        let is_understood = |entry: &&Entry| {
            let mut inputs = request.needs.inputs.iter();
            INPUT_NAMES
                .iter()
                .chain(&LABEL_NAMES)
                .any(|name| *name == entry.role)
                || inputs.any(|need| Split::take_from(&need.name).1 == entry.role)
        };
        let mut splits: Vec<_> = self
            .entries
            .iter()
            .filter(is_understood)
            .map(|entry| entry.split)
            .collect();
        splits.sort();
        splits.dedup();
        splits
    }

    fn into_source(self, splits: Vec<Split>) -> Option<Source> {
        let catalog = Rc::new(self);
        let reader = |split| {
            let catalog = catalog.clone();
            (
                split,
                Box::new(move |request: Request| catalog.read(split, request)) as SplitReader,
            )
        };
        Source::new(splits.into_iter().map(reader).collect())
    }

    fn read(&self, split: Split, request: Request) -> Result<RawSplit> {
        let entries = self.input_entries(split, request)?;
        let inputs = entries
            .iter()
            .map(|entry| entry.input())
            .collect::<Result<_>>()?;
        Ok(RawSplit::new(
            &self.origin,
            inputs,
            self.labels(split, &entries, request)?,
        ))
    }

    fn input_entries(&self, split: Split, request: Request) -> Result<Vec<&Entry>> {
        let needs = &request.needs.inputs;
        if needs.len() > 1 {
            let entry = |name: &str| {
                self.named(split, name)
                    .with_context(|| self.missing(split, name, name))
            };
            return needs.iter().map(|need| entry(&need.name)).collect();
        }
        let names = needs.iter().map(|need| &*need.name).chain(INPUT_NAMES);
        let only = self
            .entries
            .first()
            .filter(|entry| self.entries.len() == 1 && !LABEL_NAMES.contains(&&*entry.role));
        let entry = names
            .filter_map(|name| self.named(split, name))
            .chain(only)
            .next();
        Ok(vec![
            entry.with_context(|| self.missing(split, "x", "images"))?,
        ])
    }

    fn labels(
        &self,
        split: Split,
        inputs: &[&Entry],
        request: Request,
    ) -> Result<Option<RawLabels>> {
        if let Some(name) = &request.options.label {
            return self
                .named(split, name)
                .with_context(|| self.missing(split, name, name))?
                .labels()
                .map(Some);
        }
        let mut entries = LABEL_NAMES
            .iter()
            .filter_map(|name| self.named(split, name));
        match entries.find(|entry| inputs.iter().all(|input| input.name != entry.name)) {
            Some(entry) if request.labelled => entry.labels().map(Some),
            None if request.labelled => bail!(self.missing(split, "y", "labels")),
            entry => Ok(entry.and_then(|entry| entry.labels().ok())),
        }
    }

    fn named(&self, split: Split, name: &str) -> Option<&Entry> {
        let (_, role) = Split::take_from(name);
        let entries = self
            .entries
            .iter()
            .filter(|entry| entry.split == split && entry.role == role);
        // An exact name wins, then the shortest: an unpacked file rather than its `.gz`.
        entries.min_by_key(|entry| (entry.name != name, entry.name.len()))
    }

    /// `name` is the array's, and `kind` the word for it in the name of an IDX file.
    fn missing(&self, split: Split, name: &str, kind: &str) -> String {
        let is_idx = self
            .entries
            .iter()
            .any(|entry| Format::names_idx(Path::new(&entry.name)));
        let axes = if kind == "labels" { 1 } else { 3 };
        let expected = match (split, is_idx) {
            (Split::Train, true) => format!("train-{kind}-idx{axes}-ubyte.gz"),
            (Split::Test, true) => format!("t10k-{kind}-idx{axes}-ubyte.gz"),
            (Split::Train, false) => format!("{name}_train"),
            (Split::Test, false) => format!("{name}_test"),
            (Split::Validation, _) => format!("{name}_val"),
            (Split::Whole, _) => name.into(),
        };
        let what = if kind == "labels" {
            "the labels"
        } else {
            "an array"
        };
        let found = match listed(self.entries.iter().map(|entry| &entry.name)) {
            names if names.is_empty() => String::new(),
            names => format!(", and found {names}"),
        };
        format!(
            "{} is missing {what}: expected {expected}{found}",
            self.origin
        )
    }
}
