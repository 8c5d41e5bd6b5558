//! Products with a few rows, as a linear layer has at a small batch.
//!
//! Each element of B is used so few times that packing it would cost more than the arithmetic. So B
//! is read once, where it lies, and memory bandwidth bounds the speed. Threads share the columns.

mod dots;
mod sums;

use std::ops::Range;

use self::sums::Sums;
use super::Engine;
use super::pool::{Shared, blocks, share};
use super::product::{Epilogue, Lhs, Outlet, Output, Product, Rhs, Rows, SCRATCH_LEN};
use super::source::{Source, is_narrow};
use super::vector::MAX_LANES;
use crate::tensor::Float;

/// The most rows for which each kind is faster than the blocked product.
const MAX_DOTS: usize = 16;
const MAX_SUMS: usize = 10;
const MAX_SWAPPED_DOTS: usize = 8;
/// With less than this along B's consecutive side, loop overheads outweigh packing.
const MIN_RUN: usize = 32;
/// The scratch that the kernels use, after which the sums for a narrow C wait to be rounded.
const OWN_LEN: usize = 160 << 10;
/// As many of those as stay in the level-2 cache.
const WAITING_LEN: usize = 32 << 10;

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
