//! Models: what a model file describes, and the network that runs it on a back end.

mod blueprint;
mod exchange;
mod learner;
pub(crate) mod model;
mod network;
mod stage;
mod tensor;

pub(crate) use blueprint::Blueprint;
pub(crate) use exchange::{Exchange, Rank};
pub(crate) use learner::{Learner, Part};
pub use model::{Model, OptimizerKind, Settings};
pub(crate) use network::Network;
pub(crate) use tensor::Tensor;
