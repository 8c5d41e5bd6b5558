//! Models.

pub(crate) mod model;

pub use model::{Model, OptimizerKind, Settings};
