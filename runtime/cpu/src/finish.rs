//! Elementwise steps that a kernel does on its rows while they are still in the cache.

use crate::isa::{Isa, with_vectors};
use crate::math::gated;
use crate::vector::Vector;
use std::sync::Arc;

/// Replaces each value by a function of it.
pub type InPlace = Arc<dyn Fn(Isa, &mut [f32]) + Send + Sync>;

#[derive(Clone)]
pub enum Action {
    Add,
    Multiply,
    Divide,
    /// Zero where the operand is not positive: the gradient of a ReLU.
    Gate,
    Cheap(Cheap),
    Function(InPlace),
}

/// An activation that takes few enough operations to be applied to sums in their registers.
#[derive(Clone, Copy)]
pub enum Cheap {
    Relu,
    /// Neither bound is a NaN.
    Clamp {
        low: f32,
        high: f32,
    },
    HardSwish,
}

impl Cheap {
    /// # Safety
    ///
    /// The CPU has `V`.
    #[inline(always)]
    pub(crate) unsafe fn apply<V: Vector>(self, values: &mut [V]) {
        macro_rules! each {
            (|$x:ident| $value:expr) => {
                for element in values {
                    let $x = *element;
                    *element = $value;
                }
            };
        }
        // SAFETY: the caller's contract.
        unsafe {
            let (zero, one) = (V::splat(0.0), V::splat(1.0));
            match self {
                Self::Relu => each!(|x| zero.if_above(x).plus_zero()),
                Self::Clamp { low, high } => {
                    each!(|x| V::splat(high).if_below(V::splat(low).if_above(x)))
                }
                Self::HardSwish => each!(|x| {
                    let gate = x.times(V::splat(1.0 / 6.0)).plus(V::splat(0.5));
                    x.times(one.if_below(zero.if_above(gate)))
                }),
            }
        }
    }
}

/// Which of its values the other operand of an action has for each element of a tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    None,
    Scalar,
    /// One row of `len`, for a tensor whose rows all start at the same place in it.
    Row {
        len: usize,
    },
    /// Its next `len` values repeat over each `block` elements, as a mask has one for each sample.
    Repeated {
        len: usize,
        block: usize,
    },
    Whole,
}

impl Operand {
    /// Whether every element gets the same value, so that their layout does not matter.
    pub fn is_uniform(self) -> bool {
        matches!(self, Self::None | Self::Scalar)
    }

    /// Whether it can serve a tensor that is taken in parts of rows of `row_len`.
    pub fn suits_rows_of(self, row_len: usize) -> bool {
        match self {
            Self::Row { len } => len == row_len,
            Self::Repeated { len, .. } => len.is_multiple_of(row_len),
            _ => true,
        }
    }
}

/// Holds the operands of a kernel's fused steps.
pub trait Operands: Sync {
    /// The values for a [`Finish::input`].
    fn values(&self, input: usize) -> &[f32];
}

/// One fused step. It gives the bits of the kernel that it replaces.
#[derive(Clone)]
pub struct Finish {
    pub action: Action,
    pub operand: Operand,
    /// Which of the kernel's inputs holds the operand.
    pub input: usize,
}

/// Some rows of a tensor, each of `len`. Row `i` starts at its element `base + offsets[i]`, and
/// lies at `values + places[i]`.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(crate) values: *mut f32,
    pub(crate) places: &'a [u32],
    pub(crate) base: usize,
    pub(crate) offsets: &'a [u32],
    pub(crate) len: usize,
}

impl<'a> Rows<'a> {
    /// Rows that lie where they belong, in the tensor at `tensor`.
    pub(crate) fn within(tensor: *mut f32, base: usize, offsets: &'a [u32], len: usize) -> Self {
        Self {
            values: tensor.wrapping_add(base),
            places: offsets,
            base,
            offsets,
            len,
        }
    }

    /// The same elements, as one row if they are adjacent.
    fn merged(self) -> Self {
        let follows = |pair: &[u32]| pair[0] as usize + self.len == pair[1] as usize;
        if self.places.len() < 2 || !self.places.windows(2).all(follows) {
            return self;
        }
        Self {
            places: &self.places[..1],
            len: self.len * self.places.len(),
            ..self
        }
    }
}

/// Steps with their operands, ready to apply.
#[derive(Clone, Copy)]
pub struct Fused<'a> {
    pub isa: Isa,
    pub steps: &'a [Finish],
    pub operands: &'a dyn Operands,
}

