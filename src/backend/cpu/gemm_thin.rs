//! Products with a few rows, as a linear layer has at a small batch.
//!
//! Each element of B is used so few times that packing it would cost more than the arithmetic. So B
//! is read once, where it lies, and memory bandwidth bounds the speed. Threads share the columns.

use std::ops::Range;

use super::Engine;
use super::isa::Kernel;
use super::pool::{Shared, blocks, share};
use super::product::{Epilogue, Lhs, Outlet, Output, Product, Rhs, Rows, SCRATCH_LEN};
use super::source::{Source, is_narrow};
use super::transpose::{copy_rows, zero_rows};
use super::vector::{MAX_LANES, Vector, unroll};
use crate::tensor::Float;

/// The most rows for which each kind is faster than the blocked product.
const MAX_DOTS: usize = 16;
const MAX_SUMS: usize = 10;
const MAX_SWAPPED_DOTS: usize = 8;
/// With less than this along B's consecutive side, loop overheads outweigh packing.
const MIN_RUN: usize = 32;
/// The depth of a block of dot products: its rows of A stay in the level-2 cache.
const DOT_DEPTH: usize = 8192;
/// Between those rows if they are copied: an odd number of cache lines.
const DOT_STRIDE: usize = DOT_DEPTH + MAX_LANES;
/// The scratch that the kernels use, after which the sums for a narrow C wait to be rounded.
const OWN_LEN: usize = MAX_DOTS * DOT_STRIDE;
/// As many of those as stay in the level-2 cache.
const WAITING_LEN: usize = 32 << 10;
/// The rows of A that one pass over a few columns of B serves, as many as AVX2's registers allow.
const DOT_ROWS: usize = 4;
/// The sums that stay in the level-2 cache while B's rows are added to them.
const SUM_BLOCK_LEN: usize = 32 << 10;
/// The rows of B that are summed by themselves first, so that rounding grows slowly with their number.
const SUM_DEPTH: usize = 512;
/// The rows of B that are added for each load and store of the sums.
const SUM_ROWS: usize = 8;

/// How far ahead B is fetched: the processor's own prefetcher stops at each page.
const AHEAD: usize = 256;

/// The strides of a thin product, whose shape is `[m, n, k]`.
#[derive(Clone, Copy)]
pub struct Path {
    kind: Kind,
    /// Between A's rows, and along them.
    a: [usize; 2],
    /// Between B's runs of consecutive elements.
    b: usize,
    /// Between C's rows, and along them.
    c: [usize; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// B's columns are consecutive: each element of C is a dot product.
    Dots,
    /// The same for few columns and many rows, by computing `Cᵀ = Bᵀ·Aᵀ`.
    SwappedDots,
    /// B's rows are consecutive: each row of C is a weighted sum of them.
    Sums,
}

impl Path {
    /// The thin path for this product, if it has one.
    pub fn of(product: &Product<impl Float, impl Float, impl Float>) -> Option<Self> {
        let Product { m, n, k, .. } = *product;
        let Rows::Strided(c_stride) = product.c.rows else { return None };
        let a = match product.a.form {
            Lhs::Rows(stride) => [stride, 1],
            Lhs::Columns(stride) => [1, stride],
            Lhs::Window(_) => return None,
        };
        let (b_rows, b_columns) = match product.b.form {
            Rhs::Rows(stride) => (stride, 1),
            Rhs::Columns(stride) => (1, stride),
            Rhs::Window(_) | Rhs::Taps { .. } => return None,
        };
        if m == 0 || n == 0 || k == 0 {
            None
        } else if m <= MAX_DOTS && b_rows == 1 && k >= MIN_RUN {
            Some(Self { kind: Kind::Dots, a, b: b_columns, c: [c_stride, 1] })
        } else if m <= MAX_SUMS && b_columns == 1 && n >= MIN_RUN {
            Some(Self { kind: Kind::Sums, a, b: b_rows, c: [c_stride, 1] })
        } else if n <= MAX_SWAPPED_DOTS && a[1] == 1 && k >= MIN_RUN {
            Some(Self {
                kind: Kind::SwappedDots,
                a: [b_columns, b_rows],
                b: a[0],
                c: [1, c_stride],
            })
        } else {
            None
        }
    }

