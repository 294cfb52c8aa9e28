//! A thread that prepares one input of the next step while the session takes this one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

const GONE: &str = "the thread that decodes images has failed";

/// One buffer goes to the thread and back. Dropping this ends the thread.
pub struct Ahead<T> {
    /// It is closed to end the thread.
    orders: Option<SyncSender<(u64, Vec<T>)>>,
    filled: Receiver<(Vec<T>, Result<()>)>,
    /// The step that the thread was last asked for.
    ordered: u64,
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Copy + Default + Send + 'static> Ahead<T> {
    /// Starts on `first_step`. `fill` gets a step and a part's index, and writes that part.
    pub fn start(
        first_step: u64,
        parts: usize,
        part_len: usize,
        fill: impl Fn(u64, usize, &mut [T]) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (orders, received) = sync_channel::<(u64, Vec<T>)>(1);
        let (done, filled) = sync_channel(1);
        let is_stopping = Arc::new(AtomicBool::new(false));
        let stop = is_stopping.clone();
        let serve = move || {
            for (step, mut buffer) in received {
                let parts = buffer.chunks_mut(part_len).enumerate();
                let result = (parts.take_while(|_| !stop.load(Relaxed)))
                    .try_for_each(|(index, part)| fill(step, index, part));
                // The channel has room, and its other end outlives this thread.
                let _ = done.send((buffer, result));
            }
        };
        let thread = thread::Builder::new().name("decoder".into()).spawn(serve);
        let mut ahead = Self {
            orders: Some(orders),
            filled,
            ordered: first_step,
            is_stopping,
            thread: Some(thread.context("cannot start a thread to decode images")?),
        };
        ahead.order(first_step, vec![T::default(); parts * part_len])?;
        Ok(ahead)
    }

    /// Waits for the input of `step`, and has the next one started. An error in that one comes
    /// only if it is asked for.
    pub fn take(&mut self, step: u64, out: &mut [T]) -> Result<()> {
        if self.ordered != step {
            let (buffer, _) = self.filled.recv().context(GONE)?;
            self.order(step, buffer)?;
        }
        let (buffer, result) = self.filled.recv().context(GONE)?;
        out.copy_from_slice(&buffer);
        self.order(step + 1, buffer)?;
        result
    }

    fn order(&mut self, step: u64, buffer: Vec<T>) -> Result<()> {
        self.ordered = step;
        let sent = self
            .orders
            .as_ref()
            .and_then(|it| it.send((step, buffer)).ok());
        sent.context(GONE)
    }
}

impl<T> Drop for Ahead<T> {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        self.orders = None;
        // A panic there has been printed, and reported by `take` if it mattered.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_come_in_any_order_and_only_with_their_own_errors() {
        let mut ahead = Ahead::start(4, 2, 1, |step, part, out: &mut [u64]| {
            anyhow::ensure!(step != 6, "step 6 is damaged");
            out[0] = 10 * step + part as u64;
            Ok(())
        })
        .unwrap();
        let mut out = [0; 2];
        for step in [4, 5, 2, 2, 3] {
            ahead.take(step, &mut out).unwrap();
            assert_eq!(out, [10 * step, 10 * step + 1]);
        }
        assert!(ahead.take(6, &mut out).is_err());
    }

    #[test]
    fn the_next_step_starts_unasked_and_a_drop_ends_the_thread() {
        let (sender, started) = std::sync::mpsc::channel();
        let fill = move |step, _, _: &mut [u8]| Ok(sender.send(step)?);
        let mut ahead = Ahead::start(0, 1, 1, fill).unwrap();
        ahead.take(0, &mut [0]).unwrap();
        assert_eq!([started.recv(), started.recv()], [Ok(0), Ok(1)]);
        drop(ahead);
        let disconnected = std::sync::mpsc::TryRecvError::Disconnected;
        assert_eq!(started.try_recv(), Err(disconnected));
    }
}
