//! Hosts with disks of their own, and hosts that share one.

use std::fs;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::{BINARY, Finished, poprun, stat_fields};
use crate::harness::{SMALL, Sandbox, count, file_names, hash};

const JOB: &str = "--epochs 6 --checkpoint-every 20 --keep-best --output run";

/// Three "hosts" on this machine. Their instances work in the folder `disk`, in which `$HOST` is
/// the host's name.
fn on_three_hosts(sandbox: &Sandbox, launch: &str, disk: &str, options: &str) -> Command {
    fs::write(sandbox.path("rsh"), "HOST=$1 exec sh -c \"$2\"").unwrap();
    let mut command = poprun(&format!(
        "--host a,b,c --num-instances 3 --num-replicas 4 --no-tags {launch}"
    ));
    let script = format!("mkdir -p {disk}; cd {disk}; exec \"$0\" {SMALL} {JOB} {options}");
    command.args(["--rsh", "sh rsh", "sh", "-c", &script, BINARY]);
    command
}

fn run_on_own_disks(sandbox: &Sandbox, options: &str) -> Finished {
    sandbox
        .spawn(&mut on_three_hosts(sandbox, "", "$HOST", options))
        .finish()
}

fn undisturbed(sandbox: &Sandbox) -> String {
    hash(&sandbox.result(&format!("--num-replicas 4 {SMALL} {JOB}")))
}

#[test]
fn the_newest_good_checkpoint_is_sent_to_the_hosts_that_lack_it() {
    let sandbox = Sandbox::new();
    let run = |options| run_on_own_disks(&sandbox, options);
    run("--max-steps 100").succeeds();
    fs::remove_dir_all(sandbox.path("a")).unwrap();
    fs::write(sandbox.checkpoint_path("b/run", 100), "damaged").unwrap();

    assert_eq!(
        count(
            &run("--max-steps 100 --resume").result(),
            "resumed_from_step"
        ),
        100
    );
    for file in [
        "checkpoints/step-000000100.safetensors",
        "best.safetensors",
        "model.safetensors",
    ] {
        let [a, b, c] = ["a", "b", "c"]
            .map(|host| fs::read(sandbox.path(&format!("{host}/run/{file}"))).unwrap());
        assert!(a == c && b == c, "{file}");
    }
    assert_eq!(hash(&run("--resume").result()), undisturbed(&sandbox));
    for run in ["a/run", "b/run", "c/run"] {
        sandbox.assert_each_step_once(run, 540);
    }
}

#[test]
fn the_first_host_is_lost_with_its_disk() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.spawn(&mut on_three_hosts(
        &sandbox,
        "--max-restarts 1 --min-instances 2",
        "$HOST",
        "",
    ));
    let victim = job.instance(0, 0);
    let saved = sandbox.await_checkpoint(&mut job, "c/run", 60);
    kill(victim, Signal::SIGSTOP).unwrap();
    fs::rename(sandbox.path("a/run"), sandbox.path("a/lost")).unwrap();
    kill(victim, Signal::SIGKILL).unwrap();
    let result = job.finish().succeeds().result();
    assert_eq!(
        (count(&result, "instances"), hash(&result)),
        (2, undisturbed(&sandbox))
    );
    assert!(count(&result, "resumed_from_step") >= saved);
    sandbox.assert_each_step_once("b/run", 540);
}

#[test]
fn hosts_that_share_a_disk_elect_one_writer() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.spawn(&mut on_three_hosts(&sandbox, "", "shared", ""));
    sandbox.await_checkpoint(&mut job, "shared/run", 20);
    let private = sandbox.path("shared/run/.writer");
    let writers = file_names(&private)
        .into_iter()
        .filter(|name| private.join(name).is_dir());
    assert!(writers.count() <= 1);
    assert_eq!(
        hash(&job.finish().succeeds().result()),
        undisturbed(&sandbox)
    );
    sandbox.assert_each_step_once("shared/run", 540);
}

#[test]
fn hosts_with_different_data_find_out_before_the_first_step() {
    let sandbox = Sandbox::new();
    for (host, value) in [("a", 1), ("b", 1), ("c", 2)] {
        fs::create_dir(sandbox.path(host)).unwrap();
        fs::write(
            sandbox.path(host).join("data.csv"),
            format!("x,label\n0,0\n{value},1\n0,0\n1,1\n"),
        )
        .unwrap();
    }
    let mut command = on_three_hosts(
        &sandbox,
        "",
        "$HOST",
        "--model mlp --data data.csv --holdout 0.5",
    );
    sandbox
        .spawn(&mut command)
        .finish()
        .fails_once_with("instance 2 does not have the data of instance 0");
}

#[test]
fn one_host_with_a_checkpoint_is_enough_and_none_is_a_refusal_on_all() {
    let sandbox = Sandbox::new();
    let run = |options| run_on_own_disks(&sandbox, options);
    let remove = |folder: &str| fs::remove_dir_all(sandbox.path(folder)).unwrap();
    run("--max-steps 2").succeeds();
    remove("a/run/checkpoints");
    remove("c/run/checkpoints");
    let resumed = run("--max-steps 3 --resume").succeeds().result();
    assert_eq!(count(&resumed, "resumed_from_step"), 2);

    ["a/run", "b/run", "c/run/checkpoints"]
        .into_iter()
        .for_each(remove);
    let before = sandbox.contents("c/run");
    run("--max-steps 3 --resume").fails_once_with("it has no checkpoint");
    assert!(sandbox.contents("c/run") == before);
}

#[test]
fn no_host_overwrites_its_run_when_another_cannot_start() {
    let sandbox = Sandbox::new();
    let run = || run_on_own_disks(&sandbox, "--max-steps 2 --overwrite");
    run().succeeds();
    let before = sandbox.contents("a/run");
    let lock = fs::File::open(sandbox.path("c/run/.writer/lock")).unwrap();
    lock.lock().unwrap();
    run().fails_once_with("another job is writing");
    assert!(sandbox.contents("a/run") == before);
}

#[test]
fn a_shared_folder_stays_locked_when_its_writers_host_is_lost() {
    let sandbox = Sandbox::new();
    let launch = "--max-restarts 1 --min-instances 2";
    let mut job = sandbox.spawn(&mut on_three_hosts(&sandbox, launch, "shared", ""));
    let instances = [0, 1, 2].map(|index| job.instance(index, 0));
    sandbox.await_checkpoint(&mut job, "shared/run", 20);
    let has_the_lock = |instance: &Pid| {
        let open = fs::read_dir(format!("/proc/{instance}/fd")).unwrap();
        open.filter_map(|file| fs::read_link(file.ok()?.path()).ok())
            .any(|path| path.ends_with(".writer/lock"))
    };
    let writer = instances.into_iter().find(has_the_lock).unwrap();
    let agent = stat_fields(writer).unwrap()[1].parse().unwrap();
    // The job cannot regroup, and so take the lock anew, while this one is stopped.
    let bystander = instances.into_iter().find(|&it| it != writer).unwrap();
    kill(bystander, Signal::SIGSTOP).unwrap();
    kill(Pid::from_raw(agent), Signal::SIGKILL).unwrap();
    job.wait_for_output("restart 1 of 1", 1);

    sandbox
        .run(&format!(
            "{SMALL} --max-steps 1 --output shared/run --overwrite"
        ))
        .fails_once_with("another job is writing");
    kill(bystander, Signal::SIGCONT).unwrap();
    job.finish().succeeds();
    sandbox.assert_each_step_once("shared/run", 540);
}
