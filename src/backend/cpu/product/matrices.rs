//! A thread's box of a `bf16` product, on a processor with AMX.
//!
//! B is packed as for vectors, but in much deeper blocks, since loading and storing C costs as much
//! as several steps. Each band of A (`band`) then meets every 32 columns of the block (`amx`).

use std::ops::Range;

use super::super::Engine;
use super::super::isa::Kernel;
use super::super::pool::blocks;
use super::super::source::{Source, is_narrow};
use super::super::vector::{Vector, prefetch};
use super::amx::{PANEL_WIDTH, Registers, SIDE, Sums};
use super::band::{Bands, stride};
use super::grid::Task;
use super::rhs::PackRhs;
use super::{
    Epilogue, Lhs, MAX_PARTIAL_LEN, Operand, Output, Product, Rectifier, TILE_ROWS, WORKING_LEN,
    even_block,
};
use crate::tensor::{Float, bf16};

/// The deepest block, which holds a 3×3 window of 256 channels.
const MAX_DEPTH: usize = 2304;
/// The same where A is transposed for each block of columns, so that those should be wide.
const MAX_TRANSPOSED_DEPTH: usize = 768;
/// The pairs in a block of B: a little over half the level-2 cache of any processor with AMX.
const BLOCK_LEN: usize = MAX_DEPTH / 2 * 4 * PANEL_WIDTH;
pub const ROOM_LEN: usize = BLOCK_LEN + SIDE * stride(MAX_DEPTH);

impl<T: Float, W: Float, U: Float> Product<T, W, U> {
    /// Computes one thread's box in `c`.
    ///
    /// # Safety
    ///
    /// `T` is `bf16` and the set has AMX. The task is within this one product, and `scratch` is this
    /// thread's. Its partial sums are free if C is narrow.
    pub(super) unsafe fn run_amx<O: Float>(
        &self,
        engine: &Engine,
        task: &Task,
        c: Output<O>,
        scratch: *mut f32,
    ) {
        let Operand { data, batch_stride, form } = self.a;
        let a = Operand { data: data.cast::<bf16>(), batch_stride, form };
        let most = if matches!(form, Lhs::Columns(_)) { MAX_TRANSPOSED_DEPTH } else { MAX_DEPTH };
        let depth = even_block(task.depth.len(), most, SIDE);
        let panels = (BLOCK_LEN / (depth / 2)).min(MAX_PARTIAL_LEN / SIDE) / PANEL_WIDTH;
        let width = even_block(task.columns.len(), panels * PANEL_WIDTH, PANEL_WIDTH);
        // A narrow C takes only whole sums, so they wait in scratch for the last block of depth.
        let waits = is_narrow::<O>() && depth < task.depth.len();
        let most = if waits { MAX_PARTIAL_LEN / width / SIDE * SIDE } else { task.rows.len() };
        let height = even_block(task.rows.len(), most.max(1), SIDE);
        // SAFETY: as the caller promises.
        let registers = unsafe { Registers::claim(engine.isa) };

        for columns in blocks(task.columns.clone(), width) {
            for rows in blocks(task.rows.clone(), height) {
                let waiting = Output::tight(scratch.wrapping_add(WORKING_LEN), &rows, &columns);
                for depths in blocks(task.depth.clone(), depth) {
                    let is_first = depths.start == task.depth.start;
                    let is_last = depths.end == task.depth.end;
                    let b = PackRhs::<W, T, true> {
                        data: Source::new(self.b.data),
                        form: &self.b.form,
                        depths: depths.clone(),
                        columns: columns.clone(),
                        packed: scratch,
                        panel_rows: depths.len().next_multiple_of(SIDE) / 2,
                    };
                    let block = Block {
                        registers: &registers,
                        a: Bands { a, depths, room: scratch.wrapping_add(BLOCK_LEN) },
                        b: scratch,
                        rows: rows.clone(),
                        columns: columns.clone(),
                    };
                    let mut epilogue = self.epilogue.stage(is_first, is_last);
                    // SAFETY: the block is within the product, and fits the scratch.
                    unsafe {
                        b.pack(engine.isa);
                        if const { is_narrow::<O>() } && waits && !is_last {
                            epilogue.beta = f32::from(!is_first);
                            block.run(engine, &Ending { c: waiting, earlier: None, epilogue });
                        } else {
                            epilogue.beta = if waits { self.epilogue.beta } else { epilogue.beta };
                            let earlier = waits.then_some(waiting);
                            block.run(engine, &Ending { c, earlier, epilogue });
                        }
                    }
                }
            }
        }
    }
}

