//! The blocked matrix product under GEMM, linear layers and all three passes of a convolution.
//!
//! `C[m,n] = epilogue(A[m,k] · B[k,n])`, where A or B may be a window over images.
//!
//! Each thread owns a box of the m×n×k space (`grid`). It packs a block of B that suits its
//! level-2 cache (`rhs`), and runs all its rows of A past that block, six at a time and read where
//! they lie (`lhs`). A tile of C stays in registers for the block's whole depth (`tile`). So the
//! product is bound by the multiply-add units, as long as it has rows enough to pay for packing B.
//! A weight gradient with fewer reads B where it lies too (`unpacked`).
//!
//! Operands in `bf16` are widened as they are copied, or with AVX-512 BF16 are multiplied in pairs
//! along k. Sums are always `f32`, and a narrower C takes them when they are whole (`rounding`).
//! With AMX they have blocks of their own (`matrices`).

mod amx;
mod band;
mod drain;
mod grid;
mod lhs;
mod matrices;
mod output;
mod rhs;
mod rounding;
mod strip;
mod tile;
mod unpacked;
mod update;

use std::ops::Range;
use std::slice::from_raw_parts_mut;

pub use drain::Outlet;
pub use lhs::Lhs;
pub use output::{Epilogue, Output, Rectifier, Rows};
pub use rhs::Rhs;
pub use rounding::Rounding;

use self::grid::{Ending, Grid};
use self::lhs::LhsBlock;
use self::output::Sink;
use self::rhs::PackRhs;
use self::strip::{STRIP_LEN, STRIP_ROWS};
use self::tile::{TILE_ROWS, Target, Tile, depths_per_lane};
use super::column_sums::add_to;
use super::pool::{Shared, blocks, share};
use super::source::{Source, is_narrow};
use super::{Engine, InstructionSet};
use crate::tensor::Float;

/// The deepest block, in elements or pairs. Depth spreads the cost of loading and storing a tile of
/// C; this much holds a 3×3 window of 64 channels. It decides the order of sums, so it is the same on
/// every processor.
const MAX_DEPTH: usize = 576;
/// The largest packed block of B, for a level-2 cache of 2 MiB.
const MAX_BLOCK_LEN: usize = 256 << 10;
/// The largest box of C for which a thread may take a share of k and keep its own partial sums.
const MAX_PARTIAL_LEN: usize = 256 << 10;
/// The scratch for a block of B and some rows of A, which partial sums follow.
const WORKING_LEN: usize = matrices::ROOM_LEN;
const _: () = assert!(MAX_BLOCK_LEN + STRIP_LEN <= WORKING_LEN);
/// The scratch elements of each thread.
pub const SCRATCH_LEN: usize = WORKING_LEN + MAX_PARTIAL_LEN;

/// A batch of products: a GEMM's, or a convolution's groups. B's elements are rounded to A's type.
#[derive(Clone, Copy)]
pub struct Product<T, W, U> {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Operand<Lhs, T>,
    pub b: Operand<Rhs, W>,
    pub c: Output<U>,
    pub epilogue: Epilogue,
}

// SAFETY: threads only read A and B, and the grid gives each its own elements of C.
unsafe impl<T: Float, W: Float, U: Float> Sync for Product<T, W, U> {}

/// An input of a product, and where its elements lie.
#[derive(Clone, Copy)]
pub struct Operand<Form, T> {
    pub data: *const T,
    pub batch_stride: usize,
    pub form: Form,
}

