//! Visits a shape in row-major order while following strides into other buffers.

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 8;

/// The row-major strides of `shape`.
pub fn strides_of(shape: &[usize]) -> Vec<isize> {
    (0..shape.len())
        .map(|axis| shape[axis + 1..].iter().product::<usize>() as isize)
        .collect()
}

/// The strides that read `shape` as if it had been broadcast to `target`.
pub fn broadcast_strides(shape: &[usize], target: &[usize]) -> Vec<isize> {
    let own = shape
        .iter()
        .zip(strides_of(shape))
        .map(|(&size, stride)| if size == 1 { 0 } else { stride });
    std::iter::repeat_n(0, target.len() - shape.len())
        .chain(own)
        .collect()
}

#[derive(Clone, Copy)]
struct Axis<const N: usize> {
    size: usize,
    strides: [isize; N],
}

/// A shape with strides for `N` operands, its axes merged wherever every operand allows.
#[derive(Clone)]
pub struct Walk<const N: usize> {
    /// The axes outside the runs, innermost first.
    outer: Vec<Axis<N>>,
    inner: Axis<N>,
}

impl<const N: usize> Walk<N> {
    pub fn new(shape: &[usize], strides: [&[isize]; N]) -> Self {
        let mut axes: Vec<Axis<N>> = Vec::new();
        for (index, &size) in shape
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, size)| **size != 1)
        {
            let strides = strides.map(|operand| operand[index]);
            match axes.last_mut() {
                Some(last) if last.strides.map(|stride| stride * last.size as isize) == strides => {
                    last.size *= size;
                }
                _ => axes.push(Axis { size, strides }),
            }
        }
        let inner = if axes.is_empty() {
            Axis {
                size: 1,
                strides: [1; N],
            }
        } else {
            axes.remove(0)
        };
        Self { outer: axes, inner }
    }

    /// Each operand's stride within a run, which is one pass along the innermost axis.
    pub fn steps(&self) -> [isize; N] {
        self.inner.strides
    }

    /// The length of a whole run.
    pub fn run_len(&self) -> usize {
        self.inner.size
    }

    /// The walk over the first element of each run.
    pub fn without_runs(&self) -> Self {
        match self.outer.split_first() {
            Some((&inner, outer)) => Self {
                outer: outer.to_vec(),
                inner,
            },
            None => Self::new(&[], [&[]; N]),
        }
    }

    /// Whether the shape is one run with these steps.
    pub fn is_flat(&self, steps: [isize; N]) -> bool {
        self.outer.is_empty() && self.inner.strides == steps
    }

    /// The size and the strides of each axis that lies outside the runs, innermost first.
    pub fn outer_axes(&self) -> Vec<(usize, [isize; N])> {
        let axes = self.outer.iter();
        axes.map(|axis| (axis.size, axis.strides)).collect()
    }

    /// The runs that make up elements `start..start + len`: for each, its range within those
    /// elements and where it starts in each operand.
    #[inline(always)]
    pub fn runs(&self, start: usize, len: usize) -> Runs<'_, N> {
        let mut runs = Runs {
            walk: self,
            index: [0; MAX_RANK],
            offsets: [0; N],
            skip: 0,
            done: 0,
            len,
        };
        if len > 0 {
            runs.skip = start % self.inner.size;
            let mut rest = start / self.inner.size;
            for (axis, index) in self.outer.iter().zip(&mut runs.index) {
                (*index, rest) = (rest % axis.size, rest / axis.size);
                advance(&mut runs.offsets, axis, *index as isize);
            }
        }
        runs
    }
}

#[inline(always)]
fn advance<const N: usize>(offsets: &mut [isize; N], axis: &Axis<N>, steps: isize) {
    for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
        *offset += stride * steps;
    }
}

pub struct Runs<'a, const N: usize> {
    walk: &'a Walk<N>,
    index: [usize; MAX_RANK],
    offsets: [isize; N],
    skip: usize,
    done: usize,
    len: usize,
}

impl<const N: usize> Iterator for Runs<'_, N> {
    type Item = (std::ops::Range<usize>, [isize; N]);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.done == self.len {
            return None;
        }
        let range = self.done..self.len.min(self.done + self.walk.inner.size - self.skip);
        let mut starts = self.offsets;
        advance(&mut starts, &self.walk.inner, self.skip as isize);
        (self.done, self.skip) = (range.end, 0);
        for (axis, index) in self.walk.outer.iter().zip(&mut self.index) {
            *index += 1;
            advance(&mut self.offsets, axis, 1);
            if *index < axis.size {
                break;
            }
            *index = 0;
            advance(&mut self.offsets, axis, -(axis.size as isize));
        }
        Some((range, starts))
    }
}

/// The permutation that undoes `order`.
pub fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order
        .iter()
        .enumerate()
        .for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

/// `items` picked in `order`.
pub fn reorder<T: Copy>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&index| items[index]).collect()
}

/// Where a copy finds each element of a dense buffer in another buffer.
pub struct Relocation {
    /// The size of each axis of the dense buffer, innermost first, and its stride in the other.
    axes: Vec<(usize, usize)>,
    start: usize,
}

impl Relocation {
    /// That of a walk from `start` on, unless it is empty or steps backwards.
    pub fn of(walk: &Walk<1>, start: usize) -> Option<Self> {
        let axes = [&walk.inner].into_iter().chain(&walk.outer).map(|axis| {
            let stride = usize::try_from(axis.strides[0]).ok()?;
            (axis.size > 0).then_some((axis.size, stride))
        });
        let axes = axes.collect::<Option<_>>()?;
        Some(Self { axes, start })
    }

    /// The way back, for a copy that takes every element of the other buffer once.
    pub fn reversed(&self) -> Self {
        let mut dense_stride = 1;
        let mut axes = Vec::from_iter(self.axes.iter().map(|&(size, stride)| {
            dense_stride *= size;
            (stride, (size, dense_stride / size))
        }));
        axes.sort_unstable();
        let axes = axes.into_iter().map(|(_, axis)| axis).collect();
        Self { axes, start: 0 }
    }

    pub(crate) fn start(&self) -> usize {
        self.start
    }

    /// How far from the start the dense buffer's element `at` lies.
    pub(crate) fn distance(&self, at: usize) -> usize {
        let step = |(total, rest), &(size, stride): &(usize, usize)| {
            (total + rest % size * stride, rest / size)
        };
        self.axes.iter().fold((0, at), step).0
    }

    /// Whether the distance of a sum, of one position from each table, is the sum of their distances.
    pub(crate) fn keeps_sums_of(&self, tables: [&[u32]; 3]) -> bool {
        let mut unit = 1;
        self.axes.iter().all(|&(size, _)| {
            let largest = |table: &[u32]| table.iter().map(|&at| at as usize / unit % size).max();
            let reach: usize = tables.into_iter().filter_map(largest).sum();
            unit *= size;
            reach < size
        })
    }
}
