//! The runtime's sessions across real processes.
//!
//! Each test starts this binary again under the launcher. There, every instance runs a scenario
//! over the job's link and again with all replicas in its own process, and compares the bits.

use popdist::Communicator;
use poprun_runtime::half::f16;
use poprun_runtime::ndarray::{ArrayD, IxDyn};
use poprun_runtime::*;
use poprun_worker::JobLink;
use std::process::Command;

/// Runs `body` as each instance of a job, once for each instance count.
fn in_jobs(replicas: usize, instance_counts: &[usize], body: impl Fn(&Communicator)) {
    const PASSED: &str = "this instance passed";
    if std::env::var_os("POPDIST_INSTANCE_INDEX").is_some() {
        let communicator = popdist::init().unwrap();
        body(&communicator);
        communicator.barrier().unwrap();
        return println!("{PASSED}");
    }
    let test = std::thread::current().name().unwrap().to_owned();
    for (&instances, transport) in instance_counts
        .iter()
        .zip(["auto", "tcp"].into_iter().cycle())
    {
        let output = Command::new(env!("CARGO_BIN_EXE_poprun-rs"))
            .args([
                format!("--num-instances={instances}"),
                format!("--num-replicas={replicas}"),
                format!("--transport={transport}"),
            ])
            .arg(std::env::current_exe().unwrap())
            .args([&test, "--exact", "--nocapture"])
            .output()
            .unwrap();
        let passed = String::from_utf8_lossy(&output.stdout)
            .matches(PASSED)
            .count();
        assert!(
            output.status.success() && passed == instances,
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

/// Values from -1 to 1, a function of `seed`.
fn noise(shape: &[usize], seed: usize) -> ArrayD<f32> {
    let mut state = seed as u64 + 1;
    ArrayD::from_shape_simple_fn(IxDyn(shape), || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    })
}

/// Gives every micro-batch data that depends on its replica and step, not on the layout.
fn feed(session: &mut TrainingSession, link: &impl Link, len: usize) {
    let (input, step) = (
        session.graph().tensor("x").unwrap(),
        session.steps() as usize,
    );
    let micro_batches = session.input_mut::<f32>(input).unwrap().chunks_mut(len);
    for (index, (data, replica)) in micro_batches.zip(link.local_replicas().cycle()).enumerate() {
        let turn = index / link.local_replicas().len();
        data.copy_from_slice(
            noise(&[len], 7919 * step + 101 * turn + replica)
                .as_slice()
                .unwrap(),
        );
    }
}

fn half_product(link: impl Link + Clone + 'static) -> Tensor {
    let mut builder = Builder::new();
    let x = builder.input("x", DType::F16, &[2, 4]).unwrap();
    let settings = VariableSettings::default().retrieval(Retrieval::AllReplicas);
    let w = builder
        .grouped_variable("w", noise(&[4, 4], 0).mapv(f16::from_f32), settings)
        .unwrap();
    let y = builder.matmul(x, w).unwrap();
    let loss = builder.l1_loss(y, 0.1, Reduction::Mean).unwrap();
    let options = SessionOptions::default().stochastic_rounding(true);
    let mut session = TrainingSession::new(
        &builder.finish(),
        loss,
        Sgd::new(0.1),
        DataFlow::new(1),
        options,
        link.clone(),
    )
    .unwrap();
    for _ in 0..1000 {
        feed(&mut session, &link, 8);
        session.run().unwrap();
    }
    session.weights().unwrap().remove("w").unwrap()
}

#[test]
fn stochastic_rounding_keeps_replicas_equal_for_a_thousand_steps() {
    in_jobs(2, &[2], |communicator| {
        let copies = half_product(JobLink::new(communicator));
        assert_eq!(copies, half_product(Local::new(2)));
        let bits: Vec<_> = copies
            .array::<f16>()
            .unwrap()
            .iter()
            .map(|weight| weight.to_bits())
            .collect();
        assert_eq!(bits[..16], bits[16..]);
    });
}

const REPLICAS: usize = 6;

/// One layer for each kind of group, with a scale that overflows at first, clipping and stages.
fn grouped_model(link: impl Link + 'static, stages: usize) -> TrainingSession {
    let mut builder = Builder::new();
    let mut x = builder.input("x", DType::F16, &[3, 9]).unwrap();
    let groups = [
        (CommGroup::All, 1),
        (CommGroup::Consecutive(3), 2),
        (CommGroup::Orthogonal(3), 2),
        (CommGroup::Orthogonal(2), 3),
        (CommGroup::Ungrouped, 6),
    ];
    let mut optimizer = Optimizer::new(Adam::new(0.01).mode(AdamMode::Lamb).weight_decay(0.1));
    for (index, (group, count)) in groups.into_iter().enumerate() {
        let start = noise(&[count, 9, 9][usize::from(count == 1)..], index).mapv(f16::from_f32);
        let weight = builder
            .grouped_variable(
                &format!("w{index}"),
                start,
                VariableSettings::new(group, REPLICAS).unwrap(),
            )
            .unwrap();
        if index % 2 == 1 {
            optimizer = optimizer.with_variable(weight, Sgd::new(0.05).momentum(0.9));
        }
        x = builder
            .op("Gemm", &[x, weight], Attributes::new().with("transB", true))
            .unwrap();
        x = builder.op("Tanh", &[x], Attributes::new()).unwrap();
    }
    let loss = builder.l1_loss(x, 1.0, Reduction::Mean).unwrap();
    let optimizer = optimizer.clip_norm(0.5).loss_scaling(LossScaling::Dynamic {
        initial: 131_072.0,
        growth_interval: 3,
    });
    let flow = DataFlow::new(2).accumulation(2).anchor(x, AnchorKind::Sum);
    let options = SessionOptions::default()
        .stochastic_rounding(true)
        .reduction(GradientReduction::Mean)
        .ipus_per_replica(stages);
    let mut session =
        TrainingSession::new(&builder.finish(), loss, optimizer, flow, options, link).unwrap();
    session
        .set_rows(
            &(0..4 * REPLICAS)
                .map(|index| (index * 5 + 3) % 4)
                .collect::<Vec<_>>(),
        )
        .unwrap();
    session
}

fn advance(session: &mut TrainingSession, link: &impl Link) -> NamedTensors {
    for _ in 0..3 {
        feed(session, link, 27);
        session.run().unwrap();
    }
    session.state().unwrap()
}

#[test]
fn groups_stages_and_state_do_not_depend_on_the_layout() {
    in_jobs(REPLICAS, &[2, 3, 4, 6], |communicator| {
        let (link, local) = (JobLink::new(communicator), Local::new(REPLICAS));
        let mut whole = grouped_model(local, 1);
        let mut spread = grouped_model(link.clone(), 1 + communicator.index() % 3);
        let halfway = advance(&mut whole, &local);
        assert_eq!(advance(&mut spread, &link), halfway);
        assert!((1..6).contains(&spread.skipped_steps()));

        let mut resumed = grouped_model(link.clone(), 1);
        resumed.load_state(&halfway).unwrap();
        assert_eq!(advance(&mut resumed, &link), advance(&mut whole, &local));
        assert_eq!(resumed.loss().to_bits(), whole.loss().to_bits());
        let output = whole
            .graph()
            .nodes()
            .iter()
            .rfind(|node| node.op_type() == "Tanh")
            .unwrap()
            .outputs()[0];
        let own = resumed
            .graph()
            .tensor(whole.graph().info(output).unwrap().name())
            .unwrap();
        let own_rows = link.local_replicas().start * 27..link.local_replicas().end * 27;
        assert_eq!(
            resumed.anchor_slice::<f32>(own).unwrap(),
            &whole.anchor_slice::<f32>(output).unwrap()[own_rows]
        );
    });
}

#[test]
fn instances_that_prepared_different_things_all_find_out() {
    in_jobs(3, &[3], |communicator| {
        for part in [
            "graphs",
            "initial weights",
            "data flows",
            "session options",
            "optimizers",
        ] {
            let odd = |name: &str| usize::from(name == part && communicator.index() == 2);
            let mut builder = Builder::new();
            let w = builder
                .variable("w", noise(&[4 + odd("graphs")], odd("initial weights")))
                .unwrap();
            let loss = builder.reduce_sum_square(w).unwrap();
            let optimizer = Sgd::new(0.1).momentum(0.5 * odd("optimizers") as f32);
            let (flow, options) = (
                DataFlow::new(1 + odd("data flows")),
                SessionOptions::default().seed(odd("session options") as u64),
            );
            let outcome = TrainingSession::new(
                &builder.finish(),
                loss,
                optimizer,
                flow,
                options,
                JobLink::new(communicator),
            );
            let message = outcome.err().unwrap().to_string();
            assert!(
                message.contains("replicas 0 and 2") && message.contains(part),
                "{message}"
            );
        }
    });
}
