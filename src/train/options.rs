//! What a run is asked to do, and the defaults for what it is not told.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::checkpoint::step_of;
use super::rate::Rate;
use super::{Device, Precision, SyncMode};
use crate::comm::Communicator;
use crate::data::{OutputFile, Schedule, is_read_from};
use crate::error::ensure;
use crate::nn::{Model, OptimizerKind, RateSchedule, Settings};
use crate::ops::{Adam, Optimizer, Sgd};
use crate::{Error, Result};

const DEFAULT_BATCH: usize = 32;
/// PyTorch's defaults.
const DEFAULT_LR: f64 = 1e-3;
const DEFAULT_ADAMW_DECAY: f64 = 0.01;

/// The inputs and outputs of [`train`](super::train). Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// A folder of images, IDX files or CIFAR-10, or a safetensors or npz file. Without it, a
    /// generated task.
    pub data: Option<PathBuf>,
    /// The evaluation set. Without it, the test split of `data` if there is one.
    pub eval: Option<PathBuf>,
    /// Weights to start from, or a checkpoint's. Without them, PyTorch's default initialisation.
    pub init: Option<PathBuf>,
    /// Where to write the weights at the end, atomically.
    pub save: Option<PathBuf>,
    /// These override the model file's `[train]` table.
    pub settings: Settings,
    /// For each rank. Without it, [`fair_threads`](super::fair_threads).
    pub threads: Option<usize>,
    /// Where the model runs. The default is the CPU.
    pub device: Device,
    /// The arithmetic. The default is `f32`.
    pub precision: Precision,
    /// The mode of every linear layer. Without it, the planner chooses for each.
    pub sync: Option<SyncMode>,
    /// Whether the planner chooses anew if a resumed checkpoint's plan came from `sync` or `plan`.
    /// Otherwise that plan is kept. `--sync auto` sets it.
    pub replan: bool,
    /// A plan file to follow, in place of the planner. It excludes `sync`.
    pub plan: Option<PathBuf>,
    /// Where to write the weights whenever an evaluation is the best so far: the highest in
    /// accuracy, or the lowest in loss where there is no accuracy.
    pub save_best: Option<PathBuf>,
    /// A folder for checkpoints, on rank 0's host. Unless `resume` is set, it must hold none yet.
    pub checkpoint: Option<PathBuf>,
    /// The steps between checkpoints. Without it, an epoch's. A run also writes one as it ends.
    pub checkpoint_every: Option<u64>,
    /// Continues from the newest whole checkpoint, in place of `init`, if there is one.
    pub resume: bool,
    /// Once this is set on any rank, all stop after the same step and write a checkpoint, if they
    /// have a folder for one. They leave `save` alone, and return a [`Summary`](super::Summary) that
    /// `is_stopped`. The run only reads it, so a signal handler may set it.
    pub stop: Option<Arc<AtomicBool>>,
    /// A folder for `report.html` and `trace.json`, on rank 0's host. They are written after the
    /// first step, from time to time, and when the run ends, stops or fails.
    pub profile: Option<PathBuf>,
}

impl TrainOptions {
    pub(super) fn check_checkpoint_flags(&self) -> Result<()> {
        let needy =
            [("--resume", self.resume), ("--checkpoint-every", self.checkpoint_every.is_some())];
        for (flag, is_given) in needy {
            ensure!(
                !is_given || self.checkpoint.is_some(),
                "{flag} needs a folder of checkpoints; add --checkpoint DIR"
            );
        }
        ensure!(self.checkpoint_every != Some(0), "--checkpoint-every must be at least 1");
        Ok(())
    }

    /// Proves that the weights can be written, and that this destroys nothing else.
    pub(super) fn check_outputs(&self, comm: &Communicator, model: &Model) -> Result<()> {
        let Self { data, eval, plan, save, save_best, checkpoint, .. } = self;
        let inputs =
            [data.as_deref(), eval.as_deref(), plan.as_deref(), Some(Path::new(&model.origin))];
        save.iter().chain(save_best).try_for_each(|path| check_output(comm, path, &inputs))?;
        for path in save.iter().chain(save_best).filter(|_| comm.rank() == 0) {
            ensure!(
                checkpoint
                    .as_ref()
                    .is_none_or(|it| step_of(&resolved(it), &resolved(path)).is_none()),
                "{}: that is a checkpoint's name; give the weights another",
                path.display()
            );
        }
        if let (Some(last), Some(best), 0) = (save, save_best, comm.rank()) {
            ensure!(
                resolved(last) != resolved(best),
                "{}: --save would replace the weights that --save-best keeps there; give each a \
                 file of its own",
                best.display()
            );
        }
        Ok(())
    }
}

/// `path` with an ending added, and a number too if that name is taken.
pub(super) fn free_name(path: &Path, ending: &str) -> PathBuf {
    let (mut name, mut number) = (path.with_added_extension(ending), 1);
    while name.symlink_metadata().is_ok() {
        number += 1;
        name = path.with_added_extension(format!("{ending}{number}"));
    }
    name
}

/// One spelling for all paths of a file, which need not exist yet.
pub(super) fn resolved(path: &Path) -> PathBuf {
    let within = || {
        let whole = std::path::absolute(path).ok()?;
        Some(whole.parent()?.canonicalize().ok()?.join(whole.file_name()?))
    };
    path.canonicalize().ok().or_else(within).unwrap_or_else(|| path.to_owned())
}

