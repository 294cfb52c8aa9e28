//! The launch options, checked against each other and resolved.

use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use popdist::{Subnet, Topology, Transport};

use crate::error::BadOptions;
use crate::hosts::{self, Host};
use crate::layout::{self, Capacity, Layout, counted};
use crate::options::mpi::MpiArgs;
use crate::options::{Elastic, MAX_INSTANCES, Options, REPLACE_GLOO};
use crate::output::{Console, Piece, Tags};
use crate::program::Program;
use crate::protocol::{Export, Outbox, Stream, ToAgent};
use crate::sys::cpus::{self, Binding};
use crate::sys::terminal::Size;

pub(crate) struct Config {
    pub options: Options,
    pub program: Program,
    pub is_torchrun_line: bool,
    pub hosts: Vec<Host>,
    /// With `--nnodes`, this supposes that every node runs as many instances as this one.
    pub layout: Layout,
    /// Which of several launchers this one is, with `--nnodes`. Where nodes come and go, all but the
    /// one that supervises call themselves 1.
    pub node_rank: Option<usize>,
    /// The instances that this node brings.
    pub own_instances: u32,
    pub elastic: Option<Elastic>,
    /// The words of `--rsh`, at least one.
    pub rsh: Vec<String>,
    pub binding: Binding,
    pub exports: Vec<Export>,
    pub tags: Tags,
    pub log_dir: Option<PathBuf>,
    /// The options that were accepted and change nothing.
    pub without_effect: Vec<String>,
}

impl Config {
    pub fn resolve(options: Options, program: Program) -> Result<Self, BadOptions> {
        if matches!(&program, Program::External(words) if words.is_empty()) && !options.dry_run {
            return Err(
                "name a program or a job to run, as in: poprun-rs --num-instances 2 train".into(),
            );
        }
        let rsh = options.rsh.as_deref().unwrap_or("ssh");
        let rsh = shlex::split(rsh)
            .filter(|words| !words.is_empty())
            .ok_or_else(|| format!("--rsh {rsh:?} is not a command"))?;
        let node_rank = node_rank(&options)?;
        let hosts = hosts(&options, node_rank)?;
        let elastic = Elastic::of(&options)?;
        let per_host = instances_per_host(&options, &hosts, &program)?;
        let (own_instances, total) = (per_host[node_rank.unwrap_or(0)], per_host.iter().sum());
        let layout = layout_of(&options, per_host);
        let instances = match node_rank.filter(|_| !options.dry_run) {
            // Instances beyond the replicas are spares.
            _ if elastic.is_some() => 1..=MAX_INSTANCES,
            // Each other node brings its own count, which node 0 checks when it has heard them.
            Some(_) => own_instances + options.torchrun.nnodes.most - 1..=MAX_INSTANCES,
            None => total..=total,
        };
        check_instances(&options, &instances)?;
        check_hosts(&options, &layout)?;
        let mut mpi = MpiArgs::parse(options.poprun.mpi_global_args.iter().map(String::as_str))?;
        let exports = exports(&options, &mut mpi, *instances.end())?;
        let tags = if options.no_tags || program.is_built_in() {
            Tags::None
        } else if options.tag_output || mpi.tag_output {
            Tags::Poprun
        } else {
            Tags::Index
        };
        let own_log_dir = (options
            .torchrun
            .needs_logs()
            .then(|| crate::secret::random(4)))
        .transpose()
        .map_err(|error| error.to_string())?
        .map(|name| std::env::temp_dir().join(format!("poprun-rs-logs-{name}")));
        let mut without_effect = without_effect(&options, &hosts, &program, mpi.without_effect);
        without_effect.extend(elastic.iter().flat_map(|it| it.without_effect.clone()));
        Ok(Self {
            is_torchrun_line: program.is_torchruns(&options),
            program: program.with_interpreter(&options),
            binding: options
                .bind_to
                .or(mpi.binding)
                .or(options.poprun.binding())
                .unwrap_or(Binding::Numa),
            log_dir: options.log_dir.clone().or(mpi.log_dir).or(own_log_dir),
            without_effect,
            own_instances,
            elastic,
            options,
            hosts,
            layout,
            node_rank,
            rsh,
            exports,
            tags,
        })
    }

