//! Vectors of any width in plain Rust, so that any processor can test any set's tile shapes.

use std::array::from_fn;

use super::{MAX_LANES, Vector, load_each, store_each};
use crate::tensor::bf16;

#[derive(Clone, Copy)]
pub struct Plain<const LANES: usize, const TILE_VECTORS: usize>([f32; LANES]);

impl<const LANES: usize, const TILE_VECTORS: usize> Vector for Plain<LANES, TILE_VECTORS> {
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = TILE_VECTORS;

    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    unsafe fn load_f32(from: *const f32) -> Self {
        // SAFETY: the caller promises `LANES` readable values.
        Self(unsafe { *from.cast() })
    }

    unsafe fn store_f32(self, to: *mut f32) {
        // SAFETY: the caller promises `LANES` writable values.
        unsafe { *to.cast() = self.0 }
    }

    unsafe fn load_first_f32(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller promises `count` readable values.
        unsafe { load_each(from, count) }
    }

    unsafe fn store_first_f32(self, to: *mut f32, count: usize) {
        // SAFETY: the caller promises `count` writable values.
        unsafe { store_each(self, to, count) }
    }

    #[inline(never)]
    unsafe fn rounded_to_bf16(self) -> Self {
        Self(self.0.map(|lane| bf16::from_f32(lane).to_f32()))
    }

    unsafe fn add(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] + other.0[lane]))
    }

    unsafe fn sub(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] - other.0[lane]))
    }

    unsafe fn mul(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] * other.0[lane]))
    }

    unsafe fn div(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] / other.0[lane]))
    }

    unsafe fn sqrt(self) -> Self {
        Self(self.0.map(f32::sqrt))
    }

    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] * factor.0[lane] + addend.0[lane]))
    }

    unsafe fn positive_or(self, other: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane] <= 0.0 { other.0[lane] } else { self.0[lane] }))
    }

    unsafe fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    #[inline(never)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        let old = *rows;
        for (i, row) in rows[..LANES].iter_mut().enumerate() {
            *row = Self(from_fn(|lane| old[lane].0[i]));
        }
    }
}
