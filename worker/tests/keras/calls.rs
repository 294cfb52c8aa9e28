//! Call arguments, shared layers, settings and custom code. See `make_call_fixtures.py`.

use poprun_runtime::Optimizer;

use super::*;

#[track_caller]
fn assert_refused(name: &str, words: &[&str]) {
    let message = refusal(&fixture(name));
    let all_there = words.iter().all(|word| message.contains(word));
    assert!(all_there, "{words:?} not in: {message}");
}

#[test]
fn a_nested_model_takes_a_dictionary_by_its_keys() {
    check("dictionaries", "", 1);
}

#[test]
fn a_layer_that_models_share_matches_keras_and_has_one_set_of_weights() {
    check("shared", "", 1);
    // An .h5 file holds a copy for each top-level layer, and Keras loads them as separate too.
    for name in ["shared_2.keras", "shared_3.keras"] {
        let file = ModelFile::open(&fixture(name)).unwrap();
        let graph = file.graph(1, &file.sample_shapes().unwrap()).unwrap();
        assert_eq!(graph.variables().count(), 4, "{name}");
    }
}

/// The first output of a step of training, with frozen statistics.
fn output_in_training(network: &str, name: &str) -> ArrayD<f32> {
    let file = ModelFile::open(&fixture(name)).unwrap();
    let data = arrays(network, &file.needs());
    let graph = file.graph(SAMPLES, &data.sample_shapes()).unwrap();
    let output = graph.outputs()[0];
    let mut builder = Builder::from(graph);
    let shift = builder.variable("shift", arr0(0.0f32)).unwrap();
    let shifted = builder.add(output, shift).unwrap();
    let loss = builder.identity_loss(shifted, Reduction::Sum).unwrap();
    let (graph, options) = (builder.finish(), SessionOptions::default());
    let flow = DataFlow::new(1).anchor(output, AnchorKind::All);
    let statistics = graph
        .variables()
        .filter(|it| it.name().contains("/moving_"));
    let optimizer = statistics.fold(Optimizer::new(Sgd::new(0.0)), |optimizer, it| {
        optimizer.freeze(it.id())
    });
    let mut session =
        TrainingSession::new(&graph, loss, optimizer, flow, options, Local::new(1)).unwrap();
    let input = graph.inputs().next().unwrap().id();
    let room = session.input_mut::<f32>(input).unwrap();
    data.copy_inputs(0, 0..SAMPLES, room).unwrap();
    session.run().unwrap();
    session.anchor(output).unwrap().to_f32()
}

#[test]
fn layers_called_with_training_false_compute_the_same_in_training() {
    check("held", "", 1);
    for ending in ENDINGS {
        let name = format!("held_{ending}");
        assert_matches_keras(&output_in_training("held", &name), "held", 0, &name);
    }
}

#[test]
fn the_defaults_that_older_releases_save_are_not_arguments() {
    check_file("defaults", "defaults_3.3.keras", 1);
    let dropped = output_in_training("defaults", "defaults_3.3.keras");
    assert!(dropped.iter().all(|&value| value == 0.0 || value == 2.0));
}

#[test]
fn other_call_arguments_are_refused_by_name() {
    for ending in ENDINGS {
        for (network, words) in [
            ("softmax_mask", ["layer softmax", "argument mask"]),
            ("pool_mask", ["layer global_average", "argument mask"]),
            ("training", ["layer batch_normalization", "training=True"]),
        ] {
            assert_refused(&format!("{network}_{ending}"), &words);
        }
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    for ending in ENDINGS {
        let words = ["scale is not along the last axis", "dtype is int32"];
        assert_refused(&format!("settings_{ending}"), &words);
    }
    for name in ["settings_2.h5", "settings_3.h5"] {
        assert_refused(name, &["Flatten (backwards is true)"]);
    }
    assert_refused("quantized_3.keras", &["Dense (dtype is Quantized"]);
}

#[test]
fn custom_code_with_the_name_of_a_built_in_is_refused_where_the_file_tells() {
    for ending in ENDINGS {
        assert_refused(&format!("settings_{ending}"), &["custom hard_swish"]);
    }
    for name in ["settings_3.h5", "settings_3.keras"] {
        assert_refused(name, &["custom gelu", "keras.ops.gelu"]);
    }
    for name in ["settings_2.keras", "settings_3.keras"] {
        assert_refused(name, &["Dense (a custom class)"]);
    }
}

#[test]
fn a_lora_update_is_read_where_keras_has_added_it_in() {
    check_file("lora", "lora_3.keras", 1);
    assert_refused("lora_3.h5", &["lora_"]);
}
