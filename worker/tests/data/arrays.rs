//! `.npy`, `.npz`, safetensors, IDX and CIFAR-10.

use poprun_worker::data::Target;

use super::*;

fn idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let axes = shape.iter().flat_map(|axis| axis.to_be_bytes());
    [0, 0, 8, shape.len() as u8]
        .into_iter()
        .chain(axes)
        .chain(values.iter().copied())
        .collect()
}

fn idx_folder(train_labels: &[u8], test_labels: &[u8]) -> Folder {
    let folder = Folder::new();
    for (split, labels) in [("train", train_labels), ("t10k", test_labels)] {
        let rows = labels.len() as u32;
        folder.write(
            &format!("{split}-images-idx3-ubyte"),
            idx(&[rows, 2, 2], &vec![51; 4 * labels.len()]),
        );
        folder.write(&format!("{split}-labels-idx1-ubyte"), idx(&[rows], labels));
    }
    folder
}

#[test]
fn the_digits_are_embedded() {
    let splits = DataOptions::default()
        .load_splits(&Needs::default())
        .unwrap();
    assert_eq!(
        (splits.train.len(), splits.test.unwrap().len()),
        (1438, 359)
    );
    assert_eq!(splits.train.sample_shapes(), [[1, 8, 8]]);
    assert_eq!(splits.train.target(), Some(Target::Classes(10)));
}

#[test]
fn every_type_and_order_gives_the_same_numbers() {
    for code in [
        "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8",
    ] {
        let divisor = if code == "u1" { 255.0 } else { 1.0 };
        let expected: Vec<f32> = (0..24).map(|number| number as f32 / divisor).collect();
        for name in [format!("little_C{code}"), format!("big_F{code}")] {
            let set = options(fixture("types.npz"), "")
                .load_test(&takes(&name, &[2, 4]))
                .unwrap();
            assert_eq!(samples::<f32>(&set, 0), expected, "{name}");
        }
    }
    for name in ["counting.npy", "version2.npz"] {
        let set = options(fixture(name), "")
            .load_unlabelled(&takes("x", &[8]))
            .unwrap();
        assert_eq!(samples::<i64>(&set, 0), Vec::from_iter(0..24), "{name}");
    }
}

#[test]
fn labels_may_be_a_column_one_hot_text_or_values() {
    let load = |name| training_split(fixture("labels.npz"), &format!("--label {name}")).unwrap();
    for name in ["column", "one_hot", "words", "bytes"] {
        assert_eq!(
            (classes(&load(name)), load(name).target()),
            (vec![2, 0, 1], Some(Target::Classes(3)))
        );
    }
    assert_eq!(
        load("words").class_names().unwrap(),
        ["ant", "bee", "zèbre"]
    );
    let mut values = [9.0; 6];
    load("values").copy_targets([2, 0], &mut values);
    assert_eq!(values, [4.0, 5.0, 0.5, 1.0, 0.0, 0.0]);
    assert_refused(
        training_split(fixture("labels.npz"), ""),
        &["labels", "expected y", "one_hot"],
    );
}

#[test]
fn images_are_matched_to_the_models_channel_order() {
    let last = Vec::from_iter(90..180);
    let first: Vec<i64> = (0..3)
        .flat_map(|channel| last.iter().skip(channel).step_by(3))
        .copied()
        .collect();
    for name in ["splits.npz", "splits.safetensors"] {
        let options = options(fixture(name), "");
        let splits = options.load_splits(&Needs::default()).unwrap();
        assert_eq!(samples::<i64>(&splits.train, 0)[90..], first);
        assert_eq!(samples::<i64>(&splits.test.unwrap(), 0), first);
        let set = options.load_test(&takes("x", &[5, 6, 3])).unwrap();
        assert_eq!(
            (samples::<i64>(&set, 0), set.warnings()),
            (last.clone(), &[][..])
        );
        assert_refused(
            options.load_test(&takes("x", &[3, 6, 7])),
            &["3×5×6", "3×6×7", "--resize"],
        );
    }
}

#[test]
fn an_ambiguous_channel_order_is_reported_and_can_be_stated() {
    let folder = Folder::new();
    let cube = folder.write("cube.idx", idx(&[1, 2, 2, 2], &[0, 1, 2, 3, 4, 5, 6, 7]));
    let load = |more| {
        options(&cube, more)
            .load_unlabelled(&takes("x", &[2, 2, 2]))
            .unwrap()
    };
    assert!(load("").warnings()[0].contains("ambiguous"));
    assert!(load("--channels last").warnings().is_empty());
    assert_eq!(
        samples::<i64>(&load("--channels last"), 0),
        [0, 2, 4, 6, 1, 3, 5, 7]
    );
}

