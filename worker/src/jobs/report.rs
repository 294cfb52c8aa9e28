//! The `report` job.

use std::path::PathBuf;

use anyhow::Result;
use poprun_run::console::Console;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The folder that `train --output` wrote
    #[arg(value_name = "RUN_DIR")]
    folder: PathBuf,
}

pub fn run(options: &Options, console: Console) -> Result<()> {
    console.say(poprun_run::report::write(&options.folder, console)?.display());
    Ok(())
}
