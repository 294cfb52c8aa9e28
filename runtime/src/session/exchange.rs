//! The two exchanges of a step: gradients go to the owners of their slices, and weights come back.

use super::peers::Peers;
use super::variables::Bucket;
use crate::error::Result;
use crate::program::Memory;

/// Leaves the sum of each slice of the gradients with the replica that owns the slice.
pub(super) fn sum_gradients(bucket: &Bucket, memory: &mut Memory, peers: &mut Peers) -> Result<()> {
    for group in bucket.groups.iter().filter(|_| bucket.changes()) {
        let start = group.first_row * bucket.gradients_len;
        let len = group.members.len() * bucket.gradients_len;
        let rows = &mut memory.area_mut(bucket.gradients)[start..][..len];
        peers.reduce_scatter(group.set, rows, &bucket.segments)?;
    }
    Ok(())
}

/// Copies each slice of the weights from its owner to the other instances of its group.
pub(super) fn gather_weights(
    bucket: &Bucket,
    memory: &mut Memory,
    peers: &mut Peers,
) -> Result<()> {
    for (row, group) in bucket
        .groups
        .iter()
        .enumerate()
        .filter(|_| bucket.changes())
    {
        let weights = &mut memory.area_mut(bucket.weights)[row * bucket.weights_len..];
        let changing = &mut weights[..bucket.gradients_len];
        peers.all_gather(group.set, changing, &bucket.segments)?;
    }
    Ok(())
}