#[test]
fn a_channel_order_that_cannot_matter_is_warned_of() {
    let folder = Folder::new();
    let flat = folder.write("flat.idx", idx(&[1, 75], &[0; 75]));
    let grey = folder.write("grey.idx", idx(&[1, 5, 5], &[0; 25]));
    for (data, shape, has_effect) in [
        (&flat, &[3, 5, 5][..], true),
        (&flat, &[75], false),
        (&grey, &[1, 5, 5], false),
        (&fixture("noise.png"), &[3, 5, 5], false),
    ] {
        let set = options(data, "--channels last")
            .load_unlabelled(&takes("x", shape))
            .unwrap();
        let warns = set.warnings().concat().contains("--channels has no effect");
        assert_eq!(warns, !has_effect, "{data:?} for {shape:?}");
    }
}

#[test]
fn arrays_are_found_by_the_names_of_a_models_inputs() {
    let mut needs =
        Needs::of_inputs(["input_ids", "attention_mask"].map(|name| InputNeed::new(name, &[])));
    for need in &mut needs.inputs {
        (need.shape, need.integer) = (vec![None], true);
    }
    let options = options(fixture("text.npz"), "");
    let set = options.load_unlabelled(&needs).unwrap();
    assert_eq!(samples::<i64>(&set, 0), [(1 << 40) + 1, 5, 6, 7]);
    assert_eq!(samples::<i64>(&set, 1), [1, 0, 1, 1]);
    needs.inputs.push(InputNeed::new("token_type_ids", &[2]));
    assert_refused(
        options.load_unlabelled(&needs),
        &["token_type_ids", "input_ids"],
    );
}

#[test]
fn files_that_lie_or_hold_pickles_are_refused() {
    let load = |path| options(path, "").load_unlabelled(&Needs::default());
    assert_refused(
        load(fixture("pickled.npy")),
        &["pickled.npy", "pickled array"],
    );
    let folder = Folder::new();
    for name in ["counting.npy", "splits.npz", "splits.safetensors"] {
        let whole = fs::read(fixture(name)).unwrap();
        assert_refused(
            load(folder.write(name, &whole[..whole.len() - 9])),
            &[name, "truncated"],
        );
    }
    assert_refused(
        load(folder.write("huge.idx", idx(&[1 << 31, 1000], &[0]))),
        &["truncated"],
    );
    assert_refused(
        load(folder.write("vast.idx", idx(&[u32::MAX; 4], &[0]))),
        &["impossible"],
    );
    assert_refused(load(folder.write("empty.npz", [])), &["empty.npz", "empty"]);
    assert_refused(load(folder.path().join("absent")), &["absent"]);

    let mut archive = fs::read(fixture("version2.npz")).unwrap();
    let directory = archive
        .windows(4)
        .position(|word| word == b"PK\x01\x02")
        .unwrap();
    archive[directory + 24..][..4].copy_from_slice(&130u32.to_le_bytes());
    assert_refused(
        load(folder.write("bomb.npz", archive)),
        &["bomb.npz", "\"x\""],
    );
}

#[test]
fn a_missing_idx_file_is_named() {
    for name in [
        "train-images-idx3-ubyte",
        "train-labels-idx1-ubyte",
        "t10k-labels-idx1-ubyte",
    ] {
        let folder = idx_folder(&[0, 1], &[1]);
        fs::remove_file(folder.path().join(name)).unwrap();
        assert_refused(
            training_split(folder.path(), ""),
            &["missing", &format!("expected {name}")],
        );
    }
}

#[test]
fn labels_out_of_range_are_refused() {
    let load = |train, test| training_split(idx_folder(train, test).path(), "");
    assert_eq!(samples::<f32>(&load(&[0, 1], &[1]).unwrap(), 0), [0.2; 8]);
    assert_refused(
        load(&[0, 200, 1], &[1]),
        &["train-labels", "label 200 of sample 1", "range"],
    );
    assert_refused(
        load(&[0, 1], &[1, 2]),
        &["t10k-labels", "label 2 of sample 1", "0 to 1"],
    );
    let folder = idx_folder(&[0, 1], &[1]);
    folder.write("train-labels-idx1-ubyte", idx(&[3], &[0, 1, 0]));
    assert_refused(
        training_split(folder.path(), ""),
        &["2 samples but 3 labels"],
    );
}

