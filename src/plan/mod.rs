//! Choosing how each layer's replicas are kept in step, by predicted time.
//!
//! A [`Planner`] knows layers only as sizes, and a machine only as [`Figures`]. It reads and
//! measures nothing, so the same figures give every rank and every run the same [`Plan`].
//! `train::plan` measures a machine's figures, and plans a model file with them.
//!
//! ```
//! use gradwire::ops::{Adam, Optimizer};
//! use gradwire::plan::{Figures, Layer, Planner, SyncMode};
//!
//! // 100 GFLOP/s and 20 GB/s of memory for each rank, and 10 Gbit/s between them.
//! let figures = Figures::new(100e9, 20e9)?.with_link_bandwidth(10e9 / 8.0)?;
//! let layers = [Layer::linear("wide", 131_072, 1024)?, Layer::linear("head", 1024, 1)?];
//! let (ranks, batch) = (4, 8);
//! let planner = Planner::new(layers, ranks, batch, Optimizer::adam(Adam::default())?)?;
//! let plan = planner.plan(&figures)?;
//! assert_eq!(plan.layers()[0].sync, SyncMode::Shard);
//! assert!(planner.forecast(&plan, &figures)?.sent_bytes < 1 << 20);
//! # Ok::<(), gradwire::Error>(())
//! ```

mod buckets;
mod cost;
mod curve;
pub(crate) mod figures;
mod layer;
pub(crate) mod link;
mod memory;
mod mode;
mod planner;
mod step;
#[cfg(test)]
mod tests;
mod traffic;

use std::time::Duration;

#[cfg(feature = "train")]
pub(crate) use buckets::{ALIGNMENT, BUCKET_LEN, SCATTER_SHARE, pack};
pub(crate) use buckets::{Buckets, Reduce};
pub(crate) use curve::Curve;
pub use figures::Figures;
pub use layer::Layer;
pub use mode::SyncMode;
pub use planner::{MAX_RANKS, Planner};

/// How each layer of a model is trained across ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub(crate) layers: Vec<LayerPlan>,
    pub(crate) buckets: Buckets,
}

/// How one layer is trained across ranks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerPlan {
    /// Its name in the model file.
    pub layer: String,
    /// How its replicas are kept in step.
    pub sync: SyncMode,
    /// What the busiest rank sends for it in a step.
    pub bytes: u64,
    /// Its predicted computation, exchange and update in a step, if the plan came from figures.
    pub time: Option<Duration>,
}

/// What a plan is predicted to take.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Forecast {
    /// One whole step.
    pub step: Duration,
    /// The part of the step that is spent on the link, and that no computation hides.
    pub communication: Duration,
    /// What the busiest rank sends in a step.
    pub sent_bytes: u64,
    /// The tensors of the rank that holds most: weights, gradients, state and activations.
    pub memory_bytes: u64,
}

impl Plan {
    /// One entry for each layer that has parameters, in the model's order.
    pub fn layers(&self) -> &[LayerPlan] {
        &self.layers
    }

    /// For a bucket of `len` elements.
    #[cfg(feature = "train")]
    pub(crate) fn bucket(&self, len: usize) -> Reduce {
        self.buckets.reduce(len)
    }
}

/// A time too long to hold is as good as the longest.
pub(crate) fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}
