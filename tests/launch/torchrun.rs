//! torchrun's spellings and signals. The Python tests run lines under both launchers.

use nix::sys::signal::Signal;

use crate::common::{Run, poprun};
use crate::{UP_AND_WAIT, shell};

#[test]
fn variables_give_options_that_the_line_lacks() {
    let variables = [
        ("PET_NPROC_PER_NODE", "2"),
        ("PET_ROLE", "unused"),
        ("PET_STANDALONE", "1"),
    ];
    let job = shell("--rol given", "echo $WORLD_SIZE $ROLE_NAME")
        .envs(variables)
        .run();
    assert_eq!(
        job.succeeds().sorted_lines(),
        ["[0] 2 given", "[1] 2 given"]
    );

    let job = shell("-n 1", "echo $WORLD_SIZE").envs(variables).run();
    assert_eq!(job.succeeds().stdout, "[0] 1\n");

    let job = poprun("train --max-steps 1 --json").envs(variables).run();
    assert_eq!(job.succeeds().result()["instances"], 2);
}

#[test]
fn a_bad_variable_or_prefix_is_named() {
    poprun("true")
        .env("PET_NNODES", "many")
        .run()
        .exits_with(2)
        .says("PET_NNODES has an invalid value");
    poprun("true")
        .env("PET_MODULE", "yes")
        .run()
        .exits_with(2)
        .says("PET_MODULE");
    poprun("--master 1 true")
        .run()
        .exits_with(2)
        .says("could be --master-addr or --master-port");
}

#[test]
fn the_programs_own_words_are_left_alone() {
    let job = poprun("--no-tags -vn1 echo --nproc -np ${local_rank}").run();
    assert_eq!(job.succeeds().stdout, "--nproc -np ${local_rank}\n");
}

#[test]
fn gpus_are_counted_as_the_program_would_see_them() {
    let with = |list| {
        shell("--nproc-per-node gpu", "echo")
            .env("CUDA_VISIBLE_DEVICES", list)
            .run()
    };
    assert_eq!(with("2,0,5").succeeds().stdout.lines().count(), 3);
    with("-1").exits_with(2).says("finds no GPU");
}

#[test]
fn sigquit_is_passed_on() {
    let job = shell(
        "-n 2",
        &format!("trap 'echo quit; exit' QUIT; {UP_AND_WAIT}"),
    )
    .start();
    job.wait_for_output("up", 2);
    job.signal(Signal::SIGQUIT);
    assert_eq!(job.finish().stdout.matches("quit").count(), 2);
}

#[test]
fn a_torchrun_line_outlasts_the_usual_grace_period() {
    let script = format!("trap 'sleep 6; echo saved; exit 0' TERM; {UP_AND_WAIT}");
    let job = shell("--nproc-per-node 1", &script).start();
    job.wait_for_output("up", 1);
    job.signal(Signal::SIGTERM);
    assert!(job.finish().succeeds().stdout.contains("saved"));
}
