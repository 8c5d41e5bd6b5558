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

mod classes;
mod doubts;
mod events;
mod memory;
mod meter;
mod options;
mod predict;
mod run;
mod scorer;
mod step;
mod weights;

pub use events::{
    Evaluation, Event, LayerPlan, PhaseTimes, Prediction, Start, Step, Summary, SyncMode,
};
pub use options::{PredictOptions, TrainOptions, default_threads};

use crate::comm::Communicator;
use crate::nn::{Model, Rank};
use crate::{Cpu, Result};

/// Trains `model`, and tells `observe` how it goes. An error from `observe` stops the run.
///
/// Bad input is refused before training wherever it can be known. A rank that fails aborts `comm`,
/// so that the others fail too, with its reason. Rank 0 alone writes files, and no rank
/// returns before they are in place.
pub fn train(
    model: &Model,
    options: &TrainOptions,
    comm: &mut Communicator,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<Summary> {
    on_device(options.threads, comm, |rank| run::run(rank, model, options, &mut observe))
}

/// Runs `model` over some data and writes its results. Ranks share the samples, as in [`train`].
pub fn predict(
    model: &Model,
    options: &PredictOptions,
    comm: &mut Communicator,
    mut observe: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<Prediction> {
    on_device(options.threads, comm, |rank| predict::run(rank, model, options, &mut observe))
}

type Observer<'a> = dyn FnMut(Event<'_>) -> Result<()> + 'a;

fn on_device<T>(
    threads: Option<usize>,
    comm: &mut Communicator,
    job: impl FnOnce(&mut Rank<'_, Cpu<'static>>) -> Result<T>,
) -> Result<T> {
    let cpu = Cpu::new(threads.unwrap_or_else(|| default_threads(comm.size())));
    let result = cpu.and_then(|cpu| job(&mut Rank::new(cpu, comm)?));
    result.inspect_err(|error| comm.abort(error))
}
