//! Parquet files. Only the columns that are used are read, a few rows at a time.

mod column;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use parquet::file::reader::{FileReader, RowGroupReader};
use parquet::file::serialized_reader::SerializedFileReader;

use self::column::Column;
use super::Table;
use super::cell::is_padding;
use super::columns::{COLUMNS_MAX, Choice};
use super::scan::Scan;
use crate::bytes::Bytes;
use crate::raw::{RawSplit, Request};
use crate::wording::excerpt;

const DAMAGED: &str = "it is truncated or damaged";
/// About this many cells are decoded at a time.
const BATCH_CELLS: usize = 1 << 14;
/// A few bytes can stand for any number of equal cells, so a file's size sets no limit.
const CELLS_MAX: u64 = 1 << 34;

type File = SerializedFileReader<bytes::Bytes>;

/// Reads the rows of one or more files that have the same columns.
pub fn read(paths: &[PathBuf], request: Request) -> Result<RawSplit> {
    let origin = match paths.len() - 1 {
        0 => paths[0].display().to_string(),
        more => format!("{} and {more} more", paths[0].display()),
    };
    let names = Bytes::read_file(&paths[0], |file| guarded(|| column_names(&open(file)?)))?;
    let read = || {
        let choice = Choice::new(Some(names.clone()), names.len(), request)?;
        let table = Table::new(&origin, choice, request)?;
        table.read(request.options.decimal, &|scan| {
            let mut feed = |file: &Bytes| guarded(|| feed(&open(file)?, &table.choice, scan));
            match paths {
                [path] => feed(&Bytes::map(path)?),
                _ => (paths.iter()).try_for_each(|path| Bytes::read_file(path, &mut feed)),
            }
        })
    };
    read().with_context(|| format!("cannot read {origin}"))
}

/// The parquet crate panics on some damaged files.
fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read)).ok().context(DAMAGED)?
}

fn open(file: &Bytes) -> Result<File> {
    File::new(file.0.clone()).context(DAMAGED)
}

fn column_names(file: &File) -> Result<Vec<String>> {
    let fields = file.metadata().file_metadata().schema().get_fields();
    ensure!(
        fields.len() <= COLUMNS_MAX,
        "it has over {COLUMNS_MAX} columns"
    );
    let names = fields.iter().map(|it| it.name().trim_matches(is_padding));
    Ok(names.map(String::from).collect())
}

fn feed(file: &File, choice: &Choice, scan: &mut Scan) -> Result<()> {
    ensure!(
        column_names(file)? == choice.names,
        "it has other columns than the first file"
    );
    let groups = file.metadata().row_groups().iter();
    let rows = groups.fold(0u64, |sum, it| sum.saturating_add(it.num_rows() as u64));
    ensure!(
        rows.saturating_mul(choice.used().count() as u64) <= CELLS_MAX,
        "its {rows} rows pass the limit of {CELLS_MAX} cells"
    );
    for group in 0..file.num_row_groups() {
        feed_group(&*file.get_row_group(group).context(DAMAGED)?, choice, scan)?;
    }
    Ok(())
}

fn feed_group(group: &dyn RowGroupReader, choice: &Choice, scan: &mut Scan) -> Result<()> {
    // A nested column is stored as several leaves.
    let schema = group.metadata().schema_descr();
    let mut leaves = vec![None; choice.names.len()];
    for leaf in 0..schema.num_columns() {
        leaves[schema.get_column_root_idx(leaf)] = Some(leaf);
    }
    let context = |column: usize| format!("column {:?}", excerpt(&choice.names[column]));
    let mut columns = Vec::from_iter(choice.names.iter().map(|_| None));
    for column in choice.used() {
        let Some(leaf) = leaves[column] else {
            bail!("{} holds nothing: {LEAVE_OUT}", context(column));
        };
        columns[column] = Some(Column::open(group, leaf).with_context(|| context(column))?);
    }
    let batch_rows = BATCH_CELLS.div_ceil(choice.used().count());
    let mut rows_left = group.metadata().num_rows() as usize;
    while rows_left > 0 {
        let rows = batch_rows.min(rows_left);
        for (index, column) in columns.iter_mut().enumerate() {
            let read = column.as_mut().map(|column| column.read(rows));
            read.transpose().with_context(|| context(index))?;
        }
        for row in 0..rows {
            let cell = |column: usize| columns[column].as_ref().expect("it is used").cell(row);
            scan.row(scan.rows + 1, cell)?;
        }
        rows_left -= rows;
    }
    Ok(())
}

const LEAVE_OUT: &str = "leave it out with --ignore, or turn it into columns of numbers";
