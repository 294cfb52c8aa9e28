//! Options that several jobs share.

use poprun_runtime::SessionOptions;

/// How a job prints its result.
#[derive(Clone, Debug, clap::Args)]
pub struct OutputOptions {
    /// Print JSON lines on standard output; the last line is the result
    #[arg(long)]
    pub json: bool,
}

/// How a replica's graph is split over `--ipus-per-replica` stages.
#[derive(Clone, Debug, clap::Args)]
pub struct SplitOptions {
    /// Each IPU's share of the memory [default: equal shares]
    #[arg(
        long,
        value_name = "RATIOS",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    split_ratios: Vec<f64>,
    /// Refuse a split that puts more than this on one IPU
    #[arg(long, value_name = "BYTES")]
    max_ipu_memory: Option<usize>,
}

impl SplitOptions {
    pub fn apply(&self, options: SessionOptions) -> SessionOptions {
        options
            .split_ratios(self.split_ratios.clone())
            .max_stage_bytes(self.max_ipu_memory)
    }
}
