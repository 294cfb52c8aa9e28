//! Other hosts, played by a shell in place of ssh. `tests/cluster` has the real thing.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};

use crate::cleanup::LITTER;
use crate::common::{Run, poprun};
use crate::{TIMEOUT, in_shell, parent_of, shell};

/// Like ssh, it keeps neither the folder nor the environment. `$HOST` names the host.
const LOGIN: &str =
    r#"cd /; exec env -i HOST="$1" POPRUN_TEST_JOB="$POPRUN_TEST_JOB" /bin/sh -c "$2""#;

pub fn over(hosts: &str, options: &str) -> Command {
    over_with("", hosts, options)
}

/// `before_login` runs first, with the host in `$1`.
pub fn over_with(before_login: &str, hosts: &str, options: &str) -> Command {
    let mut launcher = poprun(options);
    launcher.args([
        "--host",
        hosts,
        "--rsh",
        &format!("sh -c '{before_login}\n{LOGIN}' rsh"),
    ]);
    launcher
}

#[test]
fn instances_are_spread_in_blocks_over_distinct_hosts() {
    let script = "echo $HOST $GROUP_RANK $LOCAL_RANK/$LOCAL_WORLD_SIZE";
    let job = in_shell(over_with("echo Welcome to $1", "a,b,a", "-n 5"), script)
        .run()
        .succeeds();
    assert_eq!(
        job.sorted_lines(),
        [
            "[0] a 0 0/3",
            "[1] a 0 1/3",
            "[2] a 0 2/3",
            "[3] b 1 0/2",
            "[4] b 1 1/2"
        ]
    );
}

#[test]
fn localhost_needs_no_ssh() {
    let job = shell(
        "-n 2 --host localhost,localhost --rsh false",
        "echo $LOCAL_WORLD_SIZE",
    )
    .run()
    .succeeds();
    assert_eq!(job.sorted_lines(), ["[0] 2", "[1] 2"]);
}

#[test]
fn hosts_are_reached_in_parallel() {
    let folder = tempfile::tempdir().unwrap();
    let wait_for_all = "touch $1; until [ -e a -a -e b -a -e c ]; do sleep 0.02; done";
    over_with(wait_for_all, "a,b,c", "-n 3")
        .arg("true")
        .current_dir(&folder)
        .run()
        .succeeds();
}

#[test]
fn arguments_arrive_as_typed() {
    let words: [&[u8]; 7] = [
        b"a b",
        b"it's",
        b"\"$HOME\"",
        b"`x`;*",
        b"two\nlines",
        b"",
        b"\xff\\",
    ];
    let job = over("a", "--no-tags")
        .args(["printf", "<%s>"])
        .args(words.map(OsStr::from_bytes))
        .run();
    assert_eq!(
        job.succeeds().raw_stdout,
        words.map(|word| [b"<", word, b">"].concat()).concat()
    );
}

#[test]
fn the_folder_and_the_exported_variables_are_the_launchers() {
    let folder = tempfile::Builder::new()
        .prefix("it's $a folder")
        .tempdir()
        .unwrap();
    let mut launcher = in_shell(
        over("a", "--no-tags -x SENT"),
        r#"pwd -P; echo "$SENT,$KEPT_HERE,$PYTHONPATH""#,
    );
    launcher
        .envs([("SENT", "a $b"), ("KEPT_HERE", "c"), ("PYTHONPATH", "d")])
        .current_dir(&folder);
    assert_eq!(
        launcher.run().succeeds().stdout,
        format!(
            "{}\na $b,,d\n",
            folder.path().canonicalize().unwrap().display()
        )
    );
}

#[test]
fn a_binary_can_be_anywhere_on_the_other_host() {
    let folder = tempfile::tempdir().unwrap();
    let binary = folder.path().join("it's \"$here\"");
    std::os::unix::fs::symlink(crate::common::BINARY, &binary).unwrap();
    over("a", "")
        .arg("--remote-binary")
        .arg(binary)
        .arg("true")
        .run()
        .succeeds();
}

#[test]
fn the_secret_is_on_no_command_line() {
    let job = in_shell(
        over("a", "--no-tags"),
        "echo $POPDIST_SECRET; exec sleep 600",
    )
    .start();
    job.wait_for_output("\n", 1);
    let secret = job.stdout();
    assert!(secret.len() > 32 && job.processes().len() >= 4);
    for pid in job.processes() {
        assert!(
            !std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .unwrap()
                .contains(secret.trim())
        );
    }
}

#[test]
fn input_reaches_instance_0_on_another_host() {
    let mut job = in_shell(over("a,b", "-n 2"), "wc -c")
        .stdin(Stdio::piped())
        .start();
    job.child
        .stdin
        .take()
        .unwrap()
        .write_all(&vec![7; 300_000])
        .unwrap();
    assert_eq!(
        job.finish().succeeds().sorted_lines(),
        ["[0] 300000", "[1] 0"]
    );
}

#[test]
fn a_host_that_cannot_take_part_is_named_and_nothing_starts() {
    for (fault, message) in [
        ("echo No route to host >&2; exit 255", "No route to host"),
        (
            "echo poprun-rs agent, protocol 99; sleep 600",
            "another version of poprun-rs (protocol 99;",
        ),
        ("exec yes", "no poprun-rs of this version"),
    ] {
        let launcher = over_with(
            &format!("[ $1 = bad ] && {{ {fault}; }}"),
            "good,bad",
            "-n 2",
        );
        let job = in_shell(launcher, "echo started")
            .run()
            .exits_with(1)
            .says("host bad ")
            .says(message);
        assert_eq!(job.stdout, "");
    }
    over("a", "--remote-binary /no/poprun-rs")
        .arg("true")
        .run()
        .exits_with(1)
        .says("host a ")
        .says("/no/poprun-rs");
    poprun("--host a --rsh /no/ssh true")
        .run()
        .exits_with(1)
        .fails_once_with("/no/ssh");
}

#[test]
fn a_host_that_never_answers_is_named_and_nothing_starts() {
    let options = format!("-n 2 --timeout {TIMEOUT}");
    let job = in_shell(
        over_with("sleep 600", "localhost,mute", &options),
        "echo started",
    )
    .run()
    .exits_with(1)
    .says("host mute ")
    .says(&format!("silent for {TIMEOUT} s"));
    assert_eq!(job.stdout, "");
}

#[test]
fn a_host_that_loses_its_agent_or_its_guard_is_named_and_cleaned() {
    for generations in [1, 2] {
        let job = in_shell(over("a,b", "-n 2 --grace-period 0.2"), LITTER).start();
        job.wait_for_output("up", 6);
        let victim = (0..generations).fold(job.instance(1, 0), |pid, _| parent_of(pid));
        kill(victim, Signal::SIGKILL).unwrap();
        job.finish().exits_with(1).says("host b (instance 1)");
    }
}

#[test]
fn another_host_cleans_up_when_the_launcher_goes_silent() {
    let job = in_shell(over("a", &format!("--timeout {TIMEOUT}")), LITTER).start();
    job.wait_for_output("up", 3);
    job.signal(Signal::SIGSTOP);
    crate::common::wait_for("the host to clean up", || {
        (job.processes() == [job.pid()]).then_some(())
    });
    job.signal(Signal::SIGCONT);
    job.finish().exits_with(1);
}
