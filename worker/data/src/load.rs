//! Loading a split: reading it, settling what its labels mean, and fitting it to a model.

use anyhow::{Context, Result, ensure};

use super::encoding::Encoding;
use super::find;
use super::fit::Fit;
use super::holdout::{Holdout, Selection};
use super::labels::{Known, Labels, names_alike};
use super::options::DataOptions;
use super::preparation::{Channels, Preparation};
use super::raw::{RawInput, RawLabels, RawSplit, Request};
use super::schema::{Needs, OwnScaling, Schema, Task};
use super::set::{DataSet, Input};
use super::targets;

const SCALED_TWICE: &str = "the pixels are divided by 255, and the model scales them down again: \
                            if it takes 0 to 255, give --scale 1";

const CENTRED_TWICE: &str = "the model scales or centres its input itself, and --mean does so \
                             first: if the model expects plain pixels, leave out --mean and --std";

const CHANNELS_UNUSED: &str =
    "--channels has no effect: it is for arrays of images that have a channel axis";

/// The data of a training job.
#[derive(Debug)]
#[non_exhaustive]
pub struct Splits {
    /// It always has targets.
    pub train: DataSet,
    /// It has the shapes and targets of `train`.
    pub test: Option<DataSet>,
}

impl DataOptions {
    /// Loads the training split, and the test split if there is one. The labels settle the
    /// classes, whatever the model has.
    pub fn load_splits(&self, needs: &Needs) -> Result<Splits> {
        let request = Request {
            options: self,
            needs,
            labelled: true,
            trains: true,
        };
        let source = find::source(request)?;
        let raw = source.train()(request)?;
        let labels =
            self.training_labels(raw.labels.as_ref().context("it has no labels")?, needs)?;
        let mut train = self.assemble(raw, needs, Some(labels.clone()))?;
        let holdout = self.holdout(&train)?;
        train.selection = holdout.map_or(train.selection, Selection::Kept);
        targets::learn_scales(&mut train, needs);
        if let Some(holdout) = holdout {
            let test = Some(DataSet {
                selection: Selection::Held(holdout),
                ..train.clone()
            });
            return Ok(Splits { train, test });
        }
        let Some(read_test) = source.separate_test() else {
            return Ok(Splits { train, test: None });
        };
        let needs = &train.needs(needs);
        let raw = read_test(Request {
            needs,
            trains: false,
            ..request
        })?;
        let labels = raw
            .labels
            .as_ref()
            .map(|raw| raw.resolve(labels.known()))
            .transpose()?;
        let test = Some(self.assemble(raw, needs, labels)?);
        Ok(Splits { train, test })
    }

    /// Loads the test split, or the only one, with labels that the model can be scored against.
    pub fn load_test(&self, needs: &Needs) -> Result<DataSet> {
        self.load_one(Request {
            options: self,
            needs,
            labelled: true,
            trains: false,
        })
    }

    /// Loads the test split, or the only one. Labels are not needed, and bad ones are left out.
    pub fn load_unlabelled(&self, needs: &Needs) -> Result<DataSet> {
        self.load_one(Request {
            options: self,
            needs,
            labelled: false,
            trains: false,
        })
    }

    fn load_one(&self, request: Request) -> Result<DataSet> {
        let (source, known) = (find::source(request)?, self.known_to_model(request.needs)?);
        let read = match self.holdout {
            Some(_) => source.train(),
            None => source.test(),
        };
        let raw = read(request)?;
        let labels = match raw.labels.as_ref().map(|raw| raw.resolve(known)) {
            Some(labels) if request.labelled => Some(labels?),
            labels => labels.and_then(Result::ok),
        };
        let mut set = self.assemble(raw, request.needs, labels)?;
        set.task = set.task.or(known.task);
        set.class_names = set.class_names.or(known.class_names.map(Vec::from));
        if let Some(holdout) = self.holdout(&set)? {
            set.selection = Selection::Held(holdout);
        }
        Ok(set)
    }

