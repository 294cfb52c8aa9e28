//! NumPy's `.npy`: a Python dictionary that gives the type and shape, then the numbers.

use anyhow::{Context, Result, bail, ensure};

use super::Stored;
use crate::array::Array;
use crate::bytes::Bytes;
use crate::excerpt;
use crate::number::{ByteOrder, Element};
use crate::raw::{Spellings, TextLabels};

/// NumPy writes a few hundred bytes, and by default reads no more than 10,000.
const HEADER_BYTES_MAX: usize = 1 << 20;
const LABEL_LETTERS_MAX: usize = 1 << 20;

pub fn read(file: &Bytes) -> Result<Stored> {
    let (start, length) = match file.strip_prefix(b"\x93NUMPY") {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]) as usize),
        Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        Some(_) => bail!("it is truncated, or of an unknown .npy version"),
        None => bail!("it is not an .npy file"),
    };
    let text = file.claim(start, length)?;
    ensure!(length <= HEADER_BYTES_MAX, "its header is over 1 MiB");
    let header = Header::parse(str::from_utf8(&text).context("its header is damaged")?)?;
    let data = file.skip(start + length);

    let order = if header.descr.starts_with('>') {
        ByteOrder::Big
    } else {
        ByteOrder::Little
    };
    let element = match header.descr.trim_start_matches(['<', '>', '|', '=']) {
        "b1" | "?" => Element::Bool,
        "u1" => Element::U8,
        "i1" => Element::I8,
        "u2" => Element::U16,
        "i2" => Element::I16,
        "u4" => Element::U32,
        "i4" => Element::I32,
        "u8" => Element::U64,
        "i8" => Element::I64,
        "f2" => Element::F16,
        "f4" => Element::F32,
        "f8" => Element::F64,
        code if code.starts_with(['U', 'S']) => {
            return text_labels(&data, code, order, &header.shape);
        }
        code if code.starts_with('O') => {
            bail!(
                "it is a pickled array of objects, which is never loaded: save it with a numeric dtype"
            )
        }
        code => bail!(
            "its type, {}, is not read: save it as float64 or narrower",
            excerpt(code)
        ),
    };
    let view = if header.fortran_order {
        Array::fortran
    } else {
        Array::new
    };
    view(&data, element, order, &header.shape).map(Stored::Numbers)
}

/// Strings of a fixed length: bytes for `S`, and UTF-32 for `U`.
fn text_labels(data: &Bytes, code: &str, order: ByteOrder, shape: &[usize]) -> Result<Stored> {
    let (&[rows] | &[rows, 1]) = shape else {
        bail!("text is read only as one label for each sample")
    };
    let element = if code.starts_with('U') {
        Element::U32
    } else {
        Element::U8
    };
    let length = code[1..].parse().context("its header is damaged")?;
    let array = Array::new(data, element, order, &[rows, length])?;
    ensure!(
        length <= LABEL_LETTERS_MAX,
        "its labels are {length} letters long, past the limit of {LABEL_LETTERS_MAX}"
    );
    let (mut labels, mut units) = (TextLabels::default(), vec![0u32; length]);
    let mut spellings = Spellings::default();
    for row in 0..rows {
        array.copy_row(row, &mut units);
        let units = units.split(|&unit| unit == 0).next().unwrap_or_default();
        let name: String = match element {
            Element::U8 => {
                String::from_utf8_lossy(&Vec::from_iter(units.iter().map(|&unit| unit as u8)))
                    .into()
            }
            _ => units
                .iter()
                .filter_map(|&unit| char::from_u32(unit))
                .collect(),
        };
        ensure!(
            !name.trim().is_empty(),
            "the label of sample {row} is empty"
        );
        spellings.check(&name, bytemuck::cast_slice(units))?;
        labels.push(name.trim())?;
    }
    Ok(Stored::Text(labels))
}

struct Header<'a> {
    descr: &'a str,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl<'a> Header<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let value = |key: &str| {
            let rest = text
                .split_once(key)
                .and_then(|(_, rest)| rest.split_once(':'));
            rest.map(|(_, value)| value.trim_start())
                .with_context(|| format!("its header lacks {key}"))
        };
        let descr = value("descr")?.strip_prefix(['\'', '"']);
        let descr = descr.context("it is a structured array: save each field as a plain array")?;
        let axes = value("shape")?
            .strip_prefix('(')
            .and_then(|rest| rest.split_once(')'));
        let (axes, _) = axes.context("its header is damaged")?;
        // Python 2 wrote long integers with an L.
        let axes = axes
            .split(',')
            .map(|axis| axis.trim().trim_end_matches('L'));
        let shape: Result<_, _> = axes
            .filter(|axis| !axis.is_empty())
            .map(str::parse)
            .collect();
        Ok(Self {
            descr: descr.split(['\'', '"']).next().unwrap_or_default(),
            fortran_order: value("fortran_order")?.starts_with("True"),
            shape: shape.context("its header claims an impossible shape")?,
        })
    }
}
