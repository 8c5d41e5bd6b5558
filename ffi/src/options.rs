//! The trainer's options, by the names of the command's flags.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use gradwire::Result;
use gradwire::train::{PlanOptions, PredictOptions, TrainOptions};

use crate::call::duration;
use crate::status::refusal;

#[derive(Default)]
pub(crate) struct Options {
    pub train: TrainOptions,
    out: Option<PathBuf>,
    ranks: Option<usize>,
    link_bandwidth: Option<f64>,
    link_latency: Option<Duration>,
    measure: bool,
}

/// An option's name, and its value unless it is being cleared.
struct Setting<'a>(&'a str, Option<&'a Path>);

impl Setting<'_> {
    fn path(&self) -> Option<PathBuf> {
        self.1.map(Path::to_owned)
    }

    fn read<T, E: Display>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<Option<T>> {
        let Some(text) = self.1.map(Path::to_string_lossy) else { return Ok(None) };
        let wrong = |error| refusal(format!("the option {} cannot be {text:?}: {error}", self.0));
        parse(&text).map(Some).map_err(wrong)
    }

    fn value<T: FromStr<Err: Display>>(&self) -> Result<Option<T>> {
        self.read(str::parse)
    }

    fn switch(&self) -> Result<Option<bool>> {
        self.read(|text| match text {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err("give true or false"),
        })
    }
}

fn pair(text: &str) -> Result<[f64; 2], &'static str> {
    let numbers = text.split_once(',').map(|(a, b)| [a, b].map(|it| it.trim().parse().ok()));
    match numbers {
        Some([Some(a), Some(b)]) => Ok([a, b]),
        _ => Err("give two numbers, with a comma between them"),
    }
}

impl Options {
    pub fn set(&mut self, name: &str, value: Option<&Path>) -> Result<()> {
        let (it, train) = (Setting(name, value), &mut self.train);
        let settings = &mut train.settings;
        match name.trim_start_matches('-').replace('_', "-").as_str() {
            "data" => train.data = it.path(),
            "eval" => train.eval = it.path(),
            "init" => train.init = it.path(),
            "save" => train.save = it.path(),
            "save-best" => train.save_best = it.path(),
            "checkpoint" => train.checkpoint = it.path(),
            "checkpoint-every" => train.checkpoint_every = it.value()?,
            "resume" => train.resume = it.switch()?.unwrap_or_default(),
            "plan" => train.plan = it.path(),
            "profile" => train.profile = it.path(),
            "sync" if value == Some(Path::new("auto")) => (train.sync, train.replan) = (None, true),
            "sync" => (train.sync, train.replan) = (it.value()?, false),
            "threads" => train.threads = it.value()?,
            "device" => train.device = it.value()?.unwrap_or_default(),
            "dtype" => train.precision = it.value()?.unwrap_or_default(),
            "steps" => settings.steps = it.value()?,
            "epochs" => settings.epochs = it.value()?,
            "batch" => settings.batch = it.value()?,
            "accumulate" => settings.accumulate = it.value()?,
            "seed" => settings.seed = it.value()?,
            "no-shuffle" => settings.no_shuffle = it.switch()?,
            "optimizer" => settings.optimizer = it.value()?,
            "lr" => settings.lr = it.value()?,
            "betas" => settings.betas = it.read(pair)?,
            "eps" => settings.eps = it.value()?,
            "momentum" => settings.momentum = it.value()?,
            "weight-decay" => settings.weight_decay = it.value()?,
            "schedule" => settings.schedule = it.value()?,
            "warmup" => settings.warmup = it.value()?,
            "out" => self.out = it.path(),
            "ranks" => self.ranks = it.value()?,
            "link-bandwidth" => self.link_bandwidth = it.value()?,
            "link-latency" => {
                self.link_latency = it.value()?.map(|time| duration(name, time)).transpose()?;
            }
            "measure" => self.measure = it.switch()?.unwrap_or_default(),
            _ => {
                let cure = "gradwire.h lists them at gw_trainer_set";
                return Err(refusal(format!("there is no option {name:?}; {cure}")));
            }
        }
        Ok(())
    }

    /// Refuses a number of ranks that a run's group does not have, which would pass for a request.
    pub fn check_ranks(&self, group: usize) -> Result<()> {
        let ranks = self.ranks.unwrap_or(group);
        ensure!(
            ranks == group,
            "the option ranks is {ranks}, but the group has {group}; it only says what to plan for, \
             so clear it, and pass each rank its gw_comm"
        );
        Ok(())
    }

    pub fn for_prediction(&self) -> Result<PredictOptions> {
        let train = &self.train;
        let needed = |name, path: &Option<PathBuf>| {
            path.clone().ok_or_else(|| refusal(format!("a prediction needs the option {name}")))
        };
        let (init, data) = (needed("init", &train.init)?, needed("data", &train.data)?);
        let mut options = PredictOptions::new(init, data, needed("out", &self.out)?);
        (options.batch, options.threads) = (train.settings.batch, train.threads);
        (options.device, options.precision) = (train.device, train.precision);
        Ok(options)
    }

    pub fn for_plan(&self) -> PlanOptions {
        let (train, mut options) = (&self.train, PlanOptions::default());
        (options.settings, options.out) = (train.settings.clone(), self.out.clone());
        (options.ranks, options.sync, options.measure) = (self.ranks, train.sync, self.measure);
        (options.link_bandwidth, options.link_latency) = (self.link_bandwidth, self.link_latency);
        (options.device, options.precision) = (train.device, train.precision);
        options.threads = train.threads;
        options
    }
}
