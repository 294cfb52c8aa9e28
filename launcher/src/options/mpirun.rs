//! Options that exist so that an `mpirun` command line runs unchanged.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use super::{instance_count, names_given};
use crate::mpi::Protocols;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "MPI programs (mpirun's options work with one dash too)")]
pub(crate) struct MpirunOptions {
    /// How an MPI library may ask for its rank [default: auto]
    #[arg(long, value_name = "PROTOCOL")]
    pub mpi: Option<Protocols>,

    /// The same as --num-instances
    #[arg(long, value_name = "N", value_parser = instance_count(), conflicts_with_all = ["num_instances", "nproc_per_node"])]
    pub np: Option<u32>,

    /// Fill the hosts in turn, with N instances each
    #[arg(long, value_name = "ppr:N:node", value_parser = mapping, conflicts_with = "nproc_per_node")]
    map_by: Option<Mapping>,

    #[arg(long, hide = true, value_parser = instance_count(), conflicts_with_all = ["map_by", "nproc_per_node"])]
    npernode: Option<u32>,

    /// The working folder of the instances
    #[arg(long, value_name = "DIR")]
    pub wdir: Option<PathBuf>,

    /// Set a parameter of Open MPI
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"])]
    mca: Vec<String>,

    #[arg(long, hide = true, num_args = 2)]
    genv: Vec<String>,

    /// Allow more instances than the hosts have slots
    #[arg(long)]
    oversubscribe: bool,

    #[arg(long, hide = true)]
    report_bindings: bool,
}

#[derive(Clone, Debug)]
struct Mapping {
    per_host: Option<u32>,
    oversubscribes: bool,
    /// Whether it says more than those two, which is not followed.
    has_more: bool,
}

impl MpirunOptions {
    pub fn per_host(&self) -> Option<u32> {
        self.npernode
            .or(self.map_by.as_ref().and_then(|it| it.per_host))
    }

    pub fn oversubscribes(&self) -> bool {
        self.oversubscribe || self.map_by.as_ref().is_some_and(|it| it.oversubscribes)
    }

    /// Whether instances get the variables from which scripts under Open MPI read their rank. In any
    /// other job, they would send a script down its MPI path.
    pub fn poses_as_mpirun(&self) -> bool {
        self.np.or(self.per_host()).is_some() || self.mpi == Some(Protocols::Pmix)
    }

    /// Each as `NAME=VALUE`.
    pub fn exports(&self) -> impl Iterator<Item = OsString> {
        let parameters = self
            .mca
            .chunks(2)
            .map(|pair| format!("OMPI_MCA_{}", pair.join("=")));
        parameters
            .chain(self.genv.chunks(2).map(|pair| pair.join("=")))
            .map(OsString::from)
    }

    pub fn without_effect(&self) -> impl Iterator<Item = &'static str> {
        names_given([
            (
                "--map-by, apart from ppr:N:node,",
                self.map_by.as_ref().is_some_and(|it| it.has_more),
            ),
            ("--report-bindings", self.report_bindings),
        ])
    }
}

fn mapping(text: &str) -> Result<Mapping, String> {
    let text = text.to_lowercase();
    let mut parts = Vec::from_iter(text.split(':').filter(|it| !it.is_empty()));
    let oversubscribes = parts.contains(&"oversubscribe");
    parts.retain(|&it| it != "oversubscribe");
    let (per_host, rest) = match parts[..] {
        ["ppr", count, "node", ref rest @ ..] => (Some(instance_count()(count)?), rest),
        ["ppr", ..] => return Err("count the instances of a whole host, as in ppr:4:node".into()),
        ref rest => (None, rest),
    };
    Ok(Mapping {
        per_host,
        oversubscribes,
        has_more: !rest.is_empty(),
    })
}
