//! `sums[column] = Σ matrix[row, column]`: a bias's gradient.
//!
//! Threads share the rows, and their totals are added in order. Reading the matrix bounds the speed.

use std::ops::Range;

use super::Engine;
use super::pool::{blocks, share};
use crate::tensor::Float;

/// The columns whose sums stay in the level-1 cache.
pub const BAND: usize = 2048;
/// The rows that are summed by themselves first, so that rounding grows slowly with their number.
pub const BLOCK_ROWS: usize = 1024;

impl Engine {
    pub fn column_sums(
        &self,
        matrix: &[impl Float],
        sums: &mut [f32],
        add: bool,
        scratch: &mut [f32],
    ) {
        let (width, rows) = (sums.len(), matrix.len() / sums.len());
        let parts = self.stream_parts(rows * width.min(BAND));
        let scratch = &mut scratch[..parts * 2 * BAND];
        for (band, sums) in blocks(0..width, BAND).zip(sums.chunks_mut(BAND)) {
            self.pool.split(parts, parts, [&mut *scratch], |part, _, [scratch]| {
                let (total, block) = scratch.split_at_mut(BAND);
                let (total, block) = (&mut total[..band.len()], &mut block[..band.len()]);
                let row = |row| &matrix[row * width..][band.clone()];
                self.sum_rows(share(rows, 1, parts, part), row, total, block);
            });
            self.pool.split(1, 1, [sums], |_, _, [sums]| {
                if !add {
                    sums.fill(0.0);
                }
                scratch.chunks(2 * BAND).for_each(|total| add_to(sums, total));
            });
        }
    }

    /// Sums rows in order, on this thread. `block` is scratch, as long as a row and the `total`.
    pub fn sum_rows<'a, T: Float>(
        &self,
        rows: Range<usize>,
        row: impl Fn(usize) -> &'a [T],
        total: &mut [f32],
        block: &mut [f32],
    ) {
        self.isa.vectorize(
            #[inline(always)]
            || {
                total.fill(0.0);
                for rows in blocks(rows, BLOCK_ROWS) {
                    block.fill(0.0);
                    for index in rows {
                        add_to(block, row(index));
                    }
                    add_to(total, block);
                }
            },
        );
    }
}

#[inline(always)]
pub fn add_to(sums: &mut [f32], values: &[impl Float]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value.to_f32();
    }
}