    /// # Safety
    ///
    /// This path came from this product, and the conditions of [`Product::run`] hold.
    pub unsafe fn run<T: Float, W: Float, U: Float>(
        self,
        engine: &Engine,
        product: &Product<T, W, U>,
        scratch: &mut [f32],
    ) {
        let n = if self.kind == Kind::SwappedDots { product.m } else { product.n };
        let parts = engine.stream_parts(product.batch.saturating_mul(n * product.k));
        let by_item = product.batch >= parts;
        let scratch = Shared(scratch[..parts * SCRATCH_LEN].as_mut_ptr());
        engine.pool.run(parts, &|part| {
            let (items, columns) = if by_item {
                (share(product.batch, 1, parts, part), 0..n)
            } else {
                (0..product.batch, share(n, MAX_LANES, parts, part))
            };
            let scratch = scratch.get().wrapping_add(part * SCRATCH_LEN);
            for one in items.map(|item| product.item(item)) {
                // SAFETY: the items and columns are the product's, and this thread's alone.
                unsafe {
                    if let Some(c) = one.c.wide() {
                        self.run_columns(engine, &one, c.data, columns.clone(), scratch);
                    } else if const { is_narrow::<U>() } {
                        self.round_columns(engine, one, columns.clone(), scratch);
                    }
                }
            }
        });
    }

    /// Computes some columns of one product in scratch, and then rounds them.
    unsafe fn round_columns<T: Float, W: Float, U: Float>(
        self,
        engine: &Engine,
        mut product: Product<T, W, U>,
        columns: Range<usize>,
        scratch: *mut f32,
    ) {
        const { assert!(OWN_LEN + WAITING_LEN <= SCRATCH_LEN) };
        let (swapped, outlet) = (self.kind == Kind::SwappedDots, product.rounding(engine));
        let (m, sums) =
            (if swapped { product.n } else { product.m }, scratch.wrapping_add(OWN_LEN));
        product.epilogue.beta = 0.0;
        for block in blocks(columns, WAITING_LEN / m / MAX_LANES * MAX_LANES) {
            let (rows, columns, c) = match swapped {
                true => (block.clone(), 0..m, [1, m]),
                false => (0..m, block.clone(), [block.len(), 1]),
            };
            let first = Output::tight(sums, &rows, &columns).data;
            // SAFETY: the block is the caller's, and its sums fit the scratch.
            unsafe {
                Self { c, ..self }.run_columns(engine, &product, first, block, scratch);
                outlet.take(rows, columns, sums);
            }
        }
    }

