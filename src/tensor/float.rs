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
    ($($type:ty: $from:expr, $to:expr);+ $(;)?) => {$(
        impl sealed::Sealed for $type {}
        impl Float for $type {
            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                $from(value)
            }

            #[inline(always)]
            fn to_f32(self) -> f32 {
                $to(self)
            }
        }
    )+};
}

floats! {
    f32: f32::from, f32::from;
    f16: f16::from_f32, f16::to_f32;
    bf16: narrow, widen;
}

// These two have no branches, unlike `half`'s own, so that loops over them become vector code.

#[inline(always)]
fn narrow(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16)
}

#[inline(always)]
fn widen(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}