impl<'a> Fused<'a> {
    /// Takes the first step off if it adds an operand that `is_wanted`, and gives its values. The
    /// kernel then adds them while its sums are still in registers.
    pub(crate) fn take_addend(&mut self, is_wanted: fn(Operand) -> bool) -> Option<&'a [f32]> {
        let (step, rest) = self.steps.split_first()?;
        (matches!(step.action, Action::Add) && is_wanted(step.operand)).then(|| {
            self.steps = rest;
            self.operands.values(step.input)
        })
    }

    /// The same for a cheap activation.
    pub(crate) fn take_cheap(&mut self) -> Option<Cheap> {
        let (
            &Finish {
                action: Action::Cheap(cheap),
                ..
            },
            rest,
        ) = self.steps.split_first()?
        else {
            return None;
        };
        self.steps = rest;
        Some(cheap)
    }

    pub(crate) fn take_bias(&mut self) -> Option<&'a [f32]> {
        self.take_addend(|operand| matches!(operand, Operand::Row { .. }))
    }

    /// # Safety
    ///
    /// The rows can be written, do not overlap, and nothing else touches them meanwhile.
    #[inline(never)]
    pub(crate) unsafe fn apply(&self, rows: Rows) {
        if !self.steps.is_empty() {
            // SAFETY: the caller's contract, and an `Isa` exists only for a set that the CPU has.
            unsafe { with_vectors!(self.isa, self.apply_with(rows)) }
        }
    }

    /// Applies steps whose operands are all uniform.
    pub(crate) fn apply_uniform(&self, values: &mut [f32]) {
        // SAFETY: the one row is the slice.
        unsafe { self.apply(Rows::within(values.as_mut_ptr(), 0, &[0], values.len())) }
    }

    #[inline(always)]
    unsafe fn apply_with<V: Vector>(&self, rows: Rows) {
        let merged = rows.merged();
        for step in self.steps {
            let (operand, is_uniform) = (step.operand, step.operand.is_uniform());
            let values = match operand {
                Operand::None => &[0.0],
                Operand::Row { len } => &self.operands.values(step.input)[rows.base % len..],
                _ => self.operands.values(step.input),
            };
            let rows = if is_uniform { merged } else { rows };
            for (&place, &offset) in rows.places.iter().zip(rows.offsets) {
                let at = rows.base + offset as usize;
                let others = match operand {
                    Operand::Whole => &values[at..],
                    Operand::Repeated { len, block } => &values[at / block * len + at % len..],
                    _ => values,
                };
                let start = rows.values.wrapping_add(place as usize);
                // SAFETY: the caller's contract.
                unsafe {
                    let own = std::slice::from_raw_parts_mut(start, rows.len);
                    match &step.action {
                        Action::Function(function) => function(self.isa, own),
                        Action::Cheap(cheap) => {
                            let (head, vectors, tail) = own.align_to_mut::<V>();
                            cheap.apply(head);
                            cheap.apply(vectors);
                            cheap.apply(tail);
                        }
                        action if is_uniform => with_scalar(action, own, others[0]),
                        action => with_row::<V>(action, own, &others[..rows.len]),
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn with_scalar(action: &Action, own: &mut [f32], other: f32) {
    macro_rules! each {
        (|$x:ident| $value:expr) => {
            for element in own {
                let $x = *element;
                *element = $value;
            }
        };
    }
    match action {
        Action::Add => each!(|x| x + other),
        Action::Multiply => each!(|x| x * other),
        Action::Divide => each!(|x| x / other),
        _ => unreachable!("it has no scalar operand"),
    }
}

/// # Safety
///
/// The CPU has `V`, and the slices are equally long.
#[inline(always)]
unsafe fn with_row<V: Vector>(action: &Action, own: &mut [f32], others: &[f32]) {
    // The compiler's own loops would leave a short row to scalar code.
    macro_rules! in_vectors {
        ($method:ident, $operator:tt) => {{
            let whole = own.len() - own.len() % V::LANES;
            for at in (0..whole).step_by(V::LANES) {
                // SAFETY: the caller's contract; the vector lies in both slices.
                unsafe {
                    let (to, from) = (own.as_mut_ptr().add(at), others.as_ptr().add(at));
                    V::load(to).$method(V::load(from)).store(to);
                }
            }
            for at in whole..own.len() {
                own[at] $operator others[at];
            }
        }};
    }
    match action {
        Action::Add => in_vectors!(plus, +=),
        Action::Multiply => in_vectors!(times, *=),
        Action::Divide => {
            for (x, other) in own.iter_mut().zip(others) {
                *x /= other;
            }
        }
        Action::Gate => {
            for (x, &other) in own.iter_mut().zip(others) {
                *x = gated(*x, other);
            }
        }
        Action::Cheap(_) | Action::Function(_) => unreachable!("it has no operand"),
    }
}
