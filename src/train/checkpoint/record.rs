//! What a checkpoint says of its run, and what another run may change and still continue it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::data::{Dataset, Loader, Schedule};
use crate::nn::{Model, RateSchedule};
use crate::train::best::Best;
use crate::train::options::Recipe;
use crate::train::planning::StoredPlan;
use crate::train::terms::{Difference, Terms};
use crate::{Error, Result};

/// The samples that stand for a dataset. A few tell it from another of the same size.
const SAMPLES_PROBED: usize = 4;

/// All of this is the file's format: the names of the fields, and the terms' names and values. A
/// later version may add to it, since what only one side has is not compared.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::train) struct Record {
    /// The updates made, which alone give the place in the data and in the schedule.
    pub step: u64,
    /// The length of the run.
    pub steps: u64,
    /// Whether a signal came before or during the evaluation that follows this step.
    pub owes_evaluation: bool,
    pub best: Option<Best>,
    pub plan: StoredPlan,
    pub model: Terms,
    /// What gives the step's number and the optimizer's state their meaning.
    fixed: Terms,
    /// What may change, with a warning.
    free: Terms,
    samples: String,
}

impl Record {
    /// That of a run which has yet to take a step.
    pub fn new(
        model: &Model,
        (recipe, steps): (&Recipe, u64),
        data: &Dataset,
        plan: StoredPlan,
    ) -> Result<Self> {
        let mut fixed = Terms::of_order(recipe);
        fixed.extend(Terms::of_samples(data));
        fixed.add("--optimizer", Terms::optimizer_kind(recipe.optimizer));
        fixed.add(
            "the use of --momentum",
            if recipe.optimizer.state_len(1) == 1 { "on" } else { "off" },
        );
        let mut free = Terms::of_tuning(model, recipe);
        if recipe.rate.schedule != RateSchedule::Constant {
            free.add("the schedule's length in steps", steps);
        }
        let (model, samples) = (Terms::of_network(model)?, fingerprint(data)?);
        let (step, owes_evaluation, best) = (0, false, None);
        Ok(Self { step, steps, owes_evaluation, best, plan, model, fixed, free, samples })
    }

    /// Refuses the checkpoint at `path` unless it is of this model.
    pub fn check_model(&self, path: &Path, model: &Model) -> Result<()> {
        match self.model.differences(&Terms::of_network(model)?).next() {
            None => Ok(()),
            Some(Difference { name, before, now }) => Err(Error::input(format!(
                "{}: this checkpoint is of another model than {}: {name} is {before} there, and \
                 {now} here; give its --model, or another --checkpoint folder",
                path.display(),
                model.origin
            ))),
        }
    }

    /// Takes the place that `saved` has reached, and returns warnings of what has changed since.
    pub fn continue_from(&mut self, path: &Path, saved: &Record) -> Result<Vec<String>> {
        let path = path.display();
        if let Some(Difference { name, before, now }) = saved.fixed.differences(&self.fixed).next()
        {
            return Err(Error::input(format!(
                "{path}: this run cannot continue that one: {name} was {before}, and is now {now}; \
                 give the same flags and data, or start anew from its weights by giving it as \
                 --init, with another --checkpoint folder"
            )));
        }
        if saved.step > self.steps {
            return Err(Error::input(format!(
                "{path}: it is at step {}, past this run's {}; --steps and --epochs count from the \
                 start of the run, so raise them",
                saved.step, self.steps
            )));
        }
        let changes = saved.free.differences(&self.free);
        let mut warnings: Vec<_> = changes
            .map(|Difference { name, before, now }| {
                format!("{name} was {before} up to step {}, and is {now} from here on", saved.step)
            })
            .collect();
        let augments_alike = saved.free.differences(&self.free).all(|it| it.name != Terms::AUGMENT);
        if augments_alike && saved.samples != self.samples {
            warnings.push(format!(
                "{path}: its run read other samples than this one does; if that is not meant, stop \
                 and check --data"
            ));
        }
        (self.step, self.owes_evaluation) = (saved.step, saved.owes_evaluation);
        self.best.clone_from(&saved.best);
        Ok(warnings)
    }
}

/// A set's size, and a checksum of a few of its samples and their targets.
pub(in crate::train) fn fingerprint(set: &Dataset) -> Result<String> {
    let steps = SAMPLES_PROBED.min(set.len()) as u64;
    let schedule = Schedule { batch: 1, accumulate: 1, rank: 0, ranks: 1, shuffle: Some(0), steps };
    let (mut loader, mut checksum) = (Loader::start(set.clone(), schedule)?, flate2::Crc::new());
    for _ in 0..steps {
        let batch = loader.next()?;
        checksum.update(bytemuck::cast_slice(&batch.x));
        checksum.update(bytemuck::cast_slice(&batch.classes));
        checksum.update(bytemuck::cast_slice(&batch.values));
    }
    Ok(format!("{}:{:08x}", set.len(), checksum.sum()))
}
