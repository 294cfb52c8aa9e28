//! Rewrites the launch options of torchrun and mpirun that clap would not read as they do.

use std::ffi::{OsStr, OsString};

use clap::{Arg, Args, Command};

use super::Options;
use crate::error::BadOptions;

/// Any of these may be shortened, or given as a variable such as `PET_NNODES`.
const TORCHRUN: [&str; 30] = [
    "duplicate-stderr-filters",
    "duplicate-stdout-filters",
    "event-log-handler",
    "local-addr",
    "local-ranks-filter",
    "log-dir",
    "logs-specs",
    "master-addr",
    "master-port",
    "max-restarts",
    "module",
    "monitor-interval",
    "nnodes",
    "no-python",
    "node-rank",
    "nproc-per-node",
    "numa-binding",
    "rdzv-backend",
    "rdzv-conf",
    "rdzv-endpoint",
    "rdzv-id",
    "redirects",
    "role",
    "run-path",
    "shutdown-timeout",
    "signals-to-handle",
    "standalone",
    "start-method",
    "tee",
    "virtual-local-rank",
];
/// mpirun's words, which have one dash or two, and our names for them.
const MPIRUN: [(&str, &str); 20] = [
    ("np", "np"),
    ("N", "npernode"),
    ("npernode", "npernode"),
    ("ppn", "npernode"),
    ("map-by", "map-by"),
    ("bind-to", "bind-to"),
    ("wdir", "wdir"),
    ("wd", "wdir"),
    ("host", "host"),
    ("hosts", "host"),
    ("hostfile", "hostfile"),
    ("machinefile", "hostfile"),
    ("f", "hostfile"),
    ("mca", "mca"),
    ("genv", "genv"),
    ("tag-output", "tag-output"),
    ("output-filename", "log-dir"),
    ("oversubscribe", "oversubscribe"),
    ("allow-run-as-root", "allow-run-as-root"),
    ("report-bindings", "report-bindings"),
];

impl Options {
    /// The command line, with its launch options spelt as ours. It gains those of torchrun's
    /// `PET_` variables that it does not give itself.
    pub fn respell(arguments: Vec<OsString>) -> Result<Vec<OsString>, BadOptions> {
        let command = Self::augment_args(Command::new("poprun-rs"));
        let mut words = arguments.into_iter().peekable();
        let (mut line, mut given) = (Vec::from_iter(words.next()), Vec::new());
        let is_option = |word: &OsString| word.as_encoded_bytes().starts_with(b"-") && word != "--";
        while let Some(word) = words.next_if(is_option) {
            let Some((option, respelt, has_value)) = find(&command, &word)? else {
                line.push(word);
                continue;
            };
            line.push(respelt);
            given.extend(option.get_long());
            let values = match option.get_long() {
                _ if has_value || !option.get_action().takes_values() => 0,
                Some("mca" | "genv") => 2,
                // poprun's takes a value, and mpirun's does not.
                Some("allow-run-as-root") if !words.peek().is_some_and(|it| is_yes_or_no(it)) => {
                    line.push("yes".into());
                    0
                }
                _ => 1,
            };
            line.extend(words.by_ref().take(values));
        }
        if words.peek().is_some() {
            line.splice(1..1, from_variables(&command, &given)?);
        }
        Ok(line.into_iter().chain(words).collect())
    }
}

/// The option that `word` names, how clap would spell it, and whether its value is part of it.
fn find<'a>(
    command: &'a Command,
    word: &OsStr,
) -> Result<Option<(&'a Arg, OsString, bool)>, BadOptions> {
    let Some(text) = word.to_str() else {
        return Ok(None);
    };
    let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    let from_mpirun = MPIRUN
        .iter()
        .find(|it| it.0 == name.trim_start_matches('-'));
    let long = match (from_mpirun, name.strip_prefix("--")) {
        (Some(&(_, ours)), _) => ours.to_owned(),
        (None, Some(name)) if long_option(command, name).is_some() => name.into(),
        (None, Some(name)) => match completions(name)[..] {
            [] => return Ok(None),
            [only] => only.into(),
            ref several => {
                return Err(format!("--{name} could be --{}", several.join(" or --")).into());
            }
        },
        // In a cluster such as `-vn4`, the first letter that takes a value takes the rest.
        (None, None) => {
            let short = |letter| {
                command
                    .get_arguments()
                    .find(|it| it.get_short() == Some(letter))
            };
            let mut options = text
                .char_indices()
                .filter_map(|(at, it)| Some((at, short(it)?)));
            let taker = options.find(|(_, option)| option.get_action().takes_values());
            return Ok(taker.map(|(at, option)| (option, word.into(), at + 1 < text.len())));
        }
    };
    let respelt = format!("--{long}{value}").into();
    Ok(long_option(command, &long).map(|option| (option, respelt, !value.is_empty())))
}

fn long_option<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let is_alias = |option: &Arg| {
        option
            .get_all_aliases()
            .is_some_and(|it| it.contains(&name))
    };
    (command.get_arguments()).find(|option| option.get_long() == Some(name) || is_alias(option))
}

fn completions(prefix: &str) -> Vec<&'static str> {
    let prefix = prefix.replace('_', "-");
    TORCHRUN
        .into_iter()
        .filter(|name| name.starts_with(&prefix))
        .collect()
}

fn is_yes_or_no(word: &OsStr) -> bool {
    let words = [
        "yes", "no", "y", "n", "true", "false", "on", "off", "1", "0",
    ];
    words.iter().any(|it| word.eq_ignore_ascii_case(it))
}

fn from_variables(command: &Command, given: &[&str]) -> Result<Vec<OsString>, BadOptions> {
    // An instance inherits the variables that its launcher has already followed. And a line with a
    // layout of its own is not one that torchrun could have run.
    let has_layout = [
        "num-instances",
        "np",
        "npernode",
        "map-by",
        "host",
        "hostfile",
    ];
    let is_instance = std::env::var_os("TORCHELASTIC_RUN_ID").is_some();
    if is_instance || has_layout.iter().any(|name| given.contains(name)) {
        return Ok(Vec::new());
    }
    let mut words = Vec::new();
    for name in TORCHRUN.into_iter().filter(|name| !given.contains(name)) {
        let variable = format!("PET_{}", name.to_uppercase().replace('-', "_"));
        let Some(value) = std::env::var_os(&variable).filter(|it| !it.is_empty()) else {
            continue;
        };
        let is_flag = long_option(command, name).is_some_and(|it| !it.get_action().takes_values());
        let mut word = OsString::from(format!("--{name}"));
        match value.to_str() {
            Some("0") if is_flag => continue,
            Some("1") if is_flag => {}
            _ if is_flag => return Err(format!("{variable} is {value:?}: give 0 or 1").into()),
            _ => word.extend(["=".as_ref(), value.as_os_str()]),
        }
        if let Err(error) = command
            .clone()
            .try_get_matches_from([OsStr::new(""), &word])
        {
            let text = error.to_string();
            let reason = text
                .lines()
                .next()
                .unwrap_or_default()
                .trim_start_matches("error: ");
            return Err(format!("{variable} has an {reason}").into());
        }
        words.push(word);
    }
    Ok(words)
}
