//! Collectives whose lengths only the senders know. Each sends the lengths first.

use std::fmt::Display;

use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Serialize, de::DeserializeOwned};

use super::Communicator;
use crate::{
    Element, Error, Result,
    algorithms::{Blocks, Collective},
    element::DataType,
    protocol::call::{Call, Kind, digest},
};

const VALUE_BYTES_MAX: usize = 1 << 30;

impl Communicator {
    /// Returns every member's `input`, in member order. Their lengths may differ.
    pub fn all_gather_uneven<T: Element>(&self, input: &[T]) -> Result<Vec<Vec<T>>> {
        let call = Call::new(Kind::AllGatherUneven, T::TYPE, 0);
        let (all, boundaries) = self.collect(call, input, None)?;
        Ok(blocks(&all, &boundaries).map(<[T]>::to_vec).collect())
    }

    /// Returns the root's `value` on every member. Elsewhere `value` is not used.
    ///
    /// A value travels as CBOR, and may take up to 1 GiB.
    ///
    /// ```
    /// # let communicator = popdist::init()?;
    /// let classes = (communicator.index() == 0).then(|| vec!["cat".to_owned()]);
    /// assert_eq!(communicator.broadcast_value(classes.as_ref(), 0)?, ["cat"]);
    /// # Ok::<(), popdist::Error>(())
    /// ```
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        &self,
        value: Option<&V>,
        root: usize,
    ) -> Result<V> {
        let own = value.filter(|_| self.index() == root);
        self.require(own.is_some() || self.index() != root, || {
            "the root of broadcast_value must give a value".into()
        })?;
        let mut bytes = own.map_or(Ok(Vec::new()), |value| self.encode(value))?;
        let mut length = (bytes.len() as u64).to_le_bytes();
        self.broadcast_as(Kind::BroadcastValue, &mut length, root)?;
        bytes.resize(u64::from_le_bytes(length) as usize, 0);
        self.broadcast_as(Kind::BroadcastValue, &mut bytes, root)?;
        self.decode(&bytes, root)
    }

    /// Returns every member's `value` on the root, in member order, and `None` elsewhere.
    pub fn gather_values<V: Serialize + DeserializeOwned>(
        &self,
        value: &V,
        root: usize,
    ) -> Result<Option<Vec<V>>> {
        let call = self.rooted::<u8>(Kind::GatherValues, 0, root)?;
        let (all, boundaries) = self.collect(call, &self.encode(value)?, Some(root))?;
        (self.index() == root)
            .then(|| self.decode_all(&all, &boundaries))
            .transpose()
    }

    /// Returns every member's `value`, in member order.
    pub fn all_gather_values<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>> {
        let call = Call::new(Kind::AllGatherValues, DataType::U8, 0);
        let (all, boundaries) = self.collect(call, &self.encode(value)?, None)?;
        self.decode_all(&all, &boundaries)
    }

    /// Joins the members' inputs at `root`, or everywhere. Also returns their boundaries in bytes.
    fn collect<T: Element>(
        &self,
        call: Call,
        input: &[T],
        root: Option<usize>,
    ) -> Result<(Vec<T>, Vec<usize>)> {
        let mut lengths = vec![0; self.size()];
        self.all_gather_as(call, &[size_of_val(input) as i64], &mut lengths)?;
        let mut boundaries = vec![0];
        for (member, length) in lengths.into_iter().enumerate() {
            boundaries.push(boundaries[member] + length as usize);
        }
        let call = Call {
            shape: digest(boundaries.iter().copied()),
            ..call
        };
        let is_wanted = root.is_none_or(|root| root == self.index());
        let total = if is_wanted {
            boundaries[self.size()]
        } else {
            0
        };
        let mut all = vec![T::zeroed(); total / size_of::<T>()];
        let blocks = Blocks::Uneven(&boundaries);
        let collective = match root {
            Some(root) => Collective::Gather { root, blocks },
            None => {
                let start = boundaries[self.index()] / size_of::<T>();
                all[start..][..input.len()].copy_from_slice(input);
                Collective::AllGather(blocks)
            }
        };
        self.collective(
            call,
            collective,
            cast_slice(input),
            cast_slice_mut(&mut all),
        )?;
        Ok((all, boundaries))
    }

    fn encode(&self, value: &impl Serialize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        ciborium::into_writer(value, &mut bytes)
            .map_err(|problem| self.refuse_value("encode the value", problem))?;
        self.require(bytes.len() <= VALUE_BYTES_MAX, || {
            format!(
                "a value of {} bytes is over the limit of 1 GiB",
                bytes.len()
            )
        })?;
        Ok(bytes)
    }

    fn decode<V: DeserializeOwned>(&self, bytes: &[u8], sender: usize) -> Result<V> {
        ciborium::from_reader(bytes).map_err(|problem| {
            let (sender, name) = (self.lane.members[sender], std::any::type_name::<V>());
            self.refuse_value(
                &format!("read the value of instance {sender} as {name}"),
                problem,
            )
        })
    }

    fn decode_all<V: DeserializeOwned>(&self, all: &[u8], boundaries: &[usize]) -> Result<Vec<V>> {
        let values = blocks(all, boundaries).enumerate();
        values
            .map(|(sender, bytes)| self.decode(bytes, sender))
            .collect()
    }

    fn refuse_value(&self, action: &str, problem: impl Display) -> Error {
        self.session()
            .give_up(Error::Usage(format!("cannot {action}: {problem}")))
    }
}

fn blocks<'a, T>(all: &'a [T], boundaries: &'a [usize]) -> impl Iterator<Item = &'a [T]> {
    let ends = boundaries.windows(2);
    ends.map(|ends| &all[ends[0] / size_of::<T>()..ends[1] / size_of::<T>()])
}
