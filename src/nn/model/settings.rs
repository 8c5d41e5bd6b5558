//! The `[train]` table.

use std::fmt;
use std::str::FromStr;

use super::suggest;
use super::table::{Table, Value};
use crate::error::ensure;
use crate::ops::{self, Adam, Optimizer, Sgd};
use crate::{Error, Result};

pub(super) const KEYS: [&str; 14] = [
    "batch",
    "steps",
    "epochs",
    "accumulate",
    "seed",
    "no_shuffle",
    "optimizer",
    "lr",
    "betas",
    "eps",
    "momentum",
    "weight_decay",
    "schedule",
    "warmup",
];

/// Flags about the machine or its paths, which a model file that people share must not set.
const FLAGS_ONLY: [&str; 20] = [
    "model",
    "data",
    "eval",
    "init",
    "save",
    "save_best",
    "checkpoint",
    "checkpoint_every",
    "resume",
    "json",
    "ranks",
    "threads",
    "device",
    "dtype",
    "algorithm",
    "transport",
    "timeout",
    "sync",
    "plan",
    "profile",
];

/// The most that `batch`, `accumulate` or `epochs` may be, so that a product of two fits 64 bits.
const MAX_COUNT: u64 = u32::MAX as u64;

/// How to train: a model file's `[train]` table, or the flags of the same names. What is `None` is
/// left to other settings, and in the end to the default.
///
/// ```
/// use gradwire::nn::{Model, Settings};
///
/// let mut mine = Settings::default();
/// mine.steps = Some(100);
/// let settings = mine.or(Model::open("fashion")?.settings());
/// assert_eq!((settings.batch, settings.steps, settings.epochs), (Some(64), Some(100), None));
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The samples in one step, over all ranks.
    pub batch: Option<usize>,
    /// The length of the run in updates, which go on across epochs. It may be 0.
    pub steps: Option<u64>,
    /// The length of the run in passes over the data. Set this or `steps`, not both.
    pub epochs: Option<u64>,
    /// The number of consecutive parts that each batch is cut into, to save memory.
    pub accumulate: Option<usize>,
    /// The seed of the initial weights and of the samples' order.
    pub seed: Option<u64>,
    /// Whether samples are taken in file order.
    pub no_shuffle: Option<bool>,
    /// The rule that updates the weights.
    pub optimizer: Option<OptimizerKind>,
    /// The learning rate.
    pub lr: Option<f64>,
    /// The decay of Adam's first and second moments.
    pub betas: Option<[f64; 2]>,
    /// Adam's ε.
    pub eps: Option<f64>,
    /// SGD's momentum.
    pub momentum: Option<f64>,
    /// The weight decay, as the chosen optimizer defines it.
    pub weight_decay: Option<f64>,
    /// How the learning rate changes over the run.
    pub schedule: Option<RateSchedule>,
    /// The steps over which the learning rate rises linearly to `lr`.
    pub warmup: Option<u64>,
}

impl Settings {
    /// These settings, with `defaults` for those that are not set. Either of `steps` and `epochs`
    /// overrides both.
    #[must_use]
    pub fn or(&self, defaults: &Settings) -> Settings {
        let length = if self.steps.is_some() || self.epochs.is_some() { self } else { defaults };
        Self {
            batch: self.batch.or(defaults.batch),
            steps: length.steps,
            epochs: length.epochs,
            accumulate: self.accumulate.or(defaults.accumulate),
            seed: self.seed.or(defaults.seed),
            no_shuffle: self.no_shuffle.or(defaults.no_shuffle),
            optimizer: self.optimizer.or(defaults.optimizer),
            lr: self.lr.or(defaults.lr),
            betas: self.betas.or(defaults.betas),
            eps: self.eps.or(defaults.eps),
            momentum: self.momentum.or(defaults.momentum),
            weight_decay: self.weight_decay.or(defaults.weight_decay),
            schedule: self.schedule.or(defaults.schedule),
            warmup: self.warmup.or(defaults.warmup),
        }
    }

