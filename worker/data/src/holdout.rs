//! Setting part of a data set aside for scoring, with no table of indices.
//!
//! The rows are cut into as many even runs as there are rows to hold out, and each run gives up
//! one row, picked by a hash. A file sorted by class is thus sampled evenly, and one whose labels
//! cycle is not sampled in step with them.

use anyhow::{Result, ensure};

/// Which rows of the files make up a data set.
#[derive(Clone, Copy, Debug)]
pub enum Selection {
    All(usize),
    Held(Holdout),
    Kept(Holdout),
}

#[derive(Clone, Copy, Debug)]
pub struct Holdout {
    rows: usize,
    held: usize,
}

impl Holdout {
    pub fn new(rows: usize, fraction: f64) -> Result<Self> {
        ensure!(
            rows >= 2,
            "--holdout needs at least two samples, and the data has {rows}"
        );
        let held = ((rows as f64 * fraction).round() as usize).clamp(1, rows - 1);
        Ok(Self { rows, held })
    }

    fn run_start(self, run: usize) -> usize {
        (run as u128 * self.rows as u128 / self.held as u128) as usize
    }

    fn held_row(self, run: usize) -> usize {
        let mut hash = (run as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        hash = (hash ^ (hash >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let start = self.run_start(run);
        start + (hash >> 24) as usize % (self.run_start(run + 1) - start)
    }

    fn kept_row(self, index: usize) -> usize {
        // Runs before run r keep floor(r * kept / held) rows: find the last r where that <= index.
        let kept = (self.rows - self.held) as u128;
        let run = (((index as u128 + 1) * self.held as u128 - 1) / kept) as usize;
        let row = index + run;
        row + usize::from(row >= self.held_row(run))
    }
}

impl Selection {
    pub fn len(self) -> usize {
        match self {
            Self::All(rows) => rows,
            Self::Held(holdout) => holdout.held,
            Self::Kept(holdout) => holdout.rows - holdout.held,
        }
    }

    /// The row in the files of the data set's sample `index`.
    #[inline]
    pub fn row(self, index: usize) -> usize {
        match self {
            Self::All(_) => index,
            Self::Held(holdout) => holdout.held_row(index),
            Self::Kept(holdout) => holdout.kept_row(index),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(selection: Selection) -> Vec<usize> {
        (0..selection.len())
            .map(|index| selection.row(index))
            .collect()
    }

    #[test]
    fn every_row_is_in_exactly_one_part() {
        for count in 2..70 {
            for fraction in [0.001, 0.1, 0.2, 0.5, 0.7, 0.999] {
                let holdout = Holdout::new(count, fraction).unwrap();
                let mut all = [Selection::Held(holdout), Selection::Kept(holdout)]
                    .map(rows)
                    .concat();
                all.sort();
                assert_eq!(all, Vec::from_iter(0..count), "{holdout:?}");
            }
        }
    }

    #[test]
    fn labels_that_cycle_are_all_held_out() {
        let held = rows(Selection::Held(Holdout::new(1000, 0.2).unwrap()));
        for class in 0..10 {
            assert!(held.iter().filter(|&row| row % 10 == class).count() >= 10);
        }
    }
}
