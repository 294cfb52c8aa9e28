//! `poprun-rs status` and `--output-timeout`. The Python tests have the stacks.

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::common::{Run, poprun, wait_for};
use crate::hosts::over;
use crate::{free_port, in_shell, shell};

fn column(status: &Value, name: &str) -> Value {
    Value::from_iter(
        status["instances"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it[name].clone()),
    )
}

#[test]
fn each_instance_is_shown_with_its_host_state_and_last_line() {
    let script = r#"printf 'old\n\033[31mup\033[0m %s\n' $RANK
        case $RANK in 0) while :; do :; done;; 3) exit;; *) exec sleep 600;; esac"#;
    let job = in_shell(over("a,b", "-n 4 --timeout 600"), script).start();
    job.wait_for_output("up", 4);
    let stopped = job.instance(2, 0);
    kill(stopped, Signal::SIGSTOP).unwrap();
    let status = wait_for("the states", || {
        let status = poprun(&format!("status --json {stopped}"))
            .run()
            .succeeds()
            .result();
        let states = json!(["running", "sleeping", "stopped", "exited"]);
        (column(&status, "state") == states).then_some(status)
    });
    assert_eq!(status["pid"], job.pid().as_raw());
    assert_eq!(column(&status, "host"), json!(["a", "a", "b", "b"]));
    assert_eq!(column(&status, "pid")[2], stopped.as_raw());
    assert!(column(&status, "memory_bytes")[1].as_u64().unwrap() > 100_000);

    let text = poprun(&format!("status --stacks {}", job.pid()))
        .run()
        .succeeds()
        .stdout;
    assert!(
        text.contains("ago: up 1\n") && text.contains("exited (0)"),
        "{text}"
    );
    assert!(text.ends_with("No instance runs Python code.\n"), "{text}");
}

#[test]
fn any_node_shows_the_whole_job_and_its_collective() {
    let port = free_port();
    let script = "echo up; [ $RANK = 0 ] && exec sleep 600; exec $POPRUN train";
    let node = |rank| {
        shell(
            &format!("--nnodes 2 --node-rank {rank} --master-port {port}"),
            script,
        )
        .start()
    };
    let nodes = [node(0), node(1)];
    nodes[1].wait_for_output("up", 1);
    wait_for("the rendezvous", || {
        let status = poprun(&format!("status --json {}", nodes[1].pid()))
            .run()
            .succeeds()
            .result();
        (column(&status, "collective") == json!([null, "the rendezvous"])).then_some(())
    });
}

#[test]
fn a_process_outside_any_job_is_named() {
    poprun("status 1")
        .run()
        .exits_with(1)
        .says("process 1 is in no job");
}

#[test]
fn a_job_that_prints_nothing_fails_and_one_talker_keeps_it_alive() {
    let job = shell("-n 2 --output-timeout 1", "exec sleep 600").run();
    job.exits_with(1)
        .fails_once_with("it printed nothing for 1 s (--output-timeout)");

    let script = "[ $RANK = 0 ] && exec sleep 600; while echo; do sleep 0.1; done";
    let options = format!(
        "-n 2 --only-output-from-instance 0 --output-timeout {}",
        crate::TIMEOUT
    );
    let job = shell(&options, script).start();
    job.instance(1, 0);
    shell(
        &format!("--output-timeout {}", crate::TIMEOUT + 1),
        "exec sleep 600",
    )
    .run()
    .exits_with(1);
    job.signal(Signal::SIGTERM);
    assert_eq!(job.finish().exits_with(143).stderr, "");
}
