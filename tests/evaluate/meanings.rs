//! What a model's outputs, its inputs and the labels are taken to mean, and that a guess is said.

use ndarray::arr0;

use super::*;

/// Writes `name`: ops that each take the last one's result first, from an input of `shape`.
pub fn write_chain(
    workspace: &Workspace,
    name: &str,
    shape: &[usize],
    ops: &[(&str, Option<f32>)],
) {
    let mut model = Model::new();
    let shape = Vec::from_iter([None].into_iter().chain(shape.iter().copied().map(Some)));
    model.add_input("0", DType::F32, &shape);
    for (index, &(op_type, operand)) in ops.iter().enumerate() {
        let [input, output] = [index, index + 1].map(|number| number.to_string());
        let constant = format!("c{index}");
        let mut inputs = vec![&input[..]];
        if let Some(value) = operand {
            model.add_constant(&constant, arr0(value));
            inputs.push(&constant);
        }
        model.add_node(op_type, &inputs, &[&output], Attributes::new());
    }
    model.add_output(&ops.len().to_string());
    workspace.write(name, model.to_bytes().unwrap());
}

#[track_caller]
pub fn assert_quiet(finished: Finished) {
    let finished = finished.succeeds();
    assert!(!finished.stderr.contains("warning"), "{}", finished.stderr);
}

fn score_column(workspace: &Workspace) -> Vec<f64> {
    let lines = workspace.lines("out.csv");
    let scores = lines[1..]
        .iter()
        .map(|line| line.rsplit(',').next().unwrap().parse().unwrap());
    scores.collect()
}

#[test]
fn separate_sigmoids_keep_their_own_probabilities() {
    let workspace = Workspace::new(0);
    write_chain(&workspace, "m.onnx", &[3], &[("Sigmoid", None)]);
    workspace.write("data.csv", "a,b,c,label\n-4,-9,-9,0\n5,5,-9,0\n");
    let predict = workspace.run("predict --model m.onnx --data data.csv --output out.csv");
    predict.succeeds().says("--task regression");
    for (score, logit) in score_column(&workspace).into_iter().zip([-4f64, 5.0]) {
        assert!(
            (score - 1.0 / (1.0 + (-logit).exp())).abs() < 1e-7,
            "{score}"
        );
    }
    let evaluate = workspace.run("evaluate --model m.onnx --data data.csv");
    evaluate.succeeds().says("3 separate probabilities");
}

#[test]
fn probabilities_do_not_go_through_a_second_softmax() {
    let workspace = Workspace::new(0);
    write_chain(
        &workspace,
        "m.onnx",
        &[2],
        &[("LogSoftmax", None), ("Exp", None)],
    );
    workspace.write("data.csv", "a,b,label\n0,2,1\n3,0,1\n");
    let of_class_1 = [-2f64, 3.0].map(|gap| 1.0 / (1.0 + gap.exp()));
    let loss = |options: &str| {
        let line = format!("-n 2 evaluate --json --model m.onnx --data data.csv {options}");
        let finished = workspace.run(&line).succeeds();
        assert_eq!(finished.stderr.contains("--scores"), options.is_empty());
        finished.result()["loss"].as_f64().unwrap()
    };
    let expected = -(of_class_1[0].ln() + of_class_1[1].ln()) / 2.0;
    assert!((loss("") - expected).abs() < 1e-6);
    assert_eq!(loss("--scores probabilities"), loss(""));
    let twice: f64 = of_class_1
        .iter()
        .map(|p| (1.0 - 2.0 * p).exp().ln_1p() / 2.0)
        .sum();
    assert!((loss("--scores logits") - twice).abs() < 1e-6);

    workspace
        .run("predict --model m.onnx --data data.csv --output out.csv")
        .succeeds();
    let scores = score_column(&workspace);
    assert!((scores[0] - of_class_1[0]).abs() + (scores[1] + of_class_1[1] - 1.0).abs() < 1e-6);
}

#[test]
fn one_probability_is_not_taken_for_a_logit() {
    let workspace = Workspace::new(0);
    write_chain(
        &workspace,
        "m.onnx",
        &[1],
        &[("Sigmoid", None), ("Mul", Some(0.99))],
    );
    workspace.write("data.csv", "a,label\n-2,0\n2,1\n");
    let line = "evaluate --model m.onnx --data data.csv";
    workspace
        .run(line)
        .succeeds()
        .says("give --task classification");
    for options in ["--task classification", "--scores probabilities"] {
        assert_eq!(workspace.result(&format!("{line} {options}"))["correct"], 2);
    }
}

#[test]
fn scores_is_refused_where_it_would_have_no_effect() {
    let workspace = Workspace::new(4);
    write_chain(&workspace, "plain.onnx", &[3], &[("Identity", None)]);
    for (line, message) in [
        ("evaluate --model model.onnx", "ends in a softmax"),
        (
            "predict --model plain.onnx --output out.npy",
            "used as they are",
        ),
        (
            "predict --model plain.onnx --output out.csv",
            "below 0 or above 1",
        ),
        ("train", "built-in"),
        (
            "train --model model.onnx --new-head --task classification",
            "new head",
        ),
    ] {
        let line = format!("{line} --data data.csv --scores probabilities");
        workspace.run(&line).fails_once_with(message);
    }
}

#[test]
fn numbered_folders_name_the_order_that_other_tools_give_them() {
    let workspace = Workspace::new(0);
    write_chain(&workspace, "m.onnx", &[1, 3, 4], &[("Flatten", None)]);
    for first in [0, 1] {
        let mut names = Vec::from_iter((first..first + 12).map(|number: u8| number.to_string()));
        names.sort();
        for (class, name) in names.iter().enumerate() {
            let mut file = Vec::new();
            let mut pixels = [0; 12];
            pixels[class] = 255;
            let mut writer = png::Encoder::new(&mut file, 4, 3).write_header().unwrap();
            writer.write_image_data(&pixels).unwrap();
            drop(writer);
            workspace.write(&format!("from{first}/{name}/a.png"), file);
        }
        let (line, option) = (
            format!("evaluate --model m.onnx --data from{first}"),
            format!("--classes {}", names.join(",")),
        );
        workspace.run(&line).succeeds().says(&option);
        assert_quiet(workspace.run(&format!("{line} {option}")));
        assert_eq!(workspace.result(&format!("{line} {option}"))["correct"], 12);
    }
}

#[test]
fn a_model_that_scales_its_own_input_is_noticed() {
    let workspace = Workspace::new(0);
    workspace.write("x.npy", npy("2, 3", &[0, 100, 200, 50, 150, 250]));
    let predict = |ops: &[(&str, Option<f32>)], options: &str| {
        write_chain(&workspace, "m.onnx", &[3], ops);
        workspace.run(&format!(
            "predict --model m.onnx --data x.npy --output out.npy {options}"
        ))
    };
    for ops in [
        &[("Mul", Some(1.0 / 255.0))][..],
        &[("Identity", None), ("Div", Some(127.5)), ("Sub", Some(1.0))],
        &[("Sub", Some(116.8))],
        &[("Add", Some(-123.7)), ("Div", Some(58.4))],
    ] {
        predict(ops, "").succeeds().says("--scale 1");
        assert_quiet(predict(ops, "--scale 1"));
    }
    let standardises = [("Sub", Some(0.45)), ("Div", Some(0.22))];
    assert_quiet(predict(&standardises, ""));
    predict(&standardises, "--mean 0.45")
        .succeeds()
        .says("leave out --mean");
    assert_quiet(predict(&[("Mul", Some(255.0)), ("Sub", Some(116.8))], ""));
}
