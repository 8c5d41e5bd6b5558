//! What a run reports.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::AnotherRank;
use crate::comm::Route;
use crate::plan::LayerPlan;
use crate::profile::{Analysis, PhaseTimes};

/// Something that happened in a run. Every rank sees the same events, but for their times.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that the user should know, and that does not stop the run.
    Warning(&'a str),
    /// The input has passed its checks, and work begins.
    Start(&'a Start),
    /// A training step ended. A GPU is by then at work on the next one.
    Step(Step),
    /// The evaluation set was scored: after each epoch, and at the end.
    Evaluation(Evaluation),
    /// This many samples have been predicted so far.
    Predicted(usize),
    /// A checkpoint is safe on the disk.
    Checkpoint(Saved<'a>),
    /// The last evaluation was the best so far, and its weights are safe on the disk.
    Best(Saved<'a>),
}

/// A file that was written between steps.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Saved<'a> {
    /// The steps taken so far.
    pub step: u64,
    /// On rank 0's host.
    pub path: &'a Path,
    /// How long the run stood still for it.
    pub time: Duration,
}

/// What is about to run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Start {
    /// Each rank's process.
    pub pids: Vec<u32>,
    /// The hosts that they run on.
    pub hosts: usize,
    /// What carries data between the ranks, and why.
    pub route: Route,
    /// The model's weights and biases.
    pub parameters: u64,
    /// The kind of device: `cpu` or `cuda`.
    pub device: &'static str,
    /// The family of kernels, such as `avx512` or `sm_80`.
    pub kernels: String,
    /// The product name of this rank's GPU.
    pub gpu: Option<String>,
    /// The samples in the data.
    pub samples: usize,
    /// The names of an image folder's classes, by number. Other data has none.
    pub classes: Vec<String>,
    /// The batches of the whole run, those before a checkpoint included.
    pub steps: u64,
    /// The step of the checkpoint that the run resumes from, if it does.
    pub resumed: Option<u64>,
    /// How each layer that has parameters will be trained. Prediction has none.
    pub plan: Vec<LayerPlan>,
}

/// One update.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step {
    /// Counted from 1.
    pub step: u64,
    /// The mean over the global batch, before this step's update.
    pub loss: f64,
    /// The samples in the global batch.
    pub samples: usize,
    /// Since the step, evaluation or save before it ended, by the clock of this rank's device.
    pub time: Duration,
    /// The learning rate of its update.
    pub lr: f64,
}

/// The model's score on the evaluation set.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The steps taken so far.
    pub step: u64,
    /// The mean over the whole set.
    pub loss: f64,
    /// From 0 to 1, if the targets are classes.
    pub accuracy: Option<f64>,
}

/// A finished training run. Rates and times leave out start-up, evaluation and saving, and the first
/// step unless it is the only one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The updates made, those before a checkpoint included.
    pub steps: u64,
    /// Over all ranks.
    pub samples_per_second: f64,
    /// What peers received or read from the busiest rank.
    pub sent_bytes_per_step: u64,
    /// The most memory that any rank's process had resident.
    pub peak_resident_bytes: u64,
    /// The last evaluation, if there is an evaluation set.
    pub evaluation: Option<Evaluation>,
    /// One entry for each layer that has parameters.
    pub plan: Vec<LayerPlan>,
    /// One step's time, as the mean over steps and ranks.
    pub times: PhaseTimes,
    /// The evaluation whose weights `save_best` holds.
    pub best: Option<Evaluation>,
    /// The newest checkpoint that the run wrote or resumed from.
    pub checkpoint: Option<PathBuf>,
    /// Whether the flag `stop` ended the run before its time.
    pub is_stopped: bool,
    /// The findings, and each rank's and each layer's time.
    pub analysis: Analysis,
    /// Whether one more rank would help, unless the run was too short to tell.
    pub another_rank: Option<AnotherRank>,
}

/// A finished prediction.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// The samples whose results were written.
    pub samples: usize,
    /// Over all ranks, leaving out start-up.
    pub samples_per_second: f64,
}
