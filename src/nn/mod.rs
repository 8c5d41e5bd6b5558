//! Models: what a model file describes, and the network that runs it on a back end.

mod batch_norm;
mod blueprint;
mod bucket;
mod exchange;
mod factor_store;
mod factored;
mod learner;
mod lowering;
pub(crate) mod model;
mod network;
mod rank;
mod rooms;
mod rows;
mod stage;
mod state;
mod tensor;

pub(crate) use batch_norm::{Mode, NormLens};
pub(crate) use blueprint::{Blueprint, Seat};
pub(crate) use exchange::Exchange;
pub(crate) use factor_store::FactorLens;
pub(crate) use learner::{Learner, Part};
pub use model::{Model, OptimizerKind, RateSchedule, Settings};
pub(crate) use network::Network;
pub(crate) use rank::Rank;
pub(crate) use rows::{Capacity, Rows, cut};
pub(crate) use stage::{Op, Stage};
pub(crate) use tensor::{Piece, Role, Tensor};
