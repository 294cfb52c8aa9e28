//! Files that real Keras wrote, against the outputs that it gave. See `make_fixtures.py`.

mod calls;

use std::path::{Path, PathBuf};

use poprun_runtime::ndarray::{ArrayD, arr0};
use poprun_runtime::*;
use poprun_worker::ModelFile;
use poprun_worker::data::{DataOptions, DataSet, InputNeed, Needs};

const SAMPLES: usize = 5;
const ENDINGS: [&str; 4] = ["2.h5", "2.keras", "3.h5", "3.keras"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/keras/fixtures")
        .join(name)
}

fn arrays(network: &str, needs: &Needs) -> DataSet {
    DataOptions::at(fixture(&format!("{network}.npz")))
        .load_unlabelled(needs)
        .unwrap()
}

fn expected(network: &str, index: usize, shape: &[usize]) -> Vec<f32> {
    let need = InputNeed::new(&format!("output_{index}"), &shape[1..]);
    let mut values = vec![0.0; shape.iter().product()];
    let set = arrays(network, &Needs::of_inputs([need]));
    set.copy_inputs(0, 0..SAMPLES, &mut values).unwrap();
    values
}

/// Checks the four files of a network: from Keras 2 and 3, as `.h5` and as `.keras`.
fn check(network: &str, variant: &str, outputs: usize) {
    for ending in ENDINGS {
        check_file(network, &format!("{network}{variant}_{ending}"), outputs);
    }
}

fn check_file(network: &str, name: &str, outputs: usize) {
    let file = ModelFile::open(&fixture(name)).unwrap();
    let data = arrays(network, &file.needs());
    let graph = file.graph(SAMPLES, &data.sample_shapes()).unwrap();
    assert_eq!(graph.outputs().len(), outputs);
    let anchor = |flow: DataFlow, &id| flow.anchor(id, AnchorKind::All);
    let flow = graph.outputs().iter().fold(DataFlow::new(1), anchor);
    let mut session =
        InferenceSession::new(&graph, flow, SessionOptions::default(), Local::new(1)).unwrap();
    for (index, input) in graph.inputs().enumerate() {
        let (id, rows) = (input.id(), 0..SAMPLES);
        let copied = match input.dtype().is_float() {
            true => data.copy_inputs::<f32>(index, rows, session.input_mut(id).unwrap()),
            false => data.copy_inputs::<i64>(index, rows, session.input_mut(id).unwrap()),
        };
        copied.unwrap();
    }
    session.run().unwrap();
    for (index, &output) in graph.outputs().iter().enumerate() {
        let got = session.anchor(output).unwrap().to_f32();
        assert_matches_keras(&got, network, index, name);
    }
}

fn assert_matches_keras(got: &ArrayD<f32>, network: &str, index: usize, name: &str) {
    for (ours, keras) in got.iter().zip(expected(network, index, got.shape())) {
        assert!(
            (ours - keras).abs() < 2e-5,
            "{name}, output {index}: {ours} for {keras}"
        );
    }
}

fn refusal(path: &Path) -> String {
    format!(
        "{:#}",
        ModelFile::open(path).expect_err("it should be refused")
    )
}

#[test]
fn one_network_loads_alike_with_and_without_an_input_layer() {
    for start in ["_input", "_shape", "_built"] {
        check("classifier", start, 1);
    }
}

#[test]
fn image_layers_match_keras() {
    check("images", "", 1);
}

#[test]
fn layers_that_enlarge_and_arithmetic_match_keras() {
    check("decoder", "", 1);
}

#[test]
fn recurrent_layers_match_keras() {
    check("sequences", "", 3);
}

#[test]
fn the_layers_and_functions_that_keras_3_added_match_it() {
    for name in ["newer_3.h5", "newer_3.keras"] {
        check_file("newer", name, 1);
    }
}

#[test]
fn nested_and_shared_layers_with_several_inputs_and_outputs_match_keras() {
    check("nested", "", 3);
}

#[test]
fn a_normalised_binary_classifier_matches_keras() {
    check("binary", "", 1);
}

#[test]
fn weights_and_outputs_keep_their_names() {
    let file = ModelFile::open(&fixture("classifier_input_3.keras")).unwrap();
    let graph = file.graph(1, &file.sample_shapes().unwrap()).unwrap();
    let mut names: Vec<_> = graph.variables().map(|variable| variable.name()).collect();
    names.sort();
    assert_eq!(
        names,
        ["conv2d/bias", "conv2d/kernel", "dense/bias", "dense/kernel"]
    );
    assert_eq!(graph.info(graph.outputs()[0]).unwrap().name(), "dense");
}

#[test]
fn everything_unsupported_is_listed_at_once() {
    let message = refusal(&fixture("unsupported.h5"));
    for word in ["unsupported.h5", "SimpleRNN", "RepeatVector", "hard_shrink"] {
        assert!(message.contains(word), "{message}");
    }
    assert!(refusal(&fixture("only.weights.h5")).contains("model.save()"));
}

#[test]
fn a_cut_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["binary_2.h5", "binary_3.keras"] {
        let (whole, path) = (
            std::fs::read(fixture(name)).unwrap(),
            folder.path().join(name),
        );
        for length in [0, 10, 1000, whole.len() / 2] {
            std::fs::write(&path, &whole[..length]).unwrap();
            assert!(refusal(&path).contains(name));
        }
    }
}

#[test]
fn scaling_pixels_twice_is_warned_of() {
    let folder = tempfile::tempdir().unwrap();
    let batch = folder.path().join("test_batch.bin");
    std::fs::write(&batch, [0; 3073]).unwrap();
    let warnings = |name| {
        let needs = ModelFile::open(&fixture(name)).unwrap().needs();
        DataOptions::at(&batch)
            .load_test(&needs)
            .unwrap()
            .warnings()
            .concat()
    };
    assert!(warnings("rescaling_3.keras").contains("--scale 1"));
    assert_eq!(warnings("cifar_2.h5"), "");
}
