//! Models: what a model file describes, and the network that runs it on a back end.

mod blueprint;
mod bucket;
mod exchange;
mod factor_store;
mod factored;
mod learner;
pub(crate) mod model;
mod network;
mod rank;
mod rows;
mod stage;
mod tensor;

pub(crate) use blueprint::{Blueprint, Seat};
pub(crate) use exchange::Exchange;
pub(crate) use factor_store::FactorLens;
pub(crate) use learner::{Learner, Part};
pub use model::{Model, OptimizerKind, RateSchedule, Settings};
pub(crate) use network::Network;
pub(crate) use rank::Rank;
pub(crate) use rows::{Capacity, Rows, cut};
pub(crate) use stage::Stage;
pub(crate) use tensor::{Piece, Tensor};
