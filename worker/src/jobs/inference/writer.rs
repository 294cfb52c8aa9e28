//! Prediction files. Each appears under its name only once it is whole.

use std::borrow::Cow;
use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::data::DataSet;
use crate::scoring::metrics::best_class;
use crate::scoring::{Column, Ending};
use poprun_run::files::folder_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Npy,
    Npz,
    Csv,
}

impl Format {
    pub fn of(path: &Path) -> Option<Self> {
        match &*crate::data::listing::extension(path) {
            "npy" => Some(Self::Npy),
            "npz" => Some(Self::Npz),
            "csv" => Some(Self::Csv),
            _ => None,
        }
    }
}

/// What a file holds.
#[derive(Clone, Copy)]
pub enum Content {
    /// The model's outputs, as they are.
    Outputs(Format),
    /// A CSV file with the best class and its probability, from logits.
    Classes(Ending),
}

pub struct Writer<'a> {
    path: &'a Path,
    content: Content,
    columns: &'a [Column],
    data: &'a DataSet,
    /// It has no name, so a job that is killed leaves nothing behind.
    file: BufWriter<File>,
    /// The members of an `.npz` file, which are joined at the end.
    members: Vec<File>,
    rows_written: usize,
}

impl<'a> Writer<'a> {
    pub fn create(
        path: &'a Path,
        content: Content,
        columns: &'a [Column],
        data: &'a DataSet,
    ) -> Result<Self> {
        let create = || {
            ensure!(!path.is_dir(), "it is a folder");
            let folder = folder_of(path);
            let file = BufWriter::new(tempfile::tempfile_in(folder)?);
            let mut writer = Self {
                path,
                content,
                columns,
                data,
                file,
                members: vec![],
                rows_written: 0,
            };
            writer.start(folder).map(|()| writer)
        };
        create().with_context(|| cannot_write(path))
    }

    fn start(&mut self, folder: &Path) -> Result<()> {
        let key = if self.data.file(0).is_some() {
            "file"
        } else {
            "row"
        };
        match self.content {
            Content::Outputs(Format::Npy) => self
                .file
                .write_all(&npy_header(&self.columns[0], self.data.len()))?,
            Content::Outputs(Format::Npz) => {
                for column in self.columns {
                    let mut member = tempfile::tempfile_in(folder)?;
                    member.write_all(&npy_header(column, self.data.len()))?;
                    self.members.push(member);
                }
            }
            Content::Outputs(Format::Csv) => {
                let names = self.columns.iter().flat_map(|column| {
                    let name = move |index| {
                        if column.width() == 1 {
                            column.name.clone()
                        } else {
                            format!("{}_{index}", column.name)
                        }
                    };
                    (0..column.width()).map(move |index| cell(&name(index)).into_owned())
                });
                writeln!(self.file, "{key},{}", Vec::from_iter(names).join(","))?;
            }
            Content::Classes(_) => writeln!(self.file, "{key},class,score")?,
        }
        Ok(())
    }

    /// Writes the next rows. `blocks` has the bytes of each column, row after row.
    pub fn append(&mut self, blocks: &[Vec<u8>]) -> Result<()> {
        let written = match self.content {
            Content::Outputs(Format::Npy) => self.file.write_all(&blocks[0]),
            Content::Outputs(Format::Npz) => self
                .members
                .iter_mut()
                .zip(blocks)
                .try_for_each(|(member, block)| member.write_all(block)),
            Content::Outputs(Format::Csv) | Content::Classes(_) => (0..blocks[0].len()
                / row_bytes(&self.columns[0]))
                .try_for_each(|row| self.write_line(blocks, row)),
        };
        written.with_context(|| cannot_write(self.path))
    }

