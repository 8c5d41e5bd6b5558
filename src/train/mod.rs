//! Training and prediction, on one rank or on several that share each batch.
//!
//! Every rank calls [`train`] with the same model and options, and its own communicator.
//!
//! ```
//! use gradwire::comm::Communicator;
//! use gradwire::nn::Model;
//! use gradwire::train::{Event, TrainOptions, train};
//!
//! // With no data, the model learns a generated task.
//! let mut options = TrainOptions::default();
//! options.settings.steps = Some(20);
//! let mut losses = Vec::new();
//! train(&Model::open("fashion")?, &options, &mut Communicator::single(), |event| {
//!     if let Event::Step(step) = event {
//!         losses.push(step.loss);
//!     }
//!     Ok(())
//! })?;
//! assert!(losses[19] < losses[0]);
//! # Ok::<(), gradwire::Error>(())
//! ```

mod best;
mod checkpoint;
mod classes;
mod clock;
mod course;
mod device;
mod doubts;
mod ending;
mod events;
mod gather;
mod labels;
mod memory;
mod meter;
mod options;
mod planning;
mod predict;
mod profiling;
mod rate;
mod run;
mod scorer;
mod step;
mod stop;
mod terms;
mod threads;
mod weights;

pub use device::{Device, Precision};
pub use events::{Evaluation, Event, Prediction, Saved, Start, Step, Summary};
pub use options::{PredictOptions, TrainOptions};
pub use planning::{AnotherRank, Outlook, PlanOptions};
pub use threads::{default_threads, fair_threads};

use self::device::Work;
use self::terms::Terms;
use crate::Result;
use crate::comm::Communicator;
use crate::nn::{Exchange, Model, Rank};
pub use crate::plan::{LayerPlan, SyncMode};
pub use crate::profile::PhaseTimes;

/// Trains `model`, and tells `observe` how it goes. An error from `observe` stops the run.
///
/// Bad input is refused before training wherever it can be known, and so are ranks that differ in
/// model, settings, initial weights or the size of their data. A rank that fails aborts `comm`, so
/// that the others fail too, with its reason. Rank 0 writes the files, and no rank returns before
/// they are in place. On GPUs, this attaches the rank's device to `comm`.
pub fn train(
    model: &Model,
    options: &TrainOptions,
    comm: &mut Communicator,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<Summary> {
    options.run(model, comm, &mut observe)
}

/// Runs `model` over some data and writes its results. Ranks share the samples, as in [`train`].
pub fn predict(
    model: &Model,
    options: &PredictOptions,
    comm: &mut Communicator,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<Prediction> {
    options.run(model, comm, &mut observe)
}

/// Plans a run of `model` on any number of ranks, and predicts its step. It allocates no model.
///
/// The ranks of `comm` measure the machine, which takes a second or two, unless its figures for such
/// a group are cached: in the folder that the variable `GRADWIRE_CACHE` names, or else in the user's
/// cache folder. [`train`] on the same group uses the same figures, and so makes the same plan.
pub fn plan(
    model: &Model,
    options: &PlanOptions,
    comm: &mut Communicator,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<Outlook> {
    options.run(model, comm, &mut observe)
}

type Observer<'a> = dyn FnMut(Event<'_>) -> Result<()> + 'a;

/// The public calls are generic over their observers. These are not, so the trainer is compiled for
/// each back end once, here, and not again in every crate that calls it.
macro_rules! entries {
    ($($options:ty => $output:ty),+) => {$(
        impl $options {
            #[inline(never)]
            fn run(
                &self,
                model: &Model,
                comm: &mut Communicator,
                observe: &mut Observer<'_>,
            ) -> Result<$output> {
                device::run(self.device, self.precision, self.threads, comm, (model, self), observe)
            }
        }
    )+};
}

entries!(TrainOptions => Summary, PredictOptions => Prediction, PlanOptions => Outlook);

impl Work for (&Model, &TrainOptions) {
    type Output = Summary;

    fn terms(&self) -> Result<Terms> {
        Terms::of_training(self.0, self.1)
    }

    fn run<B: Exchange>(
        self,
        rank: &mut Rank<'_, B>,
        observe: &mut Observer<'_>,
    ) -> Result<Summary> {
        // Before the rank's second lane closes, or its peers would blame that.
        run::run(rank, self.0, self.1, observe).inspect_err(|error| rank.comm.abort(error))
    }
}

impl Work for (&Model, &PredictOptions) {
    type Output = Prediction;

    fn terms(&self) -> Result<Terms> {
        Terms::of_prediction(self.0, self.1)
    }

    fn run<B: Exchange>(
        self,
        rank: &mut Rank<'_, B>,
        observe: &mut Observer<'_>,
    ) -> Result<Prediction> {
        predict::run(rank, self.0, self.1, observe)
    }
}
