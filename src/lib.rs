//! Tuned training kernels, collectives and a small data-parallel trainer.
//!
//! | to | use | feature |
//! |---|---|---|
//! | run a kernel on your own slices | [`Cpu`], with a description from [`ops`] | none |
//! | run a kernel on a GPU | `cuda::Gpu`, with the same descriptions | `cuda` |
//! | sum or share buffers between ranks | [`comm::Communicator`] | none |
//! | train a model file on a dataset | `nn::Model` and `train::train` | `train` |
//! | learn why your own training loop is slow | `profile::Recording` | `train` |
//!
//! Every call is safe, checks its sizes, and returns an [`Error`] that names the cause. The library
//! never prints, exits, forks or handles signals.
//!
//! ```
//! use gradwire::Cpu;
//! use gradwire::ops::{Activation, Linear, Parameters};
//!
//! // One sample of two features, through a layer with two outputs and a fused LeakyReLU.
//! let layer = Linear::new(1, 2, 2)?.with_activation(Activation::LeakyRelu(0.5));
//! let parameters = Parameters::new(&[1.0, 1.0, -1.0, -1.0]).with_bias(&[0.0, 1.0]);
//! let mut y = [0.0; 2];
//! Cpu::new(1)?.linear_forward(&layer, &[1.0, 2.0], parameters, &mut y)?;
//! assert_eq!(y, [3.0, -1.0]);
//! # Ok::<(), gradwire::Error>(())
//! ```

mod backend;
pub mod comm;
pub mod doctor;
mod error;
pub mod ops;
pub mod plan;
mod random;
mod switch;
mod sys;
pub mod tensor;

#[cfg(feature = "train")]
mod data;
#[cfg(feature = "train")]
pub mod nn;
#[cfg(feature = "train")]
pub mod profile;
#[cfg(feature = "train")]
pub mod train;

pub use backend::cpu::{Cpu, InstructionSet};
#[cfg(feature = "cuda")]
pub use backend::cuda;
pub use error::{Error, ErrorKind, Result};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