    fn write_line(&mut self, blocks: &[Vec<u8>], row: usize) -> std::io::Result<()> {
        match self.data.file(self.rows_written) {
            Some(file) => write!(self.file, "{}", cell(&file.to_string_lossy()))?,
            None => write!(self.file, "{}", self.data.row(self.rows_written))?,
        }
        self.rows_written += 1;
        for (column, block) in self.columns.iter().zip(blocks) {
            let bytes = &block[row * row_bytes(column)..][..row_bytes(column)];
            let mut floats = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| f32::from_le_bytes(bytes));
            let mut integers = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| i64::from_le_bytes(bytes));
            match (self.content, column.integer) {
                (Content::Classes(ending), _) => {
                    let (class, score) = best_class(&Vec::from_iter(floats), ending);
                    match self.data.class_names().and_then(|names| names.get(class)) {
                        _ if score.is_nan() => write!(self.file, ",,{score}")?,
                        Some(name) => write!(self.file, ",{},{score}", cell(name))?,
                        None => write!(self.file, ",{class},{score}")?,
                    }
                }
                (_, true) => integers.try_for_each(|value| write!(self.file, ",{value}"))?,
                (_, false) => floats.try_for_each(|value| write!(self.file, ",{value:?}"))?,
            }
        }
        writeln!(self.file)
    }

    pub fn finish(mut self) -> Result<()> {
        let path = self.path;
        let finish = move || {
            if !self.members.is_empty() {
                self.join_members()?;
            }
            let mut whole = self.file.into_inner().map_err(|error| error.into_error())?;
            whole.rewind()?;
            poprun_run::files::whole::write(path, |file| {
                std::io::copy(&mut whole, file).map(drop)
            })?;
            anyhow::Ok(())
        };
        finish().with_context(|| cannot_write(path))
    }

    fn join_members(&mut self) -> Result<()> {
        let mut archive = rawzip::ZipArchiveWriter::new(&mut self.file);
        for (column, member) in self.columns.iter().zip(&mut self.members) {
            let name = format!("{}.npy", column.name);
            let (mut entry, config) = archive.new_file(name.as_str()).start()?;
            let mut writer = config.wrap(&mut entry);
            member.rewind()?;
            std::io::copy(member, &mut writer)?;
            let (_, descriptor) = writer.finish()?;
            entry.finish(descriptor)?;
        }
        archive.finish()?;
        Ok(())
    }
}

pub fn row_bytes(column: &Column) -> usize {
    column.width()
        * if column.integer {
            size_of::<i64>()
        } else {
            size_of::<f32>()
        }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn npy_header(column: &Column, rows: usize) -> Vec<u8> {
    let descr = if column.integer { "<i8" } else { "<f4" };
    let axes: String = [rows]
        .iter()
        .chain(&column.shape)
        .map(|axis| format!("{axis}, "))
        .collect();
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({axes}), }}");
    // Spaces and a newline bring the data to a multiple of 64 bytes.
    let length = (10 + text.len() + 1).next_multiple_of(64) - 10;
    let padded = format!("{text:0$}\n", length - 1);
    [
        b"\x93NUMPY\x01\x00",
        &(length as u16).to_le_bytes()[..],
        padded.as_bytes(),
    ]
    .concat()
}

/// A CSV cell that a spreadsheet shows as this text, and never runs as a formula.
fn cell(text: &str) -> Cow<'_, str> {
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    let starts_formula = text.starts_with(['\t', '\r'])
        || text
            .trim_start()
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let text: Cow<str> = if starts_formula && !is_number {
        format!("'{text}").into()
    } else {
        text.into()
    };
    if text.contains([',', ';', '"', '\t', '\r', '\n']) {
        format!("\"{}\"", text.replace('"', "\"\"")).into()
    } else {
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_become_a_formula_or_another_cell() {
        for (text, written) in [
            ("cat", "cat"),
            ("-1", "-1"),
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("-2+3", "'-2+3"),
            ("+A1,\"b\"", "\"'+A1,\"\"b\"\"\""),
            ("a\n=b", "\"a\n=b\""),
        ] {
            assert_eq!(cell(text), written);
        }
    }
}