    pub fn is_own_host(&self, host: usize) -> bool {
        self.node_rank
            .map_or_else(|| self.hosts[host].is_local(), |rank| rank == host)
    }

    /// The launcher of another node has a terminal of its own.
    pub fn shares_terminal_with(&self, host: usize) -> bool {
        self.node_rank.is_none_or(|rank| rank == host)
    }

    pub fn subnet(&self) -> Option<Subnet> {
        self.options.host_subnet.filter(|_| self.hosts.len() > 1)
    }

    /// `MASTER_ADDR` and `MASTER_PORT`, where they are not the launcher's to pick.
    pub fn chosen_master(&self) -> (Option<&str>, Option<u16>) {
        let torchrun = &self.options.torchrun;
        // The endpoint's port stays in use, for the nodes that come later.
        if self.elastic.is_some() {
            return (None, None);
        }
        (
            torchrun.master_host(),
            self.node_rank
                .map(|_| torchrun.meeting_port())
                .or(torchrun.chosen_port()),
        )
    }

    pub fn topology(&self) -> Topology {
        let ipus = self.options.ipus_per_replica.unwrap_or(1) as usize;
        self.layout
            .topology(0)
            .with_ipus_per_replica(ipus)
            .expect("the option is at least 1")
    }

    pub fn table(&self, layout: &Layout) -> String {
        layout.table(|host| {
            let by_default = || {
                self.is_own_host(host)
                    .then(|| cpus::threads_each(layout.per_host[host]))
            };
            let threads = self.options.threads.or_else(by_default);
            (
                self.hosts[host].name.clone(),
                threads.map_or("auto".into(), |count| count.to_string()),
            )
        })
    }

    pub fn shows_table(&self) -> bool {
        self.options
            .poprun
            .print_topology
            .unwrap_or(self.options.verbose > 0 || self.program.is_built_in())
    }

    pub fn open_console(&self) -> io::Result<Console> {
        let filters = self.options.torchrun.duplicate_filters();
        let console = Console::open(self.tags, self.log_dir.as_deref(), filters)?;
        let is_own = self.options.torchrun.needs_logs() && self.options.log_dir.is_none();
        if let Some(folder) = self.log_dir.as_ref().filter(|_| is_own) {
            console.note(format!("poprun-rs: the logs are in {}", folder.display()));
        }
        Ok(console)
    }

