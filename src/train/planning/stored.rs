//! The plan that a checkpoint keeps, since another would round differently.

use serde::{Deserialize, Serialize};

use super::group::Group;
use super::{Adviser, Plans, StepShape, file, measure, planner};
use crate::Result;
use crate::comm::{Algorithm, Reduction};
use crate::nn::{Exchange, Model, Rank};
use crate::plan::{Buckets, Plan};
use crate::train::{TrainOptions, fair_threads};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::train) struct StoredPlan {
    ranks: usize,
    device: String,
    /// The mode that `--sync` forced, or `plan` if a file did.
    sync: Option<String>,
    /// The text of a plan file.
    file: String,
}

impl StoredPlan {
    /// `kept` is the checkpoint's plan, if the run follows that.
    pub fn new<B: Exchange>(
        rank: &Rank<'_, B>,
        model: &Model,
        options: &TrainOptions,
        shape: StepShape,
        plan: &Plan,
        kept: Option<&Self>,
    ) -> Result<Self> {
        let ranks = rank.comm.size();
        let planner = planner(model, ranks, shape, None, Algorithm::Auto)?;
        let pinned = options.plan.as_ref().map(|_| "plan".to_owned());
        let forced = options.sync.map(|mode| mode.to_string()).or(pinned);
        Ok(Self {
            ranks,
            device: rank.backend.describe().device.to_owned(),
            sync: forced.or_else(|| kept?.sync.clone()),
            file: file::text(plan, planner.layers(), [ranks, shape.batch])?,
        })
    }

    /// This plan, unless the group is another, or flags ask for another, or these ranks cannot follow
    /// it. It measures nothing. Every rank calls this, and all get the same.
    pub fn plans<B: Exchange>(
        &self,
        Rank { backend, comm, .. }: &mut Rank<'_, B>,
        model: &Model,
        options: &TrainOptions,
        shape: StepShape,
    ) -> Result<Option<Plans>> {
        // `--sync auto` is the default, so ranks may differ in saying it. One that does speaks for all.
        let mut replan = [u32::from(options.replan)];
        comm.all_reduce(&mut replan, Reduction::Max)?;
        let is_overruled = options.plan.is_some()
            || replan == [1] && options.sync.is_none() && self.sync.is_some()
            || options.sync.is_some_and(|mode| Some(mode.to_string()) != self.sync);
        if is_overruled || self.ranks != comm.size() || self.device != backend.describe().device {
            return Ok(None);
        }
        let threads = options.threads.unwrap_or(fair_threads(comm)?);
        let figures =
            measure::assumed::<B>(&Group::of(backend, comm, threads, options.precision)?)?;
        let planner = planner(model, self.ranks, shape, options.sync, comm.algorithm())?;
        let asked = file::parse(self.file.as_bytes(), planner.layers()).and_then(|pinned| {
            let buckets = match comm.algorithm() {
                Algorithm::Auto => pinned.buckets,
                named => Buckets::all_reduced(named),
            };
            planner.pin(&pinned.modes, buckets, &figures)
        });
        let Ok(mut asked) = asked else { return Ok(None) };
        let mut leaner = planner.leaner(&asked, &figures)?;
        let layers = leaner.iter_mut().chain([&mut asked]).flat_map(|plan| &mut plan.layers);
        layers.for_each(|layer| layer.time = None);
        let (ranks, sync, algorithm) = (self.ranks, options.sync, comm.algorithm());
        let adviser = Adviser { figures, is_measured: false, ranks, shape, sync, algorithm };
        Ok(Some(Plans { asked, is_forced: sync.is_some(), leaner, adviser }))
    }
}