impl<T: Float, W: Float, U: Float> Product<T, W, U> {
    /// # Safety
    ///
    /// Every element that the operands describe is valid, and those of C are distinct from each
    /// other and from the inputs.
    pub unsafe fn run(&self, engine: &Engine, scratch: &mut [f32]) {
        if self.batch == 0 || self.m == 0 || self.n == 0 {
            return;
        }
        let grid = Grid::choose(self, engine, Ending::Store);
        let scratch = Shared(scratch[..grid.parts() * SCRATCH_LEN].as_mut_ptr());
        let own_scratch = |part: usize| scratch.get().wrapping_add(part * SCRATCH_LEN);
        let partial = |part: usize, task: &grid::Task| {
            let first = own_scratch(part).wrapping_add(WORKING_LEN);
            Output::tight(first, &task.rows, &task.columns)
        };

        engine.pool.run(grid.parts(), &|part| {
            let (task, scratch) = (grid.task(self, part), own_scratch(part));
            for item in task.items.clone() {
                let mut product = self.item(item);
                let sums = match product.c.wide() {
                    _ if task.layer > 0 => {
                        product.epilogue = Epilogue::scaling(self.epilogue.alpha, 0.0);
                        Some(partial(part, &task))
                    }
                    None if grid.layers > 1 => {
                        product.epilogue.beta = 0.0;
                        Some(partial(part, &task))
                    }
                    wide => wide,
                };
                // SAFETY: the task is within the product, and the grid splits k only if the box of
                // C fits this thread's partial sums.
                unsafe {
                    if const { is_narrow::<T>() } && engine.isa.amx::<T>() && !task.depth.is_empty()
                    {
                        match sums {
                            Some(sums) => product.run_amx(engine, &task, sums, scratch),
                            None => product.run_amx(engine, &task, product.c, scratch),
                        }
                    } else if let Some(sums) = sums {
                        product.run_box(engine, &task, sums, scratch);
                    } else if const { is_narrow::<U>() } {
                        let (limits, outlet) =
                            ([MAX_DEPTH, rounding::MAX_WIDTH], &mut product.rounding(engine));
                        product.drain_box(engine, &task, limits, outlet, scratch);
                    }
                }
            }
        });

        // The threads that shared a box's depth now share its rows, and add the layers in order.
        if grid.layers > 1 {
            engine.pool.run(grid.parts(), &|part| {
                let (task, first) = (grid.task(self, part), part - part % grid.layers);
                let totals = self.c.wide().unwrap_or(partial(first, &task));
                for row in share(task.rows.len(), 1, grid.layers, task.layer) {
                    let row = task.rows.start + row;
                    let start = |sums: Output| sums.row(row).wrapping_add(task.columns.start);
                    // SAFETY: in C and in every layer, this piece of a row is now this thread's alone.
                    unsafe {
                        let piece = |sums| from_raw_parts_mut(start(sums), task.columns.len());
                        for layer in 1..grid.layers {
                            add_to(piece(totals), piece(partial(first + layer, &task)));
                        }
                        if const { is_narrow::<U>() } {
                            let columns = task.columns.clone();
                            self.rounding(engine).take(row..row + 1, columns, start(totals));
                        }
                    }
                }
            });
        }
    }

    /// The batch's `item`-th product.
    pub fn item(&self, item: usize) -> Self {
        let mut one = Self { batch: 1, ..*self };
        one.a.data = self.a.data.wrapping_add(item * self.a.batch_stride);
        one.b.data = self.b.data.wrapping_add(item * self.b.batch_stride);
        one.c.data = self.c.data.wrapping_add(item * self.c.batch_stride);
        one.epilogue.bias = self.epilogue.bias.map(|bias| bias.wrapping_add(item * self.n));
        one
    }

    /// The way to a narrow C, for sums that have had all of the epilogue but `beta`.
    pub fn rounding(&self, engine: &Engine) -> Rounding<U> {
        Rounding { isa: engine.isa, c: self.c, beta: self.epilogue.beta }
    }

    /// Computes one thread's box in `c`, a block of B at a time.
    unsafe fn run_box(&self, engine: &Engine, task: &grid::Task, mut c: Output, scratch: *mut f32) {
        if let Some(layout) = self.unpacked().filter(|_| !task.depth.is_empty()) {
            // SAFETY: the box is within the product.
            return unsafe { self.run_unpacked(engine, task, &layout, c) };
        }
        let bytes = block_bytes(engine, &self.a.form, task.rows.len());
        let [depth, width] = block_size::<T>(engine, task, bytes, [MAX_DEPTH, usize::MAX]);
        for columns in blocks(task.columns.clone(), width) {
            // With no depth at all, one empty block still applies the epilogue.
            let empty = task.depth.is_empty().then_some(0..0);
            for depths in blocks(task.depth.clone(), depth).chain(empty) {
                let first = depths.start <= task.depth.start;
                let last = depths.is_empty() || depths.end == task.depth.end;
                let (rows, columns) = (task.rows.clone(), columns.clone());
                let block = Block { a: self.a, b: self.b, rows, columns, depths };
                // SAFETY: the block is within the product, and its panels within `MAX_BLOCK_LEN`.
                unsafe { block.run(engine, self.epilogue.stage(first, last), &mut c, scratch) };
            }
        }
    }
}

