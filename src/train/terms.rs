//! Refusing ranks that were asked for different runs. A launcher can start each with its own flags,
//! and each host reads its own files.

use std::collections::HashMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::gather::concatenate;
use super::options::Recipe;
use super::{PlanOptions, PredictOptions, SyncMode, TrainOptions};
use crate::comm::{Communicator, gather};
use crate::data::Dataset;
use crate::nn::{Model, OptimizerKind};
use crate::ops::{Optimizer, Rule};
use crate::{Error, Result};

/// Names and values that must be the same on every rank. Paths are not among them. A term that
/// decides which others there are comes before those.
///
/// Checkpoints keep those of the network, order, samples and tuning, so their words must not change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Terms(Vec<[String; 2]>);

/// A term that has changed.
pub(super) struct Difference<'a> {
    pub name: &'a str,
    pub before: &'a str,
    pub now: &'a str,
}

impl Terms {
    pub const AUGMENT: &str = "the model's augment list";

    pub fn of_training(model: &Model, options: &TrainOptions) -> Result<Self> {
        let mut terms = Self::of_model("train", model);
        terms.add("the model's loss", format_args!("{:?}", model.training_loss()?));
        let TrainOptions { data, eval, init, save, plan, sync, settings, .. } = options;
        let TrainOptions { save_best, checkpoint, checkpoint_every, resume, .. } = options;
        options.check_checkpoint_flags()?;
        if let (Some(path), Some(sync)) = (plan, sync) {
            return Err(Error::input(format!(
                "--plan {} gives each layer its mode, so --sync {sync} cannot; leave one of them out",
                path.display()
            )));
        }
        terms.add_sync(*sync);
        let files = [("--data", data), ("--eval", eval), ("--init", init), ("--save", save)];
        let more = [("--plan", plan), ("--save-best", save_best), ("--checkpoint", checkpoint)];
        for (flag, path) in files.into_iter().chain(more).chain([("--profile", &options.profile)]) {
            terms.add(flag, if path.is_some() { "a path" } else { "none" });
        }
        let or_none = |count: Option<u64>| count.map_or("none".to_owned(), |it| it.to_string());
        terms.add("--checkpoint-every", or_none(*checkpoint_every));
        terms.add("--resume", resume);
        let recipe = Recipe::new(&settings.or(model.settings()))?;
        terms.add("--steps", or_none(recipe.steps));
        terms.add("--epochs", recipe.epochs);
        terms.extend(Self::of_order(&recipe));
        terms.extend(Self::of_tuning(model, &recipe));
        Ok(terms)
    }

    /// What decides the samples of each step.
    pub fn of_order(recipe: &Recipe) -> Self {
        let mut terms = Self::default();
        terms.add("--batch", recipe.batch);
        terms.add("--seed", recipe.seed);
        terms.add("--no-shuffle", !recipe.shuffle);
        terms
    }

    /// What decides a step's update, given its samples.
    pub fn of_tuning(model: &Model, recipe: &Recipe) -> Self {
        let mut terms = Self::default();
        terms.add(Self::AUGMENT, &model.augment);
        terms.add("--accumulate", recipe.accumulate);
        terms.add("--lr", recipe.rate.lr);
        terms.add("--schedule", recipe.rate.schedule);
        terms.add("--warmup", recipe.rate.warmup);
        terms.add_optimizer(recipe.optimizer);
        terms
    }

    /// The layers and the loss.
    pub fn of_network(model: &Model) -> Result<Self> {
        let mut terms = Self::default();
        terms.add_layers(model);
        terms.add("the model's loss", format_args!("{:?}", model.training_loss()?));
        Ok(terms)
    }

    pub fn of_planning(model: &Model, options: &PlanOptions) -> Result<Self> {
        let mut terms = Self::of_model("plan", model);
        terms.add("the model's loss", format_args!("{:?}", model.training_loss()?));
        let recipe = Recipe::new(&options.settings.or(model.settings()))?;
        terms.add("--ranks", format_args!("{:?}", options.ranks));
        terms.add("--batch", recipe.batch);
        terms.add("--accumulate", recipe.accumulate);
        terms.add("--measure", options.measure);
        terms.add("the link", format_args!("{:?}", (options.link_bandwidth, options.link_latency)));
        terms.add_sync(options.sync);
        terms.add_optimizer(recipe.optimizer);
        Ok(terms)
    }

    pub fn of_prediction(model: &Model, options: &PredictOptions) -> Result<Self> {
        let mut terms = Self::of_model("predict", model);
        terms.add("--batch", options.batch_for(model)?);
        Ok(terms)
    }

