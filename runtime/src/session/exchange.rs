//! The two exchanges of a step: gradients go to the owners of their slices, and weights come back.

use super::peers::Peers;
use super::variables::{Bucket, Variables};
use crate::error::Result;
use crate::program::Memory;

fn changing_buckets(variables: &Variables) -> impl Iterator<Item = &Bucket> {
    let buckets = variables.buckets.iter();
    buckets.filter(|bucket| !bucket.segments.is_empty())
}

/// Leaves the sum of each slice of the gradients with the replica that owns the slice.
pub(super) fn sum_gradients(
    variables: &Variables,
    memory: &mut Memory,
    peers: &mut Peers,
) -> Result<()> {
    for bucket in changing_buckets(variables) {
        for group in &bucket.groups {
            let start = group.first_row * bucket.gradients_len;
            let len = group.members.len() * bucket.gradients_len;
            let rows = &mut memory.area_mut(bucket.gradients)[start..][..len];
            peers.reduce_scatter(group.set, rows, &bucket.segments)?;
        }
    }
    Ok(())
}

/// Copies each slice of the weights from its owner to the other instances of its group.
pub(super) fn gather_weights(
    variables: &Variables,
    memory: &mut Memory,
    peers: &mut Peers,
) -> Result<()> {
    for bucket in changing_buckets(variables) {
        for (row, group) in bucket.groups.iter().enumerate() {
            let weights = &mut memory.area_mut(bucket.weights)[row * bucket.weights_len..];
            let changing = &mut weights[..bucket.gradients_len];
            peers.all_gather(group.set, changing, &bucket.segments)?;
        }
    }
    Ok(())
}
