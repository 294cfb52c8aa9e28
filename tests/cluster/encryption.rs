//! What somebody in the wire between two hosts can see and do.

use crate::common::{BINARY, Finished, Run};
use crate::network::Network;
use crate::peer;

/// It travels from launcher to launcher, from instance to coordinator, and between instances.
const SECRET_TEXT: &str = "epoch count";
const TRAINING: &str = "--num-replicas 2 train --json --max-steps 5";

/// Trains on `front` and `b`, with a relay in `b`'s only link, and returns all that crossed it.
fn train_through_relay(options: &str, frame_to_change: &str) -> (Finished, Vec<u8>) {
    let network = Network::new();
    network.cut("b");
    for setting in [
        "add inner up type veth peer name outer",
        "set outer up master switch0",
    ] {
        network
            .on_switch("ip", &format!("link {setting}"))
            .run()
            .succeeds();
    }
    let (script, record) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/relay.py"),
        network.folder().join("record"),
    );
    let mut relay = network.on_switch(peer("env/bin/python"), "");
    relay
        .args([script, "port3-0", "inner"])
        .arg(&record)
        .args(frame_to_change.split_whitespace());
    let relay = relay.start();
    relay.wait_for_output("ready", 1);
    let line =
        format!("--nnodes 2 --rdzv-endpoint front:29400 --rdzv-id unheard-of {options} {TRAINING}");
    let [first, second] = ["front", "b"].map(|host| network.on(host, BINARY, &line).start());
    second.finish();
    (first.finish(), std::fs::read(record).unwrap())
}

fn has(record: &[u8], text: &str) -> bool {
    record.windows(text.len()).any(|it| it == text.as_bytes())
}

/// Gradients have many zeros, and so would hardly pass for noise.
fn share_of_zeros(record: &[u8]) -> f64 {
    record.iter().filter(|&&byte| byte == 0).count() as f64 / record.len() as f64
}

#[test]
#[ignore = "needs root and Python"]
fn a_relay_reads_nothing_unless_encryption_is_off() {
    let [(plain, clear), (encrypted, sealed)] =
        ["--encrypt off", ""].map(|it| train_through_relay(it, ""));
    let encrypted = encrypted
        .succeeds()
        .says("anyone who reaches port 29400 may join");
    assert_eq!(
        plain.succeeds().result()["weights_sha256"],
        encrypted.result()["weights_sha256"]
    );
    for text in [SECRET_TEXT, "unheard-of"] {
        assert!(has(&clear, text) && !has(&sealed, text), "{text}");
    }
    assert!(
        sealed.len() > 1 << 20 && share_of_zeros(&sealed) < 0.02 && share_of_zeros(&clear) > 0.05
    );
}

#[test]
#[ignore = "needs root and Python"]
fn a_byte_that_a_relay_flips_is_an_error() {
    let (job, _) = train_through_relay("", "20");
    job.fails_once_with("bytes were changed on the way from instance");
}