    pub fn of_data(data: &Dataset, held_out: Option<&Dataset>) -> Self {
        let mut terms = Self::of_samples(data);
        terms.add("the number of evaluation samples", held_out.map_or(0, Dataset::len));
        terms
    }

    pub fn of_samples(data: &Dataset) -> Self {
        let mut terms = Self::default();
        terms.add("the number of samples", data.len());
        let classes = data.class_names().unwrap_or_default();
        terms.add("the number of class names", classes.len());
        for (number, name) in classes.iter().enumerate() {
            terms.add(format_args!("the name of class {number}"), format_args!("{name:?}"));
        }
        terms
    }

    fn of_model(command: &str, model: &Model) -> Self {
        let mut terms = Self::default();
        terms.add("the command", command);
        terms.add_layers(model);
        terms.add(Self::AUGMENT, &model.augment);
        terms
    }

    fn add_layers(&mut self, model: &Model) {
        self.add("the model's input", model.input);
        self.add("the model's number of layers", model.all_layers().count());
        for (position, layer) in model.all_layers().enumerate() {
            // Initial weights are drawn by name.
            self.add(format_args!("the name of the model's layer {position}"), &layer.name);
            self.add(format_args!("the model's layer {:?}", layer.name), &layer.kind);
        }
    }

    fn add_sync(&mut self, sync: Option<SyncMode>) {
        self.add("--sync", sync.map_or("auto".to_owned(), |mode| mode.to_string()));
    }

    fn add_optimizer(&mut self, optimizer: Optimizer) {
        self.add("--optimizer", Self::optimizer_kind(optimizer));
        match optimizer.0 {
            Rule::Adam(adam) | Rule::AdamW(adam) => {
                self.add("--betas", format_args!("{},{}", adam.betas[0], adam.betas[1]));
                self.add("--eps", adam.eps);
                self.add("--weight-decay", adam.weight_decay);
            }
            Rule::Sgd(sgd) => {
                self.add("--momentum", sgd.momentum);
                self.add("--weight-decay", sgd.weight_decay);
            }
        }
    }

    pub fn optimizer_kind(optimizer: Optimizer) -> OptimizerKind {
        match optimizer.0 {
            Rule::Adam(_) => OptimizerKind::Adam,
            Rule::AdamW(_) => OptimizerKind::AdamW,
            Rule::Sgd(_) => OptimizerKind::Sgd,
        }
    }

    pub fn extend(&mut self, more: Terms) {
        self.0.extend(more.0);
    }

    /// The terms that both have, and that have another value `now`, in this one's order. A name may
    /// stand twice, as that of two layers with no tensors may, and then all its values are compared.
    pub fn differences<'a>(&'a self, now: &'a Terms) -> impl Iterator<Item = Difference<'a>> {
        let mut values: HashMap<&str, Vec<&str>> = HashMap::new();
        for [name, value] in now.0.iter().rev() {
            values.entry(name).or_default().push(value);
        }
        self.0.iter().filter_map(move |[name, before]| {
            let now = values.get_mut(name.as_str())?.pop()?;
            (now != before).then_some(Difference { name, before, now })
        })
    }

    pub fn add(&mut self, name: impl Display, value: impl Display) {
        self.0.push([name.to_string(), value.to_string()]);
    }

    /// Every rank calls this, and all get the same error, which names the first difference.
    pub fn agree(&self, comm: &mut Communicator) -> Result<()> {
        let text = serde_json::Value::from_iter(self.0.iter().map(|term| &term[..])).to_string();
        let checksums = gather(comm, checksum(&text))?;
        let Some(other) = checksums.iter().position(|&sum| sum != checksums[0]) else {
            return Ok(());
        };
        let mut terms_of = |rank| -> Result<Vec<[String; 2]>> {
            let (own, mut heard) = (if rank == comm.rank() { &text } else { "" }, Vec::new());
            concatenate(comm, own.as_bytes(), &mut heard)?;
            Ok(serde_json::from_slice(&heard).unwrap_or_default())
        };
        let mut pairs = terms_of(0)?.into_iter().zip(terms_of(other)?);
        let difference = match pairs.find(|(first, second)| first != second) {
            Some(([name, first], [_, second])) => {
                format!("{name}: rank 0 has {first}, but rank {other} has {second}")
            }
            None => format!("their settings: rank {other} has others than rank 0"),
        };
        Err(Error::input(format!(
            "ranks differ in {difference}; give every rank the same flags and the same files"
        )))
    }
}

pub(super) fn checksum(bytes: impl AsRef<[u8]>) -> u32 {
    let mut checksum = flate2::Crc::new();
    checksum.update(bytes.as_ref());
    checksum.sum()
}
