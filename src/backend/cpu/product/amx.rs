//! The micro-kernel for Intel's AMX, whose registers are matrices: 16 rows of 64 bytes.
//!
//! Four of them hold 32 × 32 sums. Each step loads two of A and two of B, and takes 32 steps of
//! depth in 64 cycles, which is about as fast as the level-2 cache can supply them.

use std::ops::Range;

use super::super::isa::Isa;
use super::super::vector::{MAX_LANES, prefetch_to_level_2};
use crate::tensor::bf16;

/// The rows and columns of the sums, and the depth of a step.
pub const SIDE: usize = 32;
/// The pairs in a row of a packed panel of B.
pub const PANEL_WIDTH: usize = 4 * MAX_LANES;

#[repr(C, align(64))]
pub struct Sums(pub [[f32; SIDE]; SIDE]);

/// `SIDE` rows of A, whose depth is whole steps.
#[derive(Clone, Copy)]
pub struct Band {
    pub first: *const bf16,
    pub stride: usize,
}

/// This thread's registers, while they are set up for [`Self::multiply`].
pub struct Registers(Isa);

impl Registers {
    /// # Safety
    ///
    /// The set [has AMX](Isa::amx).
    pub unsafe fn claim(isa: Isa) -> Self {
        if !isa.is_emulated() {
            // SAFETY: as the caller promises.
            unsafe { native::configure() };
        }
        Self(isa)
    }

    /// Sums `steps` of A times half a panel of B, and fetches some rows of `next` meanwhile.
    ///
    /// # Safety
    ///
    /// A and B have these steps.
    #[inline(always)]
    pub unsafe fn multiply(
        &self,
        (a, b, steps): (Band, *const f32, usize),
        (next, rows): (Band, Range<usize>),
        sums: &mut Sums,
    ) {
        #[cfg(test)]
        if self.0.is_emulated() {
            // SAFETY: as the caller promises.
            return unsafe { emulate(a, b, steps, sums) };
        }
        // SAFETY: the registers are set up, and the caller promises the operands.
        unsafe {
            native::zero();
            for step in 0..steps {
                let band = Band { first: a.first.add(step * SIDE), ..a };
                native::add_products(band, b.add(step * SIDE / 2 * PANEL_WIDTH));
                for row in rows.clone() {
                    prefetch_to_level_2(next.first.wrapping_add(row * next.stride + step * SIDE));
                }
            }
            native::store(sums);
        }
    }
}

impl Drop for Registers {
    /// While they are in use, the system saves their 8 KiB whenever it switches threads.
    fn drop(&mut self) {
        if !self.0.is_emulated() {
            // SAFETY: `claim` was promised the instructions.
            unsafe { native::release() };
        }
    }
}

/// What `tdpbf16ps` computes, so that any processor can test all that surrounds it.
#[cfg(test)]
unsafe fn emulate(a: Band, b: *const f32, steps: usize, sums: &mut Sums) {
    for (row, sums) in sums.0.iter_mut().enumerate() {
        sums.fill(0.0);
        for pair in 0..steps * SIDE / 2 {
            // SAFETY: the caller promises these steps.
            let (a, b) = unsafe {
                let b = b.add(pair * PANEL_WIDTH).cast::<[[bf16; 2]; SIDE]>();
                (*a.first.add(row * a.stride + 2 * pair).cast::<[bf16; 2]>(), &*b)
            };
            let wide = |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16);
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum += wide(a[0]) * wide(b[0]) + wide(a[1]) * wide(b[1]);
            }
        }
    }
}

// Each body is one block of instructions, which need AMX and, but for the first, its set-up.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_op_in_unsafe_fn)]
mod native {
    use std::arch::asm;

    use super::{Band, PANEL_WIDTH, SIDE, Sums};

    /// The first palette, with eight registers of the largest size.
    static SHAPES: [u8; 64] = {
        let (mut bytes, mut register) = ([0; 64], 0);
        bytes[0] = 1;
        while register < 8 {
            (bytes[16 + 2 * register], bytes[48 + register]) = (64, 16);
            register += 1;
        }
        bytes
    };

    pub unsafe fn configure() {
        asm!("ldtilecfg [{}]", in(reg) &SHAPES, options(nostack, readonly, preserves_flags));
    }

    pub unsafe fn release() {
        asm!("tilerelease", options(nostack, nomem, preserves_flags));
    }

    #[inline(always)]
    pub unsafe fn zero() {
        asm!(
            "tilezero tmm0",
            "tilezero tmm1",
            "tilezero tmm2",
            "tilezero tmm3",
            options(nostack, nomem, preserves_flags),
        );
    }

    /// B is marked as passing through, so that a shallow A stays in the level-1 cache.
    #[inline(always)]
    pub unsafe fn add_products(a: Band, b: *const f32) {
        asm!(
            "tileloadd tmm4, [{upper} + {a_stride} * 2]",
            "tileloaddt1 tmm6, [{b} + {b_stride} * 4]",
            "tdpbf16ps tmm0, tmm4, tmm6",
            "tileloaddt1 tmm7, [{b} + {b_stride} * 4 + 64]",
            "tdpbf16ps tmm1, tmm4, tmm7",
            "tileloadd tmm5, [{lower} + {a_stride} * 2]",
            "tdpbf16ps tmm2, tmm5, tmm6",
            "tdpbf16ps tmm3, tmm5, tmm7",
            upper = in(reg) a.first,
            lower = in(reg) a.first.add(SIDE / 2 * a.stride),
            a_stride = in(reg) a.stride,
            b = in(reg) b,
            b_stride = in(reg) PANEL_WIDTH,
            options(nostack, readonly, preserves_flags),
        );
    }

    #[inline(always)]
    pub unsafe fn store(sums: &mut Sums) {
        asm!(
            "tilestored [{sums} + {stride} * 4], tmm0",
            "tilestored [{sums} + {stride} * 4 + 64], tmm1",
            "tilestored [{sums} + {stride} * 4 + 2048], tmm2",
            "tilestored [{sums} + {stride} * 4 + 2112], tmm3",
            sums = in(reg) sums,
            stride = in(reg) SIDE,
            options(nostack, preserves_flags),
        );
    }
}

/// No other processor has AMX, so nothing calls these.
#[cfg(not(target_arch = "x86_64"))]
mod native {
    pub unsafe fn configure() {}
    pub unsafe fn release() {}
    pub unsafe fn zero() {}
    pub unsafe fn add_products(_: super::Band, _: *const f32) {}
    pub unsafe fn store(_: &mut super::Sums) {}
}