/// The inputs and output of [`predict`](super::predict).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PredictOptions {
    /// The weights.
    pub init: PathBuf,
    /// Any training data, one image, or a flat folder of images.
    pub data: PathBuf,
    /// A safetensors file for the tensor `output`, or a `.csv` file for each sample's class.
    pub out: PathBuf,
    /// The samples run at once, over all ranks. Without it, as many as training runs at once.
    pub batch: Option<usize>,
    /// For each rank. Without it, [`fair_threads`](super::fair_threads).
    pub threads: Option<usize>,
    /// Where the model runs. The default is the CPU.
    pub device: Device,
    /// The arithmetic. The default is `f32`.
    pub precision: Precision,
}

impl PredictOptions {
    /// The three paths that every prediction needs.
    pub fn new(
        init: impl Into<PathBuf>,
        data: impl Into<PathBuf>,
        out: impl Into<PathBuf>,
    ) -> Self {
        Self {
            init: init.into(),
            data: data.into(),
            out: out.into(),
            batch: None,
            threads: None,
            device: Device::default(),
            precision: Precision::default(),
        }
    }

    /// The samples run at once, over all ranks.
    pub(super) fn batch_for(&self, model: &Model) -> Result<usize> {
        Settings { batch: self.batch, ..Settings::default() }.check()?;
        Ok(self.batch.unwrap_or(Recipe::new(model.settings())?.part_len()))
    }
}

/// Checked settings, with every default filled in.
#[derive(Clone, Copy, Debug)]
pub(super) struct Recipe {
    pub optimizer: Optimizer,
    pub rate: Rate,
    pub seed: u64,
    pub batch: usize,
    pub accumulate: usize,
    pub shuffle: bool,
    pub steps: Option<u64>,
    pub epochs: u64,
}

impl Recipe {
    pub fn new(settings: &Settings) -> Result<Self> {
        settings.check()?;
        let defaults = Adam::default();
        let adam = |weight_decay| Adam {
            betas: settings.betas.unwrap_or(defaults.betas),
            eps: settings.eps.unwrap_or(defaults.eps),
            weight_decay: settings.weight_decay.unwrap_or(weight_decay),
        };
        let optimizer = match settings.optimizer.unwrap_or(OptimizerKind::Adam) {
            OptimizerKind::Adam => Optimizer::adam(adam(0.0)),
            OptimizerKind::AdamW => Optimizer::adamw(adam(DEFAULT_ADAMW_DECAY)),
            OptimizerKind::Sgd => Optimizer::sgd(Sgd {
                momentum: settings.momentum.unwrap_or(0.0),
                weight_decay: settings.weight_decay.unwrap_or(0.0),
            }),
        }?;
        Ok(Self {
            optimizer,
            rate: Rate {
                lr: settings.lr.unwrap_or(DEFAULT_LR),
                schedule: settings.schedule.unwrap_or(RateSchedule::Constant),
                warmup: settings.warmup.unwrap_or(0),
            },
            seed: settings.seed.unwrap_or(0),
            batch: settings.batch.unwrap_or(DEFAULT_BATCH),
            accumulate: settings.accumulate.unwrap_or(1),
            shuffle: settings.no_shuffle != Some(true),
            steps: settings.steps,
            epochs: settings.epochs.unwrap_or(1),
        })
    }

    /// The samples that all ranks together hold at once.
    pub fn part_len(&self) -> usize {
        self.batch.div_ceil(self.accumulate)
    }

    pub fn steps_per_epoch(&self, samples: usize) -> u64 {
        samples.div_ceil(self.batch) as u64
    }

    pub fn schedule(&self, samples: usize, comm: &Communicator) -> Schedule {
        Schedule {
            batch: self.batch,
            // More parts than samples would only add empty ones.
            accumulate: self.accumulate.min(self.batch).min(samples),
            rank: comm.rank(),
            ranks: comm.size(),
            shuffle: self.shuffle.then_some(self.seed),
            steps: self.steps.unwrap_or(self.epochs.saturating_mul(self.steps_per_epoch(samples))),
        }
    }
}

/// One pass over some samples in file order, `batch` at a time.
pub(super) fn one_pass(samples: usize, batch: usize, comm: &Communicator) -> Schedule {
    let (rank, ranks, steps) = (comm.rank(), comm.size(), samples.div_ceil(batch) as u64);
    Schedule { batch, accumulate: 1, rank, ranks, shuffle: None, steps }
}

/// Proves on rank 0 that `path` can be written, and that writing it destroys none of the `inputs`.
pub(super) fn check_output(
    comm: &Communicator,
    path: &Path,
    inputs: &[Option<&Path>],
) -> Result<()> {
    ensure!(
        !inputs.iter().flatten().any(|input| is_read_from(path, input)),
        "{}: this run reads that file, and writing it would destroy it; choose another name",
        path.display()
    );
    if comm.rank() == 0 { OutputFile::check(path) } else { Ok(()) }
}

/// A failure to write once work has begun is not the input's fault.
pub(super) fn while_running(error: impl ToString) -> Error {
    Error::runtime(error.to_string())
}
