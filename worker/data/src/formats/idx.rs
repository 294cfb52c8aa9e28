//! IDX, the format of MNIST: a type, a list of axes, and big-endian numbers. It may be gzipped.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use crate::array::Array;
use crate::bytes::{Bytes, expand};
use crate::number::{ByteOrder, Element};
use crate::unpacked;

pub fn read(file: &Bytes) -> Result<Array> {
    let (element, shape, data);
    if file.starts_with(&[0x1f, 0x8b]) {
        let mut stream = MultiGzDecoder::new(&file[..]);
        (element, shape) = header(&mut stream)?;
        let claimed = element.bytes_for(&shape)? as u64;
        data = unpacked::or_kept(file, || expand(stream, file.len(), claimed))?;
    } else {
        (element, shape) = header(&mut &file[..])?;
        let (start, length) = (4 + 4 * shape.len(), element.bytes_for(&shape)?);
        data = file.claim(start, length)?;
        let extra = file.len() - start - length;
        ensure!(
            extra == 0,
            "it holds {extra} bytes more than its header claims"
        );
    }
    Array::new(&data, element, ByteOrder::Big, &shape)
}

fn header(stream: &mut impl Read) -> Result<(Element, Vec<usize>)> {
    let mut word = || {
        let mut word = [0; 4];
        let read = stream.read_exact(&mut word);
        read.map(|()| word)
            .context("it is truncated or damaged in its header")
    };
    let magic = word()?;
    let element = match magic {
        [0, 0, 0x08, _] => Element::U8,
        [0, 0, 0x09, _] => Element::I8,
        [0, 0, 0x0b, _] => Element::I16,
        [0, 0, 0x0c, _] => Element::I32,
        [0, 0, 0x0d, _] => Element::F32,
        [0, 0, 0x0e, _] => Element::F64,
        _ => bail!("it is not an IDX file"),
    };
    let axes = (0..magic[3]).map(|_| Ok(u32::from_be_bytes(word()?) as usize));
    Ok((element, axes.collect::<Result<_>>()?))
}
