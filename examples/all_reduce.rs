//! Sums one row per replica. The result has the same bits however the replicas are laid out.
//!
//! ```text
//! cargo build --release --example all_reduce
//! poprun-rs --num-instances 2 --num-replicas 4 target/release/examples/all_reduce
//! poprun-rs --num-instances 3 --num-replicas 4 target/release/examples/all_reduce
//! ```

use std::process::ExitCode;

use popdist::{Communicator, Reduction, ReplicaGroup};

const LENGTH: usize = 4;

fn main() -> popdist::Result<ExitCode> {
    let communicator = popdist::init()?;
    if let Err(error) = sum_rows(&communicator) {
        // The job's first error is printed once, however many instances report one.
        communicator.report_error(&error.to_string());
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

fn sum_rows(communicator: &Communicator) -> popdist::Result<()> {
    let topology = communicator.topology();
    let row = |replica| (1..=LENGTH).map(move |column| 1.0 / (replica + column) as f32);
    let mut rows: Vec<f32> = topology.local_replicas().flat_map(row).collect();
    communicator.all_reduce_replicas(&mut rows, Reduction::Sum, ReplicaGroup::All)?;
    if topology.instance_index() == 0 {
        let replicas = topology.num_total_replicas();
        println!("sum over {replicas} replicas: {:?}", &rows[..LENGTH]);
    }
    Ok(())
}
