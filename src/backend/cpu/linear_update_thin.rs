//! A linear layer's backward pass and update for a few rows: one pass over W and its state.
//!
//! Each vector of W is read once. It adds to every row of dX, gets its gradient from X in registers,
//! and takes the optimizer's step. A thread walks down a block of columns, two rows of W at a time,
//! with that block of X and of dX's sums packed in its cache. Memory bounds the speed of the first
//! rows, and the divider and the multiply-add units that of more.

use std::array::from_fn;
use std::ops::Range;

use super::Engine;
use super::column_sums::add_to;
use super::isa::{Isa, Kernel};
use super::optimizer::{AHEAD, Sweep, Target};
use super::pool::{Shared, blocks, divisors, share};
use super::product::{Outlet, Output, Rounding, Rows, SCRATCH_LEN, even_block};
use super::source::{Source, is_narrow};
use super::transpose::{copy_rows, zero_rows};
use super::vector::{MAX_LANES, Vector, prefetch, unroll};
use crate::ops::{Factors, LinearUpdate};
use crate::tensor::Float;

/// With more rows than this, the blocked product's better use of registers outweighs its second pass.
const MAX_ROWS: usize = 16;
/// With fewer columns, most lanes would be idle.
const MIN_COLUMNS: usize = 32;
/// The rows of W in a tile. With their state they are six streams, and when the width is a power of
/// two those share one set of a cache that has eight ways.
const OUTPUTS: usize = 2;
/// The vectors across a tile. Its eight sums hide the latency of a multiply-add.
const VECTORS: usize = 4;
/// Every instruction set's tiles divide this many columns.
const UNIT: usize = VECTORS * MAX_LANES;
/// The packed elements of X and dX that stay in the cache.
const BLOCK_LEN: usize = 32 << 10;
/// The rows of W that are summed by themselves first, so that rounding grows slowly with their number.
/// It is no power of two, so that a tile's rows do not meet in the cache.
const SUM_DEPTH: usize = 510;
/// The widest block of a crowded target, whose gradients wait in the cache for a sweep of their own.
const CROWDED_WIDTH: usize = 4096;
/// The scratch for a block's panels and those gradients.
const OWN_LEN: usize = BLOCK_LEN + OUTPUTS * CROWDED_WIDTH;
/// Threads share the columns while each gets a page of every row, and then the rows too.
const MIN_BAND: usize = 1024;
/// The largest piece of dX for which a thread may take a share of W's rows and keep its own sums.
const MAX_PARTIAL_LEN: usize = SCRATCH_LEN - OWN_LEN;

/// The whole layer's work.
pub struct Pass<'a, T> {
    rows: usize,
    ins: usize,
    outs: usize,
    factors: Factors<&'a [T]>,
    target: Target,
    /// The rows of the factors that dX has.
    dx_rows: Range<usize>,
}

pub fn suits(op: &LinearUpdate) -> bool {
    op.rows <= MAX_ROWS && op.in_features >= MIN_COLUMNS
}

impl<'a, T: Float> Pass<'a, T> {
    /// `dx_len` is 0 if dX is not wanted.
    pub fn new(
        op: &LinearUpdate,
        factors: Factors<&'a [T]>,
        target: Target,
        dx_len: usize,
    ) -> Self {
        let LinearUpdate { rows, in_features: ins, out_features: outs, dx_first, .. } = *op;
        Self { rows, ins, outs, factors, target, dx_rows: dx_first..dx_first + dx_len / ins }
    }

