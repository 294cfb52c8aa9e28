//! The launcher, started several times by another, with Slurm's variables set by hand.

use std::process::Command;

use crate::common::{Finished, Run, poprun};
use crate::{free_port, shell};

fn as_task(mut command: Command, task: u32) -> Command {
    let job = std::process::id().to_string();
    command.envs([
        ("SLURM_JOB_ID", job.as_str()),
        ("SLURM_STEP_ID", "0"),
        ("SLURM_NTASKS", "2"),
        ("SLURM_NNODES", "1"),
    ]);
    command.envs(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, task.to_string())));
    command
}

fn under_srun(options: &str, script: &str) -> [Finished; 2] {
    [0, 1]
        .map(|task| as_task(shell(options, script), task).start())
        .map(|it| it.finish().succeeds())
}

#[test]
fn any_program_becomes_an_instance_of_the_schedulers_job() {
    let script = "echo $RANK/$WORLD_SIZE $POPDIST_REPLICA_INDEX_OFFSET $MASTER_ADDR:$MASTER_PORT";
    let [first, second] = under_srun("--num-replicas 6", script).map(|it| it.stdout);
    let master = first.strip_prefix("0/2 0 127.0.0.1:2").expect(&first);
    assert_eq!(second, format!("1/2 3 127.0.0.1:2{master}"));
}

#[test]
fn launchers_become_nodes_or_say_that_they_stay_apart() {
    let nodes = format!(
        "--nnodes 2 --nproc-per-node 2 --master-port {}",
        free_port()
    );
    let [_, second] = under_srun(&nodes, "echo $WORLD_SIZE");
    assert_eq!(second.sorted_lines(), ["[2] 4", "[3] 4"]);

    let [first, second] = under_srun("-n 3", "true");
    first.says("srun has started this command 2 times, and each runs a separate job");
    assert_eq!(second.stderr, "");
}

#[test]
fn a_command_typed_in_a_steps_terminal_runs_alone() {
    let mut typed = as_task(poprun("train --max-steps 1 --json"), 0);
    typed
        .env("SLURM_PTY_PORT", "1")
        .env("SLURM_TASK_PID", std::process::id().to_string());
    assert_eq!(typed.run().succeeds().result()["instances"], 1);
}
