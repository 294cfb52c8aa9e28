//! The Python stacks of instances, and a text in which the odd one stands out.

mod layout;
mod lines;
mod memory;
mod python;

use std::collections::BTreeMap;
use std::fmt::Write;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::layout::listed;
use crate::printable::printable;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Frame {
    pub function: String,
    pub file: String,
    pub line: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Thread {
    Main,
    Other,
    /// In a process that the program started, such as a data loader's worker.
    Child,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Stack {
    pub thread: Thread,
    /// The innermost call comes last.
    pub frames: Vec<Frame>,
}

/// An instance's stacks, or why they could not be read. It has none if it runs no Python.
pub(crate) type Stacks = Result<Vec<Stack>, String>;

/// Each instance is given as its processes, parents first. Its first Python counts as the program.
pub(crate) fn read(instances: &[Vec<Pid>]) -> Vec<Stacks> {
    let mut reader = python::Reader::default();
    let of_instance = |processes: &Vec<Pid>| {
        let mut stacks = Vec::new();
        for &pid in processes {
            let is_child = !stacks.is_empty();
            let threads = match reader.threads_of(pid) {
                Err(_) if is_child => continue,
                threads => threads?,
            };
            let stack = |(place, frames)| {
                let thread = match place {
                    _ if is_child => Thread::Child,
                    0 => Thread::Main,
                    _ => Thread::Other,
                };
                Stack { thread, frames }
            };
            let threads = threads.into_iter().enumerate().map(stack);
            stacks.extend(threads.filter(|it| !it.frames.is_empty()));
        }
        Ok(stacks)
    };
    instances.iter().map(of_instance).collect()
}

/// Shows equal stacks once: main threads first, and among those the rarest first.
pub(crate) fn describe<'a>(instances: impl IntoIterator<Item = (u32, &'a Stacks)>) -> String {
    let mut owners: BTreeMap<Result<&Stack, &String>, Vec<u32>> = BTreeMap::new();
    for (instance, stacks) in instances {
        let mut add = |key| owners.entry(key).or_default().push(instance);
        match stacks {
            Ok(stacks) => stacks.iter().map(Ok).for_each(add),
            Err(reason) => add(Err(reason)),
        }
    }
    let mut groups = Vec::from_iter(owners);
    groups.iter_mut().for_each(|(_, owners)| owners.dedup());
    groups.sort_by_key(|(stack, owners)| (stack.ok().map(|it| it.thread), owners.len(), owners[0]));
    let mut text = String::new();
    for (stack, owners) in groups {
        let owners = listed(&owners);
        let _ = match stack.map(|it| it.thread) {
            Ok(Thread::Main) => writeln!(text, "{owners}, main thread:"),
            Ok(Thread::Other) => writeln!(text, "{owners}, another thread:"),
            Ok(Thread::Child) => writeln!(text, "{owners}, a child process:"),
            Err(reason) => writeln!(text, "{owners}: {reason}"),
        };
        for frame in stack.iter().flat_map(|it| &it.frames) {
            let (file, function) = (printable(&frame.file), printable(&frame.function));
            let _ = writeln!(
                text,
                "  File \"{file}\", line {}, in {function}",
                frame.line
            );
        }
    }
    text
}
