//! Four lanes, in whatever the target always has: SSE2, NEON, or plain arithmetic.

use bytemuck::cast;
use wide::{f32x4, u32x4};

use super::{MAX_LANES, Vector, unroll};
use crate::tensor::bf16;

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
    unsafe fn load_first_f32(from: *const f32, count: usize) -> Self {
        let mut lanes = [0.0; 4];
        // SAFETY: the caller promises `count` readable values.
        unroll!(lane < 4, 4 => if lane < count { lanes[lane] = unsafe { *from.add(lane) } });
        Self(f32x4::from_array(lanes))
    }

    #[inline(always)]
    unsafe fn store_first_f32(self, to: *mut f32, count: usize) {
        let lanes = self.0.to_array();
        // SAFETY: the caller promises `count` writable values.
        unroll!(lane < 4, 4 => if lane < count { unsafe { *to.add(lane) = lanes[lane] } });
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        // SAFETY: the caller promises four readable values.
        let [a, b, c, d] = unsafe { *from.cast::<[u16; 4]>() };
        Self(cast(u32x4::from([a.into(), b.into(), c.into(), d.into()]) << 16_u32))
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut bf16) {
        // SAFETY: the caller promises four writable values.
        unsafe {
            let [a, b, c, d] = (cast::<_, u32x4>(self.rounded_to_bf16().0) >> 16_u32).to_array();
            *to.cast() = [a as u16, b as u16, c as u16, d as u16];
        }
    }

    #[inline(always)]
    unsafe fn rounded_to_bf16(self) -> Self {
        let (bits, is_nan): (u32x4, u32x4) = (cast(self.0), cast(self.0.is_nan()));
        let rounded = bits + u32x4::splat(0x7fff) + ((bits >> 16_u32) & u32x4::splat(1));
        Self(cast((rounded | is_nan) & u32x4::splat(!0xffff)))
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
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
