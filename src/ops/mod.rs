//! Descriptions of operations: sizes and settings, checked once and then used with any back end.
//!
//! A description holds no data. Pass it with your buffers to a method of [`crate::Cpu`].

mod activation;
mod batch_norm;
mod conv;
mod gemm;
mod linear;
mod linear_update;
mod loss;
mod operands;
mod optimizer;
mod pool;
mod slices;

pub use activation::Activation;
pub use batch_norm::{BatchNorm, Normalized};
pub use conv::{Conv2d, Conv2dBuilder, Layout};
pub use gemm::{Gemm, GemmBuilder};
pub use linear::Linear;
pub use linear_update::{Factors, LinearUpdate, Trainable};
pub use loss::{Loss, Objective, Score, Targets};
pub use operands::{Gradients, Parameters, Saved};
pub use optimizer::{Adam, Optimizer, Sgd};
pub(crate) use optimizer::{Rule, check_rate};
pub use pool::Pool2d;
pub(crate) use pool::{PoolAxis, PoolKind};
pub(crate) use slices::Slices;

use crate::{Error, Result};

/// The most elements in one tensor. Offsets are 64-bit; this only keeps their sums from overflowing.
pub(crate) const MAX_ELEMENTS: usize = 1 << 48;

/// The number of elements in a tensor, refused past [`MAX_ELEMENTS`].
pub(crate) fn elements(name: &str, dims: &[usize]) -> Result<usize> {
    let product = dims.iter().try_fold(1_usize, |product, &dim| product.checked_mul(dim.max(1)));
    match product {
        Some(product) if product <= MAX_ELEMENTS => Ok(dims.iter().product()),
        _ => Err(Error::input(format!(
            "{name} of shape {dims:?} is past the limit of 2^48 elements; make it smaller"
        ))),
    }
}
