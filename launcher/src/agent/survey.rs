//! Looks at instances' processes for `poprun-rs status` and for reports. Reading another process
//! can block, so this runs on a thread of its own.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::snapshot::{Instance, State};
use crate::stacks::{self, Stacks};
use crate::sys::descendants::{self, Process};

/// The kernel counts CPU time in steps of 10 ms.
const CPU_SAMPLE: Duration = Duration::from_millis(200);
const STACKS_PATIENCE: Duration = Duration::from_secs(3);

/// Fills in what the system knows of the instances that have a `pid`.
pub(super) async fn complete(mut instances: Vec<Instance>, with_stacks: bool) -> Vec<Instance> {
    let pid_of = |it: &Instance| Pid::from_raw(it.pid.map_or(-1, |pid| pid as i32));
    let roots = Vec::from_iter(instances.iter().map(pid_of));
    let (started, before) = (Instant::now(), trees(&roots));
    let stacks = if with_stacks {
        stacks_of(&roots).await
    } else {
        Vec::new()
    };
    tokio::time::sleep_until((started + CPU_SAMPLE).into()).await;
    let (after, seconds) = (trees(&roots), started.elapsed().as_secs_f64());
    let earlier: HashMap<_, _> = before
        .iter()
        .flatten()
        .map(|it| (it.pid, it.cpu_seconds))
        .collect();
    for (instance, tree) in instances.iter_mut().zip(after) {
        let used = |it: &Process| it.cpu_seconds - earlier.get(&it.pid).unwrap_or(&0.0);
        let percent = (100.0 * tree.iter().map(used).sum::<f64>() / seconds).round() as u32;
        let any = |state| tree.iter().any(|it| it.state.eq_ignore_ascii_case(&state));
        instance.state = match instance.state {
            _ if tree.is_empty() => State::Exited,
            State::Debugging => State::Debugging,
            _ if any('T') => State::Stopped,
            _ if any('R') || percent >= 10 => State::Running,
            _ => State::Sleeping,
        };
        instance.cpu_percent = Some(percent);
        instance.memory_bytes = Some(tree.iter().map(|it| it.memory_bytes).sum());
    }
    for (instance, stacks) in instances.iter_mut().zip(stacks) {
        (instance.stacks_error, instance.stacks) = (stacks.clone().err(), stacks.ok());
    }
    instances
}

/// The stacks of each root and its descendants.
pub(super) async fn stacks_of(roots: &[Pid]) -> Vec<Stacks> {
    let pids = |tree: Vec<Process>| tree.iter().map(|it| it.pid).collect();
    let trees = Vec::from_iter(trees(roots).into_iter().map(pids));
    let reading = tokio::task::spawn_blocking(move || stacks::read(&trees));
    match tokio::time::timeout(STACKS_PATIENCE, reading).await {
        Ok(Ok(stacks)) => stacks,
        _ => vec![Err("its stacks could not be read in time".into()); roots.len()],
    }
}

/// Each root with its descendants, parents first.
fn trees(roots: &[Pid]) -> Vec<Vec<Process>> {
    let mut places: HashMap<Pid, usize> = roots.iter().copied().zip(0..).collect();
    let mut trees = Vec::from_iter(roots.iter().map(|_| Vec::new()));
    for process in descendants::all() {
        let relatives = [process.pid, process.parent, process.group];
        if let Some(place) = relatives.iter().find_map(|it| places.get(it).copied()) {
            places.insert(process.pid, place);
            trees[place].push(process);
        }
    }
    trees
}
