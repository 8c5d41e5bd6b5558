//! A thin product whose B has consecutive rows.

use std::ops::Range;

use super::super::isa::Kernel;
use super::super::pool::blocks;
use super::super::source::Source;
use super::super::transpose::zero_rows;
use super::super::vector::{MAX_LANES, Vector, unroll};
use super::{MAX_SUMS, OWN_LEN, Task};
use crate::tensor::Float;

/// How far ahead B is fetched: the processor's own prefetcher stops at each page.
const AHEAD: usize = 256;
/// The sums that stay in the level-2 cache while B's rows are added to them.
const SUM_BLOCK_LEN: usize = 32 << 10;
/// The rows of B that are summed by themselves first, so that rounding grows slowly with their number.
const SUM_DEPTH: usize = 512;
/// The rows of B that are added for each load and store of the sums.
const SUM_ROWS: usize = 8;

/// Rows of C as weighted sums of B's rows.
pub struct Sums<'a, W, T> {
    pub task: &'a Task<Source<T>, Source<W, T>>,
    /// Scratch for a block of columns, in rows of `width()`.
    pub sums: *mut f32,
}

impl<W: Float, T: Float> Kernel for Sums<'_, W, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        const { assert!(SUM_BLOCK_LEN + MAX_SUMS * MAX_LANES <= OWN_LEN) };
        let Task { path, c, m, k, epilogue, .. } = *self.task;
        for columns in blocks(self.task.columns.clone(), self.width()) {
            for depths in blocks(0..k, SUM_DEPTH) {
                let epilogue = epilogue.stage(depths.start == 0, depths.end == k);
                // SAFETY: the block is inside the task, and its sums fit the scratch.
                unsafe {
                    zero_rows::<V>(
                        (self.sums, self.width()),
                        m,
                        columns.len().next_multiple_of(V::LANES),
                    );
                    for rows in blocks(depths, SUM_ROWS) {
                        if rows.len() == SUM_ROWS {
                            self.add::<V, SUM_ROWS>(rows.start, columns.clone());
                        } else {
                            for row in rows {
                                self.add::<V, 1>(row, columns.clone());
                            }
                        }
                    }
                    for row in 0..m {
                        let (sums, c) = (self.sums.add(row * self.width()), c.add(row * path.c[0]));
                        for column in columns.clone() {
                            epilogue.finish(
                                *sums.add(column - columns.start),
                                c.add(column),
                                column,
                            );
                        }
                    }
                }
            }
        }
    }
}

impl<W: Float, T: Float> Sums<'_, W, T> {
    /// An odd number of cache lines, so that the rows spread over the cache's sets.
    #[inline(always)]
    fn width(&self) -> usize {
        ((SUM_BLOCK_LEN / self.task.m / MAX_LANES) | 1) * MAX_LANES
    }

    /// Adds `DEPTH` rows of B, from `first` on, to every row of sums.
    #[inline(always)]
    unsafe fn add<V: Vector, const DEPTH: usize>(&self, first: usize, columns: Range<usize>) {
        let (&Task { path, a, b, m, .. }, width) = (self.task, self.width());
        // SAFETY: the caller promises these rows and columns, and rows of sums are whole vectors.
        unsafe {
            let mut weights = [[0.0; DEPTH]; MAX_SUMS];
            for (row, weights) in weights[..m].iter_mut().enumerate() {
                for (depth, weight) in (first..).zip(weights) {
                    *weight = a.add(row * path.a[0] + depth * path.a[1]).get();
                }
            }
            let (b, weights) = (b.add(first * path.b + columns.start), &weights[..m]);
            let whole = columns.len() / V::LANES * V::LANES;
            for at in (0..whole).step_by(V::LANES) {
                add_vector::<V, DEPTH>(
                    (b.add(at), path.b),
                    weights,
                    (self.sums.add(at), width),
                    V::LANES,
                );
            }
            if whole < columns.len() {
                let (b, sums) = ((b.add(whole), path.b), (self.sums.add(whole), width));
                add_vector::<V, DEPTH>(b, weights, sums, columns.len() - whole);
            }
        }
    }
}

/// The same for one vector of columns. B and the sums are each a first row and a stride.
#[inline(always)]
unsafe fn add_vector<V: Vector, const DEPTH: usize>(
    (b, b_stride): (Source<impl Float, impl Float>, usize),
    weights: &[[f32; DEPTH]],
    (sums, stride): (*mut f32, usize),
    lanes: usize,
) {
    // SAFETY: the caller promises these lanes of B, and a whole vector in each row of sums.
    unsafe {
        let mut b_rows = [V::splat(0.0); DEPTH];
        unroll!(depth < DEPTH, 16 => {
            b.add(depth * b_stride + AHEAD).prefetch();
            b_rows[depth] = b.add(depth * b_stride).load(lanes);
        });
        for (row, weights) in weights.iter().enumerate() {
            let mut sum = V::load(sums.add(row * stride));
            unroll!(depth < DEPTH, 16 => sum = V::splat(weights[depth]).mul_add(b_rows[depth], sum));
            sum.store(sums.add(row * stride));
        }
    }
}
