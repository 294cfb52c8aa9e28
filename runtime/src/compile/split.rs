//! Cuts a list of costs into stages.

use crate::error::{Result, ensure};

/// Two loads whose relative difference is below this count as equal, so that the rounding of a
/// ratio decides nothing.
const TIE: f64 = 1e-12;

/// Each stage's proportion, with equal proportions for no `ratios`.
pub(super) fn proportions(ratios: &[f64], stages: usize) -> Result<Vec<f64>> {
    if ratios.is_empty() {
        return Ok(vec![1.0; stages]);
    }
    let (count, sum) = (ratios.len(), ratios.iter().sum::<f64>());
    ensure!(
        count == stages,
        "{count} split ratios do not match {stages} IPUs per replica; give one for each"
    );
    ensure!(
        ratios.iter().all(|&ratio| ratio > 0.0 && ratio <= 1.0),
        "each of the split ratios {ratios:?} must be above 0 and at most 1"
    );
    // The tolerance lets 0.333 stand for a third.
    ensure!(
        (sum - 1.0).abs() <= 5e-4 * count as f64,
        "the split ratios {ratios:?} must add up to 1, not {sum:.3}"
    );
    Ok(ratios.to_vec())
}

/// The stage of each op, such that every stage has a cost and the largest, relative to its
/// proportion, is as small as can be. Of equal splits it gives the one whose cuts come earliest.
pub(super) fn split(costs: &[usize], proportions: &[f64]) -> Result<Vec<usize>> {
    let stages = proportions.len();
    if stages == 1 {
        return Ok(vec![0; costs.len()]);
    }
    // The earliest cut is always right after an op with a cost, so only those matter.
    let costly: Vec<usize> = (0..costs.len()).filter(|&op| costs[op] > 0).collect();
    let count = costly.len();
    ensure!(
        stages <= count,
        "[AutoVirtualGraph] Couldn't find enough splits for {stages} IPUs: only {count} op(s) hold memory; use fewer IPUs per replica"
    );
    let mut before = vec![0];
    before.extend(costly.iter().scan(0, |total, &op| {
        *total += costs[op];
        Some(*total)
    }));

    // best[stage][from]: the least peak when `stage` and those after it take the ops from `from` on.
    let mut best = vec![vec![f64::INFINITY; count + 1]; stages + 1];
    best[stages][count] = 0.0;
    let peak = |best: &[Vec<f64>], stage: usize, from: usize, to: usize| {
        ((before[to] - before[from]) as f64 / proportions[stage]).max(best[stage + 1][to])
    };
    for stage in (0..stages).rev() {
        for from in 0..count {
            best[stage][from] = (from + 1..=count)
                .map(|to| peak(&best, stage, from, to))
                .fold(f64::INFINITY, f64::min);
        }
    }

    let (mut assigned, mut from) = (vec![0; costs.len()], 0);
    for stage in 0..stages - 1 {
        let fits = |&to: &usize| peak(&best, stage, from, to) <= best[0][0] * (1.0 + TIE);
        from = (from + 1..=count)
            .find(fits)
            .expect("the best split exists");
        assigned[costly[from - 1] + 1..].fill(stage + 1);
    }
    Ok(assigned)
}

#[cfg(test)]
mod tests {
    use super::split;
    use crate::random::digest;

    /// Every way to cut `len` ops into `stages`, earliest cuts first.
    fn all_splits(len: usize, stages: usize) -> Vec<Vec<usize>> {
        if stages == 1 {
            return vec![vec![0; len]];
        }
        let with_first = |first| {
            let rests = all_splits(len - first, stages - 1).into_iter();
            rests.map(move |rest| {
                [vec![0; first], rest.iter().map(|stage| stage + 1).collect()].concat()
            })
        };
        (0..=len).flat_map(with_first).collect()
    }

    #[test]
    fn it_agrees_with_brute_force() {
        let mut feasible = 0;
        for seed in 0..2000 {
            let draw =
                |purpose: usize, below: u64| (digest([seed, purpose as u64]) % below) as usize;
            let costs: Vec<usize> = (0..1 + draw(0, 9))
                .map(|op| draw(10 + op, 7).saturating_sub(1))
                .collect();
            let parts: Vec<usize> = (0..2 + draw(1, 3))
                .map(|stage| 1 + draw(30 + stage, 3))
                .collect();
            let peak = |stages: &Vec<usize>| {
                let load = |stage| {
                    costs
                        .iter()
                        .zip(stages)
                        .filter(|pair| *pair.1 == stage)
                        .map(|pair| pair.0)
                        .sum::<usize>()
                };
                // Six is a multiple of every part, which keeps this exact.
                let loads: Vec<_> = (0..parts.len())
                    .map(|stage| load(stage) * 6 / parts[stage])
                    .collect();
                loads.iter().max().copied().filter(|_| !loads.contains(&0))
            };
            let expected = all_splits(costs.len(), parts.len())
                .into_iter()
                .filter(|it| peak(it).is_some())
                .min_by_key(peak);
            let proportions: Vec<f64> = parts
                .iter()
                .map(|&part| part as f64 / parts.iter().sum::<usize>() as f64)
                .collect();
            feasible += usize::from(expected.is_some());
            assert_eq!(
                split(&costs, &proportions).ok(),
                expected,
                "{costs:?} in {parts:?}"
            );
        }
        assert!(feasible > 1000);
    }
}
