//! A weight gradient with too few output channels to pay for packing the window over X.
//!
//! Both operands are read where they lie. A tile's columns belong to one tap, so along a line of
//! positions its rows of B are a fixed distance apart, and those in the padding are left out.

use std::ops::Range;

use super::super::isa::Kernel;
use super::super::pool::{blocks, share};
use super::super::source::is_narrow;
use super::super::vector::{MAX_LANES, Vector, prefetch, unroll};
use super::grid::Task;
use super::tile::{TILE_ROWS, Target, add_products, finish};
use super::{Engine, Lhs, MAX_DEPTH, Output, Product, Rhs};
use crate::backend::window::{Position, Window};
use crate::tensor::Float;

/// Past this many rows of A, a packed B's steady reads make up for packing it.
const MAX_ROWS: usize = 48;
/// Along fewer positions than this, starting each line costs more than packing.
const MIN_LINE: usize = 4;
/// The most lines of positions in a block of the depth, which may begin and end inside one.
const MAX_LINES: usize = MAX_DEPTH.div_ceil(MIN_LINE) + 1;

/// A product's operands, as they lie.
#[derive(Clone, Copy)]
pub struct Unpacked {
    /// B. Its taps are whole vectors.
    window: Window,
    /// The distance between columns of A.
    a_stride: usize,
}

/// Consecutive depths at which a tap is inside the image.
#[derive(Clone, Copy, Default)]
struct Stretch {
    /// The offsets of its first depth in A and in B.
    starts: [usize; 2],
    len: usize,
}

impl<T: Float, W: Float, U: Float> Product<T, W, U> {
    /// Where this product's operands lie, if it is better left unpacked. That decides the order of
    /// sums, so it does not depend on the processor.
    pub(super) fn unpacked(&self) -> Option<Unpacked> {
        let (Lhs::Columns(a_stride), Rhs::Window(window)) = (self.a.form, self.b.form) else {
            return None;
        };
        let joined = window.joined().filter(|(_, clear)| *clear == (0..window.across.positions));
        let window = joined.map_or(window, |(joined, _)| joined);
        let suits = !is_narrow::<T>()
            && !is_narrow::<W>()
            && self.m <= MAX_ROWS
            && window.across.positions >= MIN_LINE
            && window.channels.is_multiple_of(MAX_LANES);
        suits.then_some(Unpacked { window, a_stride })
    }

    /// Computes one thread's box in `c`.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`]. `layout` is this product's, and the task has some depth.
    pub(super) unsafe fn run_unpacked(
        &self,
        engine: &Engine,
        task: &Task,
        layout: &Unpacked,
        c: Output,
    ) {
        let (window, (lanes, panel_width)) = (&layout.window, engine.isa.widths());
        let strides = [layout.a_stride, window.across.step * window.pixel_stride];
        let tiles = task.rows.len().div_ceil(TILE_ROWS);
        let mut room = [Stretch::default(); MAX_LINES];
        for depths in blocks(task.depth.clone(), MAX_DEPTH) {
            let epilogue =
                self.epilogue.stage(depths.start == task.depth.start, depths.end == task.depth.end);
            for run in window.runs(task.columns.clone()) {
                let stretches = layout.stretches(depths.clone(), run.tap, &mut room);
                for columns in blocks(run.column..run.column + run.len, panel_width) {
                    let b = self.b.data.wrapping_add(run.channel + columns.start - run.column);
                    for tile in 0..tiles {
                        // A last tile of two rows would wait for its loads, so they are evened out.
                        let rows = share(task.rows.len(), 2, tiles, tile);
                        let rows = task.rows.start + rows.start..task.rows.start + rows.end;
                        let operands = [self.a.data.wrapping_add(rows.start).cast(), b.cast()];
                        let target = Target {
                            c: c.tile(rows.clone()),
                            rows: rows.len(),
                            columns: columns.clone(),
                            epilogue: &epilogue,
                        };
                        let tile = Tile { operands, strides, stretches, target };
                        // SAFETY: the tile is in the task, and the stretches are inside the images.
                        unsafe { tile.multiply(engine, columns.len() / lanes) };
                    }
                }
            }
        }
    }
}

impl Unpacked {
    /// The parts of these depths at which this tap is inside the image, one for each line.
    fn stretches<'a>(
        &self,
        mut depths: Range<usize>,
        tap: [usize; 2],
        room: &'a mut [Stretch],
    ) -> &'a [Stretch] {
        let window = &self.window;
        let inside = window.across.positions_inside(tap[1]);
        let (mut at, mut count) = (Position::at(depths.start, window.grid()), 0);
        while !depths.is_empty() {
            let line = (window.across.positions - at.x).min(depths.len());
            let across = inside.start.max(at.x)..inside.end.min(at.x + line);
            if window.down.holds(at.y, tap[0]) && !across.is_empty() {
                let a = (depths.start + across.start - at.x) * self.a_stride;
                let b = window.offset(Position { x: across.start, ..at }, tap) as usize;
                room[count] = Stretch { starts: [a, b], len: across.len() };
                count += 1;
            }
            at.advance(line, window.grid());
            depths.start += line;
        }
        &room[..count]
    }
}

struct Tile<'a> {
    /// The tile's first row of A and its first column of B, from which the stretches are offset.
    operands: [*const f32; 2],
    /// The distance between depths in each.
    strides: [usize; 2],
    stretches: &'a [Stretch],
    target: Target<'a>,
}

impl Tile<'_> {
    /// # Safety
    ///
    /// The pointers are valid as the fields say, and the tile is this many whole vectors wide.
    #[inline(always)]
    unsafe fn multiply(&self, engine: &Engine, vectors: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            match self.target.rows {
                ..=2 => self.multiply_rows::<2>(engine, vectors),
                3..=4 => self.multiply_rows::<4>(engine, vectors),
                _ => self.multiply_rows::<TILE_ROWS>(engine, vectors),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_rows<const ROWS: usize>(&self, engine: &Engine, vectors: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            match vectors {
                1 => engine.isa.run(Micro::<ROWS, 1>(self)),
                2 => engine.isa.run(Micro::<ROWS, 2>(self)),
                3 => engine.isa.run(Micro::<ROWS, 3>(self)),
                _ => engine.isa.run(Micro::<ROWS, 4>(self)),
            }
        }
    }
}

struct Micro<'a, const ROWS: usize, const VECTORS: usize>(&'a Tile<'a>);

impl<const ROWS: usize, const VECTORS: usize> Kernel for Micro<'_, ROWS, VECTORS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        if const { VECTORS > V::TILE_VECTORS } {
            unreachable!("a tile is never wider than a panel");
        }
        let Tile { operands, strides, stretches, target } = self.0;
        // SAFETY: A is read only in the tile's rows, and B in its columns, which are whole vectors.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            for stretch in *stretches {
                let mut a = [operands[0].add(stretch.starts[0]); TILE_ROWS];
                unroll!(row < ROWS, 6 => a[row] = a[row].add(row.min(target.rows - 1)));
                let mut b = operands[1].add(stretch.starts[1]);
                // Without this loop and its fetch, the compiler spills the tile.
                for depths in blocks(0..stretch.len, MAX_DEPTH) {
                    prefetch(b);
                    add_products::<V, ROWS, VECTORS, false>(
                        &mut sums, &a, depths, &mut b, *strides,
                    );
                }
            }
            finish(target, sums);
        }
    }
}
