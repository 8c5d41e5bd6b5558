//! Tuned training kernels, collectives and a small data-parallel trainer.

mod error;
pub mod ops;
#[cfg(feature = "train")]
mod profile;
#[cfg(feature = "train")]
mod random;
mod sys;
pub mod tensor;

mod backend;

pub mod comm;

#[cfg(feature = "train")]
mod data;

#[cfg(feature = "train")]
pub mod nn;

#[cfg(feature = "train")]
pub mod train;

pub use backend::cpu::{Cpu, InstructionSet};
pub use error::{Error, ErrorKind, Result};