    fn holdout(&self, set: &DataSet) -> Result<Option<Holdout>> {
        self.holdout
            .map(|fraction| Holdout::new(set.len(), fraction))
            .transpose()
    }

    fn known_from_options<'a>(&'a self, needs: &'a Needs) -> Result<Known<'a>> {
        let class_names = Some(&self.classes[..]).filter(|names| !names.is_empty());
        let task = self
            .task
            .or(class_names.map(|_| Task::Classification))
            .or(needs.task);
        ensure!(
            class_names.is_none() || task != Some(Task::Regression),
            "--classes does not go with regression"
        );
        ensure!(
            self.classes.len() != 1,
            "--classes needs at least two names, with commas between them"
        );
        let any_number_is_a_class = self.task == Some(Task::Classification);
        Ok(Known {
            task,
            width: class_names.map(<[_]>::len),
            class_names,
            any_number_is_a_class,
            output: needs.output.as_ref(),
        })
    }

    fn known_to_model<'a>(&'a self, needs: &'a Needs) -> Result<Known<'a>> {
        let (given, schema) = (self.known_from_options(needs)?, needs.schema.as_ref());
        let task = given.task.or(schema.and_then(|schema| schema.task));
        // A classifier with one output scores the second of two classes.
        let least = if task == Some(Task::Classification) {
            2
        } else {
            1
        };
        let width = needs.outputs.map(|outputs| outputs.max(least));
        let (class_names, named_by) = match given.class_names {
            None => (schema.and_then(Schema::class_names), "the model's run.json"),
            names => (names, "--classes"),
        };
        if let (Some(names), Some(width), Some(Task::Classification)) = (class_names, width, task) {
            ensure!(
                names.len() == width || given.has_axis_of(names.len()),
                "{named_by} has {} names, and the model {width} classes",
                names.len()
            );
        }
        Ok(Known {
            task,
            width: width.or(given.width),
            class_names,
            ..given
        })
    }

    fn training_labels(&self, raw: &RawLabels, needs: &Needs) -> Result<Labels> {
        let given = self.known_from_options(needs)?;
        // Data with only some of a model's named classes keeps their numbers, and so its head.
        if let Ok(known) = self.known_to_model(needs)
            && known.class_names.is_some()
            && raw.names.is_some()
            && let Ok(labels) = raw.resolve(known)
        {
            return Ok(labels);
        }
        let labels = raw.resolve(given)?;
        ensure!(
            labels.target != super::Target::Classes(1),
            "every label in {} is the same: a classifier needs two classes",
            raw.origin
        );
        Ok(labels)
    }

    fn assemble(&self, raw: RawSplit, needs: &Needs, labels: Option<Labels>) -> Result<DataSet> {
        let RawSplit {
            origin,
            columns,
            notes,
            mut warnings,
            ..
        } = raw;
        let rows = raw.inputs[0].rows();
        let label_rows = labels
            .as_ref()
            .and(raw.labels.as_ref())
            .map(|raw| (raw.array.rows(), "labels"));
        let input_rows = raw
            .inputs
            .iter()
            .map(|input| (input.rows(), "rows in another array"));
        for (count, what) in input_rows.chain(label_rows) {
            ensure!(
                count == rows,
                "{origin} has {rows} samples but {count} {what}"
            );
        }
        if columns.is_none() {
            self.check_no_table_is_needed(&origin, needs)?;
        }
        let class_names = labels
            .as_ref()
            .and_then(|labels| labels.class_names.clone());
        warnings.extend(class_names.as_deref().and_then(names_alike));
        if self.preparation.channels.is_some() && !has_channel_order(&raw.inputs, needs) {
            warnings.push(CHANNELS_UNUSED.into());
        }
        let preparation = self.preparation_for(&raw.inputs[0], needs);
        let encoding = columns.as_ref().and_then(|it| it.encoding.as_ref());
        ensure!(
            !(encoding.is_some_and(|it| it.standardized) && preparation.scales()),
            "--scale, --mean and --std do not go with --standardize"
        );
        let inputs = fit_inputs(&raw.inputs, needs, &preparation, &mut warnings)
            .with_context(|| format!("cannot use {origin}"))?;
        let selection = Selection::All(rows);
        let label_shape = raw.labels.iter().flat_map(|raw| raw.array.shape());
        let has_label_maps = label_shape.filter(|&axis| axis > 1).count() > 1;
        let is_divided = preparation.scale.is_none()
            && inputs.iter().any(|input| input.supply.scaling.divides());
        match needs.own_scaling {
            Some(OwnScaling::TakesBytes) if is_divided => warnings.push(SCALED_TWICE.into()),
            Some(_) if !preparation.mean.is_empty() => warnings.push(CENTRED_TWICE.into()),
            _ => {}
        }
        warnings.extend(
            labels
                .as_ref()
                .and_then(|labels| labels.assumption.map(String::from)),
        );
        Ok(DataSet {
            task: labels.as_ref().map(|labels| labels.target.task()),
            origin,
            inputs,
            labels,
            columns,
            class_names,
            preparation,
            selection,
            has_label_maps,
            augmentation: None,
            threads: self.threads,
            notes,
            warnings,
        })
    }

