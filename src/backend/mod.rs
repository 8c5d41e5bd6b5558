//! The kernels, and the [`Backend`] trait through which the trainer runs them on any device.

mod checks;
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "train")]
mod layers;
mod phase;
#[cfg(feature = "train")]
mod traits;
mod window;

#[cfg(feature = "train")]
pub(crate) use layers::{Layers, NormalizedOn};
#[cfg(feature = "train")]
pub(crate) use traits::{Backend, ConvMethod, Description, Labels, Sink, Stream};
