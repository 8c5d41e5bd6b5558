//! How a product is shared among threads.

use std::ops::Range;

use super::super::Engine;
use super::super::pool::{divisors, share};
use super::{Lhs, MAX_PARTIAL_LEN, Product, TILE_ROWS, amx};
use crate::tensor::Float;

/// The cycles that a thread must have to do before it is worth starting.
const GRAIN_CYCLES: f64 = 20_000.0;
/// The multiply-adds that AMX sustains in a cycle.
const AMX_PRODUCTS: f64 = 300.0;
/// The cycles to pack or transpose one element, cache misses included.
const PACK_CYCLES: f64 = 0.4;
/// The cycles to add one partial sum that another core wrote.
const REDUCE_CYCLES: f64 = 1.0;
/// The elements of A that a thread reads where they lie cost this share of packed ones.
const STREAM_SHARE: f64 = 0.25;
/// The cycles lost where two threads update one row, and each fetches ahead into the other's part.
const CUT_CYCLES: f64 = 500.0;

/// What becomes of a product's sums.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Store,
    /// They update weights, and their order must not depend on the threads.
    Update,
}

/// The number of cuts along each side of the batch×m×n×k space.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    items: usize,
    rows: usize,
    columns: usize,
    /// Cuts along k. Each layer but the first keeps its own partial sums.
    pub layers: usize,
    panel_width: usize,
    amx: bool,
}

/// One thread's box.
pub struct Task {
    pub items: Range<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
    pub layer: usize,
}

impl Grid {
    /// The grid whose largest box is predicted to finish first. It depends only on the sizes, the
    /// threads and the instruction set, so a repeated product sums in the same order.
    pub fn choose<T: Float>(
        product: &Product<T, impl Float, impl Float>,
        engine: &Engine,
        ending: Ending,
    ) -> Self {
        let (lanes, panel_width) = engine.isa.widths();
        let amx = ending == Ending::Store && engine.isa.amx::<T>();
        let whole = Self { items: 1, rows: 1, columns: 1, layers: 1, panel_width, amx };
        let mut best = (whole.cycles(product, lanes, ending), whole);
        let threads = engine.pool.parts(best.0 as usize, GRAIN_CYCLES as usize);
        for items in divisors(threads) {
            for layers in divisors(threads / items) {
                for rows in divisors(threads / items / layers) {
                    let columns = threads / items / layers / rows;
                    let grid = Self { items, rows, columns, layers, ..whole };
                    let cycles = grid.cycles(product, lanes, ending);
                    if cycles < best.0 {
                        best = (cycles, grid);
                    }
                }
            }
        }
        best.1
    }

    pub fn parts(&self) -> usize {
        self.items * self.rows * self.columns * self.layers
    }

    /// The layers of one box are consecutive parts.
    pub fn task(&self, product: &Product<impl Float, impl Float, impl Float>, part: usize) -> Task {
        let (layer, part) = (part % self.layers, part / self.layers);
        let (column, part) = (part % self.columns, part / self.columns);
        let (row, item) = (part % self.rows, part / self.rows);
        Task {
            items: share(product.batch, 1, self.items, item),
            rows: share(product.m, if self.amx { amx::SIDE } else { TILE_ROWS }, self.rows, row),
            columns: share(product.n, self.panel_width, self.columns, column),
            depth: share(product.k, if self.amx { amx::SIDE } else { 16 }, self.layers, layer),
            layer,
        }
    }

    /// The predicted time of the first box, which is the largest. Infinite if the grid cannot work.
    fn cycles(
        &self,
        product: &Product<impl Float, impl Float, impl Float>,
        lanes: usize,
        ending: Ending,
    ) -> f64 {
        let task = self.task(product, 0);
        let area = task.rows.len() * task.columns.len();
        let can_split_depth = ending == Ending::Store
            && product.batch == 1
            && self.items == 1
            && area <= MAX_PARTIAL_LEN
            && product.epilogue.activation.is_none();
        if self.layers > 1 && !can_split_depth {
            return f64::INFINITY;
        }
        let [m, n, k] =
            [task.rows.len(), task.columns.len().next_multiple_of(lanes), task.depth.len()]
                .map(|len| len as f64);
        let a_share = if matches!(product.a.form, Lhs::Columns(_)) { 1.0 } else { STREAM_SHARE };
        // Two multiply-add units, and about one more step of depth to store C.
        let multiply = m * n * (k + 1.0) / if self.amx { AMX_PRODUCTS } else { (2 * lanes) as f64 };
        let pack = (n + m * a_share) * k * PACK_CYCLES;
        let reduce = if self.layers > 1 { m * n * REDUCE_CYCLES + GRAIN_CYCLES / 4.0 } else { 0.0 };
        let cuts = if ending == Ending::Update && self.columns > 1 { m * CUT_CYCLES } else { 0.0 };
        task.items.len() as f64 * (multiply + pack) + reduce + cuts
    }
}
