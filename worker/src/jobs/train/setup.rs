//! A model that is ready to train: fitted to the data, with its rates and frozen variables chosen.

use anyhow::{Result, ensure};

use super::Options;
use super::census::Census;
use super::model::{Fitting, Model, Source};
use super::rates::{Rates, USUAL};
use super::rules::{BatchNorm, Rules};
use super::schedule::Decay;
use crate::data::DataSet;
use crate::jobs::instance::Instance;

pub struct Setup {
    pub model: Model,
    pub rates: Rates,
    pub decay: Decay,
    pub rules: Rules,
    census: Census,
    /// What was chosen because the model looks pretrained.
    choices: Vec<String>,
}

impl Setup {
    pub fn new(
        options: &Options,
        instance: &Instance,
        source: &Source,
        data: &DataSet,
        mut rules: Rules,
    ) -> Result<Self> {
        let objective = &options.objective;
        let fitting = Fitting {
            // Rows that no sample can ever fill would cost memory and time.
            batch_size: options.batch_size.min(data.len()),
            seed: options.seed,
            new_head: options.new_head,
            freeze: &objective.freeze,
            rules,
            session: instance.unsplit_options(),
        };
        let mut model = source.fit(data, &fitting)?;
        let count = |model: &Model| {
            let frozen = objective.freeze.frozen(&model.graph, &model.authored)?;
            Census::new(&model.graph, &frozen, &model.new_head)
        };
        let mut census = count(&model)?;

        let is_ours_to_choose = objective.learning_rate.is_none()
            && objective.is_adam()
            && !rules.are_first
            && !model.is_built_in();
        let pretrained = is_ours_to_choose
            .then(|| Rates::for_pretrained(&model.graph, &census.inherited))
            .flatten();
        let mut choices = Vec::from_iter(pretrained.map(|Rates { body, new_head }| {
            let of_head = if model.new_head.is_empty() {
                String::new()
            } else {
                format!(", and {new_head} for its new head")
            };
            format!("its learning rate is {body:e}{of_head} (--learning-rate sets one for all)")
        }));
        // The last steps of a short run decide its result, so they must be small.
        let default = if pretrained.is_some() {
            Decay::Cosine
        } else {
            Decay::Constant
        };
        let decay = options.schedule.unwrap_or(default);
        if options.schedule.is_none() && pretrained.is_some() {
            choices.push("the rate falls along a cosine (--schedule constant holds it)".into());
        }
        ensure!(
            options.batch_norm.is_none() || !census.moving.is_empty(),
            "--batch-norm has no effect: the model has no batch norm, or all of them are frozen"
        );
        // In a short run, running statistics lag too far behind the weights.
        let default = if pretrained.is_some() {
            BatchNorm::Frozen
        } else {
            BatchNorm::Train
        };
        let batch_norm = *rules
            .batch_norm
            .get_or_insert(options.batch_norm.unwrap_or(default));
        if batch_norm == BatchNorm::Frozen && !census.moving.is_empty() {
            model.authored.fixed.extend(census.moving);
            census = count(&model)?;
            choices.extend(options.batch_norm.is_none().then(|| {
                "its batch norms keep their statistics (--batch-norm train updates them)".into()
            }));
        }
        let rates = pretrained.unwrap_or(Rates::uniform(objective.learning_rate.unwrap_or(USUAL)));
        Ok(Self {
            model,
            rates,
            decay,
            rules,
            census,
            choices,
        })
    }

    /// Says what is trained, and what was assumed.
    pub fn introduce(&self, instance: &Instance) {
        let (console, Self { model, census, .. }) = (instance.console, self);
        console.note(format_args!(
            "model  {}; {} kernels",
            model.description, instance.isa
        ));
        console.note(format_args!("values {census}"));
        if !self.choices.is_empty() {
            console.note(format_args!(
                "note: the model looks pretrained, so:\n  {}",
                self.choices.join("\n  ")
            ));
        }
        for note in &model.authored.notes {
            console.note(format_args!("note: {note}"));
        }
        model
            .warnings
            .iter()
            .for_each(|warning| console.warn(warning));
        if census.normalises_single_values {
            console.warn(
                "a batch norm gets one value for each channel, so it passes on nothing but its \
                 bias: raise --batch-size, or give --batch-norm frozen",
            );
        }
    }
}
