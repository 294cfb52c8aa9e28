//! The `bench` job.

use crate::common::{Run, poprun};

#[test]
fn each_size_gets_a_line_with_both_bandwidths() {
    for transport in ["tcp", "shm"] {
        let job = "bench all-reduce --bytes 8,1M --json";
        let line = format!("--num-instances 3 --transport {transport} {job}");
        let finished = poprun(&line).run().succeeds();
        assert_eq!(finished.stdout.lines().count(), 2);
        let result = finished.result();
        assert_eq!(result["bytes"], 1 << 20);
        assert_eq!(result["transport"], transport);
        let figure = |name: &str| result[name].as_f64().unwrap();
        let moved = |bandwidth| (figure(bandwidth) * 1e9 * figure("seconds")).round();
        assert_eq!(moved("algorithm_bandwidth"), 1_048_576.0);
        assert_eq!(moved("bus_bandwidth"), 1_398_101.0);
    }
}

#[test]
fn an_impossible_size_is_one_error() {
    for (size, message) in [
        ("6", "multiple of 4"),
        ("999999999G", "not that much memory"),
    ] {
        let line = format!("--num-instances 2 bench all-reduce --bytes {size}");
        poprun(&line).run().fails_once_with(message);
    }
}
