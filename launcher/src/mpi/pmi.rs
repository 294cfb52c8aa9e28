//! One host's side of PMI-1.1, whose messages are lines of `key=value`. No I/O happens here.

use std::collections::HashMap;
use std::fmt::Write;

use super::{Group, Request};
use crate::layout::Layout;

const MAX_VALUE_BYTES: usize = 1024;
pub(crate) const MAX_LINE_BYTES: u64 = 4096;

pub(crate) struct Server {
    name: String,
    instances: u32,
    local_instances: u32,
    values: HashMap<String, String>,
    /// What this host has put since the last barrier, as lines of `KEY VALUE`.
    unshared: String,
    in_barrier: u32,
}

/// The launcher must be told before the instance gets its answer.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub request: Option<Request>,
    pub answer: Answer,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) enum Answer {
    Now(String),
    /// [`BARRIER_OUT`], once the fence is over.
    AfterFence,
    /// The job is about to end.
    #[default]
    Never,
}

pub(crate) const BARRIER_OUT: &str = "cmd=barrier_out rc=0";

impl Server {
    pub fn new(name: &str, layout: &Layout, host: usize) -> Self {
        Self {
            name: name.into(),
            instances: layout.instances(),
            local_instances: layout.per_host[host],
            values: [("PMI_process_mapping".into(), process_mapping(layout))].into(),
            unshared: String::new(),
            in_barrier: 0,
        }
    }

    pub fn serve(&mut self, instance: u32, line: &str) -> Outcome {
        // A value comes last, and may have spaces.
        let (line, value) = line.split_once(" value=").unwrap_or((line, ""));
        let pairs = line.split_whitespace().filter_map(|it| it.split_once('='));
        let fields: HashMap<_, _> = pairs.collect();
        let field = |name| fields.get(name).copied().unwrap_or_default();
        let unserved = |what: &str| Outcome {
            request: Some(Request::Unserved {
                instance,
                what: what.into(),
            }),
            answer: Answer::Never,
        };
        let mut request = None;
        let answer = match field("cmd") {
            "init" if field("pmi_version") != "1" => {
                return unserved("asks for PMI-2: have its MPI library use PMI-1 or PMIx");
            }
            "init" => {
                request = Some(Request::Initialized(instance));
                "response_to_init rc=0 pmi_version=1 pmi_subversion=1".into()
            }
            "get_maxes" => {
                format!("maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE_BYTES}")
            }
            "get_appnum" => "appnum rc=0 appnum=0".into(),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.name),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.instances),
            "put" => {
                let _ = writeln!(self.unshared, "{} {value}", field("key"));
                self.values.insert(field("key").into(), value.into());
                "put_result rc=0".into()
            }
            "get" => match self.values.get(field("key")) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "barrier_in" => return self.enter_barrier(),
            "finalize" => {
                request = Some(Request::Finalized(instance));
                "finalize_ack rc=0".into()
            }
            "abort" => {
                let code = field("exitcode").parse().unwrap_or(1);
                return Outcome {
                    request: Some(Request::Aborted { instance, code }),
                    answer: Answer::Never,
                };
            }
            "publish_name" | "unpublish_name" | "lookup_name" => return unserved(super::NO_NAMES),
            _ if field("mcmd") == "spawn" => return unserved(super::NO_SPAWN),
            _ => return unserved(&format!("sent {line:?}, which is not part of PMI-1.1")),
        };
        Outcome {
            request,
            answer: Answer::Now(format!("cmd={answer}")),
        }
    }

    fn enter_barrier(&mut self) -> Outcome {
        self.in_barrier = (self.in_barrier + 1) % self.local_instances;
        let fence = || Request::Fence(Group::Pmi, std::mem::take(&mut self.unshared).into());
        Outcome {
            request: (self.in_barrier == 0).then(fence),
            answer: Answer::AfterFence,
        }
    }

    /// Takes in what every host has put.
    pub fn end_fence(&mut self, data: &[u8]) {
        let text = String::from_utf8_lossy(data);
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        (self.values).extend(pairs.map(|(key, value)| (key.into(), value.into())));
    }
}

/// Runs of hosts, each as its first host, its length and the instances on each. Empty is unknown.
fn process_mapping(layout: &Layout) -> String {
    let counts = Vec::from_iter(layout.hosts_in_use().map(|host| layout.per_host[host]));
    let (mut text, mut first) = (String::from("(vector"), 0);
    for run in counts.chunk_by(PartialEq::eq) {
        let _ = write!(text, ",({first},{},{})", run.len(), run[0]);
        first += run.len();
    }
    match text.len() + 1 < MAX_VALUE_BYTES {
        true => text + ")",
        false => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mapping_leaves_out_empty_hosts() {
        let layout = Layout::new(vec![2, 0, 2, 4, 4, 1], 13);
        assert_eq!(process_mapping(&layout), "(vector,(0,2,2),(2,2,4),(4,1,1))");
    }
}
