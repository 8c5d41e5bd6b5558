//! The right operand, and packing a block of it into panels.
//!
//! A panel is `[depth][tile width]`, so the micro-kernel reads it as one stream. A narrow last
//! panel has the same stride, and its unused columns are left as they were.
//!
//! Its elements are `f32`s, widened or rounded on the way. With `PAIRS` they are pairs of `bf16`s from
//! two consecutive depths, and an odd last depth is paired with 0.

use std::ops::Range;

use super::super::isa::{Isa, Kernel};
use super::super::pool::blocks;
use super::super::source::Source;
use super::super::transpose::{COPY_AHEAD, Pairing, Transpose, copy_rows, zero_rows};
use super::super::vector::{MAX_LANES, Vector};
use super::tile::depths_per_lane;
use crate::backend::window::{Position, Window};
use crate::tensor::Float;

/// The rows that are copied to every panel before the next ones. Reading on along a few rows suits
/// the hardware prefetcher; reading down a whole panel does not.
const ROWS_AT_ONCE: usize = 8;

/// Where the elements of B lie.
#[derive(Clone, Copy)]
pub enum Rhs {
    /// Rows are consecutive in memory, this far apart.
    Rows(usize),
    /// Columns are consecutive in memory, this far apart.
    Columns(usize),
    Window(Window),
    /// A weight's rows in the order of a window's columns: by tap, and then by output channel.
    Taps {
        window: Window,
        tap_strides: [isize; 2],
        channel_stride: usize,
    },
}

/// A block of B, on its way to its panels.
pub struct PackRhs<'a, W, T, const PAIRS: bool> {
    pub data: Source<W, T>,
    pub form: &'a Rhs,
    pub depths: Range<usize>,
    pub columns: Range<usize>,
    /// Room for the columns, rounded up to whole panels.
    pub packed: *mut f32,
    /// The rows of each panel. Any that the depths do not fill become zeros.
    pub panel_rows: usize,
}

impl<W: Float, T: Float, const PAIRS: bool> Kernel for &PackRhs<'_, W, T, PAIRS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let (data, depths) = (self.data, self.depths.clone());
        // SAFETY: the caller promises that B has this block, and each arm reads only that.
        unsafe {
            match self.form {
                &Rhs::Rows(stride) => {
                    self.copy::<V>(data.add(depths.start * stride), stride, depths)
                }
                Rhs::Columns(_) => unreachable!("columns are transposed"),
                Rhs::Window(window) => self.gather::<V>(window),
                Rhs::Taps { window, tap_strides: [down, across], channel_stride } => {
                    for run in window.runs(depths) {
                        let tap = run.tap[0] as isize * down + run.tap[1] as isize * across;
                        let first = data.offset(tap).add(run.channel * channel_stride);
                        self.copy::<V>(first, *channel_stride, run.column..run.column + run.len);
                    }
                }
            }
        }
    }
}

const fn width<V: Vector>() -> usize {
    V::LANES * V::TILE_VECTORS
}

