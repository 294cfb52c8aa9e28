//! Bruck's all-gather, which takes ⌈log₂ N⌉ hops for any number N of instances.

use super::{
    plan::{Planner, Region, Span},
    team::Team,
};

/// Gives every position's block to all. Block p is `boundary(p)..boundary(p + 1)` of `region`.
///
/// Before the round with distance d, an instance holds its own block and the d - 1 before it.
/// It sends them d places ahead, or as many of them as are still missing there. If only one
/// block has bytes, they travel down a binomial tree.
pub fn all_gather(
    planner: &mut Planner,
    team: &Team,
    region: Region,
    boundary: impl Fn(usize) -> usize,
) {
    if team.size() <= team.tuning.direct_instances {
        let block = |position| region.span(boundary(position)..boundary(position + 1));
        for to in (1..team.size()).map(|distance| team.ahead(distance)) {
            planner.send(team.peer(to), block(team.me));
        }
        for from in (1..team.size()).map(|distance| team.behind(distance)) {
            planner.receive(team.peer(from), block(from), None);
        }
        return;
    }
    // The `count` blocks that end with `last`, which may wrap round the end of the buffer.
    let blocks = |last: usize, count: usize| -> [Span; 2] {
        let end = last + 1;
        let wrapped = count.saturating_sub(end);
        [
            region.span(boundary(end.saturating_sub(count))..boundary(end)),
            region.span(boundary(team.size() - wrapped)..boundary(team.size())),
        ]
    };
    let mut distance = 1;
    while distance < team.size() {
        let count = distance.min(team.size() - distance);
        let (from, to) = (team.behind(distance), team.ahead(distance));
        for span in blocks(team.me, count) {
            planner.send(team.peer(to), span);
        }
        for span in blocks(from, count) {
            planner.receive(team.peer(from), span, None);
        }
        distance *= 2;
    }
}

/// Sends headers alone, so that nobody finishes unless everybody made the same call.
pub fn agree(planner: &mut Planner, team: &Team) {
    all_gather(planner, team, Region::Output, |_| 0);
}