    /// # Safety
    ///
    /// This pass [`suits`] the operation, and everything has the length that it says.
    pub unsafe fn run<U: Float>(&self, engine: &Engine, dx: &mut [U], scratch: &mut [f32]) {
        let Self { ins, outs, .. } = *self;
        let parts = engine.stream_parts((ins * outs).saturating_mul(2 + self.rows / 4));
        let band = |bands: usize| share(ins, UNIT, bands, 0).len();
        let can_share_rows = |layers: usize| {
            layers * OUTPUTS <= outs && self.dx_rows.len() * band(parts / layers) <= MAX_PARTIAL_LEN
        };
        let mut layers = 1;
        for more in divisors(parts).filter(|&more| can_share_rows(more)) {
            if band(parts / layers) < MIN_BAND {
                layers = more;
            }
        }

        let scratch = Shared(scratch[..parts * SCRATCH_LEN].as_mut_ptr());
        let own_scratch = |part: usize| scratch.get().wrapping_add(part * SCRATCH_LEN);
        let columns = |part: usize| share(ins, UNIT, parts / layers, part / layers);
        let result = Shared(dx.as_mut_ptr());
        // A box's first layer sums into dX itself, if that is `f32`, and each other into its scratch.
        let dx = |part: usize, columns: &Range<usize>| match part % layers {
            0 if !is_narrow::<U>() => (result.get().wrapping_add(columns.start).cast::<f32>(), ins),
            _ => (own_scratch(part).wrapping_add(OWN_LEN), columns.len()),
        };
        let round = |rows: Range<usize>, columns: Range<usize>, sums: *const f32| {
            if const { is_narrow::<U>() } {
                let c = Output { data: result.get(), batch_stride: 0, rows: Rows::Strided(ins) };
                // SAFETY: both uses below give finished sums, for a piece of dX that is the thread's.
                unsafe { Rounding { isa: engine.isa, c, beta: 0.0 }.take(rows, columns, sums) };
            }
        };
        let width = (BLOCK_LEN / (self.rows + self.dx_rows.len()).max(1) / UNIT) * UNIT;
        let width = if self.target.is_crowded { width.min(CROWDED_WIDTH) } else { width };
        engine.pool.run(parts, &|part| {
            let all = columns(part);
            for columns in blocks(all.clone(), even_block(all.len(), width, UNIT)) {
                // A lone layer finishes each block before the next, which can then take its place.
                let kept = if layers == 1 { &columns } else { &all };
                let (sums, stride) = dx(part, kept);
                let block = Block {
                    isa: engine.isa,
                    pass: self,
                    outputs: share(outs, OUTPUTS, layers, part % layers),
                    dx: (sums.wrapping_add(columns.start - kept.start), stride),
                    columns: columns.clone(),
                    packed: own_scratch(part),
                };
                // SAFETY: the block's weights and piece of dX are this thread's alone, and its
                // panels fit `BLOCK_LEN`.
                unsafe { engine.isa.run(block) };
                if layers == 1 {
                    round(0..self.dx_rows.len(), columns, sums);
                }
            }
        });

        if layers > 1 && !self.dx_rows.is_empty() {
            engine.pool.run(parts, &|part| {
                let (first, all) = (part - part % layers, columns(part));
                for row in share(self.dx_rows.len(), 1, layers, part % layers) {
                    let piece = |part: usize| {
                        let (start, stride) = dx(part, &all);
                        // SAFETY: every layer has written this row, which is now this thread's.
                        unsafe {
                            std::slice::from_raw_parts_mut(start.add(row * stride), all.len())
                        }
                    };
                    (1..layers).for_each(|layer| add_to(piece(first), piece(first + layer)));
                    round(row..row + 1, all.clone(), piece(first).as_ptr());
                }
            });
        }
    }
}

/// A box of W, with at least one row.
struct Block<'a, T> {
    isa: Isa,
    pass: &'a Pass<'a, T>,
    outputs: Range<usize>,
    columns: Range<usize>,
    /// Where the box's share of dX goes, and the distance between its rows.
    dx: (*mut f32, usize),
    /// A panel for each tile's columns: the rows of X, and then those of dX's sums.
    packed: *mut f32,
}

