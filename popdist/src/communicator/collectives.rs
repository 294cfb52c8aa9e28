//! Collectives on slices, one per instance.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::Communicator;
use crate::{
    Element, Reduction, Result,
    algorithms::{Blocks, Collective, Rows, part},
    element::DataType,
    protocol::call::{Call, Kind},
};

impl Communicator {
    /// Returns once every member has called it, or at once in a [newcomer](Self::is_newcomer).
    pub fn barrier(&self) -> Result<()> {
        if self.is_newcomer() {
            return self.check();
        }
        let call = Call::new(Kind::Barrier, DataType::U8, 0);
        self.collective(call, Collective::Barrier, &[], &mut [])
    }

    /// Replaces every member's `buffer` with the reduction of them all, in the
    /// [order](crate#order-of-summation) that makes each instance one member.
    ///
    /// ```
    /// # let communicator = popdist::init()?;
    /// let mut counts = [1i64, 10];
    /// communicator.all_reduce(&mut counts, popdist::Reduction::Sum)?;
    /// assert_eq!(counts[0], communicator.size() as i64);
    /// # Ok::<(), popdist::Error>(())
    /// ```
    pub fn all_reduce<T: Element>(&self, buffer: &mut [T], reduction: Reduction) -> Result<()> {
        let call = reducing::<T>(Kind::AllReduce, buffer.len(), reduction);
        let collective = Collective::AllReduce {
            rows: Rows::SINGLE,
            elements: buffer.len(),
        };
        self.collective(call, collective, &[], cast_slice_mut(buffer))?;
        finish(buffer, reduction, self.size());
        Ok(())
    }

    /// Like [`all_reduce`](Self::all_reduce), but member i gets only slice i of the result, in
    /// place. Returns that slice's range; the rest of `buffer` is left unspecified.
    pub fn reduce_scatter<T: Element>(
        &self,
        buffer: &mut [T],
        reduction: Reduction,
    ) -> Result<Range<usize>> {
        let elements = buffer.len();
        let call = reducing::<T>(Kind::ReduceScatter, elements, reduction);
        self.collective(
            call,
            Collective::ReduceScatter { elements },
            &[],
            cast_slice_mut(buffer),
        )?;
        let own = part(&(0..elements), self.index(), self.size());
        finish(&mut buffer[own.clone()], reduction, self.size());
        Ok(own)
    }

    /// Overwrites every member's `buffer` with the root's.
    pub fn broadcast<T: Element>(&self, buffer: &mut [T], root: usize) -> Result<()> {
        self.broadcast_as(Kind::Broadcast, buffer, root)
    }

    /// The root's side of a [`broadcast`](Self::broadcast), for a buffer that it cannot write to.
    /// The other members call `broadcast` with this member as the root.
    ///
    /// ```
    /// # let communicator = popdist::init()?;
    /// static SHAPE: [i32; 2] = [28, 28];
    /// match communicator.index() {
    ///     0 => communicator.broadcast_from(&SHAPE)?,
    ///     _ => communicator.broadcast(&mut [0i32; 2], 0)?,
    /// }
    /// # Ok::<(), popdist::Error>(())
    /// ```
    pub fn broadcast_from<T: Element>(&self, buffer: &[T]) -> Result<()> {
        self.broadcast_from_as(Kind::Broadcast, buffer)
    }

    /// Fills `output` with every member's `input`, in member order.
    ///
    /// ```
    /// # let communicator = popdist::init()?;
    /// let mut indices = vec![-1; communicator.size()];
    /// communicator.all_gather(&[communicator.index() as i32], &mut indices)?;
    /// assert_eq!(indices[0], 0);
    /// # Ok::<(), popdist::Error>(())
    /// ```
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.require_blocks("the output of all_gather", output.len(), input.len())?;
        let call = Call::new(Kind::AllGather, T::TYPE, input.len());
        self.all_gather_as(call, input, output)
    }

    /// Fills the root's `output` with every member's `input`, in member order.
    /// Elsewhere `output` is not used.
    pub fn gather<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        let call = self.rooted::<T>(Kind::Gather, input.len(), root)?;
        if self.index() == root {
            self.require_blocks("the output of gather", output.len(), input.len())?;
        }
        let blocks = Blocks::Even(size_of_val(input));
        let collective = Collective::Gather { root, blocks };
        self.collective(call, collective, cast_slice(input), cast_slice_mut(output))
    }

    /// Fills member i's `output` with block i of the root's `input`.
    /// Elsewhere `input` is not used.
    pub fn scatter<T: Element>(&self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        let call = self.rooted::<T>(Kind::Scatter, output.len(), root)?;
        if self.index() == root {
            self.require_blocks("the input of scatter", input.len(), output.len())?;
        }
        let bytes = size_of_val(output);
        let collective = Collective::Scatter { root, bytes };
        self.collective(call, collective, cast_slice(input), cast_slice_mut(output))
    }

    /// Sends block j of member i's `input` to block i of member j's `output`.
    pub fn all_to_all<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        let block = input.len() / self.size();
        self.require_blocks("the input of all_to_all", input.len(), block)?;
        self.require_blocks("the output of all_to_all", output.len(), block)?;
        let call = Call::new(Kind::AllToAll, T::TYPE, input.len());
        let bytes = block * size_of::<T>();
        let collective = Collective::AllToAll { bytes };
        self.collective(call, collective, cast_slice(input), cast_slice_mut(output))
    }

    pub(super) fn broadcast_as<T: Element>(
        &self,
        kind: Kind,
        buffer: &mut [T],
        root: usize,
    ) -> Result<()> {
        if root == self.index() {
            return self.broadcast_from_as(kind, buffer);
        }
        let call = self.rooted::<T>(kind, buffer.len(), root)?;
        let bytes = size_of_val(buffer);
        self.collective(
            call,
            Collective::Broadcast { root, bytes },
            &[],
            cast_slice_mut(buffer),
        )
    }

    fn broadcast_from_as<T: Element>(&self, kind: Kind, buffer: &[T]) -> Result<()> {
        let (root, bytes) = (self.index(), size_of_val(buffer));
        let call = self.rooted::<T>(kind, buffer.len(), root)?;
        let collective = Collective::Broadcast { root, bytes };
        self.collective(call, collective, cast_slice(buffer), &mut [])
    }

    pub(super) fn all_gather_as<T: Element>(
        &self,
        call: Call,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        output[self.index() * input.len()..][..input.len()].copy_from_slice(input);
        let collective = Collective::AllGather(Blocks::Even(size_of_val(input)));
        self.collective(call, collective, &[], cast_slice_mut(output))
    }

    pub(super) fn rooted<T: Element>(&self, kind: Kind, count: usize, root: usize) -> Result<Call> {
        self.require_member("root", root)?;
        Ok(Call {
            argument: root as u64,
            ..Call::new(kind, T::TYPE, count)
        })
    }

    fn require_blocks(&self, what: &str, length: usize, block: usize) -> Result<()> {
        let size = self.size();
        self.require(Some(length) == block.checked_mul(size), || {
            format!("{what} has {length} elements, not {block} for each of {size} instances")
        })
    }
}

pub(super) fn reducing<T: Element>(kind: Kind, count: usize, reduction: Reduction) -> Call {
    Call {
        reduction,
        ..Call::new(kind, T::TYPE, count)
    }
}

/// Turns the totals over `members` into the result.
pub(super) fn finish<T: Element>(totals: &mut [T], reduction: Reduction, members: usize) {
    if reduction == Reduction::Mean && members > 1 {
        totals
            .iter_mut()
            .for_each(|sum| *sum = sum.divided(members));
    }
}