/// A packed block of B, and the rows of A that run past it.
struct Block<'a> {
    registers: &'a Registers,
    a: Bands,
    b: *const f32,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// Where a block's sums go.
struct Ending<O> {
    c: Output<O>,
    /// The sums of earlier blocks, unless those are in C.
    earlier: Option<Output>,
    epilogue: Epilogue,
}

impl Block<'_> {
    unsafe fn run<O: Float>(&self, engine: &Engine, ending: &Ending<O>) {
        let steps = self.a.depths.len().div_ceil(SIDE);
        let fetched = SIDE.div_ceil(self.columns.len().div_ceil(SIDE));
        let mut sums = Sums([[0.0; SIDE]; SIDE]);
        let mut c = [std::ptr::null_mut(); SIDE];
        for rows in blocks(self.rows.clone(), SIDE) {
            for (starts, tile) in c.chunks_mut(TILE_ROWS).zip(blocks(rows.clone(), TILE_ROWS)) {
                starts.copy_from_slice(&ending.c.tile(tile)[..starts.len()]);
            }
            // SAFETY: the rows and columns are the block's, and B's panels are packed whole.
            unsafe {
                let band = self.a.load(engine.isa, rows.clone());
                let next = self.a.in_place(rows.end).filter(|_| rows.end < self.rows.end);
                for (index, columns) in blocks(self.columns.clone(), SIDE).enumerate() {
                    let b =
                        self.b.add(index / 2 * steps * SIDE / 2 * PANEL_WIDTH + index % 2 * SIDE);
                    let ahead = match next {
                        Some(next) => (next, index * fetched..SIDE.min((index + 1) * fetched)),
                        None => (band, 0..0),
                    };
                    for row in &c[..rows.len()] {
                        prefetch(row.wrapping_add(columns.start));
                        prefetch(row.wrapping_add(columns.end - 1));
                    }
                    self.registers.multiply((band, b, steps), ahead, &mut sums);
                    let (sums, c) = (&sums, &c[..rows.len()]);
                    engine.isa.run_paired(Finish { ending, sums, c, top: rows.start, columns });
                }
            }
        }
    }
}

/// Applies the epilogue to the sums of some columns, and stores them.
struct Finish<'a, O> {
    ending: &'a Ending<O>,
    sums: &'a Sums,
    /// The starts of C's rows from `top` on.
    c: &'a [*mut O],
    top: usize,
    columns: Range<usize>,
}

impl<O: Float> Kernel for Finish<'_, O> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Ending { earlier, epilogue: Epilogue { alpha, beta, bias, activation }, .. } =
            *self.ending;
        let earlier = earlier.map(|sums| [sums.row(self.top), sums.row(self.top + 1)]);
        for lanes in blocks(self.columns.clone(), V::LANES) {
            let (at, len) = (lanes.start, lanes.len());
            // SAFETY: C, the bias and the earlier sums are touched only in these rows and columns.
            unsafe {
                let bias = match bias {
                    Some(bias) => V::load_up_to(bias.add(at), len),
                    None => V::splat(0.0),
                };
                for (row, (c, sums)) in self.c.iter().zip(&self.sums.0).enumerate() {
                    let sum = V::load(sums.as_ptr().add(at - self.columns.start));
                    let mut sum = sum.mul_add(V::splat(alpha), bias);
                    if let Some([first, second]) = earlier {
                        let from = first.wrapping_byte_add(row * (second.addr() - first.addr()));
                        sum = sum.add(V::load_up_to(from.wrapping_add(at), len));
                    }
                    let to = c.wrapping_add(at);
                    if beta != 0.0 {
                        sum = V::load_up_to(to, len).mul_add(V::splat(beta), sum);
                    }
                    sum = match activation {
                        None => sum,
                        Some(Rectifier::Relu) => sum.positive_or(V::splat(0.0)),
                        Some(Rectifier::Leaky(slope)) => sum.positive_or(sum.mul(V::splat(slope))),
                    };
                    if const { is_narrow::<O>() } {
                        sum.store_in_pairs(to.cast(), len);
                    } else {
                        sum.store_up_to(to, len);
                    }
                }
            }
        }
    }
}
