//! The command line, and poprun's and torchrun's.

use crate::common::{Run, poprun};
use crate::{from_shell, occupy_port, shell};

#[test]
fn every_published_poprun_command_line_runs() {
    let folder = tempfile::tempdir().unwrap();
    for line in include_str!("poprun-lines.txt").lines() {
        let script = format!(r#""$0" {line} sh -c 'echo "ran of $POPDIST_NUM_INSTANCES"'"#);
        let job = from_shell(&script).current_dir(&folder).run().succeeds();
        let instances = job
            .stdout
            .split_whitespace()
            .last()
            .unwrap()
            .parse()
            .unwrap();
        let shown = if line.contains("--only-output") {
            1
        } else {
            instances
        };
        assert_eq!(job.stdout.lines().count(), shown, "{line}");
    }
}

#[test]
fn an_option_for_ipus_or_open_mpi_gets_one_line() {
    let job = poprun(
        "-n 2 --vipu-partition p1 --mpi-global-args=--allow-run-as-root --allow-run-as-root 1 true",
    )
    .run();
    assert_eq!(
        job.succeeds().stderr,
        "poprun-rs: --allow-run-as-root has no effect here\npoprun-rs: --vipu-partition has no effect here\n"
    );
}

#[test]
fn variables_are_exported_from_every_kind_of_option() {
    let mut launcher = poprun("--num-instance 2 -x A=1 -x NOT_SET");
    launcher.args([
        "--mpi-local-args",
        " -x B='2, b=c'\n-x ALSO_NOT_SET",
        "--mpi-global-args=-x C=3",
    ]);
    launcher.arg("--instance-mpi-local-args=1:-x C=4");
    let job = crate::in_shell(launcher, r#"echo "$A/$B/$C/${NOT_SET-unset}""#)
        .run()
        .succeeds();
    assert_eq!(
        job.sorted_lines(),
        ["[0] 1/2, b=c/3/unset", "[1] 1/2, b=c/4/unset"]
    );
}

#[test]
fn bad_options_get_one_error_and_status_2() {
    for (line, message) in [
        ("--num-instances 0 true", "from 1 to 4096"),
        ("--num-instances -1 true", "from 1 to 4096"),
        ("--num-instances 99999999999 true", "from 1 to 4096"),
        (
            "--num-instances 3 --num-replicas 2 train",
            "--num-replicas 2 is too few",
        ),
        (
            "--num-instanses 2 true",
            "a similar argument exists: '--num-instances'",
        ),
        ("--timeout nan true", "a number of seconds"),
        ("--transport udp true", "auto, tcp, shm"),
        (
            "-n 2 --min-instances 3 true",
            "--min-instances 3 is too many",
        ),
        (
            "-n 2 --only-output-from-instance 2 true",
            "names no instance",
        ),
        (
            "-n 3 --host a:1,b:1 true",
            "2 slots, too few for 3 instances",
        ),
        (
            "-n 2 --host a,b --transport shm true",
            "cannot reach another host",
        ),
        ("--hostfile /no/such/file true", "/no/such/file"),
        (
            "--nnodes 2 --node-rank 2 true",
            "must be less than --nnodes",
        ),
        (
            "--nnodes 2 --nproc-per-node 3 --num-replicas 3 true",
            "the job has at least 4 instances",
        ),
        (
            "--nnodes 2 --nproc-per-node 3 --num-replicas 4 plan --model mlp",
            "the job has 6 instances",
        ),
        ("--nproc-per-node gpu true", "or cpu"),
        (
            "-n 2 --host a,b --rsh false --standalone true",
            "--standalone is for one host",
        ),
        ("-n 2 --local-ranks-filter 2,3 true", "give a rank below 2"),
        ("--nnodes 4:1 true", "the smaller number first"),
        ("--nnodes 1:4 -n 4 true", "give --nproc-per-node"),
        ("--nnodes 1:4 --rdzv-backend etcd true", "give c10d"),
        (
            "--nnodes 1:4 --rdzv-conf join_timeout=soon true",
            "a number of seconds",
        ),
        ("-n 2", "name a program"),
        (
            "-n 2 train --epoks 1",
            "a similar argument exists: '--epochs'",
        ),
    ] {
        poprun(line)
            .run()
            .exits_with(2)
            .fails_once_with(message)
            .fails_once_with("error:");
    }
}

#[test]
fn every_word_after_the_program_is_the_programs() {
    let job = poprun("--no-tags printf %s/ --help -n 3 train -- --dry-run")
        .run()
        .succeeds();
    assert_eq!(job.stdout, "--help/-n/3/train/--/--dry-run/");
}

#[test]
fn after_two_dashes_a_jobs_name_is_a_programs() {
    poprun("-n 3 -- train")
        .run()
        .exits_with(127)
        .fails_once_with("cannot run train: not found");
}

#[test]
fn a_file_that_cannot_be_run_gives_126_and_is_not_retried() {
    let job = poprun("--max-restarts 2 /dev/null")
        .run()
        .exits_with(126)
        .fails_once_with("/dev/null");
    assert!(!job.stderr.contains("restart"));
}

#[test]
fn a_dry_run_prints_the_layout_and_starts_nothing() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("hosts"),
        "# two\r\n\r\na slots=1\r\nb:4\r\n",
    )
    .unwrap();
    let line = "--dry-run --hostfile hosts --rsh false -n 3 --num-replicas 8 --threads 2 --log-dir logs touch ran";
    let expected = [
        "8 replicas on 3 instances on 2 hosts",
        "  instance  host  replicas  threads",
        "  0         a     0-2       2",
        "  1         b     3-5       2",
        "  2         b     6-7       2\n",
    ];
    assert_eq!(
        poprun(line).current_dir(&folder).run().succeeds().stdout,
        expected.join("\n")
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn torchrun_lines_run_scripts_and_modules_with_python() {
    for (line, python_gets) in [
        (
            "--standalone --nproc-per-node 2 train.py --lr 1",
            "train.py --lr 1",
        ),
        (
            "--nproc_per_node=2 --nnodes=1 --node_rank=0 --max_restarts=0 -m train -h",
            "-m train -h",
        ),
        (
            "--module --nproc-per-node 2 --rdzv-endpoint localhost:0 a.b",
            "-m a.b",
        ),
        ("--num-instances 2 train.py", "train.py"),
    ] {
        let job = poprun(line).env("PYTHON_EXEC", "echo").run().succeeds();
        assert_eq!(
            job.sorted_lines(),
            [0, 1].map(|rank| format!("[{rank}] {python_gets}"))
        );
    }
    poprun("--nproc-per-node 2 --no-python absent.py")
        .run()
        .exits_with(127);
}

#[test]
fn a_chosen_master_port_is_used_or_named_when_taken() {
    let (_listener, port) = occupy_port();
    let job = |port| {
        shell(
            &format!("--master_addr localhost --master_port {port}"),
            "echo $MASTER_ADDR:$MASTER_PORT",
        )
        .run()
    };
    assert_eq!(
        job(port)
            .fails_once_with(&format!("port {port} is already in use"))
            .stdout,
        ""
    );
    let port = crate::free_port();
    assert_eq!(
        job(port).succeeds().stdout,
        format!("[0] localhost:{port}\n")
    );
}

#[test]
fn help_has_examples_that_parse() {
    let help = poprun("--help").run().succeeds().stdout;
    let examples: Vec<_> = help
        .split_once("Examples:")
        .unwrap()
        .1
        .lines()
        .filter_map(|line| line.trim().strip_prefix("poprun-rs "))
        .collect();
    assert!(examples.len() >= 3);
    for example in examples {
        poprun(&format!("--dry-run {example}")).run().succeeds();
    }
    poprun("").run().exits_with(2).says("Usage:");
}

#[test]
fn completions_know_options_and_jobs() {
    for shell in ["bash", "zsh", "fish"] {
        let script = poprun(&format!("--completions {shell}"))
            .run()
            .succeeds()
            .stdout;
        assert!(
            script.contains("num-instances") && script.contains("epochs"),
            "{shell}"
        );
    }
}
