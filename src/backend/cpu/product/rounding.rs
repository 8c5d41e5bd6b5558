//! A product whose result is narrower than `f32`. Its sums wait in scratch until they are whole, so
//! that each is rounded once.

use std::ops::Range;

use super::super::isa::{Isa, Kernel};
use super::super::pool::blocks;
use super::super::vector::Vector;
use super::drain::Outlet;
use super::{Output, TILE_ROWS};
use crate::tensor::Float;

/// The widest block: a row of its tiles stays in the level-1 cache until it is rounded.
pub const MAX_WIDTH: usize = 512;

/// Stores `sum + beta · C`. No product has both a `beta` and an activation, so their order is free.
pub struct Rounding<U> {
    pub isa: Isa,
    pub c: Output<U>,
    /// At 0, C is not read.
    pub beta: f32,
}

impl<U: Float> Outlet for Rounding<U> {
    #[inline(always)]
    unsafe fn take(&self, rows: Range<usize>, columns: Range<usize>, sums: *const f32) {
        // SAFETY: as the caller promises.
        unsafe { self.isa.run(Round { outlet: self, rows, columns, sums }) };
    }
}

struct Round<'a, U> {
    outlet: &'a Rounding<U>,
    rows: Range<usize>,
    columns: Range<usize>,
    sums: *const f32,
}

impl<U: Float> Kernel for Round<'_, U> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { outlet: &Rounding { c, beta, .. }, rows, columns, mut sums } = self;
        let (len, whole) = (columns.len(), columns.len() / V::LANES * V::LANES);
        for rows in blocks(rows, TILE_ROWS) {
            for row in &c.tile(rows.clone())[..rows.len()] {
                // SAFETY: the caller promises these columns of each row of C, and their sums.
                unsafe {
                    let to = row.add(columns.start);
                    for at in (0..whole).step_by(V::LANES) {
                        finish::<V, U>(sums.add(at), beta, to.add(at), V::LANES);
                    }
                    if whole < len {
                        finish::<V, U>(sums.add(whole), beta, to.add(whole), len - whole);
                    }
                    sums = sums.add(len);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn finish<V: Vector, U: Float>(sums: *const f32, beta: f32, to: *mut U, lanes: usize) {
    // SAFETY: the caller promises these lanes on each side.
    unsafe {
        let mut sum = V::load_up_to(sums, lanes);
        if beta != 0.0 {
            sum = V::load_up_to(to, lanes).mul_add(V::splat(beta), sum);
        }
        sum.store_up_to(to, lanes);
    }
}
