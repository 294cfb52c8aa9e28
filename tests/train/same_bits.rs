//! The weights depend on the replica count and the seed, and on nothing else.

use std::fs;

use poprun_runtime::Isa;
use sha2::{Digest, Sha256};

use crate::common::poprun;
use crate::harness::{Sandbox, count, hash};

/// Twelve steps make an epoch, whose last batch leaves three of the four replicas without rows.
fn assert_same_on_every_layout(job: &str) {
    let sandbox = Sandbox::new();
    let line =
        |layout: &str| format!("--num-replicas 4 {layout} train --json --max-steps 14 {job}");
    let expected = sandbox.result(&line("--threads 1"));
    for layout in [
        "--threads 2",
        "--num-instances 2 --transport tcp --threads 2",
        "--num-instances 3 --transport tcp",
        "--num-instances 4 --transport shm",
        "--num-instances 2 --ipus-per-replica 2",
    ] {
        let result = sandbox.result(&line(layout));
        for key in ["weights_sha256", "loss", "accuracy"] {
            assert_eq!(result[key], expected[key], "{key} with {layout}");
        }
    }
    for isa in Isa::available().iter().map(Isa::to_string) {
        let mut command = poprun(&line("--num-instances 2"));
        let result = sandbox
            .spawn(command.env("POPRUN_ISA", &isa))
            .finish()
            .succeeds()
            .result();
        assert_eq!(result["isa"], isa);
        assert_eq!(hash(&result), hash(&expected), "{isa}");
    }
    assert_ne!(
        hash(&sandbox.result(&(line("") + " --seed 1"))),
        hash(&expected)
    );
}

#[test]
fn mlp() {
    assert_same_on_every_layout("--model mlp");
}

#[test]
fn cnn() {
    assert_same_on_every_layout("--model cnn");
}

#[test]
fn half_precision_with_stochastic_rounding() {
    assert_same_on_every_layout("--precision f16 --stochastic-rounding");
}

#[test]
fn bf16() {
    assert_same_on_every_layout("--model cnn --precision bf16");
}

#[test]
fn lamb_with_accumulation_clipping_and_a_schedule() {
    assert_same_on_every_layout(
        "--optimizer lamb --batch-size 8 --gradient-accumulation 4 --clip-norm 0.1 --warmup-steps 3 --schedule cosine",
    );
}

#[test]
fn each_option_changes_the_weights() {
    let sandbox = Sandbox::new();
    let mut seen = std::collections::HashMap::new();
    for option in [
        "",
        "--optimizer sgd",
        "--optimizer sgd --momentum 0.9",
        "--optimizer adamw",
        "--optimizer lamb",
        "--learning-rate 0.002",
        "--weight-decay 0.1",
        "--clip-norm 0.01",
        "--warmup-steps 2",
        "--schedule cosine",
        "--precision bf16",
        "--precision f16",
        "--precision f16 --stochastic-rounding",
        "--gradient-accumulation 2",
        "--drop-remainder",
    ] {
        let result = sandbox.result(&format!(
            "train --json --batch-size 500 --epochs 1 {option}"
        ));
        assert_eq!(seen.insert(hash(&result), option), None, "{option}");
    }
}

#[test]
fn a_batch_larger_than_the_data_is_the_whole_data() {
    let sandbox = Sandbox::new();
    let [whole, huge] = [1438, 1_000_000]
        .map(|size| hash(&sandbox.result(&format!("train --json --epochs 2 --batch-size {size}"))));
    assert_eq!(huge, whole);
}

#[test]
fn the_files_of_a_run_do_not_depend_on_the_layout() {
    let sandbox = Sandbox::new();
    let [one, three] = [1, 3].map(|instances| {
        let run = format!("run{instances}");
        let result = sandbox.result(&format!(
            "--num-instances {instances} --num-replicas 4 train --json --epochs 1 --output {run}"
        ));
        let weights = fs::read(sandbox.path(&run).join("model.safetensors")).unwrap();
        assert_eq!(format!("{:x}", Sha256::digest(weights)), hash(&result));
        assert_eq!(result["instances"], instances);
        fs::read(sandbox.checkpoint_path(&run, 12)).unwrap()
    });
    assert!(one == three, "the checkpoints differ");
}

#[test]
fn the_first_command_learns_the_digits() {
    let outcome = Sandbox::new().run("--num-instances 2 --num-replicas 4 train --json");
    let result = outcome.result();
    assert_eq!((outcome.status, outcome.stdout.lines().count()), (0, 1));
    assert!(result["accuracy"].as_f64().unwrap() >= 0.93, "{result}");
    assert_eq!(
        ["steps", "restarts", "resumed_from_step"].map(|key| count(&result, key)),
        [120, 0, 0]
    );
    assert_eq!(
        outcome.stderr.matches("test accuracy").count(),
        11,
        "{}",
        outcome.stderr
    );
    assert!(
        !outcome.stderr.contains(['\r', '\x1b']),
        "a pipe gets plain lines"
    );
}

fn fashion_mnist_accuracy(job: &str) -> f64 {
    let layout = "--num-instances 2 --num-replicas 4";
    let data = "--data /usr/share/datasets/fashion-mnist --epochs 3";
    let sandbox = Sandbox::new();
    let running = sandbox.start(&format!("{layout} train --json {data} {job}"));
    // On a busy machine, all three epochs would outlast one wait.
    (1..=3).for_each(|epochs| running.wait_for_output("test accuracy", epochs));
    let result = running.finish().succeeds().result();
    println!("{job}: {result}");
    result["accuracy"].as_f64().unwrap()
}

#[test]
#[ignore = "needs Debian's dataset-fashion-mnist"]
fn fashion_mnist_mlp_in_every_precision() {
    let full = fashion_mnist_accuracy("--model mlp");
    assert!(full >= 0.855);
    assert!((full - fashion_mnist_accuracy("--precision bf16")).abs() <= 0.005);
    assert!((full - fashion_mnist_accuracy("--precision f16 --stochastic-rounding")).abs() <= 0.01);
}

#[test]
#[ignore = "needs Debian's dataset-fashion-mnist"]
fn fashion_mnist_cnn() {
    assert!(fashion_mnist_accuracy("--model cnn") >= 0.885);
}

#[test]
fn augmented_files_on_any_layout_and_across_a_resume() {
    let sandbox = Sandbox::new();
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/worker/tests/data/fixtures");
    for code in 2..=8 {
        let (class, name) = (
            sandbox.path(&format!("images/{}", code % 2)),
            format!("orientation_{code}.jpg"),
        );
        fs::create_dir_all(&class).unwrap();
        fs::copy(format!("{fixtures}/{name}"), class.join(name)).unwrap();
    }
    let line = |layout: &str, more: &str| {
        let job = "--data images --resize 10 --crop 8 --batch-size 1 --gradient-accumulation 2";
        format!("--num-replicas 3 {layout} train --json {job} --epochs 3 {more}")
    };
    let run = |layout, more| hash(&sandbox.result(&line(layout, more)));
    let expected = run("--threads 1", "--augment flip,crop");
    assert_eq!(run("-n 2 --threads 2", "--augment crop,flip"), expected);
    assert_ne!(run("", "--augment flip"), expected);
    run("-n 3", "--augment flip,crop --output run --max-steps 3");
    let changed = sandbox.run(&line("", "--output run --resume"));
    changed.fails_once_with("augmentation was crop,flip");
    assert_eq!(
        run("", "--augment flip,crop --output run --resume"),
        expected
    );
}