    /// Checks the range of each setting that is set. A message starts with the setting's name.
    pub(crate) fn check(&self) -> Result<()> {
        for (name, count) in [
            ("batch", self.batch.map(|batch| batch as u64)),
            ("accumulate", self.accumulate.map(|parts| parts as u64)),
            ("epochs", self.epochs),
        ] {
            let Some(count) = count else { continue };
            ensure!(count >= 1, "{name} must be at least 1");
            ensure!(count <= MAX_COUNT, "{name} {count} is past the limit of {MAX_COUNT}");
        }
        ensure!(
            self.steps.is_none() || self.epochs.is_none(),
            "steps and epochs both set the run's length; keep one of them"
        );
        ops::check_rate("lr", self.lr.unwrap_or_default())?;
        let adam = Adam::default();
        let weight_decay = self.weight_decay.unwrap_or_default();
        Optimizer::adam(Adam {
            betas: self.betas.unwrap_or(adam.betas),
            eps: self.eps.unwrap_or(adam.eps),
            weight_decay,
        })?;
        Optimizer::sgd(Sgd { momentum: self.momentum.unwrap_or_default(), weight_decay })?;
        Ok(())
    }

    pub(super) fn parse(table: &Table) -> Result<Self> {
        table.allow_only(&KEYS, |key| {
            if FLAGS_ONLY.contains(&key) {
                let flag = key.replace('_', "-");
                Some(format!("cannot be set in a model file; pass it as the flag --{flag}"))
            } else {
                super::misplaced(key)
            }
        })?;
        let settings = Self {
            batch: table.optional("batch", Value::whole)?,
            steps: table.optional("steps", Value::whole)?,
            epochs: table.optional("epochs", Value::whole)?,
            accumulate: table.optional("accumulate", Value::whole)?,
            seed: table.optional("seed", Value::whole)?,
            no_shuffle: table.optional("no_shuffle", Value::flag)?,
            optimizer: table
                .optional("optimizer", |word| word.choice("optimizers", &OPTIMIZERS))?,
            lr: table.optional("lr", Value::number)?,
            betas: table.optional("betas", |betas| {
                let [first, second] = betas.pair("two numbers, such as [0.9, 0.999]")?;
                Ok([first.number()?, second.number()?])
            })?,
            eps: table.optional("eps", Value::number)?,
            momentum: table.optional("momentum", Value::number)?,
            weight_decay: table.optional("weight_decay", Value::number)?,
            schedule: table.optional("schedule", |word| word.choice("schedules", &SCHEDULES))?,
            warmup: table.optional("warmup", Value::whole)?,
        };
        settings.check().map_err(|error| table.error(error))?;
        Ok(settings)
    }
}

/// An optimizer, without its settings. As text it is `adam`, `adamw` or `sgd`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// Adam, whose weight decay joins the gradient.
    Adam,
    /// AdamW, whose weight decay is apart from the gradient.
    AdamW,
    /// Stochastic gradient descent.
    Sgd,
}

const OPTIMIZERS: [(&str, OptimizerKind); 3] =
    [OptimizerKind::Adam.named(), OptimizerKind::AdamW.named(), OptimizerKind::Sgd.named()];

impl OptimizerKind {
    const fn named(self) -> (&'static str, Self) {
        let name = match self {
            Self::Adam => "adam",
            Self::AdamW => "adamw",
            Self::Sgd => "sgd",
        };
        (name, self)
    }
}

impl FromStr for OptimizerKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        suggest::choose("optimizer", name, "optimizers", &OPTIMIZERS)
    }
}

impl fmt::Display for OptimizerKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.named().0)
    }
}

/// How the learning rate changes from step to step. As text it is `constant`, `step` or `cosine`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RateSchedule {
    /// It stays as it is.
    Constant,
    /// It is divided by 10 once half of the run is done, and again at three quarters.
    Step,
    /// It falls along half a cosine, from the warm-up's end to 0 at the run's.
    Cosine,
}

const SCHEDULES: [(&str, RateSchedule); 3] =
    [RateSchedule::Constant.named(), RateSchedule::Step.named(), RateSchedule::Cosine.named()];

impl RateSchedule {
    const fn named(self) -> (&'static str, Self) {
        let name = match self {
            Self::Constant => "constant",
            Self::Step => "step",
            Self::Cosine => "cosine",
        };
        (name, self)
    }
}

impl FromStr for RateSchedule {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        suggest::choose("schedule", name, "schedules", &SCHEDULES)
    }
}

impl fmt::Display for RateSchedule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.named().0)
    }
}
