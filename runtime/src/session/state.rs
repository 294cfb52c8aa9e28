//! A training session's whole state, in a form that knows nothing of the layout.
//!
//! Checkpoints store these names, so they never change.

use super::engine::Engine;
use super::peers::ReplicaTable;
use super::update::rule_of;
use super::variables::Variable;
use super::{NamedTensors, TrainingSession};
use crate::error::{Result, ensure, invalid};
use crate::groups::Retrieval;
use crate::tensor::{DType, Element, Tensor};
use ndarray::arr0;

const STEPS: &str = "session/steps";
const UPDATES: &str = "session/updates";
const STEPS_SINCE_OVERFLOW: &str = "session/steps_since_overflow";
const COUNTERS: [&str; 3] = [STEPS, UPDATES, STEPS_SINCE_OVERFLOW];
const LOSS_SCALE: &str = "session/loss_scale";

fn weights_name(variable: &Variable) -> String {
    format!("variables/{}", variable.name)
}

/// The names of a variable's arrays of optimizer state.
fn state_names(variable: &Variable) -> impl Iterator<Item = String> {
    let arrays = rule_of(variable).map_or(&[][..], |rule| rule.state_names());
    arrays
        .iter()
        .map(|array| format!("optimizer/{array}/{}", variable.name))
}

fn entry<'a>(state: &'a NamedTensors, name: &str) -> Result<&'a Tensor> {
    state
        .get(name)
        .ok_or_else(|| invalid!("the state lacks `{name}`: it is of another model or optimizer"))
}

fn scalar<T: Element>(state: &NamedTensors, name: &str) -> Result<T> {
    let array = entry(state, name)?
        .array::<T>()
        .ok()
        .filter(|array| array.len() == 1);
    array
        .and_then(|array| array.first().copied())
        .ok_or_else(|| invalid!("`{name}` must be one {}", T::DTYPE))
}

impl TrainingSession {
    /// Everything that later steps depend on, but for the learning rate: the variables, the
    /// optimizer's state, the counters and the loss scale. Every instance must call this.
    ///
    /// A variable that all replicas share is this instance's own copy.
    pub fn state(&mut self) -> Result<NamedTensors> {
        self.engine.check_whole()?;
        let Engine {
            variables,
            memory,
            peers,
            step,
            ..
        } = &mut self.engine;
        let updater = &self.mode.updater;
        let counts = [*step, updater.updates, updater.steps_since_overflow]
            .map(|count| arr0(count as i64).into());
        let mut state: NamedTensors = COUNTERS.map(String::from).into_iter().zip(counts).collect();
        state.insert(LOSS_SCALE.into(), arr0(updater.loss_scale).into());
        for (index, variable) in variables.list.iter().enumerate() {
            state.insert(
                weights_name(variable),
                variables.read(variable, Retrieval::OnePerGroup, memory, peers)?,
            );
            let (grouping, len) = (
                variables.buckets[variable.bucket].grouping,
                variable.range.len(),
            );
            for (array, name) in state_names(variable).enumerate() {
                let mut table = ReplicaTable::new(peers.total, len.div_ceil(grouping.set(0).size));
                for owned in updater
                    .owned_slices
                    .iter()
                    .filter(|owned| owned.variable == index)
                {
                    table.entry_mut(owned.replica)[..owned.range.len()]
                        .copy_from_slice(&owned.state[array]);
                }
                peers.gather_table(&mut table)?;
                let copies = (0..grouping.count()).map(|group| {
                    let set = grouping.set(group);
                    let slices = (0..set.size).map(|slice| {
                        &table.entry(set.owner_of(slice))[..set.slice(slice, len).len()]
                    });
                    slices.collect::<Vec<_>>().concat()
                });
                state.insert(
                    name,
                    variable.to_tensor(DType::F32, &copies.collect::<Vec<_>>()),
                );
            }
        }
        Ok(state)
    }

    /// Carries on from a [`state`](Self::state) of the same graph, optimizer and replica count, on
    /// any layout. An error changes nothing.
    pub fn load_state(&mut self, state: &NamedTensors) -> Result<()> {
        let (engine, updater) = (&mut self.engine, &mut self.mode.updater);
        let variables = &engine.variables;
        let mut known: Vec<String> = COUNTERS
            .into_iter()
            .chain([LOSS_SCALE])
            .map(String::from)
            .collect();
        let mut checked = Vec::new();
        for variable in &variables.list {
            let names: Vec<String> = [weights_name(variable)]
                .into_iter()
                .chain(state_names(variable))
                .collect();
            let arrays = names
                .iter()
                .map(|name| variables.checked(variable, name, entry(state, name)?));
            checked.push(arrays.collect::<Result<Vec<_>>>()?);
            known.extend(names);
        }
        for name in state.keys() {
            ensure!(
                known.contains(name),
                "the state has an unknown `{name}`: it is of another model or optimizer"
            );
        }
        let counter = |name| {
            let count = scalar::<i64>(state, name)?;
            u64::try_from(count).map_err(|_| invalid!("`{name}` must be zero or more, not {count}"))
        };
        let (steps, updates) = (counter(STEPS)?, counter(UPDATES)?);
        let steps_since_overflow = counter(STEPS_SINCE_OVERFLOW)?;
        ensure!(
            updates <= steps,
            "`{UPDATES}` must be at most the {steps} steps, not {updates}"
        );
        let scale = scalar::<f32>(state, LOSS_SCALE)?;
        ensure!(
            scale > 0.0 && scale.is_finite(),
            "`{LOSS_SCALE}` must be finite and above zero, not {scale}"
        );

        for (variable, arrays) in variables.list.iter().zip(&checked) {
            variables.write(variable, &arrays[0], &mut engine.memory);
        }
        for owned in &mut updater.owned_slices {
            for (own, elements) in owned.state.iter_mut().zip(&checked[owned.variable][1..]) {
                own.copy_from_slice(
                    &variables.list[owned.variable].stored(elements, owned.group)
                        [owned.range.clone()],
                );
            }
        }
        engine.step = steps;
        engine.is_half_updated = false;
        updater.updates = updates;
        updater.steps_since_overflow = steps_since_overflow;
        updater.loss_scale = scale;
        Ok(())
    }
}
