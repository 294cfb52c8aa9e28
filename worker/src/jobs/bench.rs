//! `bench`: times a collective over the job's own instances and transports.

use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use popdist::{Communicator, Reduction};
use serde::Serialize;

use crate::jobs::instance::Instance;
use crate::jobs::options::OutputOptions;

const ROUNDS: usize = 9;
/// A round moves about this much, in at most `CALLS_MAX` calls.
const ROUND_BYTES: usize = 16 << 20;
const CALLS_MAX: usize = 200;

/// The options of `bench`.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// What to time
    #[arg(value_enum)]
    collective: Collective,
    /// Buffer sizes, each a multiple of 4, such as 4096, 64K, 16M or 1G
    #[arg(
        long,
        value_delimiter = ',',
        value_parser = parse_size,
        default_value = "8,4K,64K,1M,16M,128M"
    )]
    bytes: Vec<usize>,
    #[command(flatten)]
    pub format: OutputOptions,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Collective {
    /// A sum of f32 in place, with one buffer per instance
    AllReduce,
}

/// Bandwidths are in GB/s, and defined as in nccl-tests.
#[derive(Serialize)]
struct Measurement {
    bytes: usize,
    seconds: f64,
    algorithm_bandwidth: f64,
    bus_bandwidth: f64,
    instances: usize,
    transport: &'static str,
}

pub fn run(options: &Options, instance: &Instance) -> Result<()> {
    let Collective::AllReduce = options.collective;
    let (communicator, console) = (&instance.communicator, instance.console);
    let instances = communicator.size();
    if communicator.topology().num_total_replicas() != instances {
        console.warn("bench sums one buffer per instance, so --num-replicas has no effect");
    }
    console.say(format_args!(
        "{:>12} {:>14} {:>14} {:>14}  transport",
        "bytes", "time (us)", "algbw (GB/s)", "busbw (GB/s)"
    ));
    for &bytes in &options.bytes {
        let seconds = time_all_reduce(communicator, bytes)?;
        let algorithm_bandwidth = bytes as f64 / seconds / 1e9;
        let bus_bandwidth = algorithm_bandwidth * 2.0 * (instances - 1) as f64 / instances as f64;
        let transport = communicator.transport_name();
        console.say(format_args!(
            "{bytes:>12} {:>14.2} {algorithm_bandwidth:>14.3} {bus_bandwidth:>14.3}  {transport}",
            seconds * 1e6
        ));
        console.json(&Measurement {
            bytes,
            seconds,
            algorithm_bandwidth,
            bus_bandwidth,
            instances,
            transport,
        });
    }
    Ok(())
}

/// The median over rounds of the mean time of a call, after one checked call.
fn time_all_reduce(communicator: &Communicator, bytes: usize) -> Result<f64> {
    let mut buffer = Vec::new();
    buffer
        .try_reserve_exact(bytes / 4)
        .map_err(|_| anyhow!("--bytes {bytes}: there is not that much memory"))?;
    buffer.resize(bytes / 4, 1f32);
    communicator.all_reduce(&mut buffer, Reduction::Sum)?;
    let expected = communicator.size() as f32;
    ensure!(
        buffer.iter().all(|&sum| sum == expected),
        "the sum of {bytes} bytes is wrong"
    );
    buffer.fill(0.0);
    let calls = (ROUND_BYTES / bytes.max(1)).clamp(1, CALLS_MAX);
    let mut rounds = [0.0; ROUNDS];
    for seconds in &mut rounds {
        communicator.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            communicator.all_reduce(&mut buffer, Reduction::Sum)?;
        }
        *seconds = start.elapsed().as_secs_f64() / calls as f64;
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_ascii_uppercase();
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit: usize = match &text[digits.len()..] {
        "" | "B" => 1,
        "K" | "KIB" => 1 << 10,
        "M" | "MIB" => 1 << 20,
        "G" | "GIB" => 1 << 30,
        _ => return Err("the units are K, M and G, in powers of 1024"),
    };
    let bytes = digits.trim().parse().ok().and_then(|n| unit.checked_mul(n));
    bytes
        .filter(|bytes| bytes.is_multiple_of(4))
        .ok_or("expected a size that is a multiple of 4, such as 4096 or 16M")
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_whole_numbers_of_f32() {
        for (text, bytes) in [("0", 0), ("8", 8), ("4k", 4096), (" 16 MiB", 16 << 20)] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "6", "-4", "1.5M", "4KB", "99999999999999G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