/// A block of B, and the rows of A that run past it.
struct Block<T, W> {
    a: Operand<Lhs, T>,
    b: Operand<Rhs, W>,
    rows: Range<usize>,
    columns: Range<usize>,
    depths: Range<usize>,
}

impl<T: Float, W: Float> Block<T, W> {
    unsafe fn run(self, engine: &Engine, epilogue: Epilogue, c: &mut impl Sink, scratch: *mut f32) {
        // SAFETY: the caller's block is valid, and pairs are used only where the set has them.
        unsafe {
            if const { is_narrow::<T>() } && engine.isa.pairs::<T>() {
                self.run_as::<true>(engine, epilogue, c, scratch);
            } else {
                self.run_as::<false>(engine, epilogue, c, scratch);
            }
        }
    }

    unsafe fn run_as<const PAIRS: bool>(
        self,
        engine: &Engine,
        epilogue: Epilogue,
        c: &mut impl Sink,
        scratch: *mut f32,
    ) {
        let Self { a, b, rows, columns, depths } = self;
        let isa = engine.isa;
        let (lanes, panel_width) = isa.widths();
        let (packed, strip) = (scratch, scratch.wrapping_add(MAX_BLOCK_LEN));
        let mut a = LhsBlock::<T, PAIRS>::new(a, depths.clone(), strip);
        let (data, form) = (Source::new(b.data), &b.form);
        let panel_rows = depths.len().div_ceil(depths_per_lane(PAIRS));
        let b = PackRhs::<W, T, PAIRS> { data, form, depths, columns, packed, panel_rows };
        // SAFETY: the caller's block is valid, and every strip, tile and panel below is inside it.
        unsafe {
            b.pack(isa);
            for strip in blocks(rows, STRIP_ROWS) {
                a.load_strip(isa, strip.clone());
                for rows in blocks(strip, TILE_ROWS) {
                    let (a_rows, segments) = a.tile(isa, rows.clone());
                    let mut tile = Tile {
                        a: a_rows,
                        segments,
                        ahead: a.ahead(),
                        b: packed,
                        target: Target {
                            c: c.start(rows.clone()),
                            rows: rows.len(),
                            columns: 0..0,
                            epilogue: &epilogue,
                        },
                    };
                    for panel in blocks(b.columns.clone(), panel_width) {
                        tile.target.columns = panel;
                        tile.multiply::<PAIRS>(isa, lanes);
                        c.after_tile();
                        tile.ahead = 0;
                        tile.b = tile.b.wrapping_add(panel_rows * panel_width);
                    }
                }
            }
        }
    }
}

/// The size for a block of B that these rows of A run past: as a rule, half the level-2 cache.
///
/// Each block reads A and C again, and many rows of a matrix are more pages than the TLB holds. With
/// the 512 KiB of Zen 1 to 3, that costs more than reading B from level 3, which keeps up with AVX2.
fn block_bytes(engine: &Engine, a: &Lhs, rows: usize) -> usize {
    /// Two pages for each of them fill a TLB of 1,536 entries.
    const MANY_ROWS: usize = 768;
    let is_avx2 = engine.isa.set() == InstructionSet::Avx2;
    let is_tall = rows >= MANY_ROWS && !matches!(a, Lhs::Window(_));
    match engine.level_2_bytes {
        bytes if bytes == 512 << 10 && is_avx2 && is_tall => 2 * bytes,
        _ => usual_block_bytes(engine),
    }
}

fn usual_block_bytes(engine: &Engine) -> usize {
    engine.level_2_bytes / 2
}

/// The depth and width of a task's blocks of B. The depth depends on nothing but the task's own, and
/// on whether it is taken in pairs.
fn block_size<T: Float>(
    engine: &Engine,
    task: &grid::Task,
    bytes: usize,
    [most_depth, most_width]: [usize; 2],
) -> [usize; 2] {
    let per_lane = depths_per_lane(engine.isa.pairs::<T>());
    let (_, panel_width) = engine.isa.widths();
    let depth = even_block(task.depth.len(), most_depth * per_lane, 16);
    let block_len = (bytes / size_of::<f32>()).min(MAX_BLOCK_LEN);
    let panels = ((block_len * per_lane / depth).min(most_width) / panel_width).max(1);
    [depth, even_block(task.columns.len(), panels * panel_width, panel_width)]
}

/// The size, a multiple of `unit`, that cuts `len` into the fewest near-equal blocks of at most
/// `most`, so that no short last block is left to run badly.
pub fn even_block(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most).max(1)).max(1).next_multiple_of(unit)
}
