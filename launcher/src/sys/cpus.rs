//! How many cores there are, and which of them each instance may use.

use clap::ValueEnum;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Binding {
    /// Anywhere
    None,
    /// Spread over the NUMA nodes
    Numa,
    /// Each on cores of its own
    #[value(alias = "cores")]
    Core,
}

/// The cores that the affinity mask and the cgroup's quota allow.
pub(crate) fn available() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

pub(crate) fn threads_each(instances: u32) -> u32 {
    (available() / instances).max(1)
}

/// The CPUs of each instance on this host, or `None` to leave them all unbound.
pub(crate) fn bind(binding: Binding, instances: usize) -> Result<Option<Vec<CpuSet>>, String> {
    let lists = match binding {
        Binding::None => None,
        Binding::Numa => divide_nodes(&nodes(), instances),
        Binding::Core => Some(divide_cpus(&cpus_core_by_core(), instances)?),
    };
    Ok(lists.map(|lists| lists.iter().map(|cpus| cpu_set(cpus)).collect()))
}

/// Gives each instance the CPUs of its NUMA nodes. With more instances than nodes, consecutive
/// instances get the same node. With fewer, each gets several.
fn divide_nodes(nodes: &[Vec<usize>], instances: usize) -> Option<Vec<Vec<usize>>> {
    let cpus_of = |instance: usize| {
        let first = instance * nodes.len() / instances;
        let end = (instance + 1) * nodes.len() / instances;
        nodes[first..end.max(first + 1)].concat()
    };
    (nodes.len() > 1 && instances > 1).then(|| (0..instances).map(cpus_of).collect())
}

fn divide_cpus(cpus: &[usize], instances: usize) -> Result<Vec<Vec<usize>>, String> {
    if cpus.len() < instances {
        return Err(format!(
            "--bind-to core needs a core for each of {instances} instances, and it has {}",
            cpus.len()
        ));
    }
    let edge = |instance: usize| instance * cpus.len() / instances;
    Ok((0..instances)
        .map(|instance| cpus[edge(instance)..edge(instance + 1)].to_vec())
        .collect())
}

/// The allowed CPUs of each NUMA node that has any.
fn nodes() -> Vec<Vec<usize>> {
    let Ok(allowed) = sched_getaffinity(Pid::from_raw(0)) else {
        return Vec::new();
    };
    let keep_allowed = |mut cpus: Vec<usize>| {
        cpus.retain(|&cpu| allowed.is_set(cpu) == Ok(true));
        Some(cpus).filter(|cpus| !cpus.is_empty())
    };
    let nodes: Vec<_> = read_list("node/online")
        .into_iter()
        .filter_map(|node| keep_allowed(read_list(&format!("node/node{node}/cpulist"))))
        .collect();
    if nodes.is_empty() {
        Vec::from_iter(keep_allowed((0..CpuSet::count()).collect()))
    } else {
        nodes
    }
}

/// Orders the CPUs so that the hardware threads of a core go to the same instance.
fn cpus_core_by_core() -> Vec<usize> {
    let mut nodes = nodes();
    for cpus in &mut nodes {
        cpus.sort_by_cached_key(|cpu| {
            read_list(&format!("cpu/cpu{cpu}/topology/thread_siblings_list"))
        });
    }
    nodes.concat()
}

fn read_list(file: &str) -> Vec<usize> {
    parse_list(&std::fs::read_to_string(format!("/sys/devices/system/{file}")).unwrap_or_default())
}

/// Reads the kernel's `0-3,8`.
fn parse_list(list: &str) -> Vec<usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

fn cpu_set(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        set.set(cpu).expect("the CPU came from an affinity mask");
    }
    set
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instances_are_spread_over_every_node() {
        let nodes = ["0-1,8", "2-3\n", "4", "5"].map(parse_list);
        assert_eq!(
            divide_nodes(&nodes, 2).unwrap(),
            [vec![0, 1, 8, 2, 3], vec![4, 5]]
        );
        assert_eq!(divide_nodes(&nodes[2..], 4).unwrap(), [[4], [4], [5], [5]]);
    }

    #[test]
    fn one_node_or_one_instance_is_left_unbound() {
        assert_eq!(divide_nodes(&[vec![0, 1]], 2), None);
        assert_eq!(divide_nodes(&[vec![0], vec![1]], 1), None);
    }

    #[test]
    fn cores_are_divided_without_overlap() {
        assert_eq!(
            divide_cpus(&[0, 4, 1, 5, 2], 2).unwrap(),
            [vec![0, 4], vec![1, 5, 2]]
        );
        assert!(divide_cpus(&[0], 2).is_err());
    }
}