    fn check_no_table_is_needed(&self, origin: &str, needs: &Needs) -> Result<()> {
        ensure!(
            self.ignore.is_empty() && self.decimal.is_none(),
            "--ignore and --decimal are for tables, and {origin} is not one"
        );
        ensure!(
            self.categorical.is_empty() && !self.standardize,
            "--categorical and --standardize are for tables, and {origin} is not one"
        );
        let columns = needs.schema.as_ref().and_then(|it| it.columns.as_ref());
        let encoding = columns.and_then(|it| it.encoding.as_ref());
        ensure!(
            encoding.is_none_or(Encoding::is_plain),
            "the model was trained on a table whose columns were encoded or standardized, and \
             {origin} is not a table"
        );
        Ok(())
    }

    fn preparation_for(&self, input: &RawInput, needs: &Needs) -> Preparation {
        let Some(schema) = &needs.schema else {
            return self.preparation.clone();
        };
        let mut preparation = self.preparation.or(&schema.preparation);
        // The order of the training data is only a hint: new data may show that it has another.
        if matches!(input, RawInput::Array(array, None) if Channels::guess(&array.shape()).is_none())
        {
            preparation.channels = preparation.channels.or(schema.preparation.channels);
        }
        preparation
    }
}

/// Whether any input is an array of images with channels, or of flat rows that the model takes so.
fn has_channel_order(raw: &[RawInput], needs: &Needs) -> bool {
    raw.iter().enumerate().any(|(index, input)| {
        let RawInput::Array(array, _) = input else {
            return false;
        };
        let model_axes = needs.inputs.get(index).map(|need| need.shape.len());
        matches!((array.shape().len(), model_axes), (3, _) | (1, Some(3)))
    })
}

fn fit_inputs(
    raw: &[RawInput],
    needs: &Needs,
    preparation: &Preparation,
    warnings: &mut Vec<String>,
) -> Result<Vec<Input>> {
    ensure!(
        raw.len() == needs.inputs.len().max(1),
        "the model has several inputs ({}): give an .npz or .safetensors file with an array for each",
        super::listed(needs.inputs.iter().map(|need| &need.name))
    );
    // Among several inputs, the options are meant for the images.
    let is_prepared = |index: usize| match needs.inputs.get(index) {
        Some(need) => !need.integer && (raw.len() == 1 || need.shape.len() == 3),
        None => true,
    };
    let unprepared = Preparation::default();
    ensure!(
        *preparation == unprepared || (0..raw.len()).any(is_prepared),
        "--resize, --crop, --scale, --mean, --std and --channels apply to none of the model's inputs"
    );
    let fit = |(index, raw)| {
        let preparation = if is_prepared(index) {
            preparation
        } else {
            &unprepared
        };
        Fit {
            need: needs.inputs.get(index),
            preparation,
            warnings,
        }
        .input(raw)
    };
    raw.iter().enumerate().map(fit).collect()
}
