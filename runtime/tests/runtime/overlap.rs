//! Exchanging gradients during the backward pass changes no bit, and never hangs.

use crate::support::{assert_refused, random};
use poprun_runtime::ndarray::Array2;
use poprun_runtime::*;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The first two of three replicas. The third has no gradients, and echoes the first one's weights.
struct EchoingLink {
    overlaps: bool,
    sums: Arc<AtomicUsize>,
    /// The number of the sum that fails.
    failing: usize,
}

impl Link for EchoingLink {
    fn total_replicas(&self) -> usize {
        3
    }

    fn local_replicas(&self) -> Range<usize> {
        0..2
    }

    fn is_worth_overlapping(&self) -> bool {
        self.overlaps
    }

    fn reduce_scatter(
        &mut self,
        _: ReplicaSet,
        rows: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError> {
        let (first, second) = rows.split_at_mut(rows.len() / 2);
        for at in segments.iter().cloned().flatten() {
            first[at] += second[at];
            second[at] = first[at];
        }
        match self.sums.fetch_add(1, Relaxed) + 1 == self.failing {
            true => Err("the peer is gone".into()),
            false => Ok(()),
        }
    }

    fn all_gather(
        &mut self,
        _: ReplicaSet,
        buffer: &mut [f32],
        segments: &[Range<usize>],
    ) -> Result<(), LinkError> {
        for segment in segments {
            let third = segment.len() / 3;
            buffer.copy_within(
                segment.start + third..segment.start + 2 * third,
                segment.start,
            );
        }
        Ok(())
    }
}

struct Job {
    session: TrainingSession,
    labels: TensorId,
    sums: Arc<AtomicUsize>,
}

/// Five layers, each large enough for a wave. One is frozen, and the first and last are tied.
fn job(
    optimizer: Optimizer,
    options: SessionOptions,
    overlaps: bool,
    failing: usize,
) -> Result<Job> {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F32, &[8, 256])?;
    let labels = builder.input("labels", DType::I64, &[8])?;
    let weights = [0, 1, 2, 3].map(|it| {
        builder
            .variable(&format!("w{it}"), random(&[256, 256], it) / 8.0)
            .unwrap()
    });
    let mut y = x;
    for (layer, index) in [0, 1, 2, 3, 0].into_iter().enumerate() {
        let bias = builder.variable(&format!("b{layer}"), random(&[256], 9))?;
        y = builder.linear(y, weights[index], bias)?;
        y = builder.relu(y)?;
    }
    let loss = builder.cross_entropy(y, labels, Reduction::Mean)?;
    let sums = Arc::new(AtomicUsize::new(0));
    let link = EchoingLink {
        overlaps,
        sums: Arc::clone(&sums),
        failing,
    };
    let (optimizer, flow) = (
        optimizer.freeze(weights[2]),
        DataFlow::new(1).accumulation(2),
    );
    let mut session =
        TrainingSession::new(&builder.finish(), loss, optimizer, flow, options, link)?;
    session.set_input(x, random(&[2, 2, 8, 256], 5))?;
    let classes = Array2::from_shape_fn((4, 8), |(row, column)| (row * column) as i64);
    session
        .input_mut(labels)?
        .copy_from_slice(classes.as_slice().unwrap());
    Ok(Job {
        session,
        labels,
        sums,
    })
}

fn adam() -> Optimizer {
    Optimizer::new(Adam::new(0.01))
}

#[test]
fn waves_give_the_state_of_one_exchange() -> Result<()> {
    let lamb = Optimizer::new(Adam::new(0.01).mode(AdamMode::Lamb));
    let scaled = adam().loss_scaling(LossScaling::Static(8.0));
    for optimizer in [adam(), adam().clip_norm(0.1), lamb, scaled] {
        let run = |options, overlaps| -> Result<_> {
            let Job {
                mut session, sums, ..
            } = job(optimizer.clone(), options, overlaps, 0)?;
            (0..3).try_for_each(|_| session.run())?;
            Ok((sums.load(Relaxed), session.loss(), session.state()?))
        };
        let (sums, loss, state) = run(SessionOptions::default(), false)?;
        assert_eq!(sums, 3);
        for (threads, stages) in [(1, 1), (3, 1), (2, 2)] {
            let got = run(
                SessionOptions::default()
                    .threads(threads)
                    .ipus_per_replica(stages),
                true,
            )?;
            assert!(got.0 >= 9, "{} sums in three steps", got.0);
            assert!(got.1 == loss && got.2 == state);
        }
    }
    Ok(())
}

#[test]
fn a_failed_computation_ends_the_exchange_and_changes_nothing() -> Result<()> {
    let Job {
        mut session,
        labels,
        ..
    } = job(adam(), SessionOptions::default(), true, 0)?;
    let before = session.state()?;
    session.input_mut::<i64>(labels)?[31] = 999;
    assert_refused(session.run(), &["999"]);
    assert!(session.state()? == before);
    session.input_mut::<i64>(labels)?[31] = 0;
    session.run()
}

#[test]
fn a_link_that_fails_after_the_first_wave_leaves_a_half_updated_session() -> Result<()> {
    for (failing, is_half_updated) in [(1, false), (2, true)] {
        let mut session = job(adam(), SessionOptions::default(), true, failing)?.session;
        assert!(matches!(session.run(), Err(Error::Link(_))));
        assert_eq!(session.is_half_updated(), is_half_updated);
    }
    Ok(())
}

#[test]
fn an_overlapped_step_allocates_nothing() -> Result<()> {
    let mut session = job(adam(), SessionOptions::default(), true, 0)?.session;
    session.run()?;
    assert_eq!(
        allocation_counter::measure(|| session.run().unwrap()).count_total,
        0
    );
    Ok(())
}
