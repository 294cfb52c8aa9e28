//! ONNX files, sound and damaged, written field by field from the format's description.

use crate::onnx_models::{classifier, predict};
use crate::support::{assert_close, assert_refused};
use poprun_runtime::ndarray::array;
use poprun_runtime::onnx::Model;
use poprun_runtime::*;
use std::os::unix::fs::symlink;
use std::path::Path;

fn varint(value: u64) -> Vec<u8> {
    match value >> 7 {
        0 => vec![value as u8],
        rest => [vec![value as u8 | 0x80], varint(rest)].concat(),
    }
}

fn number(field: u64, value: u64) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

fn bytes(field: u64, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    [&varint(field << 3 | 2), &varint(value.len() as u64), value].concat()
}

fn node(op_type: &str, inputs: &[&str], output: &str) -> Vec<u8> {
    node_with(op_type, inputs, output, &[])
}

/// A node with attributes that are whole numbers.
fn node_with(op_type: &str, inputs: &[&str], output: &str, attributes: &[(&str, u64)]) -> Vec<u8> {
    let mut fields: Vec<_> = inputs.iter().map(|name| bytes(1, name)).collect();
    fields.extend([bytes(2, output), bytes(4, op_type)]);
    for &(name, value) in attributes {
        fields.push(bytes(
            5,
            [bytes(1, name), number(3, value), number(20, 2)].concat(),
        ));
    }
    bytes(1, fields.concat())
}

/// A float initializer with these further fields.
fn initializer(name: &str, shape: &[u64], data: Vec<u8>) -> Vec<u8> {
    let shape = shape.iter().flat_map(|&size| number(1, size)).collect();
    bytes(5, [shape, number(2, 1), bytes(8, name), data].concat())
}

fn raw(values: &[f32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

/// A model from the floats `x`, of `[any, 2]`, to `y`.
fn file(opset: u64, parts: &[Vec<u8>]) -> Vec<u8> {
    let shape = [bytes(1, bytes(2, "batch")), bytes(1, number(1, 2))].concat();
    let kind = bytes(2, bytes(1, [number(1, 1), bytes(2, shape)].concat()));
    let ports = [
        bytes(11, [bytes(1, "x"), kind].concat()),
        bytes(12, bytes(1, "y")),
    ];
    let graph = [parts, &ports].concat().concat();
    [number(1, 8), bytes(7, graph), bytes(8, number(2, opset))].concat()
}

/// Saves `y = x + w` in `folder`, with `w` at `offset` of the file `location`.
fn load_external(folder: &Path, location: &str, offset: &str) -> Result<Model> {
    let entry = |key, value| bytes(13, [bytes(1, key), bytes(2, value)].concat());
    let data = [
        entry("location", location),
        entry("offset", offset),
        number(14, 1),
    ]
    .concat();
    let parts = [node("Add", &["x", "w"], "y"), initializer("w", &[2], data)];
    std::fs::write(folder.join("model.onnx"), file(13, &parts)).unwrap();
    Model::load(folder.join("model.onnx"))
}

#[test]
fn external_data_comes_from_the_models_folder_alone() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside.bin"));
    std::fs::create_dir_all(folder.join("data")).unwrap();
    for path in [&folder.join("data/w.bin"), &outside] {
        std::fs::write(path, raw(&[9.0, 1.0, 2.0])).unwrap();
    }
    symlink(&outside, folder.join("link.bin")).unwrap();

    let model = load_external(&folder, "data/w.bin", "4")?;
    assert_eq!(
        predict(&model, array![[10.0, 20.0]].into_dyn())?,
        array![[11.0, 22.0]].into_dyn()
    );
    for location in ["../outside.bin", outside.to_str().unwrap(), "link.bin"] {
        assert_refused(
            load_external(&folder, location, "0"),
            &["model.onnx", "`w`", "outside"],
        );
    }
    assert_refused(load_external(&folder, "data/w.bin", "8"), &["has only 12"]);
    assert_refused(load_external(&folder, "data/w.bin", "-4"), &["offset"]);
    assert_refused(load_external(&folder, "data", "0"), &["not a plain file"]);
    assert_refused(
        load_external(&folder, "gone.bin", "0"),
        &["gone.bin", "beside the model"],
    );
    let saved = std::fs::read(folder.join("model.onnx")).unwrap();
    assert_refused(Model::from_bytes(&saved), &["loaded from a path"]);
    Ok(())
}

#[test]
fn a_model_and_its_data_may_both_be_links_into_a_cache() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let [blobs, snapshot] = ["blobs", "snapshot"].map(|name| root.path().join(name));
    [&blobs, &snapshot]
        .into_iter()
        .try_for_each(std::fs::create_dir)
        .unwrap();
    std::fs::write(blobs.join("0a1b"), raw(&[1.0, 2.0])).unwrap();
    symlink(blobs.join("0a1b"), snapshot.join("w.bin")).unwrap();
    symlink(blobs.join("2c3d"), snapshot.join("model.onnx")).unwrap();
    load_external(&snapshot, "w.bin", "0").map(drop)
}

