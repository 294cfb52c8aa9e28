//! After its link fails, a session has the weights of a whole step, or says that it has not.

use crate::support::random;
use poprun_runtime::*;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

/// The first of two instances. The other echoes it, until the countdown of calls reaches zero.
struct FailingLink(Arc<AtomicIsize>);

impl FailingLink {
    fn call(&self) -> Result<(), LinkError> {
        match self.0.fetch_sub(1, Ordering::Relaxed) {
            0 => Err("the peer is gone".into()),
            _ => Ok(()),
        }
    }
}

impl Link for FailingLink {
    fn total_replicas(&self) -> usize {
        2
    }

    fn local_replicas(&self) -> Range<usize> {
        0..1
    }

    fn reduce_scatter(
        &mut self,
        _: ReplicaSet,
        _: &mut [f32],
        _: &[Range<usize>],
    ) -> Result<(), LinkError> {
        self.call()
    }

    fn all_gather(
        &mut self,
        _: ReplicaSet,
        buffer: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError> {
        self.call()?;
        // This instance owns the second half of each segment.
        for segment in segments {
            let own = segment.end - segment.len() / 2..segment.end;
            buffer.copy_within(own, segment.start);
        }
        Ok(())
    }
}

/// A session after one step, whose link fails after `calls` more calls, and its state.
fn session_that_fails_after(calls: isize) -> (TrainingSession, NamedTensors) {
    let mut builder = Builder::new();
    let weights = builder.variable("w", random(&[8], 1)).unwrap();
    let loss = builder.reduce_sum_square(weights).unwrap();
    let optimizer = Optimizer::new(Adam::new(0.1).mode(AdamMode::Lamb)).clip_norm(1.0);
    let countdown = Arc::new(AtomicIsize::new(-1));
    let link = FailingLink(Arc::clone(&countdown));
    let (flow, options) = (DataFlow::new(1), SessionOptions::default());
    let mut session =
        TrainingSession::new(&builder.finish(), loss, optimizer, flow, options, link).unwrap();
    session.run().unwrap();
    let state = session.state().unwrap();
    countdown.store(calls, Ordering::Relaxed);
    (session, state)
}

#[test]
fn a_failure_before_the_update_changes_nothing() {
    // The first call sums the gradients, and the second gathers their norms for clipping.
    for calls in [0, 1] {
        let (mut session, before) = session_that_fails_after(calls);
        assert!(matches!(session.run(), Err(Error::Link(_))));
        assert!(!session.is_half_updated());
        assert_eq!(session.state().unwrap(), before);
    }
}

#[test]
fn a_half_updated_session_refuses_to_go_on_until_a_state_is_loaded() {
    let (mut undisturbed, _) = session_that_fails_after(-1);
    undisturbed.run().unwrap();
    // The third call gathers LAMB's norms, and the fourth the new weights.
    for calls in [2, 3] {
        let (mut session, before) = session_that_fails_after(calls);
        assert!(matches!(session.run(), Err(Error::Link(_))));
        assert!(session.is_half_updated());
        assert!(matches!(session.run(), Err(Error::HalfUpdated)));
        assert!(matches!(session.weights(), Err(Error::HalfUpdated)));
        assert!(matches!(session.state(), Err(Error::HalfUpdated)));

        session.load_state(&before).unwrap();
        session.run().unwrap();
        assert_eq!(session.state().unwrap(), undisturbed.state().unwrap());
    }
}