#[test]
fn a_file_of_images_finds_its_labels_beside_it() {
    let folder = idx_folder(&[0, 1, 1], &[1]);
    let images = folder.path().join("train-images-idx3-ubyte");
    assert_eq!(
        classes(&options(images, "").load_test(&Needs::default()).unwrap()),
        [0, 1, 1]
    );
}

#[test]
fn a_holdout_is_the_same_for_training_and_evaluation() {
    let labels = Vec::from_iter(0..20);
    let folder = idx_folder(&labels, &[1]);
    let options = options(folder.path(), "--holdout 0.25");
    let splits = options.load_splits(&Needs::default()).unwrap();
    let held = classes(&options.load_test(&trained_on(&splits.train)).unwrap());
    assert_eq!((held.len(), &held), (5, &classes(&splits.test.unwrap())));
    assert_eq!(
        classes(&splits.train),
        Vec::from_iter((0..20).filter(|label| !held.contains(label)))
    );
}

#[test]
fn a_fingerprint_follows_the_content_and_not_the_path() {
    let print = |labels, more| {
        training_split(idx_folder(labels, &[1]).path(), more)
            .unwrap()
            .fingerprint()
    };
    assert_eq!(print(&[0, 1], ""), print(&[0, 1], ""));
    assert_ne!(print(&[0, 1], ""), print(&[1, 0], ""));
    assert_ne!(print(&[0, 1], ""), print(&[0, 1], "--mean 0.5"));
}

#[test]
fn cifar_batches_are_joined_in_order() {
    let record = |label: u8| {
        [
            vec![label],
            vec![label + 10; 1024],
            vec![20; 1024],
            vec![30; 1024],
        ]
        .concat()
    };
    let folder = Folder::new();
    folder.write("data_batch_1.bin", [record(3), record(9)].concat());
    folder.write("data_batch_2.bin", record(0));
    folder.write("test_batch.bin", record(7));
    folder.write(
        "batches.meta.txt",
        "j\r\ni\r\nh\r\ng\r\nf\r\ne\r\nd\r\nc\r\nb\r\na\r\n\r\n",
    );
    let train = training_split(folder.path(), "").unwrap();
    assert_eq!(
        (classes(&train), &*train.class_names().unwrap()[9]),
        (vec![3, 9, 0], "a")
    );
    assert_eq!(samples::<u8>(&train, 0)[2 * 3072..], record(0)[1..]);
    let test = options(folder.path(), "")
        .load_test(&takes("x", &[32, 32, 3]))
        .unwrap();
    assert_eq!(samples::<u8>(&test, 0), [17, 20, 30].repeat(1024));

    folder.write("data_batch_2.bin", &record(0)[1..]);
    assert_refused(
        training_split(folder.path(), ""),
        &["data_batch_2.bin", "truncated"],
    );
    folder.write("data_batch_2.bin", record(10));
    assert_refused(
        training_split(folder.path(), ""),
        &["data_batch_2.bin", "label 10"],
    );
}

/// Two samples, whose labels are an `.npy` file of this type and shape.
fn with_labels(descr: &str, shape: &str, data: &[u8]) -> anyhow::Result<DataSet> {
    let npy = |descr: &str, shape: &str, data: &[u8]| {
        let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape})}}");
        let length = (header.len() as u32).to_le_bytes();
        [b"\x93NUMPY\x02\x00", &length[..], header.as_bytes(), data].concat()
    };
    let folder = Folder::new();
    folder.write("x.npy", npy("|i1", "2, 1", &[1, 2]));
    folder.write("y.npy", npy(descr, shape, data));
    training_split(folder.path(), "")
}

#[test]
fn text_labels_that_are_not_utf8_merge_no_classes() {
    assert_eq!(
        classes(&with_labels("|S2", "2,", b"b\xe9a\xe9").unwrap()),
        [1, 0]
    );
    assert_refused(with_labels("|S2", "2,", b"a\xe8a\xe9"), &["y.npy", "UTF-8"]);
    // Python lists such file names with lone surrogates.
    let listed = [0x61, 0xdce8, 0x61, 0xdce9].map(u32::to_le_bytes).concat();
    assert_refused(with_labels("<U2", "2,", &listed), &["y.npy", "UTF-8"]);
}

#[test]
fn an_endless_header_or_label_is_refused_before_it_is_copied() {
    let axes = "1,".repeat(1 << 20);
    assert_refused(with_labels("|u1", &axes, &[0]), &["header is over 1 MiB"]);
    let letters = vec![b'a'; 4_000_000];
    assert_refused(
        with_labels("|S2000000", "2,", &letters),
        &["past the limit"],
    );
}