impl<T: Float> Kernel for Block<'_, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Pass { rows, ins, factors: Factors { x, .. }, .. } = *self.pass;
        let (width, dx_rows) = (VECTORS * V::LANES, self.pass.dx_rows.len());
        let panels = || {
            let starts =
                (0..).map(|panel| self.packed.wrapping_add(panel * (rows + dx_rows) * width));
            blocks(self.columns.clone(), width).zip(starts)
        };
        // SAFETY: X, W and dX are touched only in the box's columns, and panels are whole vectors.
        unsafe {
            for (columns, panel) in panels() {
                if columns.len() < width {
                    zero_rows::<V>((panel, width), rows, width);
                }
                let from = Source::exact(x.as_ptr()).add(columns.start);
                copy_rows::<V>((from, ins), (panel, width), rows, columns.len());
                zero_rows::<V>((panel.add(rows * width), width), dx_rows, width);
            }
            for outputs in blocks(self.outputs.clone(), SUM_DEPTH) {
                // A tile's rows are far apart, so that each stream runs on from one row to the next.
                let apart = outputs.len() / OUTPUTS;
                for output in outputs.start..outputs.start + apart {
                    self.sweep::<V, OUTPUTS>(output, apart);
                }
                for output in outputs.start + apart * OUTPUTS..outputs.end {
                    self.sweep::<V, 1>(output, 0);
                }
                for (columns, panel) in panels() {
                    for row in 0..dx_rows {
                        let dx =
                            self.dx.0.add(row * self.dx.1 + columns.start - self.columns.start);
                        for lanes in blocks(0..columns.len(), V::LANES) {
                            let place = panel.add((rows + row) * width + lanes.start);
                            let mut sum = V::load(place);
                            if outputs.start > self.outputs.start {
                                sum = sum.add(V::load_up_to(dx.add(lanes.start), lanes.len()));
                            }
                            sum.store_up_to(dx.add(lanes.start), lanes.len());
                            V::splat(0.0).store(place);
                        }
                    }
                }
            }
        }
    }
}

impl<T: Float> Block<'_, T> {
    /// Takes `HEIGHT` rows of W, `apart` rows from each other, across the box.
    #[inline(always)]
    unsafe fn sweep<V: Vector, const HEIGHT: usize>(&self, output: usize, apart: usize) {
        let Pass { rows, ins, outs, factors: Factors { dz: all, .. }, target, .. } = *self.pass;
        let mut dz = [[0.0; HEIGHT]; MAX_ROWS];
        for (row, dz) in dz[..rows].iter_mut().enumerate() {
            *dz = from_fn(|line| all[row * outs + output + line * apart].to_f32());
        }
        let (len, width) = (self.columns.len(), VECTORS * V::LANES);
        let mut tile = Tile {
            target: &target,
            index: output * ins + self.columns.start,
            stride: apart * ins,
            dz: &dz[..rows],
            dx_dz: &dz[self.pass.dx_rows.clone()],
            panel: self.packed,
        };
        let (near, waiting) = (AHEAD.min(len), self.packed.wrapping_add(BLOCK_LEN));
        // SAFETY: each tile is inside the box, with its own columns of its own panel.
        unsafe {
            for panel in 0..len / width {
                // Towards the end of these rows, what is fetched is the start of the next.
                let ahead = near + if panel * width + near < len { 0 } else { ins - len };
                let sums = tile.multiply::<V, T, VECTORS>(V::LANES);
                if target.is_crowded {
                    tile.postpone(sums, waiting.add(panel * width), ahead);
                } else {
                    tile.apply(sums, V::LANES, ahead);
                }
                tile.index += width;
                tile.panel = tile.panel.add((rows + tile.dx_dz.len()) * width);
            }
            for lanes in blocks(0..len % width, V::LANES) {
                tile.apply(tile.multiply::<V, T, 1>(lanes.len()), lanes.len(), near + ins - len);
                (tile.index, tile.panel) = (tile.index + V::LANES, tile.panel.add(V::LANES));
            }
            for line in (0..HEIGHT).filter(|_| target.is_crowded) {
                let first = (output + line * apart) * ins + self.columns.start;
                let gradients = std::slice::from_raw_parts(
                    waiting.add(line * CROWDED_WIDTH),
                    len - len % width,
                );
                // It fetches the next row, which the next tiles then find in the cache.
                self.isa.run(Sweep { target: &self.pass.target, first, gradients, ahead: ins });
            }
        }
    }
}

