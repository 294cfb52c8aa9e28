//! Standard input, output and error.

use std::io::{Read, Write};
use std::process::Stdio;

use nix::unistd::Pid;

use crate::common::{Run, wait_for};
use crate::{TIMEOUT, UP_AND_WAIT, from_shell, outlast_the_timeout, parent_of, shell};

fn peak_memory_kib(pid: Pid) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn lines_are_tagged_on_their_own_stream() {
    let script = "echo out $RANK; echo err >&2";
    for (options, stdout, stderr) in [
        ("", "[1] out 1\n", "[1] err\n"),
        ("--no-tags", "out 1\n", "err\n"),
        (
            "--mpi-local-args=--tag-output",
            "[1,1]<stdout>:out 1\n",
            "[1,1]<stderr>:err\n",
        ),
    ] {
        let job = shell(
            &format!("-n 3 --only-output-from-instance 1 {options}"),
            script,
        )
        .run()
        .succeeds();
        assert_eq!((job.stdout.as_str(), job.stderr.as_str()), (stdout, stderr));
    }
}

#[test]
fn lines_of_a_mebibyte_never_interleave() {
    let folder = tempfile::tempdir().unwrap();
    let line = |rank: usize| rank.to_string().repeat(1 << 20);
    for rank in 0..3 {
        std::fs::write(
            folder.path().join(rank.to_string()),
            (line(rank) + "\n").repeat(2),
        )
        .unwrap();
    }
    let job = shell("-n 3", "cat $RANK")
        .current_dir(&folder)
        .run()
        .succeeds();
    assert!(
        job.sorted_lines() == [0, 0, 1, 1, 2, 2].map(|rank| format!("[{rank}] {}", line(rank)))
    );
}

#[test]
fn many_short_lines_keep_their_order() {
    let job = shell("-n 4", "seq 20000").run().succeeds();
    for rank in 0..4 {
        let tag = format!("[{rank}] ");
        let numbers = job
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix(&tag)?.parse::<u32>().ok());
        assert!(numbers.eq(1..=20000));
    }
}

#[test]
fn any_bytes_pass_and_a_last_line_needs_no_newline() {
    let script = r"printf '\377\000\376\nlast'";
    assert_eq!(
        shell("", script).run().raw_stdout,
        b"[0] \xff\0\xfe\n[0] last\n"
    );
    assert_eq!(
        shell("--no-tags", script).run().raw_stdout,
        b"\xff\0\xfe\nlast"
    );
}

#[test]
fn progress_bars_and_prompts_are_shown_while_the_instance_runs() {
    let job = shell("", r"printf '1%%\r2%%\r' >&2; printf 'name? '; sleep 600").start();
    job.wait_for_output("[0] 1%\r[0] 2%\r", 1);
    job.wait_for_output("[0] name? ", 1);
    shell("", "while :; do printf .; sleep 0.1; done")
        .start()
        .wait_for_output("[0] ..", 1);
}

#[test]
fn a_huge_line_passes_a_slow_reader_in_bounded_memory() {
    const BYTES: u64 = 100_000_000;
    let (reader, writer) = std::io::pipe().unwrap();
    let job = shell(
        &format!("--no-tags --timeout {TIMEOUT}"),
        &format!("head -c {BYTES} /dev/zero; sleep 600"),
    )
    .stdout(writer)
    .start();
    let agent = parent_of(job.instance(0, 0));
    outlast_the_timeout();
    assert_eq!(
        std::io::copy(&mut (&reader).take(BYTES), &mut std::io::sink()).unwrap(),
        BYTES
    );
    assert!(peak_memory_kib(job.pid()).max(peak_memory_kib(agent)) < 40_000);
    assert_eq!(job.stderr(), "", "a slow reader is no timeout");
}

#[test]
fn a_failure_ends_the_instances_while_nobody_reads() {
    let (reader, writer) = std::io::pipe().unwrap();
    let job = shell("-n 2", "[ $RANK = 0 ] && exec yes; exec sleep 600")
        .stdout(writer)
        .start();
    job.instance(0, 0);
    nix::sys::signal::kill(job.instance(1, 0), nix::sys::signal::SIGKILL).unwrap();
    wait_for("the instances to end", || {
        job.processes_with(&["RANK=0"]).is_empty().then_some(())
    });
    drop(reader);
    job.finish().exits_with(137).says("instance 1 ");
}

