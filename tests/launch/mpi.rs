//! PMI-1 with a shell for its client, and mpirun's options. `tests/cluster` has real MPI programs.

use std::process::Command;

use crate::common::{Run, poprun};
use crate::hosts::over;

/// `ask` sends a command and leaves the answer in `$answer`.
const CLIENT: &str = r#"ask() { echo "$*" >&$PMI_FD; read -r answer <&$PMI_FD; }
    init() { ask cmd=init pmi_version=1 pmi_subversion=1; }"#;

fn client(mut launcher: Command, script: &str) -> Command {
    launcher.args(["bash", "-c", &format!("{CLIENT}\n{script}")]);
    launcher
}

#[test]
fn values_reach_other_hosts_at_each_barrier() {
    let script = r#"init
        ask cmd=get kvsname=x key=PMI_process_mapping; echo "${answer#*value=}"
        ask cmd=get kvsname=x key=none; [[ $answer == *rc=-1* ]] || exit
        for round in 1 2; do
            ask cmd=put kvsname=x key=$round-$PMI_RANK value=from $PMI_RANK in $round
            ask cmd=barrier_in
            ask cmd=get kvsname=x key=$round-$(((PMI_RANK + 1) % PMI_SIZE)); echo "${answer#*value=}"
        done
        ask cmd=finalize"#;
    let job = client(over("a,b", "-n 3"), script).run().succeeds();
    let expected = (0..3).flat_map(|rank| {
        let from = |round| format!("from {} in {round}", (rank + 1) % 3);
        ["(vector,(0,1,2),(1,1,1))".into(), from(1), from(2)].map(|it| format!("[{rank}] {it}"))
    });
    assert_eq!(job.sorted_lines(), Vec::from_iter(expected));
}

#[test]
fn an_instance_that_would_leave_the_others_waiting_is_named() {
    for (deed, status, message) in [
        (
            "init; ask cmd=abort exitcode=7",
            7,
            "it called MPI_Abort with code 7",
        ),
        (
            "init; ask cmd=abort exitcode=256",
            1,
            "it called MPI_Abort with code 256",
        ),
        ("init; exit", 1, "it exited without calling MPI_Finalize"),
        ("exit", 1, "it exited without calling MPI_Init"),
        (
            "exec sleep 600",
            1,
            "the others waited 2 s (the collective timeout) for it",
        ),
        ("init; ask mcmd=spawn", 1, "it calls MPI_Comm_spawn"),
        ("ask cmd=init pmi_version=2", 1, "it asks for PMI-2"),
    ] {
        let options = if deed.contains("sleep") {
            "-n 2 --collective-timeout 2"
        } else {
            "-n 2"
        };
        let script = format!("if [ $PMI_RANK = 1 ]; then {deed}; fi; init; ask cmd=barrier_in");
        let job = client(poprun(options), &script).run().exits_with(status);
        job.says("poprun-rs: instance 1 ").fails_once_with(message);
    }
}

#[test]
fn a_protocol_that_was_turned_off_is_refused_or_absent() {
    client(poprun("--mpi pmix"), "init")
        .run()
        .fails_once_with("leave out --mpi pmix");
    let job = poprun("-n 2 --mpi none env").run().succeeds();
    assert!(!job.stdout.contains("] PMI"), "{}", job.stdout);
}

#[test]
fn a_stranger_at_the_pmix_port_is_turned_away() {
    let script = "exec 9<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}; echo hello >&9; ! read <&9";
    client(poprun("-n 2"), script).run().succeeds();
}

#[test]
fn an_mpirun_line_runs() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("here"), "found").unwrap();
    let options = "--allow-run-as-root -np 3 -map-by ppr:2:node -mca btl self,tcp -genv A b -wdir";
    let mut launcher = over("a,b,c", &format!("{options} {}", folder.path().display()));
    launcher.args([
        "sh",
        "-c",
        "echo $HOST $OMPI_COMM_WORLD_LOCAL_RANK $OMPI_MCA_btl $A $(cat here)",
    ]);
    assert_eq!(
        launcher.run().succeeds().sorted_lines(),
        [
            "[0] a 0 self,tcp b found",
            "[1] a 1 self,tcp b found",
            "[2] b 0 self,tcp b found"
        ]
    );
    over("a,b", "-np 5 -ppn 2")
        .arg("true")
        .run()
        .exits_with(2)
        .says("4 slots");
    over("a:1,b:1", "-np 3 --oversubscribe")
        .arg("true")
        .run()
        .succeeds();
}

#[test]
fn a_host_that_a_file_repeats_gets_a_larger_share() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "a\na\nb\na\n").unwrap();
    for (options, on_a, on_b) in [
        ("-np 4", 3, 1),
        ("-np 12", 9, 3),
        ("--nproc-per-node 2", 2, 2),
    ] {
        let job = poprun(&format!("--dry-run {options} -hostfile"))
            .arg(file.path())
            .run()
            .succeeds();
        let count = |host| job.stdout.matches(&format!("  {host}  ")).count();
        assert_eq!((count("a"), count("b")), (on_a, on_b), "{}", job.stdout);
    }
}
