//! A table of house prices, with a city, a True/False column and gaps, from training to prediction.

use std::fs;

use serde_json::Value;

use crate::harness::{Sandbox, hash};

const TRAIN: &str = "train --json --label price --task regression --standardize";

fn houses() -> Sandbox {
    let sandbox = Sandbox::new();
    let fixtures = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/worker/tests/data/table_fixtures"
    );
    std::os::unix::fs::symlink(fixtures, sandbox.path("houses")).unwrap();
    sandbox
}

fn last_numbers(sandbox: &Sandbox, file: &str) -> Vec<f64> {
    let text = fs::read_to_string(sandbox.path(file)).unwrap();
    let last = |line: &str| line.rsplit(',').next().unwrap().parse().unwrap();
    text.lines().skip(1).map(last).collect()
}

#[test]
fn every_format_gives_one_hash_and_says_what_was_done() {
    let sandbox = houses();
    let hashes = [
        (1, "pandas.csv"),
        (2, "polars.parquet"),
        (2, "pandas.jsonl"),
    ]
    .map(|(n, file)| {
        let line = format!("-n {n} --num-replicas 2 {TRAIN} --epochs 1 --data houses/{file}");
        let job = sandbox.run(&line).succeeds();
        for note in [
            "city: categories",
            "garden: True and False",
            "price: standardized",
        ] {
            assert_eq!(job.stderr.matches(note).count(), 1, "{}", job.stderr);
        }
        hash(&job.result())
    });
    assert!(hashes.iter().all(|hash| *hash == hashes[0]), "{hashes:?}");
}

#[test]
fn a_run_scores_as_scikit_learn_does_and_predicts_in_the_tables_units() {
    let sandbox = houses();
    sandbox.result(&format!(
        "{TRAIN} --data houses/pandas.parquet --output run"
    ));
    let scored = sandbox.result("evaluate --json --model run --data houses/test.csv");
    let mse = scored["mse"].as_f64().unwrap();
    let peer = fs::read(sandbox.path("houses/scikit_learn.json")).unwrap();
    let peer = serde_json::from_slice::<Value>(&peer).unwrap()["rmse"]
        .as_f64()
        .unwrap();
    assert!(mse.sqrt() < 1.1 * peer, "{} against {peer}", mse.sqrt());

    sandbox.result("-n 2 predict --json --model run --data houses/test.csv --output out.csv");
    let [predicted, prices] = ["out.csv", "houses/test.csv"].map(|it| last_numbers(&sandbox, it));
    let errors = predicted.iter().zip(&prices).map(|(a, b)| (a - b).powi(2));
    let ratio = errors.sum::<f64>() / prices.len() as f64 / mse;
    assert!((ratio - 1.0).abs() < 1e-4, "{ratio}");

    // Training on from the run keeps its scales, whatever the new rows' own are.
    sandbox.result("train --json --model run --data houses/test.csv --task regression --max-steps 0 --output more");
    let again = sandbox.result("evaluate --json --model more --data houses/test.csv");
    assert_eq!(again["mse"], scored["mse"]);
}
