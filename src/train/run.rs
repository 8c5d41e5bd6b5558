//! A whole training run: check everything, allocate, step, and save.

use std::collections::VecDeque;
use std::path::Path;

use super::memory::{Need, free_per_rank};
use super::meter::{Lap, Meter};
use super::options::{Recipe, check_output, one_pass};
use super::planning::{self, StepShape};
use super::scorer::Scorer;
use super::step::Trainer;
use super::terms::Terms;
use super::weights::{self, WeightsFile};
use super::{Evaluation, Event, Observer, Start, Step, Summary, TrainOptions, doubts};
use crate::backend::Description;
use crate::comm::{Reduction, Route, gather};
use crate::data::{self, Dataset, Loader, Schedule, Task};
use crate::nn::{Blueprint, Capacity, Exchange, Learner, Model, Network, Rank, Seat};
use crate::ops::Loss;
use crate::plan::Plan;
use crate::sys::usage;
use crate::{Error, Result};

/// A run's input, once it has passed every check.
struct Job {
    loss: Loss,
    recipe: Recipe,
    init: Option<WeightsFile>,
    data: Dataset,
    held_out: Option<Dataset>,
    schedule: Schedule,
    capacity: Capacity,
    plan: Plan,
}

pub(super) fn run<B: Exchange>(
    rank: &mut Rank<'_, B>,
    model: &Model,
    options: &TrainOptions,
    observe: &mut Observer<'_>,
) -> Result<Summary> {
    // This comes first, so that the checks of memory see what the transport has taken.
    rank.connect(model)?;
    let Route { transport, reason, is_fallback, .. } = rank.comm.route();
    if is_fallback {
        observe(Event::Warning(&format!("falling back to the transport {transport}: {reason}")))?;
    }
    let job = Job::check(rank, model, options, observe)?;
    let doubts = doubts::warnings(model, job.loss, options, job.schedule.steps);
    let warnings = job.held_out.iter().chain([&job.data]).flat_map(Dataset::warnings);
    for warning in warnings.chain(&doubts) {
        observe(Event::Warning(warning))?;
    }

    let blueprint = Blueprint::new(model, rank.seat(), &job.plan);
    let mut trainer = job.allocate(rank, &blueprint)?;
    let plan = job.plan.layers().to_vec();
    let start = Start { plan, ..start(rank, model, &job.data, &job.schedule)? };
    observe(Event::Start(&start))?;
    let (meter, evaluation) = job.train(rank, &mut trainer, observe)?;

    let rates = meter.rates(rank.comm)?;
    let mut peak = [usage::peak_resident_bytes()];
    rank.comm.all_reduce(&mut peak, Reduction::Max)?;
    if let Some(path) = &options.save {
        weights::check_replicas(rank, &trainer.network, &trainer.learner)?;
        let inherited = job.init.as_ref().and_then(WeightsFile::class_names);
        // Other data may give the same class numbers another meaning.
        let inherited = inherited.as_deref().filter(|_| job.schedule.steps == 0);
        weights::save(rank, &trainer.network, path, job.data.class_names().or(inherited))?;
    }
    Ok(Summary {
        steps: job.schedule.steps,
        samples_per_second: rates.samples_per_second,
        sent_bytes_per_step: rates.sent_bytes_per_step,
        peak_resident_bytes: peak[0],
        evaluation,
        plan: start.plan,
        times: rates.times,
    })
}

impl Job {
    /// Makes the cheap checks first, and allocates no part of the model.
    fn check<B: Exchange>(
        rank: &mut Rank<'_, B>,
        model: &Model,
        options: &TrainOptions,
        observe: &mut Observer<'_>,
    ) -> Result<Self> {
        let blueprint = &Blueprint::leanest(model, Seat { rank: 0, ..rank.seat() });
        let loss = model.training_loss()?;
        let recipe = Recipe::new(&options.settings.or(model.settings()))?;
        let (data, eval) = (options.data.as_deref(), options.eval.as_deref());
        if let Some(path) = &options.save {
            let inputs = [data, eval, options.plan.as_deref(), Some(Path::new(&model.origin))];
            check_output(rank.comm, path, &inputs)?;
        }
        let init = options.init.as_ref().map(|path| WeightsFile::open(path, model, blueprint));
        let init = init.transpose()?;
        let (optimizer, ranks) = (recipe.optimizer, rank.comm.size());
        let capacity = Capacity::of_shares(1, ranks);
        let addresses = usage::address_space_bytes();
        let least =
            Need { model, optimizer: Some(optimizer), capacity, staging_bytes: 0, addresses };
        least.check(rank, blueprint)?;

        let task = Task {
            input: model.input,
            outputs: blueprint.output_len,
            loss,
            last_layer: model.output_setting(),
            classes: init.as_ref().and_then(WeightsFile::class_names),
            seed: recipe.seed,
            memory: free_per_rank(rank.comm, 0)?,
            loading: super::threads::loading(rank, model, options.threads)?,
        };
        let (data, held_out) = data::open_training(data, eval, &task)?;
        Terms::of_data(&data, held_out.as_ref()).agree(rank.comm)?;
        let schedule = recipe.schedule(data.len(), rank.comm);
        doubts::check_parts(model, &schedule, data.len())?;
        // Otherwise a fault in the evaluation set would show only once an epoch's work is done.
        if let Some(set) = held_out.as_ref().filter(|_| schedule.steps > 0) {
            set.verify((schedule.rank..set.len()).step_by(schedule.ranks))?;
        }
        let batch = schedule.batch.min(data.len());
        let capacity = Capacity { share: schedule.largest_share(data.len()), ranks, batch };
        let evaluating = held_out
            .as_ref()
            .map_or(0, |set| Loader::bytes(set, &one_pass(set.len(), capacity.part(), rank.comm)));
        let staging_bytes = Loader::bytes(&data, &schedule).saturating_add(evaluating);
        let shape = StepShape { batch, accumulate: schedule.accumulate, optimizer };
        let need =
            Need { capacity, staging_bytes, addresses: usage::address_space_bytes(), ..least };
        let plans = planning::plans(rank, model, options, shape, observe)?;
        let plan = need.choose(rank, plans, observe)?;
        Ok(Self { loss, recipe, init, data, held_out, schedule, capacity, plan })
    }

