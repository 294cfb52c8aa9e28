//! Where variables and their gradients lie, and how they travel to and from the host.

use super::peers::{Peers, ReplicaTable};
use crate::compile::{Change, Lowering};
use crate::cpu::walk::{inverse, reorder};
use crate::error::{Result, ensure};
use crate::graph::{Graph, Role, TensorId};
use crate::groups::{CommGroup, Grouping, Retrieval};
use crate::kernels::copy::extend_permuted;
use crate::kernels::update::round_to_half;
use crate::link::ReplicaSet;
use crate::program::{ALIGNMENT, AreaId, Memory, Rows};
use crate::tensor::{DType, Tensor, Words};
use std::ops::Range;

/// A group with members in this instance.
pub(super) struct LocalGroup {
    pub(super) index: usize,
    pub(super) set: ReplicaSet,
    /// Its local members. Their rows of gradients are neighbours.
    pub(super) members: Vec<usize>,
    pub(super) first_row: usize,
}

/// The variables of one grouping and wave. Weights have a row for each local group, and gradients a row
/// for each local replica; a variable has the same place in both.
pub(super) struct Bucket {
    pub(super) grouping: Grouping,
    pub(super) groups: Vec<LocalGroup>,
    pub(super) weights: AreaId,
    pub(super) gradients: AreaId,
    pub(super) weights_len: usize,
    /// The floats in a row of gradients. A row of weights is longer, because it ends with the
    /// variables that never change.
    pub(super) gradients_len: usize,
    /// The ranges of a row that are summed across replicas.
    pub(super) segments: Vec<Range<usize>>,
}

pub(super) struct Variable {
    pub(super) id: TensorId,
    pub(super) name: String,
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    /// It is stored with its axes in this order.
    pub(super) order: Vec<usize>,
    pub(super) retrieval: Retrieval,
    pub(super) change: Option<Change>,
    pub(super) bucket: usize,
    pub(super) range: Range<usize>,
}

pub(super) struct Variables {
    /// In the order of their waves. The first holds variables that all replicas have in common. In
    /// training, its first element is the loss.
    pub(super) buckets: Vec<Bucket>,
    pub(super) list: Vec<Variable>,
}

impl Variables {
    /// Gives the variables, their gradients and the loss their places. Each variable has one of
    /// `waves`, and is exchanged apart from those that have another.
    pub(super) fn new(
        graph: &Graph,
        lowering: &mut Lowering,
        waves: &[usize],
        memory: &mut Memory,
        peers: &Peers,
    ) -> Result<Self> {
        let mut keys = vec![(0, Grouping::new(CommGroup::All, peers.total)?)];
        let (mut list, mut own_keys) = (Vec::new(), Vec::new());
        for (lowered, &wave) in lowering.variables.iter().zip(waves) {
            let info = &graph.tensors[lowered.id.index];
            let Role::Variable(_, settings) = &info.role else {
                unreachable!("only variables have homes")
            };
            let name = info.name.clone();
            let grouping = Grouping::new(settings.group, peers.total);
            let grouping =
                grouping.map_err(|error| error.within(format_args!("variable `{name}`")))?;
            ensure!(
                grouping.count() == settings.copies(),
                "variable `{name}` has values for {} group(s), but the job's {} replicas form {}",
                settings.copies(),
                peers.total,
                grouping.count()
            );
            own_keys.push((wave, grouping));
            if !keys.contains(&(wave, grouping)) {
                keys.push((wave, grouping));
            }
            list.push(Variable {
                id: lowered.id,
                name,
                dtype: info.dtype,
                shape: info.shape.clone(),
                order: lowered.order.clone(),
                retrieval: settings.retrieval,
                change: lowered.change.map(|(change, _)| change),
                bucket: 0,
                range: 0..0,
            });
        }

        let mut buckets = Vec::new();
        keys.sort_by_key(|&(wave, _)| wave);
        for (index, key @ (_, grouping)) in keys.into_iter().enumerate() {
            let mut members = Vec::new();
            for (variable, _) in list
                .iter_mut()
                .zip(&own_keys)
                .filter(|(_, own)| **own == key)
            {
                variable.bucket = index;
                members.push(variable);
            }
            buckets.push(Bucket::new(
                grouping,
                members,
                index == 0 && lowering.loss.is_some(),
                memory,
                peers,
            )?);
        }
        for (variable, lowered) in list.iter().zip(&lowering.variables) {
            let (bucket, offset) = (
                &buckets[variable.bucket],
                variable.range.start * size_of::<f32>(),
            );
            lowering.program.place(lowered.home, bucket.weights, offset);
            if let Some((_, sink)) = lowered.change {
                lowering.program.place(sink, bucket.gradients, offset);
            }
        }
        if let Some(loss) = lowering.loss {
            lowering.program.place(loss, buckets[0].gradients, 0);
        }
        Ok(Self { buckets, list })
    }

    /// Checks that `value` has an entry for each group of `variable`, and returns its elements.
    pub(super) fn checked(
        &self,
        variable: &Variable,
        name: &str,
        value: &Tensor,
    ) -> Result<Vec<f32>> {
        let shape = variable.stacked_shape(self.buckets[variable.bucket].grouping.count());
        ensure!(
            value.shape() == shape,
            "`{name}` must have the shape {shape:?}, not {:?}",
            value.shape()
        );
        match value.to_words() {
            Words::Float(elements) => Ok(elements),
            Words::Int(_) => Err(crate::error::invalid!(
                "`{name}` must hold floats, not {}",
                value.dtype()
            )),
        }
    }

