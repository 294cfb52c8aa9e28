//! Turns the signals that ask a job to stop into a flag that the training loop reads.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// The signals that stop a run after a checkpoint.
const SIGNALS: [Signal; 3] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];

static RECEIVED: AtomicU8 = AtomicU8::new(0);
static CURRENT: Mutex<Weak<Preemption>> = Mutex::new(Weak::new());

extern "C" fn remember(signal: std::ffi::c_int) {
    RECEIVED.store(signal as u8, Ordering::Relaxed);
}

/// Catches [`SIGNALS`] for as long as it lives.
#[derive(Debug)]
pub struct Preemption {
    replaced: Vec<(Signal, SigAction)>,
}

impl Preemption {
    /// Shares the watch that is on, if one is, so that a signal is not forgotten.
    pub fn watch() -> nix::Result<Arc<Self>> {
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let watch = current.upgrade().map_or_else(Self::begin, Ok)?;
        *current = Arc::downgrade(&watch);
        Ok(watch)
    }

    fn begin() -> nix::Result<Arc<Self>> {
        RECEIVED.store(0, Ordering::Relaxed);
        let ours = SigAction::new(
            SigHandler::Handler(remember),
            SaFlags::SA_RESTART,
            SigSet::empty(),
        );
        let mut replaced = Vec::new();
        for signal in SIGNALS {
            let old = install(signal, &ours)?;
            // `nohup` asks for the job to outlive its terminal.
            if signal == Signal::SIGHUP && matches!(old.handler(), SigHandler::SigIgn) {
                install(signal, &old)?;
            }
            replaced.push((signal, old));
        }
        Ok(Arc::new(Self { replaced }))
    }

    /// The number of the signal that arrived, or 0.
    pub fn signal(&self) -> u8 {
        RECEIVED.load(Ordering::Relaxed)
    }
}

impl Drop for Preemption {
    fn drop(&mut self) {
        for (signal, old) in &self.replaced {
            let _ = install(*signal, old);
        }
    }
}

fn install(signal: Signal, action: &SigAction) -> nix::Result<SigAction> {
    // SAFETY: the action is either `remember`, which only stores to an atomic, or one that the
    // process had installed before.
    unsafe { sigaction(signal, action) }
}
