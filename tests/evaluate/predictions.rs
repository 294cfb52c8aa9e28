//! What `predict` writes.

use poprun_worker::data::{DataOptions, InputNeed, Needs};

use super::*;

const PREDICT: &str = "predict --model model.onnx --data data.csv";

fn array(workspace: &Workspace, file: &str, name: &str) -> Vec<f32> {
    let need = InputNeed::new(name, &[CLASSES]);
    let needs = Needs::of_inputs([need]);
    let set = DataOptions::at(workspace.path(file))
        .load_unlabelled(&needs)
        .unwrap();
    let mut values = vec![0.0; set.len() * CLASSES];
    set.copy_inputs(0, 0..set.len(), &mut values).unwrap();
    values
}

#[test]
fn rows_keep_their_order_and_bytes_on_any_layout() {
    // The larger size takes several rounds.
    for samples in [2, 14_001] {
        let workspace = Workspace::new(samples);
        for file in ["out.npz", "out.npy", "out.csv"] {
            let jobs = LAYOUTS[..3].iter().zip([32, 5, 1000]);
            let files: Vec<_> = jobs
                .map(|(layout, batch)| {
                    let result = workspace.result(&format!(
                        "{layout} {PREDICT} --batch-size {batch} --output {file}"
                    ));
                    assert_eq!(result["samples"], samples);
                    workspace.read(file)
                })
                .collect();
            assert!(files.iter().all(|bytes| *bytes == files[0]), "{file}");
        }
        assert_eq!(
            array(&workspace, "out.npz", "logits"),
            Vec::from_iter((0..samples).flat_map(logits))
        );
        assert_eq!(
            array(&workspace, "out.npz", "probabilities"),
            array(&workspace, "out.npy", "x")
        );
        let lines = workspace.lines("out.csv");
        assert_eq!((lines.len(), &*lines[0]), (samples + 1, "row,class,score"));
        for (sample, line) in lines[1..].iter().enumerate() {
            let class = ranking(sample)[0];
            let score: f64 = line
                .strip_prefix(&format!("{sample},{class},"))
                .expect(line)
                .parse()
                .unwrap();
            assert!(
                (score - log_probability(sample, class).exp()).abs() < 1e-6,
                "{line}"
            );
        }
    }
}

#[test]
fn a_sample_whose_scores_overflow_gets_no_class() {
    let workspace = Workspace::new(0);
    workspace.write("data.csv", "a,b,c\n0,0,0\n3e38,3e38,3e38\n");
    workspace.result(&format!("{PREDICT} --output out.csv"));
    assert_eq!(workspace.lines("out.csv")[1..], ["0,0,0.025", "1,,NaN"]);
}

#[test]
fn only_the_data_need_be_on_every_host() {
    let workspace = Workspace::new(50);
    workspace
        .run(&format!("{PREDICT} --output alone.npy"))
        .succeeds();
    for name in [
        "0/data.csv",
        "0/model.onnx",
        "0/out/keep",
        "1/data.csv",
        "2/data.csv",
    ] {
        workspace.write(
            name,
            fs::read(workspace.path(&name[2..])).unwrap_or_default(),
        );
    }
    workspace.write("2/model.onnx", "stale");
    let script =
        format!("cd $POPDIST_INSTANCE_INDEX && exec \"$0\" {PREDICT} --output out/all.npy");
    let run = || {
        poprun("--num-instances 3 -- sh -c")
            .args([&script, common::BINARY])
            .current_dir(workspace.path(""))
            .run()
    };
    run().succeeds();
    assert_eq!(workspace.read("0/out/all.npy"), workspace.read("alone.npy"));

    workspace.write("2/data.csv", "a,b,c\n1,2,3\n");
    run().fails_once_with("instance 2 reads other data");
}

#[test]
fn a_failed_job_harms_no_file() {
    let workspace = Workspace::new(5);
    let data = workspace.read("data.csv");
    let refused = |output: &str, message| {
        workspace
            .run(&format!("--num-instances 2 {PREDICT} --output {output}"))
            .fails_once_with(message)
    };
    refused("./data.csv", "would overwrite the data");
    workspace
        .run("predict --model mlp --data . --output data.csv")
        .fails_once_with("a file in the --data folder");
    refused("absent/out.csv", "cannot write absent/out.csv");
    refused("out.txt", ".npy, .npz or .csv");
    assert_eq!(workspace.read("data.csv"), data);
    assert_eq!(fs::read_dir(workspace.path("")).unwrap().count(), 2);
}