    /// Computes some columns of one product in `c`, which has this path's strides.
    unsafe fn run_columns<T: Float, W: Float, U: Float>(
        self,
        engine: &Engine,
        product: &Product<T, W, U>,
        c: *mut f32,
        columns: Range<usize>,
        scratch: *mut f32,
    ) {
        let Product { m, n, k, epilogue, .. } = *product;
        let (a, b) = (Source::exact(product.a.data), Source::<W, T>::new(product.b.data));
        let task = Task { path: self, a, b, c, m, k, columns, epilogue };
        // SAFETY: passed on to the caller.
        unsafe {
            match self.kind {
                Kind::Sums => engine.isa.run(Sums { task: &task, sums: scratch }),
                Kind::Dots => task.dots(engine, scratch),
                Kind::SwappedDots => Task { m: n, ..task.with(b, a) }.dots(engine, scratch),
            }
        }
    }
}

/// One thread's columns of one product.
struct Task<A, B> {
    path: Path,
    a: A,
    b: B,
    c: *mut f32,
    m: usize,
    k: usize,
    columns: Range<usize>,
    epilogue: Epilogue,
}

impl<A, B> Task<A, B> {
    /// The same on other operands.
    fn with<X, Y>(&self, a: X, b: Y) -> Task<X, Y> {
        let Self { path, c, m, k, epilogue, .. } = *self;
        Task { path, a, b, c, m, k, columns: self.columns.clone(), epilogue }
    }
}

impl<A: Float, W: Float, T: Float> Task<Source<A, T>, Source<W, T>> {
    unsafe fn dots(&self, engine: &Engine, scratch: *mut f32) {
        for depths in blocks(0..self.k, DOT_DEPTH) {
            let a = self.a.add(depths.start * self.path.a[1]);
            let mut block = self.with(a.address().cast::<f32>(), self.b.add(depths.start));
            block.k = depths.len();
            block.epilogue = self.epilogue.stage(depths.start == 0, depths.end == self.k);
            // SAFETY: the block is inside A and B, and a gathered one fits the scratch.
            unsafe {
                if is_narrow::<T>() || self.path.a[1] != 1 {
                    let (strides, shape) = (self.path.a, [self.m, block.k]);
                    engine.isa.run(Gather { a, strides, shape, to: scratch });
                    (block.a, block.path.a) = (scratch, [DOT_STRIDE, 1]);
                }
                engine.isa.run(Dots(&block));
            }
        }
    }
}

/// Copies a block of A, so that its rows are consecutive `f32`s.
struct Gather<A, T> {
    a: Source<A, T>,
    strides: [usize; 2],
    shape: [usize; 2],
    to: *mut f32,
}

impl<A: Float, T: Float> Kernel for Gather<A, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { a, strides: [row_stride, depth_stride], shape: [m, k], to } = self;
        // SAFETY: the caller promises the block, and room for it.
        unsafe {
            if depth_stride == 1 {
                return copy_rows::<V>((a, row_stride), (to, DOT_STRIDE), m, k);
            }
            for depth in 0..k {
                for row in 0..m {
                    *to.add(row * DOT_STRIDE + depth) =
                        a.add(row * row_stride + depth * depth_stride).get();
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
            // Sixteen registers hold the sums of only three columns, with their operands.
            if V::TILE_VECTORS > 2 || self.0.m <= 2 {
                self.all::<V, 4>()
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
            for step in 0..whole / V::LANES {
                add_products(&mut sums, a, b, step * V::LANES, V::LANES);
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
        unroll!(column < COLUMNS, 4 => {
            b[column].add(depth + AHEAD).prefetch();
            b_values[column] = b[column].add(depth).load(lanes);
        });
        unroll!(row < ROWS, 4 => {
            let a_values = V::load_up_to(a[row].add(depth), lanes);
            unroll!(column < COLUMNS, 4 => {
                sums[row][column] = a_values.mul_add(b_values[column], sums[row][column]);
            });
        });
    }
}

/// Rows of C as weighted sums of B's rows.
struct Sums<'a, W, T> {
    task: &'a Task<Source<T>, Source<W, T>>,
    /// Scratch for a block of columns, in rows of `width()`.
    sums: *mut f32,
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
            for lanes in blocks(columns.clone(), V::LANES) {
                let mut b_rows = [V::splat(0.0); DEPTH];
                unroll!(depth < DEPTH, 16 => {
                    let from = b.add((first + depth) * path.b + lanes.start);
                    from.add(AHEAD).prefetch();
                    b_rows[depth] = from.load(lanes.len());
                });
                for (row, weights) in weights[..m].iter().enumerate() {
                    let place = self.sums.add(row * width + lanes.start - columns.start);
                    let mut sum = V::load(place);
                    unroll!(depth < DEPTH, 16 => {
                        sum = V::splat(weights[depth]).mul_add(b_rows[depth], sum);
                    });
                    sum.store(place);
                }
            }
        }
    }
}
