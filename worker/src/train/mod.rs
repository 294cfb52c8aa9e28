//! The `train` job.

use crate::instance::Instance;
use crate::options::OutputOptions;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub format: OutputOptions,
}

impl Options {
    pub fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}

pub fn run(_: &Options, instance: &mut Instance) -> anyhow::Result<()> {
    let console = instance.console;
    console.warn(format_args!(
        "{:?}",
        (instance.threads, &instance.isa, console.columns())
    ));
    console.say("nothing was trained");
    console.json(&());
    anyhow::bail!("train needs the runtime, which this build lacks")
}
