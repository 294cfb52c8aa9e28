//! A strided view of numbers in a file, read one sample at a time.
//!
//! Strides cover Fortran order, records with a label in front, and a change of channel order, so
//! none of these needs a copy of the data.

use anyhow::{Result, ensure};
use half::{bf16, f16};

use super::bytes::Bytes;
use super::number::{ByteOrder, Element, Sample};

const AXES_MAX: usize = 8;
/// A fingerprint reads about this much of a larger array, in evenly spaced blocks.
const FINGERPRINT_BYTES_MAX: usize = 1 << 30;

/// One axis of a sample. The stride is in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Axis {
    length: usize,
    stride: usize,
}

#[derive(Clone)]
pub struct Array {
    /// Runs of rows, each with its row count: a data set may span several files.
    parts: Vec<(Bytes, usize)>,
    element: Element,
    order: ByteOrder,
    row_stride: usize,
    axes: Vec<Axis>,
    /// `axes` with neighbours merged where they are contiguous; never empty.
    runs: Vec<Axis>,
}

impl Array {
    /// A view of `bytes` in C order. The first axis of `shape` counts the samples.
    pub fn new(bytes: &Bytes, element: Element, order: ByteOrder, shape: &[usize]) -> Result<Self> {
        Self::strided(bytes, element, order, shape, |axis| &shape[axis + 1..])
    }

    /// A view of `bytes` in Fortran order.
    pub fn fortran(
        bytes: &Bytes,
        element: Element,
        order: ByteOrder,
        shape: &[usize],
    ) -> Result<Self> {
        Self::strided(bytes, element, order, shape, |axis| &shape[..axis])
    }

