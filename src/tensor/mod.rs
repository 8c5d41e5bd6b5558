//! Element types.

mod element;
mod float;
#[cfg(feature = "train")]
mod shape;

pub use element::{DType, Element};
pub use float::Float;
pub use half::{bf16, f16};
#[cfg(feature = "train")]
pub(crate) use shape::Shape;
