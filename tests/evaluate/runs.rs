//! Run folders and Keras files as `--model`.

use std::path::Path;

use super::*;

fn fixture(path: &str) -> Vec<u8> {
    fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("worker/tests")
            .join(path),
    )
    .unwrap()
}

#[test]
fn a_run_scores_as_it_did_in_training() {
    let workspace = Workspace::new(0);
    let trained = workspace.result("--num-instances 2 train --model cnn --epochs 1 --output run");
    let alone = scores(workspace.result("evaluate --model run"));
    assert_eq!(
        (&alone["samples"], &alone["accuracy"]),
        (&json!(359), &trained["accuracy"])
    );
    for line in ["evaluate --model run", "evaluate --model run/model.onnx"] {
        assert_eq!(
            scores(workspace.result(&format!("{} {line}", LAYOUTS[2]))),
            alone
        );
    }
    workspace.write(
        "run/model.safetensors",
        &workspace.read("run/model.safetensors")[..1000],
    );
    workspace
        .run("--num-instances 2 evaluate --model run")
        .fails_once_with("model.safetensors");
}

#[test]
fn bf16_scores_and_predicts_alike_on_any_layout_and_batch_size() {
    let workspace = Workspace::new(0);
    let trained = workspace.result("train --model cnn --epochs 1 --precision bf16 --output run");
    let evaluate = |line: &str| scores(workspace.result(line));
    let short = evaluate("evaluate --model run --precision bf16");
    assert_eq!(short["accuracy"], trained["accuracy"]);
    assert_ne!(short["loss"], evaluate("evaluate --model run")["loss"]);
    let line = format!(
        "{} evaluate --model run --precision bf16 --batch-size 1",
        LAYOUTS[2]
    );
    assert_eq!(evaluate(&line), short);
    let [full, short, spread] = [
        ("", "f32"),
        ("", "bf16"),
        (LAYOUTS[2], "bf16 --batch-size 5"),
    ]
    .map(|(layout, precision)| {
        workspace.result(&format!(
            "{layout} predict --model run --output scores.npy --precision {precision}"
        ));
        workspace.read("scores.npy")
    });
    assert!(short != full && short == spread);
}

#[test]
fn a_run_remembers_its_columns_and_classes() {
    let workspace = Workspace::new(0);
    workspace.write(
        "train.csv",
        format!(
            "up;down;Sorte\n{}",
            "1,5;0;=2+2\n0;1,5;\"b, c\"\n".repeat(20)
        ),
    );
    workspace.write("new.csv", "id,down,up\nA,1.5,0\nB,0,1.5\n");
    workspace
        .run("train --data train.csv --label sorte --output run")
        .succeeds();
    workspace
        .run("predict --model run --data new.csv --output out.csv")
        .succeeds();
    let lines = workspace.lines("out.csv");
    assert!(
        lines[1].starts_with("0,\"b, c\",0.") && lines[2].starts_with("1,'=2+2,0."),
        "{lines:?}"
    );
    let result = workspace.result("evaluate --model run --data train.csv");
    assert_eq!(
        json!([result["correct"], result["class_names"]]),
        json!([40, ["=2+2", "b, c"]])
    );
}

/// This text is never changed: every later release must read it.
const RUN_INFO_VERSION_1: &str = r#"{
    "format_version": 1,
    "model": "mlp",
    "data": {
        "task": "classification",
        "input_shapes": [[2]],
        "input_channels": [null],
        "class_names": ["cat", "dog"],
        "columns": {"features": ["a", "b"], "labels": ["kind"]},
        "preparation": {
            "resize": null, "crop": null, "scale": 0.5, "mean": [1.0, 2.0], "std": [4.0],
            "channels": null
        }
    }
}"#;

