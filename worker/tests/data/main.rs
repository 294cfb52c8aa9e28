//! The readers, through the options that a user gives. `make_fixtures.py` wrote `fixtures/`.

mod arrays;
mod augment;
mod columns;
mod formats;
mod images;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};

use clap::Parser;
use poprun_worker::data::{Channels, DataOptions, DataSet, Decimal, InputNeed, Needs, Sample};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data/fixtures")
        .join(name)
}

fn table_fixture(name: &str) -> PathBuf {
    fixture("../table_fixtures").join(name)
}

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    options: DataOptions,
}

fn options(data: impl AsRef<Path>, more: &str) -> DataOptions {
    let words = ["test", "--data", data.as_ref().to_str().unwrap()];
    Line::parse_from(words.into_iter().chain(more.split_whitespace())).options
}

#[test]
fn a_program_sets_every_option_without_a_command_line() -> poprun_worker::anyhow::Result<()> {
    let line = "--resize 20x30 --crop 16 --scale 0.5 --mean 0.485,-1 --std 0.229 --channels last \
                --ignore id,name --decimal comma --categorical zip --standardize";
    let sized = DataOptions::at("data").resize("20x30")?.crop(16)?;
    let scaled = sized.scale(0.5)?.mean(&[0.485, -1.0])?.std(&[0.229])?;
    let whole = scaled
        .channels(Channels::Last)
        .ignore(&["id", "name"])
        .categorical(&["zip"])
        .standardize()
        .decimal(Decimal::Comma);
    assert_eq!(whole, options("data", line));
    assert_refused(DataOptions::default().resize(0), &["resize cannot be 0"]);
    assert_refused(
        DataOptions::default().std(&[1.0, 0.0]),
        &["std cannot be 0"],
    );
    Ok(())
}

/// The needs of a model with one input.
fn takes(name: &str, shape: &[usize]) -> Needs {
    Needs::of_inputs([InputNeed::new(name, shape)])
}

/// The needs of a model that was trained on `set`.
fn trained_on(set: &DataSet) -> Needs {
    let mut needs = set.needs(&Needs::default());
    needs.outputs = set.target().map(|target| target.width());
    needs
}

fn training_split(data: impl AsRef<Path>, more: &str) -> anyhow::Result<DataSet> {
    Ok(options(data, more).load_splits(&Needs::default())?.train)
}

fn samples<T: Sample>(set: &DataSet, input: usize) -> Vec<T> {
    let width: usize = set.sample_shapes()[input].iter().product();
    let mut values = vec![T::default(); set.len() * width];
    set.copy_inputs(input, 0..set.len(), &mut values).unwrap();
    values
}

fn classes(set: &DataSet) -> Vec<i64> {
    let mut classes = vec![-1; set.len()];
    set.copy_targets(0..set.len(), &mut classes);
    classes
}

#[track_caller]
fn assert_refused<T>(result: anyhow::Result<T>, words: &[&str]) {
    let message = format!("{:#}", result.err().expect("it should be refused"));
    assert!(
        words.iter().all(|word| message.contains(word)),
        "{words:?} not in: {message}"
    );
}

/// A temporary folder to put files in.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn copy(&self, name: &str, fixture_name: &str) -> PathBuf {
        self.write(name, fs::read(fixture(fixture_name)).unwrap())
    }
}
