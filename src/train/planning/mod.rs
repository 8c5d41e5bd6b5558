//! Finding the plan for a run: from a file, or from the group's figures.

mod adviser;
mod cache;
mod file;
mod group;
mod measure;
mod outlook;
mod stored;

use std::path::Path;

pub(super) use adviser::Adviser;
pub use adviser::AnotherRank;
pub use outlook::{Outlook, PlanOptions};
pub(super) use stored::StoredPlan;

use self::group::Group;
use super::terms::Terms;
use super::{Event, Observer, TrainOptions, fair_threads};
use crate::Result;
use crate::comm::{Algorithm, Communicator};
use crate::nn::{Blueprint, Exchange, Model, Op, Rank, Seat};
use crate::ops::Optimizer;
use crate::plan::{BUCKET_LEN, Buckets, Figures, Layer, Plan, Planner, SyncMode};

/// What a step does, over all ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepShape {
    pub batch: usize,
    pub accumulate: usize,
    pub optimizer: Optimizer,
}

pub(super) struct Plans {
    pub asked: Plan,
    /// Whether `--sync` or `--plan` named it, so that no other may take its place.
    pub is_forced: bool,
    /// Others, fastest first, down to the one that needs least memory. After a forced plan, those
    /// that `--sync` can name come first.
    pub leaner: Vec<Plan>,
    pub adviser: Adviser,
}

/// Every rank calls this, and all get the same.
pub(super) fn plans<B: Exchange>(
    rank: &mut Rank<'_, B>,
    model: &Model,
    options: &TrainOptions,
    shape: StepShape,
    observe: &mut Observer<'_>,
) -> Result<Plans> {
    let Rank { backend, comm, .. } = rank;
    let threads = options.threads.unwrap_or(fair_threads(comm)?);
    let group = Group::of(backend, comm, threads, options.precision)?;
    let planner = planner(model, comm.size(), shape, options.sync, comm.algorithm())?;
    let is_measured = comm.size() > 1 && options.plan.is_none();
    let figures = match is_measured {
        true => {
            let measured = cache::figures((backend, comm), &group, false, observe)?;
            if measured.is_fresh && measured.was_busy && options.sync.is_none() {
                observe(Event::Warning(
                    "the machine was busy while it was measured, so plans may not be the fastest; \
                     once it is idle, run `gradwire plan --measure` with the same group flags",
                ))?;
            }
            measured.figures
        }
        false => measure::assumed::<B>(&group)?,
    };
    let asked = match &options.plan {
        Some(path) => pinned(path, &planner, &figures, (comm, shape.batch), observe)?,
        None => planner.plan(&figures)?,
    };

    let is_forced = options.sync.is_some() || options.plan.is_some();
    let mut all = Vec::new();
    if is_forced {
        let named = SyncMode::ALL.map(|mode| planner.clone().with_sync(mode).plan(&figures));
        all.extend(named.into_iter().flatten().filter(|plan| *plan != asked));
        // Without figures there is no telling which buckets `--sync` would scatter, so assume none.
        if !is_measured && asked.buckets.scatter_from.is_none() {
            all.iter_mut().for_each(|plan| plan.buckets.clone_from(&asked.buckets));
        }
        all.sort_by_cached_key(|plan| planner.forecast(plan, &figures).ok().map(|it| it.step));
    }
    all.extend(planner.leaner(&asked, &figures)?);
    let (ranks, sync, algorithm) = (comm.size(), options.sync, comm.algorithm());
    let adviser = Adviser { figures, is_measured, ranks, shape, sync, algorithm };
    let mut plans = Plans { asked, is_forced, leaner: all, adviser };
    if !is_measured {
        let layers =
            plans.leaner.iter_mut().chain([&mut plans.asked]).flat_map(|it| &mut it.layers);
        layers.for_each(|layer| layer.time = None);
    }
    Ok(plans)
}

/// The plan in a file, which every rank reads for itself.
fn pinned(
    path: &Path,
    planner: &Planner,
    figures: &Figures,
    (comm, batch): (&mut Communicator, usize),
    observe: &mut Observer<'_>,
) -> Result<Plan> {
    let file::Pinned { modes, mut buckets, made_for } = file::read(path, planner.layers())?;
    let mut terms = Terms::default();
    for (layer, mode) in planner.layers().iter().zip(&modes) {
        terms.add(format_args!("the plan's mode for layer {:?}", layer.name), mode);
    }
    terms.add("the plan's scatter_from", format_args!("{:?}", buckets.scatter_from));
    terms.add("the plan's algorithms", format_args!("{:?}", buckets.algorithms));
    terms.agree(comm)?;

    let here = [("--ranks", comm.size()), ("--batch", batch)];
    for (planned, (flag, actual)) in made_for.into_iter().zip(here) {
        if let Some(planned) = planned.filter(|&planned| planned != actual) {
            observe(Event::Warning(&format!(
                "{}: the plan was made for {flag} {planned}, and this run has {actual}; the result \
                 is as exact, but another plan may be faster",
                path.display()
            )))?;
        }
    }
    if comm.size() == 1 || comm.algorithm() != Algorithm::Auto {
        buckets = Buckets::all_reduced(comm.algorithm());
    }
    planner.pin(&modes, buckets, figures).map_err(|error| error.at(path.display()))
}

fn planner(
    model: &Model,
    ranks: usize,
    StepShape { batch, accumulate, optimizer }: StepShape,
    sync: Option<SyncMode>,
    algorithm: Algorithm,
) -> Result<Planner> {
    let planner = Planner::new(layers(model)?, ranks, batch, optimizer)?;
    let planner = planner.with_accumulate(accumulate)?.with_algorithm(algorithm);
    Ok(sync.into_iter().fold(planner, Planner::with_sync))
}

/// The model's stages, as the trainer runs them.
fn layers(model: &Model) -> Result<Vec<Layer>> {
    let blueprint = Blueprint::whole(model, Seat { rank: 0, ranks: 1, bucket_len: BUCKET_LEN });
    let mut layers = Vec::new();
    for (stage, route) in blueprint.stages.iter().zip(&blueprint.flows.routes) {
        let (name, targets) = (&stage.name, route.map_or([None; 2], |route| route.targets));
        let read = stage.inputs().into_iter().flatten().map(|it| blueprint.activation_len(it));
        let (mut layer, has_bias) = match &stage.op {
            Op::Conv2d { op, bias } => (Layer::conv2d(name, op), *bias),
            Op::Linear { op, bias } => {
                (Layer::linear(name, op.in_features, op.out_features)?, *bias)
            }
            Op::BatchNorm(norm) => (Layer::batch_norm(name, &norm.op), true),
            Op::Factored(_) => unreachable!("a whole blueprint's layers are dense"),
            _ => (Layer::pass(name, read.sum(), stage.output_len), false),
        };
        layer.follows_parameters = targets[0].is_some();
        layers.push(if has_bias { layer } else { layer.without_bias() });
        // Where branches part, their gradients are added: about a pass, over both ways.
        let joined = targets.into_iter().flatten().filter(|it| it.joins.is_some());
        layers.extend(joined.map(|it| Layer::pass(name, it.len, 0)));
    }
    Ok(layers)
}