impl<W: Float, T: Float, const PAIRS: bool> PackRhs<'_, W, T, PAIRS> {
    /// # Safety
    ///
    /// B has this block. With `PAIRS`, the instruction set has them.
    pub unsafe fn pack(&self, isa: Isa) {
        if self.depths.is_empty() {
            return;
        }
        let (_, width) = isa.widths();
        let filled = self.depths.len().div_ceil(depths_per_lane(PAIRS));
        for panel in 0..self.columns.len().div_ceil(width) {
            let first = self.packed.wrapping_add((panel * self.panel_rows + filled) * width);
            // SAFETY: these rows are in the panel.
            unsafe { first.write_bytes(0, (self.panel_rows - filled) * width) };
        }
        let &Rhs::Columns(stride) = self.form else {
            // SAFETY: as the caller promises.
            return unsafe { isa.run_either::<PAIRS, _>(self) };
        };
        for panel in blocks(self.columns.clone(), width) {
            let transpose = Transpose {
                from: self.data.add(panel.start * stride + self.depths.start),
                from_stride: stride,
                to: self.place(width, self.depths.start, panel.start),
                to_stride: width,
                rows: panel.len(),
                columns: self.depths.len(),
            };
            // SAFETY: the panel is in the block.
            unsafe {
                if const { PAIRS } {
                    isa.run_paired(Pairing::<W, T, 1, 2>(transpose));
                } else {
                    isa.run(transpose);
                }
            }
        }
    }

    /// Where an element of the block goes, in panels of this width.
    #[inline(always)]
    fn place(&self, width: usize, depth: usize, column: usize) -> *mut f32 {
        let (depth, column) = (depth - self.depths.start, column - self.columns.start);
        let row = column / width * self.panel_rows + depth / depths_per_lane(PAIRS);
        self.packed.wrapping_add(row * width + column % width)
    }

    /// Whether this depth completes a pair.
    #[inline(always)]
    fn is_second(&self, depth: usize) -> bool {
        PAIRS && (depth - self.depths.start) % 2 == 1
    }

    /// Packs a rectangle of one panel, from rows that lie `stride` apart. Each column must get its
    /// depths in order, since the first of a pair is stored with a 0 for the second to replace.
    #[inline(always)]
    unsafe fn put<V: Vector>(
        &self,
        (mut from, stride): (Source<W, T>, usize),
        mut depths: Range<usize>,
        columns: Range<usize>,
    ) {
        let (mut to, len) = (self.place(width::<V>(), depths.start, columns.start), columns.len());
        // SAFETY: the caller promises that the rectangle is in the block, and in B.
        unsafe {
            if const { !PAIRS } {
                return copy_rows::<V>((from, stride), (to, width::<V>()), depths.len(), len);
            }
            while !depths.is_empty() {
                let completes = self.is_second(depths.start);
                let count = if completes { 1 } else { depths.len().min(2) };
                let rows = [from, from.add(stride)];
                if count == 2 && len == width::<V>() {
                    // This is the usual case, and is worth having unrolled.
                    for at in (0..V::TILE_VECTORS).map(|vector| vector * V::LANES) {
                        rows.iter().for_each(|row| row.add(COPY_AHEAD * stride + at).prefetch());
                        let firsts = rows[0].add(at).load::<V>(V::LANES).as_first();
                        firsts.with_second(rows[1].add(at).load(V::LANES)).store(to.add(at));
                    }
                } else {
                    for lanes in blocks(0..len, V::LANES) {
                        let (at, left) = (lanes.start, lanes.len());
                        let values: V = rows[0].add(at).load(left);
                        let pairs = match (completes, count) {
                            (true, _) => V::load_up_to(to.add(at), left).with_second(values),
                            (false, 1) => values.as_first(),
                            _ => values.as_first().with_second(rows[1].add(at).load(left)),
                        };
                        pairs.store_up_to(to.add(at), left);
                    }
                }
                (from, to) = (from.add(count * stride), to.wrapping_add(width::<V>()));
                depths.start += count;
            }
        }
    }

    /// The same for a rectangle of zeros.
    #[inline(always)]
    unsafe fn put_zeros<V: Vector>(&self, depths: Range<usize>, columns: Range<usize>) {
        let start = depths.start + usize::from(self.is_second(depths.start));
        let rows = (start..depths.end).len().div_ceil(depths_per_lane(PAIRS));
        let to = (self.place(width::<V>(), start, columns.start), width::<V>());
        // SAFETY: the caller promises that the rectangle is in the block.
        unsafe { zero_rows::<V>(to, rows, columns.len()) };
    }

    /// Packs rows that lie `stride` apart, given column 0 of the first.
    #[inline(always)]
    unsafe fn copy<V: Vector>(&self, first: Source<W, T>, stride: usize, depths: Range<usize>) {
        for rows in blocks(depths.clone(), ROWS_AT_ONCE) {
            for panel in blocks(self.columns.clone(), width::<V>()) {
                let from = first.add((rows.start - depths.start) * stride + panel.start);
                // SAFETY: these rows and columns are in the block.
                unsafe { self.put::<V>((from, stride), rows.clone(), panel) };
            }
        }
    }

    /// Packs a window one line of positions at a time, so that its taps find the line in cache.
    #[inline(always)]
    unsafe fn gather<V: Vector>(&self, window: &Window) {
        let (width, stride) = (width::<V>(), window.across.step * window.pixel_stride);
        // A first layer's taps are each a sliver of a vector, and partial stores are slow.
        let joined =
            window.joined().filter(|(_, clear)| window.channels < MAX_LANES && !clear.is_empty());
        let mut at = Position::at(self.depths.start, window.grid());
        let mut depth = self.depths.start;
        while depth < self.depths.end {
            let (window, stop) = match &joined {
                Some((_, clear)) if at.x < clear.start => (window, clear.start),
                Some((joined, clear)) if at.x < clear.end => (joined, clear.end),
                _ => (window, window.across.positions),
            };
            let count = (stop - at.x).min(self.depths.end - depth);
            for panel in blocks(self.columns.clone(), width) {
                for run in window.runs(panel) {
                    let inside = if window.down.holds(at.y, run.tap[0]) {
                        window.across.positions_inside(run.tap[1])
                    } else {
                        0..0
                    };
                    let [start, end] =
                        [inside.start, inside.end].map(|x| x.clamp(at.x, at.x + count) - at.x);
                    let first = window.offset(Position { x: at.x + start, ..at }, run.tap);
                    let from = (self.data.offset(first).add(run.channel), stride);
                    let columns = || run.column..run.column + run.len;
                    // SAFETY: the rows are in the block, and only taps inside the image are read.
                    unsafe {
                        self.put_zeros::<V>(depth..depth + start, columns());
                        self.put::<V>(from, depth + start..depth + end, columns());
                        self.put_zeros::<V>(depth + end..depth + count, columns());
                    }
                }
            }
            at.advance(count, window.grid());
            depth += count;
        }
    }
}
