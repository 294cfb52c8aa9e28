//! Several hosts, reached through OpenSSH.

use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use nix::sys::termios::tcgetattr;

use crate::common::{BINARY, Run, wait_for};
use crate::network::Network;
use crate::{TORCH_DDP, TRAINING, assert_same_weights, peer};

const WITH_A_DAEMON: [&str; 3] = ["sh", "-c", "setsid sh -c 'echo up; exec sleep 600' & wait"];

#[test]
#[ignore = "needs root and sshd"]
fn two_hosts_give_the_weights_of_one() {
    let network = Network::new();
    for (hosts, instances) in [("a,b", 4), ("localhost,b", 3), ("a,front", 2)] {
        assert_same_weights(
            network
                .poprun(&format!("--host {hosts} -n {instances} {TRAINING}"))
                .run(),
            instances,
        );
    }
}

#[test]
#[ignore = "needs root and sshd"]
fn arguments_and_the_folder_arrive_as_they_are() {
    let network = Network::new();
    let argument = "it's \"$HOME\"\n`x` *";
    let script = r#"printf '%s|%s|%s' "$(hostname)" "$PWD" "$0""#;
    let job = network
        .poprun("--host b --no-tags sh -c")
        .args([script, argument])
        .run()
        .succeeds();
    assert_eq!(
        job.stdout,
        format!("b|{}|{argument}", network.folder().display())
    );
}

#[test]
#[ignore = "needs root and sshd"]
fn the_subnet_picks_the_network_that_carries_the_data() {
    let network = Network::new();
    assert_same_weights(
        network
            .poprun(&format!(
                "--host a,b -n 2 --host-subnet 198.51.100.0/24 {TRAINING}"
            ))
            .run(),
        2,
    );
    assert!(network.bytes_received("b", "eth1") > 20 * network.bytes_received("b", "eth0"));
    let elsewhere = network
        .poprun("--host a,b -n 2 --host-subnet 192.0.2.2/32 true")
        .run();
    elsewhere.fails_once_with("on host b, it has no address in --host-subnet");
}

#[test]
#[ignore = "needs root and sshd"]
fn a_host_that_is_not_ready_when_another_fails_keeps_no_process() {
    let network = Network::new();
    let drop_packets_to_front = "neigh add 198.51.100.1 lladdr 02:00:00:00:00:01 dev eth1";
    network
        .on("a", "ip", drop_packets_to_front)
        .run()
        .succeeds();
    // When b fails, a is still logging in, or looks in vain for the way to the launcher.
    for slow_host in ["a", "b"] {
        let wrapper = network.folder().join(format!("slow-on-{slow_host}"));
        let script = format!(
            r#"#!/bin/sh
            [ $(hostname) = {slow_host} ] && sleep 0.3
            [ $(hostname) = a ] && exec '{BINARY}' "$@""#
        );
        std::fs::write(&wrapper, script).unwrap();
        std::fs::set_permissions(&wrapper, PermissionsExt::from_mode(0o755)).unwrap();
        let mut launcher =
            network.poprun("--host a,b -n 2 --host-subnet 198.51.100.0/24 --remote-binary");
        let job = launcher.arg(wrapper).arg("true").run();
        job.exits_with(1).says("host b ");
    }
}

#[test]
#[ignore = "needs root and sshd"]
fn a_host_whose_link_dies_is_named_and_cleans_up_by_itself() {
    let network = Network::new();
    let job = network
        .poprun("--host a,b -n 2 --timeout 5")
        .args(WITH_A_DAEMON)
        .start();
    job.wait_for_output("up", 2);
    network.cut("b");
    job.wait_for_output("host b (instance 1) failed: it was silent", 1);
    wait_for("every host to clean up", || {
        job.processes().is_empty().then_some(())
    });
    job.finish().exits_with(1);
}

