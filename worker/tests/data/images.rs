//! Image files, against Pillow's pixels.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::*;

/// Checks a file's pixels, on a scale of 255, against the array `expected` of `pixels.npz`.
#[track_caller]
fn assert_pixels(file: &str, more: &str, shape: [usize; 3], expected: &str, tolerance: f32) {
    let load = |data, more, name| {
        let set = options(fixture(data), more)
            .load_unlabelled(&takes(name, &shape))
            .unwrap();
        samples::<f32>(&set, 0)
    };
    let (ours, pillow) = (load(file, more, "x"), load("pixels.npz", "", expected));
    let worst = ours
        .iter()
        .zip(pillow)
        .map(|(ours, pillow)| 255.0 * (ours - pillow).abs())
        .fold(0.0, f32::max);
    assert!(worst <= tolerance, "{file} {more}: off by {worst}");
}

#[test]
fn every_colour_mode_becomes_the_models_channels() {
    for mode in ["RGB", "RGBA", "L", "LA", "P", "1"] {
        let name = format!("mode_{mode}.png");
        assert_pixels(&name, "", [12, 16, 3], &name, 0.0);
    }
    assert_pixels("sixteen_bits.png", "", [3, 12, 16], "sixteen_bits.png", 0.0);
    for name in [
        "mode_RGB.jpg",
        "mode_L.jpg",
        "mode_CMYK.jpg",
        "progressive.jpg",
    ] {
        assert_pixels(name, "", [3, 12, 16], name, 3.01);
    }
    assert_pixels("noise.png", "", [1, 12, 16], "greyed", 0.51);
}

#[test]
fn a_jpeg_with_an_exif_rotation_loads_like_its_upright_twin() {
    for code in 2..=8 {
        let name = format!("orientation_{code}.jpg");
        assert_pixels(&name, "--crop 12x16", [3, 12, 16], &name, 5.0);
    }
}

#[test]
fn resizing_and_cropping_match_pillow() {
    // Pillow rounds to a byte after each of its two passes.
    assert_pixels("noise.png", "", [3, 20, 5], "stretched", 1.01);
    assert_pixels(
        "noise.png",
        "--resize 9 --crop 8",
        [3, 8, 8],
        "cropped",
        1.01,
    );
    let load = |data, name| {
        let options = options(fixture(data), "--resize 9 --crop 8");
        samples::<f32>(
            &options.load_unlabelled(&takes(name, &[3, 8, 8])).unwrap(),
            0,
        )
    };
    assert_eq!(load("pixels.npz", "noise.png"), load("noise.png", "x"));
}

#[test]
fn mean_and_std_apply_to_each_channel_and_are_remembered() {
    let folder = Folder::new();
    folder.copy("a/1.png", "mode_RGB.png");
    folder.copy("b/1.png", "mode_RGB.png");
    let set = training_split(folder.path(), "--mean 0.1,0.2,0.3 --std 0.5").unwrap();
    let corner = [(40.0f32, 0.1), (220.0, 0.2), (30.0, 0.3)]
        .map(|(value, mean)| (value / 255.0 - mean) / 0.5);
    assert_eq!(
        [0, 192, 384].map(|index| samples::<f32>(&set, 0)[index]),
        corner
    );
    let mut needs = trained_on(&set);
    needs.inputs = vec![InputNeed::new("x", &[12, 16, 3])];
    assert_eq!(
        samples::<f32>(&options(folder.path(), "").load_test(&needs).unwrap(), 0)[..3],
        corner
    );
    assert_refused(
        training_split(folder.path(), "--mean 1,2"),
        &["--mean has 2", "3×12×16"],
    );
}

