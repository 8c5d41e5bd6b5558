//! A whole training run: check everything, allocate, step, and save.

use std::path::Path;

use super::checkpoint::{Checkpoints, Record};
use super::course::{Course, Progress};
use super::gather::from_first;
use super::memory::{Need, free_per_rank};
use super::meter::Meter;
use super::options::{Recipe, one_pass};
use super::planning::{self, Adviser, StepShape, StoredPlan};
use super::profiling::Profile;
use super::scorer::Scorer;
use super::step::Trainer;
use super::terms::Terms;
use super::weights::{self, WeightsFile};
use super::{Event, Observer, Start, Summary, TrainOptions, doubts, labels};
use crate::Result;
use crate::backend::Description;
use crate::comm::{Route, gather};
use crate::data::{self, Dataset, Loader, Schedule, Task};
use crate::error::ensure;
use crate::nn::{Blueprint, Capacity, Exchange, Learner, Model, Network, Rank, Seat};
use crate::ops::Loss;
use crate::plan::Plan;
use crate::profile::Recording;
use crate::sys::usage;

/// A run's input, once it has passed every check.
pub(super) struct Job {
    loss: Loss,
    pub recipe: Recipe,
    /// None in a run that continues a checkpoint.
    init: Option<WeightsFile>,
    /// The class names that came with the first weights.
    inherited: Option<Vec<String>>,
    pub data: Dataset,
    pub held_out: Option<Dataset>,
    pub schedule: Schedule,
    capacity: Capacity,
    pub plan: Plan,
    pub adviser: Adviser,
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
    // First, since the weights may be saved in the folder that this makes.
    let open = |path| Profile::open(rank.comm, path, model, options);
    let mut profile = options.profile.as_deref().map(open).transpose()?;
    let (job, keeping) = Job::check(rank, model, options, observe)?;
    let doubts = doubts::warnings(model, job.loss, options, job.schedule.steps);
    let warnings = job.held_out.iter().chain([&job.data]).flat_map(Dataset::warnings);
    for warning in warnings.chain(&doubts) {
        observe(Event::Warning(warning))?;
    }

    let blueprint = Blueprint::new(model, rank.seat(), &job.plan);
    let resumed = keeping.as_ref().and_then(|it| it.0.resumed()).map(|(_, record)| record.step);
    let mut trainer = job.allocate(rank, &blueprint, resumed)?;
    let plan = job.plan.layers().to_vec();
    let start = Start { plan, resumed, ..start(rank, model, &job.data, &job.schedule)? };
    profile.iter_mut().for_each(|it| it.describe(&start, options, job.recipe.batch));

    let mut recording = Recording::new(rank.comm.size())?;
    if profile.is_some() {
        recording = recording.with_trace();
    }
    let fastest = job.adviser.fastest(model)?;
    rank.timeline.labels =
        labels::add(&mut recording, &blueprint, [&start.plan, fastest.layers()])?;
    let meter = Meter::new(recording, rank.comm.size());
    let (job, trainer, progress) = (&job, &mut trainer, Progress::default());
    let mut course =
        Course { model, job, options, rank, trainer, observe, keeping, profile, meter, progress };
    course.resume()?;
    (course.observe)(Event::Start(&start))?;
    let summary = course.run().and_then(|()| course.finish());
    summary.inspect_err(|error| course.fail(error))
}

impl Job {
    /// Makes the cheap checks first, and allocates no part of the model. With a folder of checkpoints
    /// comes the record of where the run starts.
    fn check<B: Exchange>(
        rank: &mut Rank<'_, B>,
        model: &Model,
        options: &TrainOptions,
        observe: &mut Observer<'_>,
    ) -> Result<(Self, Option<(Checkpoints, Record)>)> {
        let blueprint = &Blueprint::leanest(model, Seat { rank: 0, ..rank.seat() });
        let loss = model.training_loss()?;
        let recipe = Recipe::new(&options.settings.or(model.settings()))?;
        let (data, eval) = (options.data.as_deref(), options.eval.as_deref());
        // First, since the weights may be saved in the folder that this makes.
        let open = |path| Checkpoints::open(rank.comm, path, options.resume, model);
        let checkpoints = options.checkpoint.as_deref().map(open).transpose()?;
        options.check_outputs(rank.comm, model)?;
        let resumed = checkpoints.as_ref().and_then(Checkpoints::resumed);
        let init = options.init.as_ref().filter(|_| resumed.is_none());
        let init = init.map(|path| WeightsFile::open(path, model, blueprint)).transpose()?;
        let inherited = match &init {
            Some(file) => file.class_names(),
            None => checkpoints.as_ref().and_then(Checkpoints::class_names),
        };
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
            classes: inherited.clone(),
            seed: recipe.seed,
            memory: free_per_rank(rank.comm, 0)?,
            loading: super::threads::loading(rank, model, options.threads)?,
        };
        let (data, held_out) = data::open_training(data, eval, &task)?;
        Terms::of_data(&data, held_out.as_ref()).agree(rank.comm)?;
        ensure!(
            options.save_best.is_none() || held_out.is_some(),
            "--save-best needs an evaluation set to tell the best weights by; add --eval, or give \
             --data a test split"
        );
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
        let stored = resumed.as_ref().map(|(_, it)| it.plan.plans(rank, model, options, shape));
        let stored = stored.transpose()?.flatten();
        let followed = stored.as_ref().map(|plans| plans.asked.clone());
        let plans = match stored {
            Some(plans) => plans,
            None => planning::plans(rank, model, options, shape, observe)?,
        };
        let adviser = plans.adviser.clone();
        let plan = need.choose(rank, plans, observe)?;

        let mut record = None;
        if checkpoints.is_some() {
            // With less memory free than it had, the run may have taken a leaner plan.
            let is_kept = followed.as_ref() == Some(&plan);
            let kept = resumed.as_ref().filter(|_| is_kept).map(|(_, it)| &it.plan);
            let stored = StoredPlan::new(rank, model, options, shape, &plan, kept)?;
            let record =
                record.insert(Record::new(model, (&recipe, schedule.steps), &data, stored)?);
            if let Some((path, saved)) = resumed {
                let warnings = from_first(rank.comm, &record.continue_from(&path, saved)?)?;
                warnings.iter().try_for_each(|warning| observe(Event::Warning(warning)))?;
            }
        }
        let job = Self {
            loss,
            recipe,
            init,
            inherited,
            data,
            held_out,
            schedule,
            capacity,
            plan,
            adviser,
        };
        Ok((job, checkpoints.zip(record)))
    }

    /// A run that is `resumed` at some step has yet to load its weights.
    fn allocate<'a, B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        blueprint: &'a Blueprint,
        resumed: Option<u64>,
    ) -> Result<Trainer<'a, B>> {
        let Self { loss, recipe, capacity, schedule, .. } = *self;
        let loader = Loader::start_after(self.data.clone(), schedule, resumed.unwrap_or(0))?;
        let mut network = Network::new(rank, blueprint, capacity, Some(recipe.optimizer))?;
        match &self.init {
            _ if resumed.is_some() => {}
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

    /// Writes the weights, if they are finite and the replicas match. Every rank calls this.
    pub fn save<B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        trainer: &Trainer<'_, B>,
        path: &Path,
    ) -> Result<()> {
        weights::check_replicas(rank, &trainer.network, &trainer.learner)?;
        // Other data may give the same class numbers another meaning.
        let inherited = self.inherited.as_deref().filter(|_| self.schedule.steps == 0);
        weights::save(rank, &trainer.network, path, self.data.class_names().or(inherited))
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
        resumed: None,
        plan: Vec::new(),
    })
}