#[test]
#[ignore = "needs root and sshd"]
fn training_carries_on_without_the_host_of_instance_0() {
    let training = "--num-replicas 4 train --epochs 30 --checkpoint-every 5 --json";
    let network = Network::new();
    let job = network
        .poprun(&format!(
            "--host a,b -n 4 --timeout 5 --max-restarts 1 --min-instances 2 {training}"
        ))
        .start();
    job.wait_for_output("epoch", 4);
    network.cut("a");
    wait_for("every host to clean up", || {
        job.processes().is_empty().then_some(())
    });
    let result = job.finish().succeeds().says("host a ").result();
    assert_eq!(
        (&result["instances"], &result["restarts"]),
        (&2.into(), &1.into())
    );
    assert!(result["resumed_from_step"].as_u64().unwrap() > 0);
    assert_eq!(
        result["weights_sha256"],
        network.poprun(training).run().succeeds().result()["weights_sha256"]
    );
}

#[test]
#[ignore = "needs root and sshd"]
fn nothing_outlives_a_launcher_that_is_killed() {
    let network = Network::new();
    let job = network
        .poprun("--host a,b -n 2 --timeout 1000")
        .args(WITH_A_DAEMON)
        .start();
    job.wait_for_output("up", 2);
    job.signal(Signal::SIGKILL);
    job.finish().exits_with(-9);
}

#[test]
#[ignore = "needs root and sshd"]
fn a_host_that_is_unreachable_or_lacks_the_binary_is_named() {
    let network = Network::new();
    network
        .on("b", "mount", "--bind /dev/null")
        .arg(BINARY)
        .run()
        .succeeds();
    let launch = |options: &str| {
        network
            .poprun(&format!("--host a,b -n 2 {options} echo started"))
            .start()
    };
    let names_b = |job: crate::common::Running| {
        wait_for("every host to clean up", || {
            job.processes().is_empty().then_some(())
        });
        let job = job.finish().exits_with(1).says("host b ");
        assert_eq!(job.stdout, "");
        job
    };
    names_b(launch("")).says("poprun-rs: not found");
    network.cut("b");
    // Logging in to the other host has to fit in this time too.
    names_b(launch("--timeout 10"));
}

#[test]
#[ignore = "needs root and sshd"]
fn the_terminal_is_as_it_was_after_a_normal_end_and_after_ctrl_c() {
    let network = Network::new();
    for (typed, status) in [(&b"a line\n"[..], 0), (b"\x03", 130)] {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let before = tcgetattr(&terminal.slave).unwrap();
        let mut launcher = network.on("front", "setsid", "--ctty --wait");
        launcher.args([BINARY, "--host", "a", "sh", "-c", "echo up; read line"]);
        let job = launcher.stdin(terminal.slave.try_clone().unwrap()).start();
        job.wait_for_output("up", 1);
        nix::unistd::write(&terminal.master, typed).unwrap();
        job.finish().exits_with(status);
        assert_eq!(tcgetattr(&terminal.slave).unwrap(), before);
    }
}

#[test]
#[ignore = "needs root"]
fn a_launcher_on_each_node_gives_the_same_weights() {
    let network = Network::new();
    let node = |(host, rank)| {
        let line =
            format!("--nnodes 2 --node-rank {rank} --master-addr a --nproc-per-node 2 {TRAINING}");
        network.on(host, BINARY, &line).start()
    };
    let [second, first] = [("b", 1), ("a", 0)].map(node);
    assert_same_weights(first.finish(), 4);
    second.finish().succeeds();
}

#[test]
#[ignore = "needs root, sshd and PyTorch"]
fn pytorch_runs_across_hosts_over_ssh_and_without() {
    let network = Network::new();
    let python = peer("env/bin/python");
    let over_ssh = network
        .poprun("--host a,b -n 2 --no-tags")
        .arg(&python)
        .args(TORCH_DDP)
        .run()
        .succeeds();
    let node = |(host, rank)| {
        let line = format!(
            "--no-tags --nnodes 2 --node_rank {rank} --master_addr 192.0.2.2 --master_port 29501"
        );
        network
            .on(host, BINARY, &line)
            .args(TORCH_DDP)
            .env("PYTHON_EXEC", &python)
            .start()
    };
    let [first, _] = [("a", 0), ("b", 1)]
        .map(node)
        .map(|node| node.finish().succeeds());
    assert_eq!(
        first.result()["weights_sha256"],
        over_ssh.result()["weights_sha256"]
    );
}
