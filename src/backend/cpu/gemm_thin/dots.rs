//! A thin product whose B has consecutive columns, so that each element of C is a dot product.

use std::ops::Range;

use super::super::Engine;
use super::super::isa::Kernel;
use super::super::pool::blocks;
use super::super::source::{Source, is_narrow};
use super::super::vector::{MAX_LANES, Vector, unroll};
use super::{Kind, MAX_DOTS, OWN_LEN, Task};
use crate::tensor::Float;

/// The depth of a block of dot products: its rows of A stay in the level-2 cache.
const DOT_DEPTH: usize = 8192;
/// The same where B is rounded beforehand: a few of its columns stay in the level-1 cache.
const ROUNDED_DEPTH: usize = 1536;
/// The rows of A that one pass over a few columns of B serves, as many as AVX2's registers allow.
const DOT_ROWS: usize = 4;
/// How far ahead each column of B is fetched. With fewer bytes on their way, memory's latency bounds
/// the product.
const AHEAD_BYTES: usize = 1536;

impl<A: Float, W: Float, T: Float> Task<Source<A, T>, Source<W, T>> {
    pub unsafe fn dots(&self, engine: &Engine, scratch: *mut f32) {
        const { assert!(MAX_DOTS * (DOT_DEPTH + MAX_LANES) <= OWN_LEN) };
        // Each few rows take a pass over B, and would round it again.
        let rounds_first = const { size_of::<W>() > size_of::<T>() } && self.m > DOT_ROWS;
        let depth = if rounds_first { ROUNDED_DEPTH } else { DOT_DEPTH };
        // An odd number of cache lines, so that copied rows spread over the cache's sets.
        let stride = depth + MAX_LANES;
        for depths in blocks(0..self.k, depth) {
            let a = self.a.add(depths.start * self.path.a[1]);
            let mut block = self.with(a.address().cast::<f32>(), self.b.add(depths.start));
            block.k = depths.len();
            block.epilogue = self.epilogue.stage(depths.start == 0, depths.end == self.k);
            // SAFETY: the block is inside A and B, and the copies of both fit the scratch.
            unsafe {
                if is_narrow::<T>() || self.path.a[1] != 1 {
                    let (strides, shape) = (self.path.a, [self.m, block.k]);
                    engine.isa.run(Gather { from: a, strides, shape, to: (scratch, stride) });
                    (block.a, block.path.a) = (scratch, [stride, 1]);
                }
                if rounds_first {
                    block.round_and_multiply(engine, (scratch.add(MAX_DOTS * stride), stride));
                } else {
                    engine.isa.run(Dots(&block));
                }
            }
        }
    }
}

impl<W: Float, T: Float> Task<*const f32, Source<W, T>> {
    /// Rounds a tile's columns of B into `room`, at this stride, and then takes every row past them.
    unsafe fn round_and_multiply(&self, engine: &Engine, (room, stride): (*mut f32, usize)) {
        let (lanes, panel_width) = engine.isa.widths();
        for columns in blocks(self.columns.clone(), tile_columns(panel_width / lanes)) {
            let from = self.b.add(columns.start * self.path.b);
            let (strides, shape) = ([self.path.b, 1], [columns.len(), self.k]);
            let rounded = Source::exact(room.wrapping_sub(columns.start * stride));
            let mut tile = Task { columns, ..self.with(self.a, rounded) };
            tile.path.b = stride;
            // SAFETY: the caller promises the block, and room for its columns.
            unsafe {
                engine.isa.run(Gather { from, strides, shape, to: (room, stride) });
                engine.isa.run(Dots(&tile));
            }
        }
    }
}

/// Sixteen registers hold the sums of only three columns, with their operands.
const fn tile_columns(tile_vectors: usize) -> usize {
    if tile_vectors > 2 { 4 } else { 3 }
}

/// Copies a few rows, so that each is consecutive `f32`s.
struct Gather<A, T> {
    from: Source<A, T>,
    /// Between the rows, and along them.
    strides: [usize; 2],
    shape: [usize; 2],
    to: (*mut f32, usize),
}

impl<A: Float, T: Float> Kernel for Gather<A, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { from, strides: [between, along], shape: [rows, len], to: (to, stride) } = self;
        let whole = if along == 1 { len / MAX_LANES * MAX_LANES } else { 0 };
        // SAFETY: the caller promises the rows, and room for them.
        unsafe {
            // The rows go side by side, as more streams keep memory busier.
            for line in (0..whole).step_by(MAX_LANES) {
                for row in 0..rows {
                    let (from, to) = (from.add(row * between + line), to.add(row * stride + line));
                    // The next call's rows follow these.
                    from.add(rows * between).prefetch();
                    for at in (0..MAX_LANES / V::LANES).map(|vector| vector * V::LANES) {
                        from.add(at).load::<V>(V::LANES).store(to.add(at));
                    }
                }
            }
            for at in whole..len {
                for row in 0..rows {
                    *to.add(row * stride + at) = from.add(row * between + at * along).get();
                }
            }
        }
    }
}