    /// Stores the [`checked`](Self::checked) elements of a variable.
    pub(super) fn write(&self, variable: &Variable, elements: &[f32], memory: &mut Memory) {
        let bucket = &self.buckets[variable.bucket];
        for (row, group) in bucket.groups.iter().enumerate() {
            let mut stored = variable.stored(elements, group.index);
            if variable.dtype == DType::F16 {
                round_to_half(&mut stored);
            }
            memory.area_mut::<f32>(bucket.weights)[row * bucket.weights_len..]
                [variable.range.clone()]
            .copy_from_slice(&stored);
        }
    }

    /// A variable's value. Other instances take part unless all replicas share one copy of it.
    pub(super) fn read(
        &self,
        variable: &Variable,
        retrieval: Retrieval,
        memory: &Memory,
        peers: &mut Peers,
    ) -> Result<Tensor> {
        let bucket = &self.buckets[variable.bucket];
        let own = |row: usize| {
            &memory.area::<f32>(bucket.weights)[row * bucket.weights_len..][variable.range.clone()]
        };
        let (grouping, per_group) = (bucket.grouping, retrieval == Retrieval::OnePerGroup);
        if grouping.count() == 1 && per_group {
            return Ok(variable.to_tensor(variable.dtype, &[own(0)]));
        }
        let mut table = ReplicaTable::new(peers.total, variable.range.len());
        for (row, group) in bucket.groups.iter().enumerate() {
            group
                .members
                .iter()
                .for_each(|&replica| table.entry_mut(replica).copy_from_slice(own(row)));
        }
        peers.gather_table(&mut table)?;
        if !per_group {
            let copies: Vec<_> = (0..peers.total)
                .map(|replica| table.entry(replica))
                .collect();
            return Ok(variable.to_tensor(variable.dtype, &copies));
        }
        let bits = |replica| bytemuck::cast_slice::<f32, u32>(table.entry(replica));
        for replica in 0..peers.total {
            let first = grouping.set(grouping.group_of(replica)).first;
            ensure!(
                bits(replica) == bits(first),
                "variable `{}` has diverged between replicas {first} and {replica}",
                variable.name
            );
        }
        let copies: Vec<_> = (0..grouping.count())
            .map(|group| table.entry(grouping.set(group).first))
            .collect();
        Ok(variable.to_tensor(variable.dtype, &copies))
    }
}

impl Bucket {
    pub(super) fn changes(&self) -> bool {
        !self.segments.is_empty()
    }

    fn new(
        grouping: Grouping,
        mut variables: Vec<&mut Variable>,
        has_loss: bool,
        memory: &mut Memory,
        peers: &Peers,
    ) -> Result<Self> {
        let line = ALIGNMENT / size_of::<f32>();
        let mut segments: Vec<Range<usize>> = has_loss.then_some(0..1).into_iter().collect();
        let mut weights_len = segments.len() * line;
        let mut gradients_len = weights_len;
        variables.sort_by_key(|variable| variable.change.is_none());
        for variable in variables {
            variable.range = weights_len..weights_len + variable.shape.iter().product::<usize>();
            weights_len = variable.range.end.next_multiple_of(line);
            if variable.change.is_some() {
                segments.push(variable.range.clone());
                gradients_len = weights_len;
            }
        }

        let mut groups: Vec<LocalGroup> = Vec::new();
        let (mut weight_rows, mut gradient_rows) =
            (vec![0; peers.local.len()], vec![0; peers.local.len()]);
        let mut replicas: Vec<usize> = peers.local.clone().collect();
        replicas.sort_by_key(|&replica| grouping.group_of(replica));
        for (row, replica) in replicas.into_iter().enumerate() {
            let index = grouping.group_of(replica);
            match groups.last_mut() {
                Some(group) if group.index == index => group.members.push(replica),
                _ => groups.push(LocalGroup {
                    index,
                    set: grouping.set(index),
                    members: vec![replica],
                    first_row: row,
                }),
            }
            weight_rows[replica - peers.local.start] = groups.len() - 1;
            gradient_rows[replica - peers.local.start] = row;
        }
        let weights = memory.add_area(
            weights_len * size_of::<f32>(),
            Rows::PerReplica(weight_rows),
        )?;
        let gradients = memory.add_area(
            gradients_len * size_of::<f32>(),
            Rows::PerReplica(gradient_rows),
        )?;
        Ok(Self {
            grouping,
            groups,
            weights,
            gradients,
            weights_len,
            gradients_len,
            segments,
        })
    }
}

impl Variable {
    fn stacked_shape(&self, copies: usize) -> Vec<usize> {
        (copies > 1)
            .then_some(copies)
            .into_iter()
            .chain(self.shape.iter().copied())
            .collect()
    }

    /// Entry `copy` of the host's `elements`, in the order that it is stored in.
    pub(super) fn stored(&self, elements: &[f32], copy: usize) -> Vec<f32> {
        let mut stored = Vec::with_capacity(self.range.len());
        extend_permuted(
            &mut stored,
            &elements[copy * self.range.len()..],
            &self.shape,
            &self.order,
        );
        stored
    }

    /// Turns stored `copies` into one tensor, with the axes in the order that the user gave.
    pub(super) fn to_tensor(&self, dtype: DType, copies: &[impl AsRef<[f32]>]) -> Tensor {
        let mut elements = Vec::with_capacity(copies.len() * self.range.len());
        for copy in copies {
            extend_permuted(
                &mut elements,
                copy.as_ref(),
                &reorder(&self.shape, &self.order),
                &inverse(&self.order),
            );
        }
        Tensor::from_words(
            dtype,
            &self.stacked_shape(copies.len()),
            bytemuck::cast_slice(&elements),
        )
    }
}
