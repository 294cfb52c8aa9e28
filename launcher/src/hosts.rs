//! Host lists: `--host a,b[1-3]:2` and MPI's host files.

use std::collections::HashMap;
use std::io::Read;
use std::net::Ipv6Addr;
use std::path::Path;

use crate::error::BadOptions;
use crate::options::MAX_INSTANCES;

const MAX_HOSTS: usize = MAX_INSTANCES as usize;
/// A scheduler's node file names each host once for every core.
const MAX_ENTRIES: usize = 1 << 18;
const MAX_NAME_BYTES: usize = 1024;
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    pub name: String,
    /// The most instances that it takes.
    pub slots: Option<u32>,
    /// How often a host file names it without giving its slots.
    pub share: u32,
}

impl Host {
    pub fn new(name: String) -> Self {
        Self {
            name,
            slots: None,
            share: 1,
        }
    }

    /// Whether this is the launcher's own host, which needs no ssh.
    pub fn is_local(&self) -> bool {
        let is = |name: &str| self.name.eq_ignore_ascii_case(name);
        ["localhost", "127.0.0.1", "::1"].into_iter().any(is)
            || nix::unistd::gethostname().is_ok_and(|own| is(&own.to_string_lossy()))
    }
}

pub(crate) fn from_lists(lists: &[String]) -> Result<Vec<Host>, BadOptions> {
    let mut hosts = Vec::new();
    for list in lists {
        for entry in split_outside_brackets(list) {
            add_entry(&mut hosts, entry).map_err(|why| format!("--host {list:?}: {why}"))?;
        }
    }
    let hosts = merge(hosts).map_err(|why| format!("--host: {why}"))?;
    Ok(hosts
        .into_iter()
        .map(|host| Host { share: 1, ..host })
        .collect())
}

pub(crate) fn from_file(path: &Path) -> Result<Vec<Host>, BadOptions> {
    let text = read_text(path)
        .map_err(|error| format!("cannot read the host file {}: {error}", path.display()))?;
    parse_file(&text).map_err(|why| format!("host file {}: {why}", path.display()).into())
}

fn read_text(path: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(std::io::Error::other("it is larger than 1 MiB"));
    }
    Ok(poprun_text::decode(&bytes).into_owned())
}

fn parse_file(text: &str) -> Result<Vec<Host>, String> {
    let mut hosts = Vec::new();
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let entry = line.split(['#', '\x1a']).next().unwrap_or_default();
        add_entry(&mut hosts, entry).map_err(|why| format!("line {number}: {why}"))?;
    }
    merge(hosts)
}

fn split_outside_brackets(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |letter| {
        inside = letter == '[' || (inside && letter != ']');
        letter == ',' && !inside
    })
}

/// Adds `NAME`, `NAME:SLOTS` or `NAME slots=SLOTS`. A blank entry adds nothing.
fn add_entry(hosts: &mut Vec<Host>, entry: &str) -> Result<(), String> {
    let mut words = entry
        .split(|letter: char| letter.is_whitespace() || letter == '=')
        .filter(|word| !word.is_empty());
    let Some(first) = words.next() else {
        return Ok(());
    };
    let (pattern, mut slots) = match first.rsplit_once(':') {
        Some((name, count)) if !is_ipv6(first) => (name, Some(slot_count(count)?)),
        _ => (first, None),
    };
    while let Some(key) = words.next() {
        match (key.to_ascii_lowercase().as_str(), words.next()) {
            ("slots", Some(count)) => slots = Some(slot_count(count)?),
            ("max_slots" | "max-slots", Some(count)) => slots = slots.or(Some(slot_count(count)?)),
            _ => {
                return Err(format!(
                    "expected slots=N after the host's name, not {key:?}"
                ));
            }
        }
    }
    for name in expand(pattern)? {
        check_name(&name)?;
        hosts.push(Host {
            slots,
            ..Host::new(name)
        });
    }
    if hosts.len() > MAX_ENTRIES {
        Err(too_many())
    } else {
        Ok(())
    }
}

fn is_ipv6(word: &str) -> bool {
    word.trim_matches(['[', ']']).parse::<Ipv6Addr>().is_ok()
}

fn slot_count(text: &str) -> Result<u32, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is not a number of slots"))
}

fn check_name(name: &str) -> Result<(), String> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-._@:".contains(letter);
    // ssh would take a leading dash for an option.
    if name.is_empty() || name.starts_with('-') || !name.chars().all(is_plain) {
        return Err(format!("{name:?} is not a host name"));
    }
    Ok(())
}

