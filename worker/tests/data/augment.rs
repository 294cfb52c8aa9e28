//! Random flips and crops, against plain loops over the whole image.

use std::collections::BTreeSet;

use poprun_worker::data::Augment::{self, Crop, Flip};

use super::*;

/// The channels-first `noise.png`, of 12×16, under these options and changes.
fn noise(data: &str, more: &str, shape: [usize; 3], changes: &[Augment]) -> DataSet {
    let set = options(fixture(data), more).load_unlabelled(&takes("noise.png", &shape));
    let mut set = set.unwrap();
    set.augment(changes, 0).unwrap();
    set
}

fn in_epoch(set: &DataSet, epoch: u64) -> Vec<f32> {
    let mut image = vec![0.0; set.sample_shapes()[0].iter().product()];
    set.copy_training_inputs(0, epoch, 0..1, &mut image)
        .unwrap();
    image
}

/// Each top, left and mirroring that the epochs show. Every image must be one of them.
fn windows(set: &DataSet, [height, width]: [i32; 2]) -> BTreeSet<(i32, i32, bool)> {
    let whole = samples::<f32>(&noise("noise.png", "", [3, 12, 16], &[]), 0);
    let mirror = |at: i32, last: i32| if at > last { 2 * last - at } else { at.abs() };
    let window = |&(top, left, is_flipped): &(i32, i32, bool)| {
        let pixel = |index: i32| {
            let (channel, y, x) = (
                index / (height * width),
                index / width % height,
                index % width,
            );
            let x = if is_flipped { width - 1 - x } else { x };
            whole[(channel * 192 + mirror(top + y, 11) * 16 + mirror(left + x, 15)) as usize]
        };
        Vec::from_iter((0..3 * height * width).map(pixel))
    };
    let places = (-3..6).flat_map(|top| (-3..6).map(move |left| (top, left)));
    let all = places.flat_map(|(top, left)| [(top, left, false), (top, left, true)]);
    let all = Vec::from_iter(all.map(|place| (window(&place), place)));
    let find = |epoch| {
        let image = in_epoch(set, epoch);
        all.iter().find(|it| it.0 == image).expect("a window").1
    };
    (0..400).map(find).collect()
}

#[test]
fn every_allowed_window_occurs_and_no_other() {
    for (more, size, changes, tops, lefts) in [
        ("", [12, 16], &[Flip][..], 0..=0, 0..=0),
        ("", [12, 16], &[Crop], -1..=1, -2..=2),
        ("--crop 10x13", [10, 13], &[Crop, Flip], 0..=2, 0..=3),
    ] {
        let mut expected = BTreeSet::new();
        for (top, left) in tops.flat_map(|top| lefts.clone().map(move |left| (top, left))) {
            expected.extend([(top, left, false), (top, left, changes.contains(&Flip))]);
        }
        let set = noise(
            "noise.png",
            more,
            [3, size[0] as usize, size[1] as usize],
            changes,
        );
        assert_eq!(windows(&set, size), expected, "{more} {changes:?}");
    }
}

#[test]
fn an_array_changes_as_its_file_does_in_either_channel_order() {
    for shape in [[3, 12, 16], [12, 16, 3]] {
        let load = |data| noise(data, "--mean 0.1,0.2,0.3", shape, &[Flip, Crop]);
        let (file, array) = (load("noise.png"), load("pixels.npz"));
        for epoch in 0..20 {
            assert_eq!(in_epoch(&file, epoch), in_epoch(&array, epoch));
        }
    }
}

#[test]
fn threads_change_neither_the_samples_nor_which_error_is_told() {
    let folder = Folder::new();
    for index in 0..12 {
        folder.copy(&format!("{}/{index:02}.png", index / 6), "noise.png");
    }
    let [set, threaded] = [1, 4].map(|threads| {
        let options = options(folder.path(), "").threads(threads);
        let mut set = options.load_splits(&Needs::default()).unwrap().train;
        set.augment(&[Flip, Crop], 0).unwrap();
        set
    });
    let copy = |set: &DataSet| {
        let mut images = vec![-1f32; 13 * 576];
        set.copy_training_inputs(0, 0, 0..12, &mut images)
            .map(|()| images)
    };
    let alone = copy(&set).unwrap();
    assert!(
        alone
            .chunks(576)
            .take(12)
            .any(|image| image != &alone[..576])
    );
    assert_eq!(copy(&threaded).unwrap(), alone);
    for name in ["0/03.png", "0/04.png", "1/09.png"] {
        folder.write(name, "not an image");
    }
    assert_refused(copy(&threaded), &["03.png"]);
}

#[test]
fn tables_and_labels_for_each_pixel_are_not_augmented() {
    let mut table = tables::table("a,y\n1,0\n2,1\n", "").unwrap();
    assert_refused(table.augment(&[Flip], 0), &["--augment is for images"]);
    let mut maps = training_split(fixture("labels.npz"), "--label x --task regression").unwrap();
    assert_refused(maps.augment(&[Flip], 0), &["not their labels"]);
}
