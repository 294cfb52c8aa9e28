//! One column of a Parquet row group, as cells.

use anyhow::{Context, Result, bail, ensure};
use half::f16;
use parquet::basic::{CompressionCodec, ConvertedType, LogicalType};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::file::reader::RowGroupReader;
use parquet::schema::types::ColumnDescriptor;

use super::{DAMAGED, LEAVE_OUT};
use crate::table::cell::{Cell, EXACT_MAX};
use crate::wording::USE_A_JOB;

/// What the stored integers or bytes stand for.
#[derive(Clone, Copy)]
enum Content {
    AsStored,
    Unsigned,
    /// With this many digits after the point.
    Decimal(i32),
    Half,
}

pub struct Column {
    reader: ColumnReader,
    content: Content,
    batch: Batch,
}

#[derive(Default)]
struct Batch {
    cells: Vec<Stored>,
    /// The text of all the cells, end to end.
    text: String,
}

enum Stored {
    Plain(Cell<'static>),
    Text { start: usize, end: usize },
}

impl Column {
    pub fn open(group: &dyn RowGroupReader, leaf: usize) -> Result<Self> {
        use CompressionCodec::{GZIP, SNAPPY, UNCOMPRESSED, ZSTD};
        let chunk = group.metadata().column(leaf);
        let (content, codec) = (content(chunk.column_descr())?, chunk.compression_codec());
        ensure!(
            matches!(codec, UNCOMPRESSED | SNAPPY | GZIP | ZSTD),
            "it is compressed with {codec:?}, which is not read: save it with snappy, zstd or gzip"
        );
        Ok(Self {
            reader: group.get_column_reader(leaf).context(DAMAGED)?,
            content,
            batch: Batch::default(),
        })
    }

    /// Decodes the next `rows` cells.
    pub fn read(&mut self, rows: usize) -> Result<()> {
        let (batch, content) = (&mut self.batch, self.content);
        let is_unsigned = matches!(content, Content::Unsigned);
        match &mut self.reader {
            ColumnReader::BoolColumnReader(reader) => batch.fill(reader, rows, |_, truth| {
                Ok(Stored::Plain(Cell::Truth(truth)))
            }),
            ColumnReader::Int32ColumnReader(reader) => batch.fill(reader, rows, |text, it| {
                let whole = if is_unsigned {
                    (it as u32).into()
                } else {
                    it.into()
                };
                Ok(integer(text, whole, content))
            }),
            ColumnReader::Int64ColumnReader(reader) => batch.fill(reader, rows, |text, it| {
                let whole = if is_unsigned {
                    (it as u64).into()
                } else {
                    it.into()
                };
                Ok(integer(text, whole, content))
            }),
            ColumnReader::FloatColumnReader(reader) => {
                batch.fill(reader, rows, |_, it| Ok(number(it.into())))
            }
            ColumnReader::DoubleColumnReader(reader) => {
                batch.fill(reader, rows, |_, it| Ok(number(it)))
            }
            ColumnReader::ByteArrayColumnReader(reader) => {
                batch.fill(reader, rows, |text, it| bytes(text, it.data(), content))
            }
            ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                batch.fill(reader, rows, |text, it| bytes(text, it.data(), content))
            }
            ColumnReader::Int96ColumnReader(_) => bail!("it holds dates or times: {LEAVE_OUT}"),
        }
    }

    /// A cell of the last batch.
    pub fn cell(&self, row: usize) -> Cell<'_> {
        match self.batch.cells[row] {
            Stored::Plain(cell) => cell,
            Stored::Text { start, end } => Cell::padded(&self.batch.text[start..end]),
        }
    }
}

fn content(column: &ColumnDescriptor) -> Result<Content> {
    use ConvertedType::*;
    ensure!(
        column.path().parts().len() == 1 && column.max_rep_level() == 0,
        "it holds lists or records: {LEAVE_OUT}. {USE_A_JOB}"
    );
    Ok(match (column.logical_type_ref(), column.converted_type()) {
        (Some(LogicalType::Float16), _) => Content::Half,
        (Some(LogicalType::Time(_) | LogicalType::Timestamp(_)), _)
        | (_, DATE | TIME_MILLIS | TIME_MICROS | TIMESTAMP_MILLIS | TIMESTAMP_MICROS) => {
            bail!("it holds dates or times: {LEAVE_OUT}")
        }
        (_, UINT_8 | UINT_16 | UINT_32 | UINT_64) => Content::Unsigned,
        (_, DECIMAL) => Content::Decimal(column.type_scale()),
        (_, INT_8 | INT_16 | INT_32 | INT_64 | UTF8 | ENUM)
        | (None | Some(LogicalType::Unknown), NONE) => Content::AsStored,
        _ => bail!("it holds ids, documents or the like: {LEAVE_OUT}. {USE_A_JOB}"),
    })
}

impl Batch {
    fn fill<T: DataType>(
        &mut self,
        reader: &mut ColumnReaderImpl<T>,
        rows: usize,
        convert: impl Fn(&mut String, T::T) -> Result<Stored>,
    ) -> Result<()> {
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        let read = reader.read_records(rows, Some(&mut levels), None, &mut values);
        ensure!(read.context(DAMAGED)?.0 == rows, DAMAGED);
        // Level 0 is a null. A column that can have none has no levels.
        levels.resize(rows, 1);
        self.cells.clear();
        self.text.clear();
        let mut values = values.into_iter();
        for level in levels {
            self.cells.push(match level {
                0 => Stored::Plain(Cell::Empty),
                _ => convert(&mut self.text, values.next().context(DAMAGED)?)?,
            });
        }
        Ok(())
    }
}

fn number(number: f64) -> Stored {
    Stored::Plain(Cell::Number(number))
}

fn push_text(text: &mut String, cell: &str) -> Stored {
    let start = text.len();
    text.push_str(cell);
    let end = text.len();
    Stored::Text { start, end }
}

fn integer(text: &mut String, whole: i128, content: Content) -> Stored {
    match content {
        // Parsing rounds as it does for the same digits in a CSV file.
        Content::Decimal(scale) => number(format!("{whole}e-{scale}").parse().unwrap_or(f64::MAX)),
        _ if whole.unsigned_abs() < EXACT_MAX as u128 => number(whole as i64 as f64),
        // A long whole number keeps its digits, which matter if it names a category.
        _ => push_text(text, &whole.to_string()),
    }
}

fn bytes(text: &mut String, bytes: &[u8], content: Content) -> Result<Stored> {
    Ok(match content {
        Content::Half => number(f16::from_le_bytes(bytes.try_into().context(DAMAGED)?).into()),
        Content::Decimal(_) => {
            let sign = -i128::from(bytes.first().is_some_and(|&first| first >= 0x80));
            let append = |whole: i128, &byte: &u8| Some(whole.checked_mul(256)? + i128::from(byte));
            let whole = bytes.iter().try_fold(sign, append);
            integer(
                text,
                whole.context("it has a number of over 38 digits")?,
                content,
            )
        }
        _ => match str::from_utf8(bytes) {
            Ok(cell) => push_text(text, cell),
            Err(_) => bail!("it holds bytes that are not text: {LEAVE_OUT}. {USE_A_JOB}"),
        },
    })
}