/// A host that is named again stays one host, with the slots of both.
fn merge(entries: Vec<Host>) -> Result<Vec<Host>, String> {
    let mut hosts: Vec<Host> = Vec::new();
    let mut places = HashMap::new();
    for entry in entries {
        let key = (!entry.is_local()).then(|| entry.name.to_ascii_lowercase());
        let place = *places.entry(key).or_insert(hosts.len());
        match hosts.get_mut(place) {
            Some(known) => {
                known.share += u32::from(entry.slots.is_none());
                known.slots = known
                    .slots
                    .zip(entry.slots)
                    .map(|(some, more)| some.saturating_add(more))
            }
            None => hosts.push(entry),
        }
    }
    match hosts.len() {
        0 => Err("it names no host".into()),
        1..=MAX_HOSTS => Ok(hosts),
        _ => Err(too_many()),
    }
}

fn too_many() -> String {
    format!("a job can have at most {MAX_HOSTS} hosts")
}

/// Expands `node[08-10,12]`, keeping leading zeros.
fn expand(pattern: &str) -> Result<Vec<String>, String> {
    if is_ipv6(pattern) {
        return Ok(vec![pattern.trim_matches(['[', ']']).into()]);
    }
    if pattern.len() > MAX_NAME_BYTES {
        return Err(format!(
            "a host's name is longer than {MAX_NAME_BYTES} bytes"
        ));
    }
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((prefix, bracketed)) = rest.split_once('[') {
        let (ranges, after) = bracketed
            .split_once(']')
            .ok_or_else(|| format!("{pattern:?} lacks a ']'"))?;
        let numbers = numbers_in(ranges)?;
        if names.len() * numbers.len() > MAX_HOSTS {
            return Err(too_many());
        }
        let extend = |name| {
            numbers
                .iter()
                .map(move |number| format!("{name}{prefix}{number}"))
        };
        names = names.iter().flat_map(extend).collect();
        rest = after;
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

fn numbers_in(ranges: &str) -> Result<Vec<String>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let bounds = first.parse::<u32>().ok().zip(last.parse::<u32>().ok());
        let Some((low, high)) = bounds.filter(|(low, high)| low <= high && first.len() <= 10)
        else {
            return Err(format!("{range:?} is not a range such as 1-4"));
        };
        if numbers.len() + (high - low) as usize >= MAX_HOSTS {
            return Err(too_many());
        }
        numbers.extend((low..=high).map(|number| format!("{number:0width$}", width = first.len())));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(hosts: Vec<Host>) -> String {
        let show = |host: Host| {
            host.slots
                .map_or(host.name.clone(), |slots| format!("{}*{slots}", host.name))
        };
        hosts.into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn lists_expand_and_merge() {
        for (list, expected) in [
            ("a, b,a,", "a b"),
            ("localhost,127.0.0.1", "localhost"),
            ("a:2,me@b:1,A:3", "a*5 me@b*1"),
            ("n[008-010,12]:2,m", "n008*2 n009*2 n010*2 n12*2 m"),
            ("r[0-1]n[0-1].x", "r0n0.x r0n1.x r1n0.x r1n1.x"),
            ("fd00::1,[fd00::2]:3", "fd00::1 fd00::2*3"),
        ] {
            assert_eq!(shown(from_lists(&[list.into()]).unwrap()), expected);
        }
    }

    #[test]
    fn bad_lists_are_refused() {
        for list in [
            "",
            "-oProxyCommand",
            "a;b",
            "a:x",
            "a[2-1]",
            "a[1",
            "a[0-4000000000]",
            "a[0-99][0-99]",
            ":2",
        ] {
            assert!(from_lists(&[list.into()]).is_err(), "{list}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = "# racks\r\n\r\n a slots=2 max_slots=8 # fast\r\nb:3\r\nc\tslots = 1\rd";
        let utf16: Vec<u8> = format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        for bytes in [text.into(), format!("\u{feff}{text}").into_bytes(), utf16] {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(shown(from_file(file.path()).unwrap()), "a*2 b*3 c*1 d");
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        assert!(
            parse_file("a\r\nb c\r\n")
                .unwrap_err()
                .starts_with("line 2")
        );
        assert!(parse_file("# nothing\n").is_err());
        assert!(
            parse_file(&"a[1-4000]\n".repeat(100_000))
                .unwrap_err()
                .contains("at most")
        );
    }
}
