//! A product that is a gradient, and ends in an optimizer's step and not in memory.
//!
//! A tile's six rows of weights and state are 18 streams, which share one set of the cache when the
//! width is a power of two. So a row of tiles goes to scratch, and is then applied along the weights'
//! own rows. Those are fetched between the tiles, so memory works while the product does.
//!
//! No thread takes a share of the depth, so the order of each sum depends on the depth alone.

use std::ops::Range;

use super::super::Engine;
use super::super::isa::Isa;
use super::super::optimizer::{AHEAD, Sweep, Target};
use super::super::pool::Shared;
use super::super::vector::MAX_LANES;
use super::drain::Outlet;
use super::grid::{Ending, Grid};
use super::{Product, SCRATCH_LEN, TILE_ROWS};
use crate::tensor::Float;

/// The deepest block. Deeper ones are so narrow that each page of weights and state is visited for
/// only a few cache lines. It decides the order of sums, so it is the same on every processor.
const MAX_DEPTH: usize = 256;
/// The widest block: a row of its tiles stays in the level-2 cache beside it.
const MAX_WIDTH: usize = 4096;
/// So few weights stay in the caches with their state, and fetching them would only cost time.
const CACHED_LEN: usize = 512 << 10;

impl<T: Float> Product<T, T, f32> {
    /// Gives this one product to the target, whose weights are `[m, n]`, as its gradient. C is not
    /// used.
    ///
    /// # Safety
    ///
    /// Every element that A and B describe is valid, and the target's are distinct from them.
    pub unsafe fn update(&self, engine: &Engine, target: &Target, scratch: &mut [f32]) {
        let grid = Grid::choose(self, engine, Ending::Update);
        let scratch = Shared(scratch[..grid.parts() * SCRATCH_LEN].as_mut_ptr());
        let tile_lines = TILE_ROWS * engine.isa.widths().1 / MAX_LANES;
        let tile_lines = if self.m * self.n > CACHED_LEN { tile_lines } else { 0 };
        engine.pool.run(grid.parts(), &|part| {
            let (task, scratch) =
                (grid.task(self, part), scratch.get().wrapping_add(part * SCRATCH_LEN));
            let (isa, stride) = (engine.isa, self.n);
            let outlet =
                &mut Update { isa, target, stride, tile_lines, columns: 0..0, next: [0; 2] };
            if !task.items.is_empty() {
                // SAFETY: the box of weights and this part of the scratch are this thread's alone.
                unsafe { self.drain_box(engine, &task, [MAX_DEPTH, MAX_WIDTH], outlet, scratch) };
            }
        });
    }
}

/// Applies finished sums to the weights.
struct Update<'a> {
    isa: Isa,
    target: &'a Target,
    /// Between rows of weights.
    stride: usize,
    /// How many lines of weights each tile fetches, in which columns, and the row and column of the
    /// next.
    tile_lines: usize,
    columns: Range<usize>,
    next: [usize; 2],
}

impl Outlet for Update<'_> {
    #[inline(always)]
    unsafe fn take(&self, rows: Range<usize>, columns: Range<usize>, sums: *const f32) {
        let (height, width) = (rows.len(), columns.len());
        // Whole rows are one run, which keeps the lanes of a narrow layer busy.
        let (runs, len) = if width == self.stride { (1, height * width) } else { (height, width) };
        for run in 0..runs {
            let first = (rows.start + run) * self.stride + columns.start;
            // A cache with too few ways for a tile's rows has let the next one go.
            let ahead = if runs == 1 { AHEAD } else { self.stride };
            // SAFETY: these sums are finished, and their weights are in this thread's box.
            unsafe {
                let gradients = std::slice::from_raw_parts(sums.add(run * len), len);
                self.isa.run(Sweep { target: self.target, first, gradients, ahead });
            }
        }
    }

    #[inline(always)]
    fn expect(&mut self, rows: Range<usize>, columns: Range<usize>) {
        (self.next, self.columns) = ([rows.start, columns.start], columns);
    }

    #[inline(always)]
    fn after_tile(&mut self) {
        let [row, column] = &mut self.next;
        for _ in 0..self.tile_lines {
            self.target.prefetch(*row * self.stride + *column);
            *column += MAX_LANES;
            if *column >= self.columns.end {
                (*row, *column) = (*row + 1, self.columns.start);
            }
        }
    }
}
