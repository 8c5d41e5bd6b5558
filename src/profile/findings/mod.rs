//! Each way in which a run can be slow: how it is told, and its cure.

mod audience;
mod communication;
mod data;
mod replication;
mod spike;
mod straggler;

pub use self::audience::Audience;
use super::history::History;
use super::totals::Totals;
use super::{Cost, Digest, Layer, Phase};

/// Something that slows a run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finding {
    /// What it is.
    pub cause: Cause,
    /// What it takes of the mean step, from 0 to 1. Saves that recur count as part of the step.
    /// Two findings can be about the same time, as when one rank has a spike.
    pub share: f64,
    /// What happens and what to change, for a person to read. Layers' names are in it as they are.
    pub message: String,
}

/// The kinds of [`Finding`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// Moving bytes between ranks, where no computation hides it.
    #[non_exhaustive]
    Communication {
        /// The layer that takes most of that time, if any takes some.
        layer: Option<String>,
        /// Whether it goes to small collectives, which a link with more bandwidth would not help.
        is_latency_bound: bool,
    },
    /// Ranks wait for a late one.
    #[non_exhaustive]
    Straggler {
        /// None if the slow rank varies.
        rank: Option<usize>,
    },
    /// The model waits for its batches.
    #[non_exhaustive]
    Data,
    /// One step in every so many is slow.
    #[non_exhaustive]
    PeriodicSpike {
        /// In steps.
        period: u64,
        /// What grows in those. None if it is time that no span covers.
        phase: Option<Phase>,
    },
    /// Weights are copied to other devices again in every step.
    #[non_exhaustive]
    Replication {
        /// What those copies send in a step.
        bytes: u64,
    },
}

impl Cause {
    /// As JSON spells it: `communication`, `straggler`, `data`, `periodic_spike` or `replication`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Communication { .. } => "communication",
            Self::Straggler { .. } => "straggler",
            Self::Data => "data",
            Self::PeriodicSpike { .. } => "periodic_spike",
            Self::Replication { .. } => "replication",
        }
    }
}

/// A run without its first steps.
pub(super) struct Evidence<'a> {
    pub totals: &'a Totals,
    /// One step of one rank, as are the costs.
    pub mean: Digest,
    pub layers: &'a [(&'a Layer, Cost)],
    /// Of the spans that name no layer.
    pub unnamed: Cost,
    /// The latest steps, each as the mean over ranks.
    pub recent: &'a [Digest],
    pub audience: Audience,
}

impl Evidence<'_> {
    pub fn costs(&self) -> impl Iterator<Item = &Cost> {
        self.layers.iter().map(|(_, cost)| cost).chain([&self.unnamed])
    }

    /// All the steps' seconds.
    fn seconds(&self) -> f64 {
        self.mean.whole * self.totals.steps as f64
    }
}

/// Largest first. Whether something is reported depends on its share of the step without saves, so
/// that slow saves hide nothing else.
pub(super) fn all(evidence: &Evidence<'_>, history: &History) -> Vec<Finding> {
    if evidence.mean.whole <= 0.0 {
        return Vec::new();
    }
    let saving = spike::Saving::of(history);
    let step = evidence.mean.whole + saving.map_or(0.0, |saving| saving.per_step);
    let mut findings = communication::find(evidence, step);
    let data = data::find(evidence, step);
    findings.extend(straggler::find(evidence, step, data.is_some()));
    findings.extend(data);
    findings.extend(spike::find(evidence, step));
    findings.extend(saving.and_then(|saving| saving.finding(step, evidence.audience)));
    findings.extend(replication::find(evidence, step));
    findings.sort_by(|a, b| b.share.total_cmp(&a.share));
    findings
}