    fn strided<'a>(
        bytes: &Bytes,
        element: Element,
        order: ByteOrder,
        shape: &[usize],
        faster_axes: impl Fn(usize) -> &'a [usize],
    ) -> Result<Self> {
        ensure!(
            !shape.is_empty(),
            "it holds a single number, not one row for each sample"
        );
        ensure!(
            shape.len() <= AXES_MAX,
            "it has {} axes, over {AXES_MAX}",
            shape.len()
        );
        ensure!(!shape.contains(&0), "it is empty: its shape is {shape:?}");
        let bytes = bytes.claim(0, element.bytes_for(shape)?)?;
        let stride = |axis| faster_axes(axis).iter().product::<usize>() * element.size();
        let axes = (1..shape.len()).map(|axis| Axis {
            length: shape[axis],
            stride: stride(axis),
        });
        let (parts, row_stride) = (vec![(bytes, shape[0])], stride(0));
        let array = Self {
            parts,
            element,
            order,
            row_stride,
            axes: vec![],
            runs: vec![],
        };
        Ok(array.with_axes(axes.collect()))
    }

    fn with_axes(mut self, axes: Vec<Axis>) -> Self {
        self.runs.clear();
        for &axis in axes.iter().filter(|axis| axis.length > 1) {
            match self.runs.last_mut() {
                Some(last) if last.stride == axis.length * axis.stride => {
                    (last.length, last.stride) = (last.length * axis.length, axis.stride);
                }
                _ => self.runs.push(axis),
            }
        }
        if self.runs.is_empty() {
            self.runs.push(Axis {
                length: 1,
                stride: 0,
            });
        }
        self.axes = axes;
        self
    }

    /// The field of each flat row that starts at number `start` and has this shape in C order.
    pub fn field(&self, start: usize, shape: &[usize]) -> Self {
        let ([run], width) = (&self.runs[..], shape.iter().product::<usize>()) else {
            panic!("only a flat row has fields");
        };
        assert!(start + width <= run.length);
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() * run.stride;
        let axes = (0..shape.len()).map(|axis| Axis {
            length: shape[axis],
            stride: stride(axis),
        });
        let parts = self
            .parts
            .iter()
            .map(|(bytes, rows)| (bytes.skip(start * run.stride), *rows));
        Self {
            parts: parts.collect(),
            ..self.clone()
        }
        .with_axes(axes.collect())
    }

    /// The same samples with their axes in another order.
    pub fn permuted(&self, order: [usize; 3]) -> Self {
        self.clone()
            .with_axes(order.map(|axis| self.axes[axis]).into())
    }

    /// One sample, as an array whose rows run along the sample's first axis.
    pub fn sample(&self, row: usize) -> Self {
        let ((bytes, start), first) = (self.locate(row), self.axes[0]);
        let parts = vec![(bytes.skip(start), first.length)];
        let (axes, runs) = (vec![], vec![]);
        Self {
            parts,
            row_stride: first.stride,
            axes,
            runs,
            ..*self
        }
        .with_axes(self.axes[1..].into())
    }

    /// Adds the rows of an array that is laid out like this one.
    pub fn append(&mut self, other: Self) {
        assert!(
            (self.element, self.row_stride, &self.axes)
                == (other.element, other.row_stride, &other.axes)
        );
        self.parts.extend(other.parts);
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(|(_, rows)| rows).sum()
    }

    pub fn element(&self) -> Element {
        self.element
    }

    /// The shape of one sample.
    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.length).collect()
    }

    /// The count of numbers in one sample.
    pub fn width(&self) -> usize {
        self.runs.iter().map(|axis| axis.length).product()
    }

    /// Copies one sample, in C order, into `out`, which holds [`Self::width`] numbers.
    pub fn copy_row<T: Sample>(&self, row: usize, out: &mut [T]) {
        self.copy_axes(self.row_bytes(row), &self.runs, out);
    }

    /// A sample's numbers, if they are bytes that lie side by side.
    pub fn plain_bytes(&self, row: usize) -> Option<&[u8]> {
        match (self.element, &self.runs[..]) {
            (Element::U8, &[Axis { length, stride: 1 }]) => Some(&self.row_bytes(row)[..length]),
            _ => None,
        }
    }

    /// One number of a sample, counted in C order.
    #[inline(always)]
    pub fn get(&self, row: usize, index: usize) -> f64 {
        // A table's labels are read several times over, one by one.
        if let (Element::F64, ByteOrder::Little, [run]) = (self.element, self.order, &self.runs[..])
        {
            let bytes = &self.row_bytes(row)[index * run.stride..];
            return f64::from_le_bytes(bytes.as_chunks().0[0]);
        }
        self.get_any(row, index)
    }

    #[inline(never)]
    fn get_any(&self, row: usize, mut index: usize) -> f64 {
        let (mut offset, mut value) = (0, [0.0]);
        for axis in self.runs.iter().rev() {
            offset += index % axis.length * axis.stride;
            index /= axis.length;
        }
        self.copy_run(&self.row_bytes(row)[offset..], 0, &mut value);
        value[0]
    }

    #[inline]
    fn row_bytes(&self, row: usize) -> &[u8] {
        let (bytes, start) = self.locate(row);
        &bytes[start..]
    }

    #[inline]
    fn locate(&self, mut row: usize) -> (&Bytes, usize) {
        for (bytes, rows) in &self.parts {
            if row < *rows {
                return (bytes, row * self.row_stride);
            }
            row -= rows;
        }
        panic!("a row past the end of the data set was asked for");
    }

    fn copy_axes<T: Sample>(&self, bytes: &[u8], axes: &[Axis], out: &mut [T]) {
        let (axis, inner) = (axes[0], &axes[1..]);
        if inner.is_empty() {
            return self.copy_run(bytes, axis.stride, out);
        }
        for (index, out) in out.chunks_exact_mut(out.len() / axis.length).enumerate() {
            self.copy_axes(&bytes[index * axis.stride..], inner, out);
        }
    }

    fn copy_run<T: Sample>(&self, bytes: &[u8], stride: usize, out: &mut [T]) {
        macro_rules! copy {
            ($type:ty, $convert:expr) => {
                match self.order {
                    ByteOrder::Little => {
                        gather(bytes, stride, out, |b| $convert(<$type>::from_le_bytes(b)))
                    }
                    ByteOrder::Big => {
                        gather(bytes, stride, out, |b| $convert(<$type>::from_be_bytes(b)))
                    }
                }
            };
        }
        match self.element {
            Element::Bool => copy!(u8, |v| T::from_integer(i64::from(v != 0))),
            Element::U8 => copy!(u8, |v| T::from_integer(i64::from(v))),
            Element::I8 => copy!(i8, |v| T::from_integer(i64::from(v))),
            Element::U16 => copy!(u16, |v| T::from_integer(i64::from(v))),
            Element::I16 => copy!(i16, |v| T::from_integer(i64::from(v))),
            Element::U32 => copy!(u32, |v| T::from_integer(i64::from(v))),
            Element::I32 => copy!(i32, |v| T::from_integer(i64::from(v))),
            Element::U64 => copy!(u64, |v| match i64::try_from(v) {
                Ok(v) => T::from_integer(v),
                Err(_) => T::from_float(v as f64),
            }),
            Element::I64 => copy!(i64, T::from_integer),
            Element::F16 => copy!(f16, |v| T::from_float(f64::from(v))),
            Element::Bf16 => copy!(bf16, |v| T::from_float(f64::from(v))),
            Element::F32 => copy!(f32, |v| T::from_float(f64::from(v))),
            Element::F64 => copy!(f64, T::from_float),
        }
    }

    /// A checksum of the numbers and of how they are read.
    pub fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        sum.update(&[
            self.element.size() as u8,
            self.element.is_float().into(),
            (self.order == ByteOrder::Big).into(),
        ]);
        for number in self.runs.iter().flat_map(|run| [run.length, run.stride]) {
            sum.update(&(number as u64).to_le_bytes());
        }
        for (bytes, _) in &self.parts {
            let step = bytes.len().div_ceil(FINGERPRINT_BYTES_MAX);
            bytes
                .chunks(1 << 20)
                .step_by(step)
                .for_each(|block| sum.update(block));
        }
        sum.finalize()
    }
}

#[inline]
fn gather<T, const N: usize>(
    bytes: &[u8],
    stride: usize,
    out: &mut [T],
    convert: impl Fn([u8; N]) -> T,
) {
    if stride == N {
        for (out, &number) in out.iter_mut().zip(bytes.as_chunks::<N>().0) {
            *out = convert(number);
        }
    } else {
        for (index, out) in out.iter_mut().enumerate() {
            *out = convert(bytes[index * stride..].as_chunks::<N>().0[0]);
        }
    }
}