    /// An instance's output, with what is to become of it.
    pub fn piece(
        &self,
        layout: &Layout,
        instance: u32,
        stream: Stream,
        bytes: Vec<u8>,
        from: &Outbox<ToAgent>,
    ) -> Piece {
        let (torchrun, local_rank) = (&self.options.torchrun, layout.local_index(instance));
        let [is_redirected, is_teed] = torchrun.redirects_and_tees(local_rank, stream as usize);
        let tag = || {
            let template = std::env::var("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
            (template.unwrap_or("[${role_name}${local_rank}]:".into()))
                .replace("${rank}", &instance.to_string())
                .replace("${local_rank}", &local_rank.to_string())
                .replace("${role_name}", torchrun.role())
        };
        Piece {
            instance,
            stream,
            bytes,
            is_shown: self.shows_output_of(instance, layout) && (is_teed || !is_redirected),
            tee_tag: is_teed.then(tag),
            from: from.clone(),
        }
    }

    /// The size that instances see of each stream that is a terminal, and stays theirs alone.
    pub fn terminals(&self) -> [Option<Size>; 2] {
        let is_passed_on = !self.program.is_built_in() && !self.options.torchrun.needs_logs();
        let tag = self.tags.of(self.layout.instances() - 1, Stream::Stdout);
        let beside_tag = |size: Size| Size {
            columns: size.columns.saturating_sub(tag.len() as u16),
            ..size
        };
        [Size::of(io::stdout()), Size::of(io::stderr())]
            .map(|it| it.filter(|_| is_passed_on).map(beside_tag))
    }

    fn shows_output_of(&self, instance: u32, layout: &Layout) -> bool {
        let (indices, local_indices) = (
            &self.options.only_output_from_instance,
            &self.options.torchrun.local_ranks_filter,
        );
        (indices.is_empty() || indices.contains(&instance))
            && (local_indices.is_empty() || local_indices.contains(&layout.local_index(instance)))
    }
}

fn node_rank(options: &Options) -> Result<Option<usize>, BadOptions> {
    let (nodes, is_elastic) = (options.torchrun.nnodes.most, options.torchrun.is_elastic());
    match options.torchrun.node_rank.filter(|_| !is_elastic) {
        Some(rank) if rank >= nodes => {
            Err(format!("--node-rank {rank} must be less than --nnodes {nodes}").into())
        }
        _ if nodes == 1 => Ok(None),
        _ if options.torchrun.standalone => {
            Err("--standalone is for one node: leave it out, or --nnodes".into())
        }
        _ if !options.host.is_empty() || options.hostfile.is_some() => Err(
            "give --nnodes (a launcher on each host) or a list of hosts (one launcher), not both"
                .into(),
        ),
        Some(rank) => Ok(Some(rank as usize)),
        // Every node would take itself for 0.
        None if options.torchrun.has_endpoint() && !is_elastic => Err(format!(
            "--nnodes {nodes} needs --node-rank: 0 on the endpoint's host, then 1, 2, … Or give --rdzv-backend c10d"
        )
        .into()),
        None => Ok(Some(0)),
    }
}

fn hosts(options: &Options, node_rank: Option<usize>) -> Result<Vec<Host>, BadOptions> {
    if node_rank.is_some() {
        let node = |rank| Host::new(format!("node {rank}"));
        return Ok((0..options.torchrun.nnodes.most).map(node).collect());
    }
    match &options.hostfile {
        Some(path) => hosts::from_file(path),
        None if options.host.is_empty() => Ok(vec![Host::new("localhost".into())]),
        None => hosts::from_lists(&options.host),
    }
}

fn instances_per_host(
    options: &Options,
    hosts: &[Host],
    program: &Program,
) -> Result<Vec<u32>, BadOptions> {
    let (nodes, mpirun) = (options.torchrun.nnodes.most, &options.mpirun);
    let per_node = options
        .torchrun
        .nproc_per_node
        .map(|it| it.count(!program.is_built_in()));
    let per_node = per_node.transpose()?.or(mpirun.per_host());
    let instances = (options.instances())
        .or(per_node.map(|count| count * hosts.len() as u32))
        .unwrap_or(nodes);
    if instances < nodes {
        return Err(format!("--num-instances {instances} is less than --nnodes {nodes}").into());
    } else if instances > MAX_INSTANCES {
        check_instances(options, &(instances..=instances))?;
    }
    let mut unplaced = instances;
    let capacity = |host: &Host| {
        let slots = host.slots.filter(|_| !mpirun.oversubscribes());
        let filled = mpirun
            .per_host()
            .map(|count| count.min(slots.unwrap_or(count)).min(unplaced));
        unplaced -= filled.unwrap_or(0);
        Capacity {
            slots: filled.or(slots),
            share: if per_node.is_some() { 1 } else { host.share },
        }
    };
    let capacities = Vec::from_iter(hosts.iter().map(capacity));
    layout::spread(instances, &capacities).ok_or_else(|| {
        let slots = counted(capacities.iter().filter_map(|it| it.slots).sum(), "slot");
        format!(
            "the hosts have {slots}, too few for {}",
            counted(instances, "instance")
        )
        .into()
    })
}

pub(crate) fn layout_of(options: &Options, per_host: Vec<u32>) -> Layout {
    let replicas = options.num_replicas.unwrap_or(per_host.iter().sum());
    Layout::new(per_host, replicas)
}

/// Refuses the options that fit none of the `possible` instance counts.
pub(crate) fn check_instances(
    options: &Options,
    possible: &RangeInclusive<u32>,
) -> Result<(), BadOptions> {
    let (fewest, most) = (*possible.start(), *possible.end());
    let has = |bound: &str, count| {
        let bound = if fewest == most { "" } else { bound };
        format!("the job has {bound}{}", counted(count, "instance"))
    };
    let (has_fewest, has_most) = (has("at least ", fewest), has("at most ", most));
    let problem = if fewest > MAX_INSTANCES {
        format!("{has_fewest}, and the limit is {MAX_INSTANCES}")
    } else if let Some(replicas) = options.num_replicas.filter(|&replicas| replicas < fewest) {
        format!("--num-replicas {replicas} is too few: {has_fewest}, and each needs a replica")
    } else if let Some(least) = options.min_instances.filter(|&least| least > most) {
        format!("--min-instances {least} is too many: {has_most}")
    } else if let Some(index) = options
        .only_output_from_instance
        .iter()
        .find(|&&index| index >= most)
    {
        format!("--only-output-from-instance {index} names no instance: {has_most}, counted from 0")
    } else {
        return Ok(());
    };
    Err(problem.into())
}

/// Checks the options that depend on how the instances lie over the hosts.
fn check_hosts(options: &Options, layout: &Layout) -> Result<(), BadOptions> {
    let spans_hosts = layout.hosts_in_use().count() > 1;
    let fullest = layout.per_host.iter().copied().max().unwrap_or(0);
    let lowest_shown = options.torchrun.local_ranks_filter.iter().min();
    let problem: String = if spans_hosts && options.transport == Some(Transport::Shm) {
        "--transport shm cannot reach another host: use auto or tcp".into()
    } else if spans_hosts && options.torchrun.standalone {
        "--standalone is for one host: leave it out, or name one host".into()
    } else if options.torchrun.nnodes.most == 1 && lowest_shown.is_some_and(|&rank| rank >= fullest)
    {
        format!("--local-ranks-filter would hide all output: give a rank below {fullest}")
    } else {
        return Ok(());
    };
    Err(problem.into())
}

fn exports(
    options: &Options,
    mpi: &mut MpiArgs,
    instances: u32,
) -> Result<Vec<Export>, BadOptions> {
    let mut exports = Vec::new();
    if options.replace_gloo {
        exports.extend(export(format!("{REPLACE_GLOO}=1").as_ref(), None)?);
    }
    let from_mpirun = Vec::from_iter(options.mpirun.exports());
    let for_all = mpi.exports.iter().map(OsStr::new).chain(
        from_mpirun
            .iter()
            .chain(&options.export)
            .map(OsString::as_os_str),
    );
    for word in for_all {
        exports.extend(export(word, None)?);
    }
    for value in &options.poprun.instance_mpi_local_args {
        let parts = value
            .split_once(':')
            .and_then(|(index, words)| Some((index.trim().parse::<u32>().ok()?, words)));
        let Some((instance, words)) = parts.filter(|&(instance, _)| instance < instances) else {
            return Err(format!(
                "--instance-mpi-local-args {value:?} must be N:WORDS, with N below {instances}"
            )
            .into());
        };
        // Callers that use no shell leave the quotes of N:"WORDS" in place.
        let unquoted = words
            .strip_prefix('"')
            .and_then(|words| words.strip_suffix('"'));
        let own = MpiArgs::parse([unquoted.unwrap_or(words)])?;
        for word in &own.exports {
            exports.extend(export(word.as_ref(), Some(instance))?);
        }
        mpi.tag_output |= own.tag_output;
        mpi.without_effect.extend(own.without_effect);
        if own.log_dir.is_some() || own.binding.is_some() {
            return Err("--output-filename and --bind-to hold for the whole job: move them to --mpi-global-args".into());
        }
    }
    Ok(exports)
}

/// Nothing is exported for the name of a variable that is not set.
fn export(word: &OsStr, only_instance: Option<u32>) -> Result<Option<Export>, BadOptions> {
    let mut parts = word
        .as_bytes()
        .splitn(2, |&byte| byte == b'=')
        .map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty());
    let name = name.ok_or_else(|| format!("-x {word:?} lacks a variable's name"))?;
    let value = parts
        .next()
        .map(OsString::from)
        .or_else(|| std::env::var_os(name));
    Ok(value.map(|value| Export {
        name: name.into(),
        value,
        only_instance,
    }))
}

fn without_effect(
    options: &Options,
    hosts: &[Host],
    program: &Program,
    from_mpi: Vec<String>,
) -> Vec<String> {
    let mut names = Vec::from_iter(options.without_effect());
    if options.host_subnet.is_some() && hosts.len() == 1 {
        names.push("--host-subnet with a single host".into());
    }
    if options.min_instances.is_some() && options.max_restarts == 0 {
        names.push("--min-instances without --max-restarts".into());
    }
    if options.balance && program.is_built_in() && !program.is_known_to_heal() {
        names.push("--balance, which serves train,".into());
    }
    if options.replace_gloo && program.is_built_in() {
        names.push("--replace-gloo, which serves PyTorch scripts,".into());
    }
    for name in from_mpi {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}
