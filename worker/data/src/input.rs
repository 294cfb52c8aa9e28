//! One input of a model, and copying its samples: on several threads, if they are images.

use std::sync::{Mutex, PoisonError};
use std::thread;

use anyhow::Result;

use super::augment::Draw;
use super::number::Sample;
use super::preparation::Channels;
use super::supply::Supply;

/// Resizing fewer numbers than this takes less time than starting a thread.
const NUMBERS_FOR_A_THREAD: usize = 1 << 15;

/// One input of a model, with the data that feeds it.
#[derive(Clone)]
pub struct Input {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) channels: Option<Channels>,
    pub(super) supply: Supply,
}

impl Input {
    pub(super) fn is_image(&self) -> bool {
        self.supply.is_slow() || self.channels.is_some()
    }

    /// Copies the rows to the start of `out`, and zeroes the rest. An error is the first row's
    /// that has one.
    pub(super) fn copy_rows<T: Sample>(
        &self,
        rows: impl Iterator<Item = (usize, Draw)>,
        threads: usize,
        mut out: &mut [T],
    ) -> Result<()> {
        let width = self.shape.iter().product();
        if threads > 1 && self.supply.is_slow() {
            let rows = Vec::from_iter(rows);
            let samples;
            (samples, out) = out.split_at_mut(rows.len() * width);
            self.copy_in_parallel(&rows, threads, samples)?;
        } else {
            for (row, draw) in rows {
                let sample;
                (sample, out) = out.split_at_mut(width);
                self.copy_row(row, draw, sample)?;
            }
        }
        out.fill(T::default());
        Ok(())
    }

    fn copy_in_parallel<T: Sample>(
        &self,
        rows: &[(usize, Draw)],
        threads: usize,
        out: &mut [T],
    ) -> Result<()> {
        let useful = match self.supply.file(0) {
            Some(_) => rows.len(),
            None => rows.len().min(out.len() / NUMBERS_FOR_A_THREAD),
        };
        let mut results = Vec::from_iter(rows.iter().map(|_| Ok(())));
        let samples = out.chunks_exact_mut(self.shape.iter().product());
        let tasks = Mutex::new(rows.iter().zip(samples).zip(&mut results));
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            while let Some(((&(row, draw), sample), result)) = next() {
                *result = self.copy_row(row, draw, sample);
            }
        };
        thread::scope(|scope| {
            for _ in 1..threads.min(useful) {
                // If a thread cannot start, the others do its share.
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        results.into_iter().collect()
    }

    fn copy_row<T: Sample>(&self, row: usize, draw: Draw, out: &mut [T]) -> Result<()> {
        self.supply.copy_row(row, draw, out)?;
        if let Some(order) = self.channels
            && draw != Draw::default()
            && !self.supply.is_slow()
        {
            let [height, width, channels] = order.pick(&self.shape);
            let pixel_len = if order == Channels::Last { channels } else { 1 };
            match T::as_f32(out) {
                Some(floats) => augment_floats(draw, floats, [height, width], pixel_len),
                None => draw.apply(out, [height, width], pixel_len),
            }
        }
        Ok(())
    }
}

/// It is not generic, so its loops are compiled in this crate, which is optimised for speed.
#[inline(never)]
fn augment_floats(draw: Draw, image: &mut [f32], size: [usize; 2], pixel_len: usize) {
    draw.apply(image, size, pixel_len);
}
