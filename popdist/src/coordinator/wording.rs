//! Phrases for the coordinator's messages.

use std::time::Duration;

use crate::protocol::message::{Settings, Traits};

const NAMED_MAX: usize = 8;

/// Lists instances as "instance 1, instance 4 and instance 5". The word is repeated so that
/// searching a log for "instance 4" finds the line.
pub fn instances(indices: &[usize]) -> String {
    let named = indices.iter().take(NAMED_MAX);
    let mut names: Vec<_> = named.map(|index| format!("instance {index}")).collect();
    if indices.len() > NAMED_MAX {
        names.push(format!("{} more", indices.len() - NAMED_MAX));
    }
    match names.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}

pub fn have_not_arrived(indices: &[usize], place: &str) -> String {
    let verb = if indices.len() == 1 { "has" } else { "have" };
    format!("{} {verb} not arrived at {place}", instances(indices))
}

pub fn seconds(duration: Duration) -> String {
    format!("{} s", duration.as_secs_f32())
}

pub fn settings(settings: &Settings) -> String {
    let Settings {
        instances,
        replicas,
        transport,
    } = settings;
    format!("{instances} instances, {replicas} replicas and transport {transport}")
}

/// The first trait in which `own` departs from the job's.
pub fn difference(job: &Traits, own: &Traits) -> Option<String> {
    let mut names = job.keys().chain(own.keys());
    let name = names.find(|&name| job.get(name) != own.get(name))?;
    let [theirs, ours] = [job, own].map(|traits| traits.get(name).map_or("none", String::as_str));
    Some(format!("its {name} is {ours}, and the job's is {theirs}"))
}
