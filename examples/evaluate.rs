//! A sharded evaluation in the style of a TensorFlow script: sample i goes to instance i mod N,
//! and whatever does not fill a step is dropped. `poprun-rs evaluate --drop-remainder` does the same.
//!
//! ```sh
//! cargo build --release --example evaluate
//! poprun-rs --num-instances 2 --num-replicas 8 \
//!     target/release/examples/evaluate saved_model.h5 cifar-10-batches-bin
//! ```

use std::path::PathBuf;

use popdist::shard::DropRemainder;
use poprun_runtime::SessionOptions;
use poprun_worker::data::DataOptions;
use poprun_worker::{ModelFile, Scorer};

const BATCH_SIZE: usize = 32;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let communicator = popdist::init()?;
    let mut paths = std::env::args_os().skip(1).map(PathBuf::from);
    let model = ModelFile::open(&paths.next().unwrap_or("saved_model.h5".into()))?;
    let options = DataOptions::at(paths.next().unwrap_or("cifar-10-batches-bin".into()));
    let data = model.load_test(&options)?;

    let plan = DropRemainder::new(data.len(), BATCH_SIZE, communicator.topology())?;
    if communicator.index() == 0 {
        println!("{plan}");
    }

    let graph = model.graph(BATCH_SIZE, &data.sample_shapes())?;
    let mut scorer = Scorer::new(&graph, &data, SessionOptions::default(), &communicator)?;
    let metrics = scorer.score_shards(plan.samples(), &communicator, |_| {})?;
    if communicator.index() == 0 {
        println!("{}; {} unscored", metrics.summary(), plan.unscored());
    }
    Ok(())
}