/// A block of dot products, whose rows of A are consecutive in memory.
struct Dots<'a, W, T>(&'a Task<*const f32, Source<W, T>>);

impl<W: Float, T: Float> Kernel for Dots<'_, W, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // SAFETY: passed on to the caller.
        unsafe {
            if const { tile_columns(V::TILE_VECTORS) == 4 } || self.0.m <= 2 {
                self.all::<V, 4>()
            } else if const { size_of::<W>() > size_of::<T>() } {
                // Rounding takes the registers of a third column.
                self.all::<V, 2>()
            } else {
                self.all::<V, 3>()
            }
        }
    }
}

impl<W: Float, T: Float> Dots<'_, W, T> {
    #[inline(always)]
    unsafe fn all<V: Vector, const COLUMNS: usize>(&self) {
        for columns in blocks(self.0.columns.clone(), COLUMNS) {
            for rows in blocks(0..self.0.m, DOT_ROWS) {
                let columns = columns.clone();
                // SAFETY: the tile is inside the task.
                unsafe {
                    match rows.len() {
                        1 => self.tile::<V, 1, COLUMNS>(rows.start, columns),
                        2 => self.tile::<V, 2, COLUMNS>(rows.start, columns),
                        3 => self.tile::<V, 3, COLUMNS>(rows.start, columns),
                        _ => self.tile::<V, DOT_ROWS, COLUMNS>(rows.start, columns),
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, const ROWS: usize, const COLUMNS: usize>(
        &self,
        first_row: usize,
        columns: Range<usize>,
    ) {
        let Task { path, k, epilogue, .. } = *self.0;
        // SAFETY: A and B are read to depth `k`. A short tile repeats its last column of B, and
        // stores only its own.
        unsafe {
            let a: [_; ROWS] =
                std::array::from_fn(|row| self.0.a.add((first_row + row) * path.a[0]));
            let b: [_; COLUMNS] = std::array::from_fn(|column| {
                self.0.b.add((columns.start + column).min(columns.end - 1) * path.b)
            });
            let mut sums = [[V::splat(0.0); COLUMNS]; ROWS];
            let whole = k - k % V::LANES;
            let lead = (AHEAD_BYTES / size_of::<W>()).min(k);
            // Past these columns' end, the next tile's come. With a loop for each, the compiler
            // would keep the sums in memory.
            let turn = k - lead;
            let leap = path.b.wrapping_mul(COLUMNS).wrapping_sub(turn);
            for depth in (0..whole / V::LANES).map(|step| step * V::LANES) {
                let ahead = depth.wrapping_add(if depth < turn { lead } else { leap });
                unroll!(column < COLUMNS, 4 => b[column].add(ahead).prefetch());
                add_products(&mut sums, a, b, depth, V::LANES);
            }
            if whole < k {
                add_products(&mut sums, a, b, whole, k - whole);
            }
            let mut totals = [[0.0; COLUMNS]; ROWS];
            unroll!(row < ROWS, 4 => unroll!(column < COLUMNS, 4 => {
                totals[row][column] = sums[row][column].sum();
            }));
            for (row, totals) in (first_row..).zip(totals) {
                for (column, total) in columns.clone().zip(totals) {
                    let c = self.0.c.add(row * path.c[0] + column * path.c[1]);
                    epilogue.finish(total, c, if path.kind == Kind::Dots { column } else { row });
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn add_products<V: Vector, const ROWS: usize, const COLUMNS: usize>(
    sums: &mut [[V; COLUMNS]; ROWS],
    a: [*const f32; ROWS],
    b: [Source<impl Float, impl Float>; COLUMNS],
    depth: usize,
    lanes: usize,
) {
    // SAFETY: the caller promises these lanes of every row and column.
    unsafe {
        let mut b_values = [V::splat(0.0); COLUMNS];
        unroll!(column < COLUMNS, 4 => b_values[column] = b[column].add(depth).load(lanes));
        unroll!(row < ROWS, 4 => {
            let a_values = V::load_up_to(a[row].add(depth), lanes);
            unroll!(column < COLUMNS, 4 => {
                sums[row][column] = a_values.mul_add(b_values[column], sums[row][column]);
            });
        });
    }
}
