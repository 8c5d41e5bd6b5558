//! The types that activations and their gradients may have.

use half::{bf16, f16};

use super::Element;

mod sealed {
    pub trait Sealed {}
}

/// `f32`, `f16` or `bf16`. Kernels store these, and compute in `f32`.
pub trait Float: sealed::Sealed + Element {
    /// The nearest value, with ties to even.
    fn from_f32(value: f32) -> Self;
    /// The same value, exactly.
    fn to_f32(self) -> f32;
}

macro_rules! floats {
    ($($type:ty: $from:expr),+) => {$(
        impl sealed::Sealed for $type {}
        impl Float for $type {
            fn from_f32(value: f32) -> Self {
                $from(value)
            }

            fn to_f32(self) -> f32 {
                self.into()
            }
        }
    )+};
}

floats!(f32: f32::from, f16: f16::from_f32, bf16: bf16::from_f32);