#[test]
fn sigterm_ends_the_launcher_while_nobody_reads() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let job = shell("", "yes").stdout(writer).start();
    reader.read_exact(&mut [0; 200_000]).unwrap();
    job.signal(nix::sys::signal::SIGTERM);
    job.finish().exits_with(143);
}

#[test]
fn the_log_folder_gets_every_instances_bytes_and_keeps_earlier_ones() {
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..2 {
        let mut job = shell(
            "-n 2 --log-dir a/b --only-output-from-instance 0",
            "printf o$RANK; echo e$RANK >&2",
        );
        assert_eq!(job.current_dir(&folder).run().succeeds().stdout, "[0] o0\n");
    }
    let log = |name: &str| std::fs::read_to_string(folder.path().join("a/b").join(name)).unwrap();
    assert_eq!(
        [log("instance-1.stdout.log"), log("instance-0.stderr.log")],
        ["o1o1", "e0\ne0\n"]
    );
    shell("--log-dir /dev/null/logs", "true")
        .run()
        .fails_once_with("--log-dir /dev/null/logs");
}

#[test]
fn a_limit_on_file_size_is_a_warning_for_a_log_and_an_error_for_the_output() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| {
        let mut job = from_shell(&format!(r#"ulimit -f 1; exec "$0" {line}"#));
        job.current_dir(&folder).run()
    };
    run("--log-dir logs seq 1000")
        .succeeds()
        .says("cannot write to logs/instance-0.stdout.log: File too large");
    run("seq 1000 > out")
        .exits_with(1)
        .fails_once_with("cannot write to stdout: File too large");
    run("--dry-run true >> out")
        .exits_with(1)
        .fails_once_with("cannot print the layout");
}

#[test]
fn a_program_meets_a_limit_on_file_size_as_it_would_in_the_shell() {
    let folder = tempfile::tempdir().unwrap();
    for (trap, status) in [("", 128 + nix::libc::SIGXFSZ), ("trap '' XFSZ;", 1)] {
        let script = format!(r#"{trap} ulimit -c 0; ulimit -f 1; exec "$0" truncate -s 1M big"#);
        let mut job = from_shell(&script);
        job.current_dir(&folder).run().exits_with(status);
    }
}

#[test]
fn only_instance_0_gets_standard_input() {
    let mut job = shell("-n 3", "wc -c").stdin(Stdio::piped()).start();
    job.child.stdin.take().unwrap().write_all(b"hello").unwrap();
    assert_eq!(
        job.finish().succeeds().sorted_lines(),
        ["[0] 5", "[1] 0", "[2] 0"]
    );
}

#[test]
fn input_that_no_instance_reads_is_left_for_the_next_command() {
    assert_eq!(
        from_shell(r#"echo left | { "$0" true; cat; }"#)
            .run()
            .stdout,
        "left\n"
    );
}

#[test]
fn a_closed_pipe_ends_the_job_quietly() {
    for script in ["yes", UP_AND_WAIT] {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let job = shell("-n 2 --max-restarts 1", script)
            .stdout(writer)
            .start();
        reader.read_exact(&mut [0]).unwrap();
        drop(reader);
        assert_eq!(job.finish().exits_with(141).stderr, "");
    }
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let full = std::fs::File::options()
        .write(true)
        .open("/dev/full")
        .unwrap();
    shell("", "echo lost")
        .stdout(full)
        .run()
        .fails_once_with("cannot write to stdout");
}

#[test]
fn instances_learn_the_width_of_a_terminal_and_instance_0_reads_it() {
    let size = nix::pty::Winsize {
        ws_row: 24,
        ws_col: 111,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let mut launcher = shell(
        "",
        "[ -t 0 ] && read word && echo $word $POPRUN_TERMINAL_COLUMNS",
    );
    launcher
        .stdin(terminal.slave.try_clone().unwrap())
        .stderr(terminal.slave);
    nix::unistd::write(&terminal.master, b"typed\n").unwrap();
    assert_eq!(launcher.run().succeeds().stdout, "[0] typed 111\n");
}
