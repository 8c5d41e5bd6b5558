//! What a recording shows.

use std::time::Duration;

use super::findings::{self, Evidence};
use super::history::quantile;
use super::words::percent;
use super::{Digest, Finding, Phase, Recording};
use crate::plan::duration;

/// After the first step, those that follow are set apart while they are this much slower than most.
const SLOW_START: f64 = 1.25;
const MUCH_UNTIMED: f64 = 0.2;

/// Where a run's time went. All but the first two fields leave out the steps that are set apart,
/// and so are empty or 0 for a run of one step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Analysis {
    /// The first steps, which are set apart: the very first, and any slow ones right after it.
    pub first_steps: u64,
    /// What those took together.
    pub first_time: Duration,
    /// The other steps.
    pub steps: u64,
    /// Their mean time, by their own bounds and without saving.
    pub step: Duration,
    /// Its parts, as the mean over ranks.
    pub times: PhaseTimes,
    /// What no span covers of it.
    pub untimed: Duration,
    /// Its parts for each rank.
    pub ranks: Vec<PhaseTimes>,
    /// The same for each layer.
    pub layers: Vec<LayerTimes>,
    /// Communication in a step that computation hid, and that so cost nothing.
    pub hidden_communication: Duration,
    /// What slows the run, largest first.
    pub findings: Vec<Finding>,
}

/// The parts of a step. On a GPU, updates and communication count only where no computation
/// hides them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PhaseTimes {
    /// Waiting for the loader, and copying its batch.
    pub data: Duration,
    /// The forward pass, the loss and the backward pass.
    pub compute: Duration,
    /// The optimizer.
    pub update: Duration,
    /// Moving and summing gradients.
    pub communication: Duration,
    /// Waiting for later ranks to reach a collective.
    pub waiting: Duration,
}

/// One layer's part of a step, as the mean over ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerTimes {
    /// Its name.
    pub layer: String,
    /// With its share of any bucket's.
    pub times: PhaseTimes,
    /// What a rank sends for it.
    pub sent_bytes: u64,
}

impl Analysis {
    /// A sentence on the untimed part of the step, if that is so large that findings may miss what
    /// matters most.
    pub fn caveat(&self) -> Option<String> {
        let share =
            Some(self.untimed.div_duration_f64(self.step)).filter(|&it| it >= MUCH_UNTIMED)?;
        Some(format!(
            "{} of the step is outside its timed parts. Look at what runs between steps, such as \
             output that is read slowly.",
            percent(share.min(1.0))
        ))
    }
}

impl PhaseTimes {
    pub(crate) fn of(seconds: impl Fn(Phase) -> f64) -> Self {
        let time = |phase| duration(seconds(phase));
        Self {
            data: time(Phase::Data),
            compute: time(Phase::Compute),
            update: time(Phase::Update),
            communication: time(Phase::Communication),
            waiting: time(Phase::Waiting),
        }
    }

    /// Each phase with its time, in the order of the fields.
    pub fn by_phase(&self) -> impl Iterator<Item = (Phase, Duration)> + use<> {
        let Self { data, compute, update, communication, waiting } = *self;
        Phase::ALL.into_iter().zip([data, compute, update, communication, waiting])
    }
}

/// Finds what slows a run. The same recording always gives the same result.
pub fn analyze(recording: &Recording) -> Analysis {
    let apart = first_steps(recording);
    let totals = recording.totals_after(apart);
    let (mean, costs) = (totals.mean(), totals.mean_costs());
    let (unnamed, layers) = (costs[0], recording.subjects.by_layer(costs));
    let history = &recording.history;
    let stale = history.recent.len().saturating_sub(totals.steps as usize);
    let recent: Vec<_> = history.recent.iter().skip(stale).map(|point| point.mean).collect();
    let audience = recording.audience;
    let evidence =
        Evidence { totals: &totals, mean, layers: &layers, unnamed, recent: &recent, audience };

    let of_rank = |sum| Digest::mean([sum], totals.steps as f64);
    let ranks = totals.ranks.iter().map(|rank| of_rank(&rank.sum));
    let of_layer = |&(layer, cost): &(&super::Layer, super::Cost)| LayerTimes {
        layer: layer.name.clone(),
        times: PhaseTimes::of(|phase| cost[phase]),
        sent_bytes: cost.sent.round() as u64,
    };
    Analysis {
        first_steps: apart as u64,
        first_time: duration(recording.first_steps().take(apart).map(|step| step.whole).sum()),
        steps: totals.steps,
        step: duration(mean.whole),
        times: PhaseTimes::of(|phase| mean[phase]),
        untimed: duration(mean.untimed()),
        ranks: ranks.map(|rank| PhaseTimes::of(|phase| rank[phase])).collect(),
        layers: layers.iter().map(of_layer).collect(),
        hidden_communication: duration(evidence.costs().map(|cost| cost.hidden).sum()),
        findings: findings::all(&evidence, history),
    }
}

/// The first step touches every page and loads every kernel, so it never counts. Caches, clocks and
/// searches for algorithms can slow a few more, but a quarter of a run is no longer its start.
fn first_steps(recording: &Recording) -> usize {
    let usual = quantile(recording.history.recent.iter().map(|point| point.mean.whole), 0.5);
    let slow = recording.first_steps().skip(1).take_while(|step| step.whole > SLOW_START * usual);
    (1 + slow.count() as u64).min((recording.steps / 4).max(1)).min(recording.steps) as usize
}
