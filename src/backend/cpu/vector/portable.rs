//! Four lanes, in whatever the target always has: SSE2, NEON, or plain arithmetic.

use wide::f32x4;

use super::{MAX_LANES, Vector};

#[derive(Clone, Copy)]
pub struct Portable(f32x4);

impl Vector for Portable {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(f32x4::splat(value))
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> Self {
        // SAFETY: the caller promises four readable values.
        Self(f32x4::from_array(unsafe { *from.cast() }))
    }

    #[inline(always)]
    unsafe fn store_f32(self, to: *mut f32) {
        // SAFETY: the caller promises four writable values.
        unsafe { *to.cast() = self.0.to_array() }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(self.0 * other.0)
    }

    #[inline(always)]
    unsafe fn div(self, other: Self) -> Self {
        Self(self.0 / other.0)
    }

    #[inline(always)]
    unsafe fn sqrt(self) -> Self {
        Self(self.0.sqrt())
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        // Only 64-bit Arm is sure to have the fused instruction.
        Self(if cfg!(target_arch = "aarch64") {
            self.0.mul_add(factor.0, addend.0)
        } else {
            self.0 * factor.0 + addend.0
        })
    }

    #[inline(always)]
    unsafe fn positive_or(self, other: Self) -> Self {
        Self(self.0.simd_le(f32x4::ZERO).select(other.0, self.0))
    }

    #[inline(always)]
    unsafe fn sum(self) -> f32 {
        self.0.reduce_add()
    }

    #[inline(always)]
    unsafe fn transpose(rows: &mut [Self; MAX_LANES]) {
        [rows[0].0, rows[1].0, rows[2].0, rows[3].0] =
            f32x4::transpose([rows[0].0, rows[1].0, rows[2].0, rows[3].0]);
    }
}