#[test]
fn a_run_folder_of_version_1_is_read_and_a_newer_one_refused() {
    let workspace = Workspace::new(0);
    workspace.write("pets.csv", "a,b,kind\n9,0,cat\n0,9,dog\n");
    workspace
        .result("train --data pets.csv --label kind --scale 0.5 --mean 1,2 --std 4 --output run");
    let evaluate = "evaluate --model run --data pets.csv";
    let expected = scores(workspace.result(evaluate));

    workspace.write("run/run.json", RUN_INFO_VERSION_1);
    assert_eq!(scores(workspace.result(evaluate)), expected);

    workspace.write("run/run.json", RUN_INFO_VERSION_1.replace(r#""cat", "#, ""));
    workspace
        .run(evaluate)
        .fails_once_with("run.json has 1 names, and the model 2 classes");

    workspace.write("run/run.json", r#"{"format_version": 7}"#);
    for line in [evaluate, "report run"] {
        workspace.run(line).fails_once_with("format version 7");
    }
}

#[test]
fn predictions_for_images_carry_their_file_names() {
    let workspace = Workspace::new(0);
    workspace.write("images/dark/a.png", fixture("data/fixtures/mode_1.png"));
    workspace.write(
        "images/light/b,c.jpg",
        fixture("data/fixtures/mode_CMYK.jpg"),
    );
    workspace
        .run("train --data images --resize 6 --output run")
        .succeeds();
    workspace
        .run("--num-instances 2 predict --model run --data images --output out.csv")
        .succeeds();
    let lines = workspace.lines("out.csv");
    assert_eq!(lines[0], "file,class,score");
    assert!(
        lines[1].starts_with("dark/a.png,dark,")
            && lines[2].starts_with("\"light/b,c.jpg\",light,"),
        "{lines:?}"
    );
}

#[test]
fn the_example_agrees_with_the_job_on_a_keras_model_and_cifar_batches() {
    let workspace = Workspace::new(0);
    workspace.write("saved_model.h5", fixture("keras/fixtures/cifar_2.h5"));
    let record = |sample: usize| {
        (0..3073).map(move |index| if index == 0 { sample % 10 } else { sample * index / 99 } as u8)
    };
    workspace.write(
        "cifar-10-batches-bin/test_batch.bin",
        Vec::from_iter((0..150).flat_map(record)),
    );
    let job = "--num-instances 2 evaluate --model saved_model.h5 --data cifar-10-batches-bin --drop-remainder";
    let printed = workspace.run(job).succeeds().stdout;
    let summary = printed.lines().last().unwrap();
    assert!(summary.contains(" of 128)"), "{printed}");

    // `cargo test` builds the examples, but `cargo test --test evaluate` does not.
    let example = Path::new(common::BINARY)
        .with_file_name("examples")
        .join("evaluate");
    let finished = poprun("--num-instances 2 --")
        .arg(example)
        .current_dir(workspace.path(""))
        .run()
        .succeeds();
    assert!(
        finished.stdout.contains(&format!("{summary}; 22 unscored")),
        "{}",
        finished.stdout
    );
}

#[test]
#[ignore = "needs Debian's dataset-fashion-mnist"]
fn fashion_mnist_scores_alike_on_any_layout() {
    let (workspace, data) = (
        Workspace::new(0),
        "--data /usr/share/datasets/fashion-mnist",
    );
    let trained = workspace.result(&format!("train {data} --max-steps 200 --output run"));
    let results = LAYOUTS
        .map(|layout| scores(workspace.result(&format!("{layout} evaluate --model run {data}"))));
    assert!(results.iter().all(|result| *result == results[0]));
    assert_eq!(results[0]["accuracy"], trained["accuracy"]);
    let matrix: Vec<Vec<u64>> =
        serde_json::from_value(results[0]["confusion_matrix"].clone()).unwrap();
    assert_eq!(
        Vec::from_iter(matrix.iter().map(|row| row.iter().sum::<u64>())),
        [1000; 10]
    );
}

#[test]
fn the_best_weights_are_taken_by_an_option() {
    let workspace = Workspace::new(0);
    workspace.result("train --epochs 2 --keep-best --output run");
    // A step with a huge rate ruins the final weights.
    let last =
        workspace.result("train --epochs 3 --keep-best --learning-rate 5 --output run --resume");
    let second = workspace.result("train --epochs 2 --output two");
    assert!(last["accuracy"].as_f64() < second["accuracy"].as_f64());

    let accuracy = |line: &str| workspace.result(line)["accuracy"].take();
    assert_eq!(
        accuracy("evaluate --model run --weights final"),
        last["accuracy"]
    );
    assert_eq!(
        accuracy("-n 2 evaluate --model run --weights best"),
        second["accuracy"]
    );
    let tuned = workspace.result("train --model run --weights best --max-steps 0");
    assert_eq!(tuned["weights_sha256"], second["weights_sha256"]);
    workspace.result("predict --model run --weights best --output best.npy");
    workspace.result("predict --model two --output two.npy");
    assert_eq!(workspace.read("best.npy"), workspace.read("two.npy"));

    for (model, message) in [
        ("two", "--keep-best"),
        ("model.onnx", "is a file"),
        ("mlp", "built-in"),
    ] {
        workspace
            .run(&format!("evaluate --model {model} --weights best"))
            .fails_once_with(message);
    }
}
