//! `sums[column] = Σ matrix[row, column]`: a bias's gradient.
//!
//! Threads share the rows, and their totals are added in order. Reading the matrix bounds the speed.

use super::Engine;
use super::pool::{blocks, share};

/// The columns whose sums stay in the level-1 cache.
const BAND: usize = 2048;
/// The rows that are summed by themselves first, so that rounding grows slowly with their number.
pub const BLOCK_ROWS: usize = 1024;

impl Engine {
    pub fn column_sums(&self, matrix: &[f32], sums: &mut [f32], add: bool, scratch: &mut [f32]) {
        let (width, rows) = (sums.len(), matrix.len() / sums.len());
        let parts = self.stream_parts(rows * width.min(BAND));
        let scratch = &mut scratch[..parts * 2 * BAND];
        for (band, sums) in blocks(0..width, BAND).zip(sums.chunks_mut(BAND)) {
            self.pool.split(parts, parts, [&mut *scratch], |part, _, [scratch]| {
                let (total, block) = scratch.split_at_mut(BAND);
                let (total, block) = (&mut total[..band.len()], &mut block[..band.len()]);
                self.isa.vectorize(
                    #[inline(always)]
                    || {
                        total.fill(0.0);
                        for rows in blocks(share(rows, 1, parts, part), BLOCK_ROWS) {
                            block.fill(0.0);
                            for row in rows {
                                add_to(block, &matrix[row * width + band.start..][..band.len()]);
                            }
                            add_to(total, block);
                        }
                    },
                );
            });
            self.pool.split(1, 1, [sums], |_, _, [sums]| {
                if !add {
                    sums.fill(0.0);
                }
                scratch.chunks(2 * BAND).for_each(|total| add_to(sums, total));
            });
        }
    }
}

#[inline(always)]
pub fn add_to(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}
