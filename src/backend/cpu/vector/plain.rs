//! Vectors in plain Rust, which the compiler maps to whatever the target always has.

use std::array::from_fn;

use super::{MAX_LANES, Vector};

#[derive(Clone, Copy)]
pub struct Plain<const LANES: usize, const TILE_VECTORS: usize>([f32; LANES]);

impl<const LANES: usize, const TILE_VECTORS: usize> Vector for Plain<LANES, TILE_VECTORS> {
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = TILE_VECTORS;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller promises `LANES` readable values.
        Self(unsafe { *from.cast() })
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller promises `count` readable values.
        Self(from_fn(|lane| if lane < count { unsafe { *from.add(lane) } } else { 0.0 }))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller promises `LANES` writable values.
        unsafe { *to.cast() = self.0 }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        for lane in 0..LANES {
            if lane < count {
                // SAFETY: the caller promises `count` writable values.
                unsafe { *to.add(lane) = self.0[lane] }
            }
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] + other.0[lane]))
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(from_fn(|lane| self.0[lane] * other.0[lane]))
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(from_fn(|lane| {
            // Where the target has no such instruction, `mul_add` is a slow library call.
            if cfg!(target_arch = "aarch64") {
                self.0[lane].mul_add(factor.0[lane], addend.0[lane])
            } else {
                self.0[lane] * factor.0[lane] + addend.0[lane]
            }
        }))
    }

    #[inline(always)]
    unsafe fn positive_or(self, other: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane] <= 0.0 { other.0[lane] } else { self.0[lane] }))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        let old = *rows;
        for (i, row) in rows[..LANES].iter_mut().enumerate() {
            *row = Self(from_fn(|lane| old[lane].0[i]));
        }
    }
}
