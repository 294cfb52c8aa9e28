//! What `evaluate` counts.

use super::*;

const EVALUATE: &str = "evaluate --model model.onnx --data data.csv";

#[track_caller]
fn assert_scores(result: &Value, samples: &[usize]) {
    let mut matrix = vec![vec![0; CLASSES]; CLASSES];
    samples
        .iter()
        .for_each(|&sample| matrix[label(sample)][ranking(sample)[0]] += 1);
    let among_top = |top| {
        samples
            .iter()
            .filter(|&&sample| ranking(sample)[..top].contains(&label(sample)))
            .count()
    };
    let loss: f64 = samples
        .iter()
        .map(|&sample| -log_probability(sample, label(sample)))
        .sum();
    let count = samples.len() as f64;

    assert_eq!(
        (&result["samples"], &result["correct"]),
        (&json!(samples.len()), &json!(among_top(1)))
    );
    assert_eq!(result["confusion_matrix"], json!(matrix));
    assert_close(&result["accuracy"], among_top(1) as f64 / count);
    assert_close(&result["top5_accuracy"], among_top(5) as f64 / count);
    assert_close(&result["loss"], loss / count);
}

#[test]
fn every_sample_counts_once_on_any_layout_and_batch_size() {
    for samples in [3, 1001] {
        let workspace = Workspace::new(samples);
        let jobs = LAYOUTS.iter().zip([32, 7, 1, 100_000_000]);
        let results = jobs.map(|(layout, batch)| {
            scores(workspace.result(&format!("{layout} {EVALUATE} --batch-size {batch}")))
        });
        let results: Vec<_> = results.collect();
        assert_scores(&results[0], &Vec::from_iter(0..samples));
        assert!(
            results.iter().all(|result| *result == results[0]),
            "{results:?}"
        );
    }
}

#[test]
fn dropping_the_remainder_gives_the_scripts_figures() {
    let workspace = Workspace::new(10_000);
    let line = format!("{} {EVALUATE} --drop-remainder", LAYOUTS[1]);
    let result = workspace.result(&line);
    assert_scores(&result, &Vec::from_iter(0..9984));
    let plan = json!({
        "samples_per_shard": 5000, "batches_per_shard": 156, "samples_discarded": 8,
        "batches_per_replica": 39, "batches_discarded": 0, "steps_per_execution": 39,
    });
    assert_eq!(
        (&result["plan"], &result["samples_unscored"]),
        (&plan, &json!(16))
    );
    let printed = workspace.run(&line).succeeds().stdout;
    for figure in [
        "Number of samples:\t10000\n",
        "Steps per execution:\t39\n",
        "unscored:\t16\n",
    ] {
        assert_eq!(printed.matches(figure).count(), 1, "{printed}");
    }
}

#[test]
fn shards_of_unequal_length_take_equal_steps() {
    // Instance 0 has two whole batches, and instance 1 lacks one sample for its second.
    let workspace = Workspace::new(127);
    let line = format!("{EVALUATE} --drop-remainder");
    assert_scores(
        &workspace.result(&format!("--num-instances 2 {line}")),
        &Vec::from_iter(0..64),
    );
    workspace
        .run(&format!("{} {line}", LAYOUTS[1]))
        .fails_once_with("nothing to score");
    workspace
        .run(&format!("{} {line}", LAYOUTS[2]))
        .fails_once_with("to divide the replicas");
}

fn with_doubling_model() -> Workspace {
    let workspace = Workspace::new(0);
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, Some(1)]);
    model.add_node("Add", &["x", "x"], &["twice"], Attributes::new());
    model.add_output("twice");
    workspace.write("model.onnx", model.to_bytes().unwrap());
    workspace
}

#[test]
fn regression_gives_mean_squared_and_absolute_error() {
    let workspace = with_doubling_model();
    workspace.write("data.csv", "a,y\n1,2\n2,7\n3,5\n4,8\n");
    let result = workspace.result(&format!("{} {EVALUATE}", LAYOUTS[2]));
    assert_eq!(
        json!([
            result["loss"],
            result["mse"],
            result["mae"],
            result["accuracy"]
        ]),
        json!([2.5, 2.5, 1.0, null])
    );
    workspace
        .run("predict --model model.onnx --data data.csv --output out.csv")
        .succeeds();
    assert_eq!(
        workspace.lines("out.csv"),
        ["row,twice", "0,2.0", "1,4.0", "2,6.0", "3,8.0"]
    );
}

#[test]
fn one_plain_output_is_a_logit_only_on_request() {
    let workspace = with_doubling_model();
    for second in ["cat", "dog"] {
        workspace.write("data.csv", format!("a,y\n1,cat\n2,{second}\n"));
        workspace
            .run(EVALUATE)
            .fails_once_with("if that is a logit, give --task classification");
    }
    let result = workspace.result(&format!("{EVALUATE} --task classification"));
    assert_eq!(result["confusion_matrix"], json!([[0, 1], [0, 1]]));
}

#[test]
fn bad_input_gives_one_error() {
    let workspace = Workspace::new(5);
    workspace.write("range.csv", "a,b,c,y\n1,2,3,0\n1,2,3,40\n");
    workspace.write("narrow.csv", "a,y\n1,0\n");
    workspace.write("huge.csv", "a,b,c,y\n1,2,3,0\n3e38,3e38,3e38,1\n");
    workspace.write("cut.onnx", &workspace.read("model.onnx")[..100]);
    for (options, message) in [
        (
            "--model model.onnx --data absent.csv",
            "cannot read absent.csv",
        ),
        (
            "--model model.onnx --data range.csv",
            "label 40 of sample 1 is out of range",
        ),
        (
            "--model model.onnx --data narrow.csv",
            "the samples have shape 1",
        ),
        (
            "--model model.onnx --data huge.csv",
            "the loss of sample 1 is NaN",
        ),
        (
            "--model absent --data data.csv",
            "cannot find the model absent",
        ),
        ("--model cut.onnx --data data.csv", "cut.onnx"),
        ("--model . --data data.csv", "is not a run folder"),
    ] {
        workspace
            .run(&format!("--num-instances 3 evaluate {options}"))
            .fails_once_with(message);
    }
}
