//! What the fuzz targets share: each puts its input in a file, and uses that as a job would.

use std::path::Path;

use poprun_worker::ModelFile;
use poprun_worker::data::{DataOptions, DataSet, InputNeed, Needs};

/// Runs `use_file` on a file that has this extension and content.
fn with_file(extension: &str, content: &[u8], use_file: impl Fn(&Path)) {
    let file = tempfile::NamedTempFile::with_suffix(format!(".{extension}")).unwrap();
    std::fs::write(&file, content).unwrap();
    use_file(file.path());
}

/// Loads a data file for training, and for prediction with and without a model's shape.
pub fn read_data(extension: &str, content: &[u8]) {
    with_file(extension, content, |path| {
        let options = DataOptions::at(path);
        let image = InputNeed::new("image", &[3, 5, 6]);
        let mut model = Needs::of_inputs([image]);
        model.outputs = Some(3);
        if let Ok(splits) = options.load_splits(&Needs::default()) {
            splits
                .test
                .iter()
                .chain([&splits.train])
                .for_each(copy_ends);
        }
        for needs in [Needs::default(), model] {
            options.load_unlabelled(&needs).iter().for_each(copy_ends);
        }
    });
}

/// Reads a model file, and builds its graph.
pub fn read_model(extension: &str, content: &[u8]) {
    with_file(extension, content, |path| {
        if let Ok(file) = ModelFile::open(path)
            && let Some(shapes) = file.sample_shapes()
        {
            let _ = file.graph(2, &shapes);
        }
    });
}

fn copy_ends(set: &DataSet) {
    let rows = [0, set.len() - 1];
    let width: usize = set.sample_shapes()[0].iter().product();
    // A job refuses a batch that does not fit in memory; that is no part of a reader.
    if width <= 1 << 20 {
        let _ = set.copy_inputs(0, rows, &mut vec![0.0f32; 2 * width]);
    }
    if let Some(target) = set.target() {
        set.copy_targets(rows, &mut vec![0.0f32; 2 * target.width()]);
    }
    std::hint::black_box((set.describe(), set.fingerprint(), set.file(0)));
}
