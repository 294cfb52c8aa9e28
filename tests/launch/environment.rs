//! What an instance is told, and where it may run.

use std::collections::HashSet;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::common::{BINARY, Run, command};
use crate::{UP_AND_WAIT, from_shell, in_shell, shell};

fn allowed_cpus(pid: Pid) -> Vec<usize> {
    let mask = sched_getaffinity(pid).unwrap();
    (0..CpuSet::count())
        .filter(|&cpu| mask.is_set(cpu).unwrap())
        .collect()
}

#[test]
fn each_instance_gets_the_documented_variables() {
    let job = shell(
        "-n 3 --num-replicas 8 --ipus-per-replica 2 --threads 5",
        "env",
    )
    .run()
    .succeeds();
    for variable in [
        "POPDIST_NUM_INSTANCES=3",
        "POPDIST_INSTANCE_INDEX=2",
        "POPDIST_LOCAL_INSTANCE_INDEX=2",
        "POPDIST_NUM_TOTAL_REPLICAS=8",
        "POPDIST_NUM_LOCAL_REPLICAS=2",
        "POPDIST_REPLICA_INDEX_OFFSET=6",
        "POPDIST_NUM_IPUS_PER_REPLICA=2",
        "POPDIST_UNIFORM_REPLICAS_PER_INSTANCE=0",
        "RANK=2",
        "LOCAL_RANK=2",
        "WORLD_SIZE=3",
        "LOCAL_WORLD_SIZE=3",
        "GROUP_RANK=0",
        "MASTER_ADDR=127.0.0.1",
        "TORCHELASTIC_RESTART_COUNT=0",
        "OMP_NUM_THREADS=5",
        "POPRUN_THREADS=5",
        "PYTHONUNBUFFERED=1",
    ] {
        assert!(
            job.stdout
                .lines()
                .any(|line| line.strip_prefix("[2] ") == Some(variable)),
            "{variable}"
        );
    }
}

#[test]
fn a_program_is_found_on_the_path_that_the_instance_gets_and_needs_no_hash_bang() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"echo 'echo $# words; yes | head -n 1' >tool; chmod +x tool
        exec "$0" -x PATH="$PWD:$PATH" tool $(seq 20000)"#;
    let job = from_shell(script).current_dir(&folder).run().succeeds();
    assert_eq!(job.stdout, "[0] 20000 words\n[0] y\n");
    assert_eq!(job.stderr, "", "SIGPIPE ends `yes` silently");
}

#[test]
fn the_users_thread_count_is_kept() {
    let job = shell("--threads 2", "echo $OMP_NUM_THREADS")
        .env("OMP_NUM_THREADS", "7")
        .run();
    assert_eq!(job.stdout, "[0] 7\n");
}

#[test]
fn jobs_on_one_host_share_no_port_and_no_secret() {
    let script =
        format!("echo $MASTER_PORT ${{POPDIST_RENDEZVOUS##*:}} $POPDIST_SECRET; {UP_AND_WAIT}");
    let jobs: Vec<_> = (0..6)
        .map(|_| shell("--no-tags", &script).start())
        .collect();
    let mut seen = HashSet::new();
    for job in &jobs {
        job.wait_for_output("up\n", 1);
        let words: Vec<String> = job
            .stdout()
            .split_whitespace()
            .take(3)
            .map(String::from)
            .collect();
        std::net::TcpListener::bind(("127.0.0.1", words[0].parse().unwrap()))
            .expect("MASTER_PORT is free");
        seen.extend(words);
    }
    assert_eq!(seen.len(), 3 * jobs.len());
}

#[test]
fn thread_counts_respect_the_affinity_mask() {
    let mut launcher = command("taskset", &format!("-c {}", allowed_cpus(Pid::this())[0]));
    launcher.arg(BINARY);
    assert_eq!(
        in_shell(launcher, "echo $OMP_NUM_THREADS")
            .run()
            .succeeds()
            .stdout,
        "[0] 1\n"
    );
    let cores = std::thread::available_parallelism().unwrap();
    assert_eq!(
        shell("", "echo $OMP_NUM_THREADS").run().stdout,
        format!("[0] {cores}\n")
    );
}

#[test]
fn cores_are_divided_only_on_request() {
    let ours = allowed_cpus(Pid::this());
    let instances = ours.len().min(2);
    let cpus_with = |options: &str| {
        let job = shell(&format!("-n {instances} {options}"), UP_AND_WAIT).start();
        job.wait_for_output("up", instances);
        let mut cpus: Vec<_> = (0..instances)
            .flat_map(|index| allowed_cpus(job.instance(index, 0)))
            .collect();
        cpus.sort_unstable();
        cpus
    };
    assert_eq!(cpus_with("--bind-to core"), ours);
    assert_eq!(cpus_with("--bind-to none").len(), instances * ours.len());
    let nodes = std::fs::read_to_string("/sys/devices/system/node/online").unwrap_or("0".into());
    if nodes.trim() == "0" {
        assert_eq!(cpus_with("").len(), instances * ours.len());
    }
    shell(&format!("-n {} --bind-to core", ours.len() + 1), "true")
        .run()
        .fails_once_with("a core for each");
}

#[test]
fn an_instance_inherits_the_users_file_limit_and_no_blocked_signal() {
    let job = from_shell(r#"ulimit -Sn 200; "$0" --no-tags sh -c 'ulimit -Sn'; "$0" --no-tags grep SigBlk /proc/self/status"#).run();
    assert_eq!(job.succeeds().stdout, "200\nSigBlk:\t0000000000000000\n");
}