    fn allocate<'a, B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        blueprint: &'a Blueprint,
    ) -> Result<Trainer<'a, B>> {
        let Self { loss, recipe, capacity, schedule, .. } = *self;
        let loader = Loader::start(self.data.clone(), schedule)?;
        let mut network = Network::new(rank, blueprint, capacity, Some(recipe.optimizer))?;
        match &self.init {
            Some(file) => file.load(rank, &mut network)?,
            None => network.write_weights(&mut rank.backend, |tensor, first, values| {
                tensor.initialize(recipe.seed, first, values);
                Ok(())
            })?,
        }
        let capacity = capacity.share;
        let learner = Learner::new(rank, blueprint, recipe.optimizer, capacity)?;
        let scorer = Scorer::new(&mut rank.backend, loss, blueprint.output_len, capacity)?;
        Ok(Trainer { network, learner, scorer, loader, parts: schedule.accumulate, capacity })
    }

    fn train<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        trainer: &mut Trainer<'_, B>,
        observe: &mut Observer<'_>,
    ) -> Result<(Meter, Option<Evaluation>)> {
        let (steps, epoch) = (self.schedule.steps, self.recipe.steps_per_epoch(self.data.len()));
        let mut meter = Meter::default();
        let mut unread = VecDeque::with_capacity(B::LEAD + 1);
        for step in 1..=steps {
            let lr = self.recipe.rate.at(step, steps);
            unread.push_back(Lap::run(rank, step, |rank| trainer.step(rank, step, lr))?);
            let ends_epoch = step % epoch == 0 && step < steps && self.held_out.is_some();
            // A step is read once later ones are queued, and before anything evaluates or saves it.
            let lead = if ends_epoch || step == steps { 0 } else { B::LEAD };
            for lap in unread.drain(..unread.len().saturating_sub(lead)) {
                let times = rank.timeline.take(&mut rank.backend)?;
                let Lap { step, samples, .. } = lap;
                let loss = self.finite(trainer.scorer.read()?.loss, "the loss at", step)?;
                meter.add(rank, &lap, &times)?;
                observe(Event::Step(Step { step, loss, samples, time: times.whole }))?;
            }
            if ends_epoch {
                self.evaluate(rank, trainer, step, observe)?;
            }
        }
        Ok((meter, self.evaluate(rank, trainer, steps, observe)?))
    }

    fn evaluate<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        trainer: &mut Trainer<'_, B>,
        step: u64,
        observe: &mut Observer<'_>,
    ) -> Result<Option<Evaluation>> {
        let Some(set) = &self.held_out else { return Ok(None) };
        let evaluation = trainer.evaluate(rank, set, step)?;
        self.finite(evaluation.loss, "the evaluation loss after", step)?;
        observe(Event::Evaluation(evaluation))?;
        Ok(Some(evaluation))
    }

    /// Stops the run at a loss that is not finite, and looks for the cause in the data.
    fn finite(&self, loss: f64, what: &str, step: u64) -> Result<f64> {
        // The sum is kept in `f64`, but a loss is an `f32`.
        if (loss as f32).is_finite() {
            return Ok(loss);
        }
        let mut arrays = self.held_out.iter().chain([&self.data]).filter(|set| set.is_array());
        let fault = arrays.find_map(|set| set.verify(0..set.len()).err());
        Err(Error::runtime(format!(
            "{what} step {step} is {}, not finite, so the run stopped and nothing was saved; {}",
            loss as f32,
            fault.map_or("lower --lr, or scale the data".to_owned(), |fault| fault.to_string())
        )))
    }
}

pub(super) fn start<B: Exchange>(
    rank: &mut Rank<'_, B>,
    model: &Model,
    data: &Dataset,
    schedule: &Schedule,
) -> Result<Start> {
    let Description { device, kernels, gpu } = rank.backend.describe();
    Ok(Start {
        pids: gather(rank.comm, std::process::id())?,
        hosts: rank.comm.hosts(),
        route: rank.comm.route(),
        parameters: model.parameters(),
        device,
        kernels,
        gpu,
        samples: data.len(),
        classes: data.class_names().unwrap_or_default().to_vec(),
        steps: schedule.steps,
        plan: Vec::new(),
    })
}