#[test]
fn every_unsupported_op_is_listed_once() {
    let ops = ["Loop", "Relu", "Det", "Loop"].map(|op_type| node(op_type, &["x"], "y"));
    let foreign = bytes(1, [bytes(4, "Gelu"), bytes(7, "com.microsoft")].concat());
    let outcome = Model::from_bytes(&file(17, &[ops.concat(), foreign]));
    assert_refused(outcome, &["not supported: Det, Loop, com.microsoft.Gelu"]);
}

#[test]
fn mistakes_in_a_file_are_named() {
    let relu = [node("Relu", &["x"], "y")];
    assert_refused(
        Model::from_bytes(&file(6, &relu)),
        &["opset is 6", "from 7"],
    );
    assert_refused(
        Model::from_bytes(b"version https://git-lfs.github.com"),
        &["git lfs pull"],
    );
    assert_refused(Model::from_bytes(b""), &["not an ONNX model"]);
    let huge = initializer("w", &[1 << 15, 1 << 15], bytes(9, raw(&[1.0])));
    assert_refused(
        Model::from_bytes(&file(13, &[huge])),
        &["`w`", "but it has 4"],
    );

    let graph = |parts: &[Vec<u8>], shape| Model::from_bytes(&file(13, parts))?.graph(&[shape]);
    assert_refused(graph(&relu, vec![4, 3]), &["`x`", "[batch, 2]", "[4, 3]"]);
    assert_refused(
        graph(&[node("Relu", &["y"], "y")], vec![4, 2]),
        &["`y`", "no earlier node"],
    );
    assert_refused(
        graph(&[relu.concat(), relu.concat()], vec![4, 2]),
        &["`y`", "twice"],
    );
}

#[test]
fn only_the_weights_of_layers_become_variables() -> Result<()> {
    let tensor = |name, shape, values: &[f32]| initializer(name, shape, bytes(9, raw(values)));
    let parts = [
        tensor("mask", &[2], &[0.0, f32::MIN]),
        tensor("weight", &[2, 1], &[1.0, 2.0]),
        tensor("bias", &[1], &[0.0]),
        tensor("scale", &[1], &[0.125]),
        node("Identity", &["bias"], "equal bias"),
        node("Max", &["x", "mask"], "a"),
        node("Gemm", &["a", "weight", "bias"], "b"),
        node("MatMul", &["a", "weight"], "c"),
        node("Add", &["c", "equal bias"], "d"),
        node("Sum", &["b", "d", "scale"], "y"),
    ];
    let model = Model::from_bytes(&file(13, &parts))?;
    for model in [Model::from_bytes(&model.to_bytes()?)?, model] {
        let graph = model.graph(&[vec![1, 2]])?;
        let names: Vec<_> = graph.variables().map(TensorInfo::name).collect();
        assert_eq!(names, ["weight", "bias", "equal bias"]);
    }
    Ok(())
}

#[test]
fn an_old_softmax_runs_over_all_later_axes() -> Result<()> {
    let softmax = [node_with("Softmax", &["x"], "y", &[("axis", 0)])];
    for (opset, share) in [(12, 0.125), (13, 0.25)] {
        let model = Model::from_bytes(&file(opset, &softmax))?;
        let y = predict(&model, ndarray::ArrayD::zeros(vec![4, 2]))?;
        assert!(y.iter().all(|&element| element == share), "{y}");
    }
    Ok(())
}

#[test]
fn a_batch_norm_of_opset_7_may_say_that_it_is_spatial() -> Result<()> {
    let tensor = |name, value| initializer(name, &[2], bytes(9, raw(&[value; 2])));
    let inputs = ["x", "scale", "bias", "mean", "variance"];
    let parts = [
        tensor("scale", 3.0),
        tensor("bias", 0.5),
        tensor("mean", 1.0),
        tensor("variance", 4.0),
        node_with("BatchNormalization", &inputs, "y", &[("spatial", 1)]),
    ];
    let y = predict(
        &Model::from_bytes(&file(7, &parts))?,
        array![[3.0, -1.0]].into_dyn(),
    )?;
    assert_close(&y, &array![[3.5, -2.5]].into_dyn(), 1e-5);
    Ok(())
}

#[test]
fn a_normalisation_of_one_channel_keeps_its_weights() -> Result<()> {
    let mut model = Model::new();
    model.add_input("x", DType::F32, &[None, Some(1), Some(4)]);
    model.add_weight("scale", array![1f32]);
    model.add_weight("bias", array![0f32]);
    model.add_node(
        "InstanceNormalization",
        &["x", "scale", "bias"],
        &["y"],
        Attributes::new(),
    );
    model.add_output("y");
    let graph = Model::from_bytes(&model.to_bytes()?)?.graph(&[vec![2, 1, 4]])?;
    assert_eq!(graph.variables().count(), 2);
    Ok(())
}

#[test]
fn no_cut_or_changed_byte_causes_a_panic() -> Result<()> {
    let sound = classifier(None).to_bytes()?;
    for at in 0..sound.len() {
        assert!(Model::from_bytes(&sound[..at]).is_err());
        for change in [1, 0x40, 0xff] {
            let mut damaged = sound.clone();
            damaged[at] ^= change;
            // Many changes leave a sound model, so either outcome will do.
            let _ = Model::from_bytes(&damaged).and_then(|model| model.graph(&[vec![2, 1, 4, 4]]));
        }
    }
    Ok(())
}