/// A few vectors of `HEIGHT` rows of W.
struct Tile<'a, const HEIGHT: usize> {
    target: &'a Target,
    /// Of the first weight.
    index: usize,
    stride: usize,
    /// These outputs of each row of dZ, and of those rows that dX has.
    dz: &'a [[f32; HEIGHT]],
    dx_dz: &'a [[f32; HEIGHT]],
    panel: *mut f32,
}

/// Runs the body for each vector of a tile.
macro_rules! each {
    (|$line:ident, $vector:ident| $body:expr) => {
        unroll!($line < HEIGHT, 4 => unroll!($vector < WIDTH, 4 => $body))
    };
}

impl<const HEIGHT: usize> Tile<'_, HEIGHT> {
    #[inline(always)]
    fn index<V: Vector>(&self, line: usize, vector: usize) -> usize {
        self.index + line * self.stride + vector * V::LANES
    }

    /// Adds to dX and returns the gradient, for `WIDTH` vectors with this many lanes in each. dX
    /// comes from weights that are rounded to `T`.
    #[inline(always)]
    unsafe fn multiply<V: Vector, T: Float, const WIDTH: usize>(
        &self,
        lanes: usize,
    ) -> [[V; WIDTH]; HEIGHT] {
        // SAFETY: the caller promises these weights, and a row of the panel for each row of dZ.
        unsafe {
            let mut weights = [[V::splat(0.0); WIDTH]; HEIGHT];
            each!(|line, vector| {
                let all = Source::<f32, T>::new(self.target.weights);
                weights[line][vector] = all.add(self.index::<V>(line, vector)).load(lanes);
            });
            let mut dx = self.panel.add(self.dz.len() * VECTORS * V::LANES);
            for &dz in self.dx_dz {
                unroll!(vector < WIDTH, 4 => {
                    let mut sum = V::load(dx.add(vector * V::LANES));
                    unroll!(line < HEIGHT, 4 => {
                        sum = V::splat(dz[line]).mul_add(weights[line][vector], sum);
                    });
                    sum.store(dx.add(vector * V::LANES));
                });
                dx = dx.add(VECTORS * V::LANES);
            }

            let (mut sums, mut x) = ([[V::splat(0.0); WIDTH]; HEIGHT], self.panel);
            for &dz in self.dz {
                each!(|line, vector| {
                    let x = V::load(x.add(vector * V::LANES));
                    sums[line][vector] = V::splat(dz[line]).mul_add(x, sums[line][vector]);
                });
                x = x.add(VECTORS * V::LANES);
            }
            sums
        }
    }

    /// Takes the step, and fetches the tile that is `ahead`. The roots and divisions come last and
    /// together, so that the next tile's multiply-adds are near enough to run meanwhile.
    #[inline(always)]
    unsafe fn apply<V: Vector, const WIDTH: usize>(
        &self,
        mut sums: [[V; WIDTH]; HEIGHT],
        lanes: usize,
        ahead: usize,
    ) {
        // SAFETY: the caller promises these weights.
        unsafe {
            each!(|line, vector| {
                let index = self.index::<V>(line, vector);
                if (vector * V::LANES).is_multiple_of(MAX_LANES) {
                    self.target.prefetch(index + ahead);
                }
                sums[line][vector] = self.target.absorb(index, lanes, sums[line][vector]);
            });
            each!(|line, vector| {
                self.target.descend(self.index::<V>(line, vector), lanes, sums[line][vector]);
            });
        }
    }

    /// Stores whole vectors in rows of `CROWDED_WIDTH`, and fetches only the weights that are `ahead`.
    #[inline(always)]
    unsafe fn postpone<V: Vector, const WIDTH: usize>(
        &self,
        sums: [[V; WIDTH]; HEIGHT],
        to: *mut f32,
        ahead: usize,
    ) {
        each!(|line, vector| {
            prefetch(self.target.weights.wrapping_add(self.index::<V>(line, vector) + ahead));
            // SAFETY: the caller promises room for the tile.
            unsafe { sums[line][vector].store(to.add(line * CROWDED_WIDTH + vector * V::LANES)) };
        });
    }
}
