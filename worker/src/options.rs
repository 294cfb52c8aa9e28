//! Options and value parsers that several jobs share.

/// How a job prints its result.
#[derive(Clone, Debug, clap::Args)]
pub struct OutputOptions {
    /// Print JSON lines on standard output; the last line is the result
    #[arg(long)]
    pub json: bool,
}

/// Parses a count that must be at least 1.
pub fn positive_count(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(count) if count > 0 => Ok(count),
        _ => Err("expected a whole number of at least 1".into()),
    }
}
