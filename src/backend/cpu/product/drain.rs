//! A box of a product whose sums do not end in memory as they are, but are rounded or update weights.
//!
//! A row of tiles goes to scratch, and is handed on when the next begins. Over several blocks of
//! depth, all of a block's sums wait in scratch for the last.

use std::array::from_fn;
use std::ops::Range;

use super::super::Engine;
use super::super::pool::blocks;
use super::grid::Task;
use super::output::Sink;
use super::{
    Block, Epilogue, MAX_PARTIAL_LEN, Output, Product, STRIP_ROWS, TILE_ROWS, WORKING_LEN,
    block_size, even_block, usual_block_bytes,
};
use crate::tensor::Float;

/// Takes finished sums.
pub trait Outlet {
    /// # Safety
    ///
    /// The rectangle is in this thread's box, and `sums` has its rows, tightly packed.
    unsafe fn take(&self, rows: Range<usize>, columns: Range<usize>, sums: *const f32);

    /// Hears of the next rectangle before it is summed.
    #[inline(always)]
    fn expect(&mut self, _rows: Range<usize>, _columns: Range<usize>) {}

    /// As [`Sink::after_tile`].
    #[inline(always)]
    fn after_tile(&mut self) {}
}

impl<T: Float, W: Float, U: Float> Product<T, W, U> {
    /// Gives a box to `outlet`, in blocks of at most this depth and width. It applies all of the
    /// epilogue but `beta`, and does not use C.
    ///
    /// # Safety
    ///
    /// The task is within this one product and has its whole depth, and `scratch` is this thread's.
    pub(super) unsafe fn drain_box(
        &self,
        engine: &Engine,
        task: &Task,
        limits: [usize; 2],
        outlet: &mut impl Outlet,
        scratch: *mut f32,
    ) {
        assert!(STRIP_ROWS * limits[1] <= MAX_PARTIAL_LEN);
        let [depth, width] = block_size::<T>(engine, task, usual_block_bytes(engine), limits);
        let sums = scratch.wrapping_add(WORKING_LEN);
        let last = self.k.saturating_sub(1) / depth * depth..self.k;
        let kept = last.start > 0;
        let most = if kept { MAX_PARTIAL_LEN / width / STRIP_ROWS * STRIP_ROWS } else { self.m };
        let height = even_block(task.rows.len(), most, STRIP_ROWS);
        let (a, b, epilogue) = (self.a, self.b, Epilogue { beta: 0.0, ..self.epilogue });

        for columns in blocks(task.columns.clone(), width) {
            for rows in blocks(task.rows.clone(), height) {
                let block =
                    |depths| Block { a, b, rows: rows.clone(), columns: columns.clone(), depths };
                let mut c = Output::tight(sums, &rows, &columns);
                let mut drain = Drain {
                    outlet: &mut *outlet,
                    rows: rows.start..rows.start,
                    columns: columns.clone(),
                    sums,
                    kept,
                };
                // SAFETY: the blocks are within the product, and their sums fit the scratch.
                unsafe {
                    for depths in blocks(0..last.start, depth) {
                        let epilogue = epilogue.stage(depths.start == 0, false);
                        block(depths).run(engine, epilogue, &mut c, scratch);
                    }
                    block(last.clone()).run(
                        engine,
                        epilogue.stage(!kept, true),
                        &mut drain,
                        scratch,
                    );
                    drain.hand_on();
                }
            }
        }
    }
}

/// Takes a block's finished sums, and hands each row of tiles on when the next begins.
struct Drain<'a, O> {
    outlet: &'a mut O,
    /// The rectangle being summed, and its tightly packed sums.
    rows: Range<usize>,
    columns: Range<usize>,
    sums: *mut f32,
    /// Whether the next rows have sums of their own after these, and do not take their place.
    kept: bool,
}

impl<O: Outlet> Drain<'_, O> {
    /// # Safety
    ///
    /// Every tile of the current rows has been stored.
    #[inline(always)]
    unsafe fn hand_on(&self) {
        // SAFETY: these sums are finished, and are in this thread's box.
        unsafe { self.outlet.take(self.rows.clone(), self.columns.clone(), self.sums) };
    }
}

impl<O: Outlet> Sink for Drain<'_, O> {
    #[inline(always)]
    unsafe fn start(&mut self, rows: Range<usize>) -> [*mut f32; TILE_ROWS] {
        // SAFETY: as the caller promises.
        unsafe { self.hand_on() };
        let width = self.columns.len();
        if self.kept {
            self.sums = self.sums.wrapping_add(self.rows.len() * width);
        }
        self.outlet.expect(rows.clone(), self.columns.clone());
        self.rows = rows;
        from_fn(|row| self.sums.wrapping_add(row * width).wrapping_sub(self.columns.start))
    }

    #[inline(always)]
    fn after_tile(&mut self) {
        self.outlet.after_tile();
    }
}
