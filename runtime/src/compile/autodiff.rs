//! Reverse-mode differentiation of a program's steps.

use crate::error::Error;
use crate::kernels::elementwise::Add;
use crate::program::{Backward, BufferId, Program};
use crate::tensor::Lane;
use std::collections::{HashMap, HashSet};

/// Appends the steps that carry `seed`, the gradient of `loss`, back to `wanted`.
///
/// Returns the gradient of each buffer on the way, or the failure with its node.
pub(crate) fn differentiate(
    program: &mut Program,
    loss: BufferId,
    seed: BufferId,
    wanted: impl IntoIterator<Item = BufferId>,
) -> Result<HashMap<BufferId, BufferId>, (usize, Error)> {
    let forward = std::mem::take(&mut program.steps);
    let mut on_path: HashSet<BufferId> = wanted.into_iter().collect();
    for step in &forward {
        if step.inputs.iter().any(|input| on_path.contains(input)) {
            on_path.extend(
                step.outputs
                    .iter()
                    .filter(|&&output| program.lane(output) == Lane::Float),
            );
        }
    }
    // The backward pass makes its own permutations. Reusing one from the forward pass would keep
    // its memory taken until then.
    program.permuted.clear();

    let mut found = HashMap::from([(loss, seed)]);
    for step in forward.iter().rev() {
        let gradients: Vec<_> = step
            .outputs
            .iter()
            .map(|output| found.get(output).copied())
            .collect();
        let needed = step.inputs.iter().any(|input| on_path.contains(input));
        if !needed || gradients.iter().all(Option::is_none) {
            continue;
        }
        program.node = step.node;
        let flow = Backward {
            inputs: &step.inputs,
            outputs: &step.outputs,
            gradients: &gradients,
        };
        let contributions = step
            .kernel
            .gradients(program, &flow)
            .map_err(|error| (step.node, error))?;
        for (&input, contribution) in step.inputs.iter().zip(contributions) {
            let Some(contribution) = contribution.filter(|_| on_path.contains(&input)) else {
                continue;
            };
            assert_eq!(
                program.shape(contribution),
                program.shape(input),
                "a gradient has its input's shape"
            );
            let total = found.get(&input).map_or(contribution, |&earlier| {
                program.zip(Add, earlier, contribution)
            });
            found.insert(input, total);
        }
    }
    program.steps.splice(0..0, forward);
    Ok(found)
}