#[test]
fn clutter_changes_no_class_label_or_count() {
    let folder = Folder::new();
    for name in ["dog/b.PNG", "dog/a.png", "cat/more/z.png"] {
        folder.copy(name, "mode_L.png");
    }
    let clean = training_split(folder.path(), "").unwrap();
    for name in [
        ".ipynb_checkpoints/a.png",
        "cat/.ipynb_checkpoints/a.png",
        "__MACOSX/cat/a.png",
    ] {
        folder.copy(name, "mode_RGB.png");
    }
    for name in [
        ".DS_Store",
        "dog/.DS_Store",
        "dog/._a.jpg",
        "dog/Thumbs.db",
        "notes/read.txt",
        "out.csv",
    ] {
        folder.write(name, "clutter");
    }
    std::os::unix::fs::symlink(folder.path(), folder.path().join("dog/loop")).unwrap();
    let set = training_split(folder.path(), "").unwrap();
    assert_eq!(set.class_names().unwrap(), ["cat", "dog"]);
    assert_eq!(
        (classes(&set), set.sample_shapes()),
        (vec![0, 1, 1], vec![vec![1, 12, 16]])
    );
    assert_eq!(
        (set.file(1), set.fingerprint()),
        (Some(Path::new("dog/a.png")), clean.fingerprint())
    );
}

#[test]
fn folder_ten_is_class_ten() {
    let folder = Folder::new();
    for class in 0..12 {
        folder.copy(&format!("train/{class}/a.png"), "mode_L.png");
    }
    folder.copy("val/10/a.jpg", "mode_CMYK.jpg");
    let splits = options(folder.path(), "")
        .load_splits(&Needs::default())
        .unwrap();
    assert_eq!(classes(&splits.train), Vec::from_iter(0..12));
    assert_eq!(splits.train.file(10), Some(Path::new("10/a.png")));
    assert_eq!(classes(&splits.test.unwrap()), [10]);
}

#[test]
fn a_class_that_is_absent_shifts_no_other() {
    let folder = Folder::new();
    for name in [
        "train/ant/1.png",
        "train/bee/1.png",
        "train/cat/1.png",
        "test/cat/1.png",
    ] {
        folder.copy(name, "mode_L.png");
    }
    let splits = options(folder.path(), "")
        .load_splits(&Needs::default())
        .unwrap();
    assert_eq!(classes(&splits.test.unwrap()), [2]);
    let mut nameless = takes("x", &[1, 12, 16]);
    nameless.outputs = Some(3);
    assert_refused(
        options(folder.path(), "").load_test(&nameless),
        &["--classes"],
    );
    let set = options(folder.path(), "--classes bee,cat,ant")
        .load_test(&nameless)
        .unwrap();
    assert_eq!(classes(&set), [1]);
}

#[test]
fn images_that_cannot_be_used_are_named() {
    let folder = Folder::new();
    folder.copy("a/wide.png", "mode_L.png");
    let mut sideways = fs::read(fixture("orientation_6.jpg")).unwrap();
    let marker = sideways
        .windows(4)
        .position(|word| word == b"Exif")
        .unwrap();
    sideways[marker] = b'_';
    folder.write("b/tall.jpg", sideways);
    assert_refused(
        training_split(folder.path(), ""),
        &["b/tall.jpg is 16×12", "--resize"],
    );

    for name in ["noise.png", "mode_RGB.jpg", "progressive.jpg"] {
        let whole = fs::read(fixture(name)).unwrap();
        let cut = folder.write(name, &whole[..whole.len() - 40]);
        let set = options(cut, "")
            .load_unlabelled(&takes("x", &[1, 2, 2]))
            .unwrap();
        assert_refused(
            set.copy_inputs(0, [0], &mut [0.0f32; 4]),
            &[name, "truncated"],
        );
    }
}

#[test]
fn names_that_are_not_utf8_merge_no_classes_and_are_reported() {
    let folder = Folder::new();
    let add = |class: &[u8]| {
        let class = folder.path().join(OsStr::from_bytes(class));
        fs::create_dir(&class).unwrap();
        fs::copy(fixture("mode_L.png"), class.join("a.png")).unwrap();
    };
    add(b"tea");
    add(b"caf\xe9");
    let set = training_split(folder.path(), "").unwrap();
    assert_eq!(classes(&set), [0, 1]);
    assert!(set.warnings()[0].contains(r"caf\xE9"));

    add(b"caf\xe8");
    assert_refused(training_split(folder.path(), ""), &[r"caf\xE9", "rename"]);
    let set = options(folder.path(), "")
        .load_unlabelled(&takes("x", &[1, 12, 16]))
        .unwrap();
    assert_eq!(set.len(), 3);
    assert!(set.warnings()[0].contains(r"caf\xE8/a.png"));
}
