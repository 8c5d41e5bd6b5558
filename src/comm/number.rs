//! Each element type's arithmetic, and its conversion to and from partial results.
#![allow(unsafe_code)]

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// A type in which partial results are computed.
pub(super) trait Number: Copy {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn over(self, ranks: usize) -> Self;
}

/// A type in which elements are stored.
pub(super) trait Stored: Copy {
    type Partial: Number;
    fn widen<const N: usize>(values: [Self; N]) -> [Self::Partial; N];
    fn narrow<const N: usize>(values: [Self::Partial; N]) -> [Self; N];
}

impl<T: Number> Stored for T {
    type Partial = T;

    #[inline(always)]
    fn widen<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [T; N]) -> [T; N] {
        values
    }
}

impl Stored for f16 {
    type Partial = f32;

    #[inline(always)]
    fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        values.convert_to_f32_slice(&mut wide);
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [Self; N] {
        let mut narrow = [Self::ZERO; N];
        narrow.convert_from_f32_slice(&values);
        narrow
    }
}

/// An f16 whose conversions are inlined instructions. Use it only where the processor has F16C.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct F16c(f16);

#[cfg(target_arch = "x86_64")]
impl Stored for F16c {
    type Partial = f32;

    #[inline(always)]
    fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
        use std::arch::x86_64::*;
        if !N.is_multiple_of(8) {
            return values.map(|value| value.0.to_f32());
        }
        let mut wide = [0.0; N];
        for (to, from) in wide.chunks_exact_mut(8).zip(values.chunks_exact(8)) {
            // SAFETY: this type is used only with F16C, and each chunk is one vector.
            unsafe {
                _mm256_storeu_ps(
                    to.as_mut_ptr(),
                    _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().cast())),
                );
            }
        }
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [Self; N] {
        use std::arch::x86_64::*;
        if !N.is_multiple_of(8) {
            return values.map(|value| Self(f16::from_f32(value)));
        }
        let mut narrow = [Self(f16::ZERO); N];
        for (to, from) in narrow.chunks_exact_mut(8).zip(values.chunks_exact(8)) {
            // SAFETY: this type is used only with F16C, and each chunk is one vector.
            unsafe {
                let halves =
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(from.as_ptr()));
                _mm_storeu_si128(to.as_mut_ptr().cast(), halves);
            }
        }
        narrow
    }
}

/// Written without branches, so that the loops vectorise.
impl Stored for bf16 {
    type Partial = f32;

    #[inline(always)]
    fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        for lane in 0..N {
            wide[lane] = f32::from_bits(u32::from(values[lane].to_bits()) << 16);
        }
        wide
    }

    #[inline(always)]
    fn narrow<const N: usize>(values: [f32; N]) -> [Self; N] {
        const QUIET: u32 = 1 << 22;
        let mut narrow = [Self::ZERO; N];
        for lane in 0..N {
            let bits = values[lane].to_bits();
            // To nearest, and a tie to even. That could carry a NaN into infinity.
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            let bits = if values[lane].is_nan() { bits | QUIET } else { rounded };
            narrow[lane] = Self::from_bits((bits >> 16) as u16);
        }
        narrow
    }
}

macro_rules! floats {
    ($($type:ty),+) => {$(
        impl Number for $type {
            fn plus(self, other: Self) -> Self { self + other }
            fn times(self, other: Self) -> Self { self * other }
            fn least(self, other: Self) -> Self {
                if self < other || self.is_nan() { self } else { other }
            }
            fn greatest(self, other: Self) -> Self {
                if self > other || self.is_nan() { self } else { other }
            }
            fn over(self, ranks: usize) -> Self { self / ranks as Self }
        }
    )+};
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Number for $type {
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            fn least(self, other: Self) -> Self { self.min(other) }
            fn greatest(self, other: Self) -> Self { self.max(other) }
            fn over(self, _: usize) -> Self { unreachable!("averages of integers are refused") }
        }
    )+};
}

floats!(f32, f64);
integers!(i8, i16, i32, i64, u8, u32, u64);
