//! The kernels, and the [`Backend`] trait through which the trainer runs them on any device.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "train")]
mod traits;

#[cfg(feature = "train")]
pub(crate) use traits::{Backend, Description, Labels, Stream};
