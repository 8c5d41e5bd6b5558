//! The right operand, and packing a block of it into panels.
//!
//! A panel is `[depth][tile width]`, so the micro-kernel reads it as one stream. A narrow last
//! panel has the same stride, and its unused columns are left as they were.

use std::ops::Range;

use super::super::isa::Kernel;
use super::super::pool::blocks;
use super::super::transpose::{Transpose, copy_rows, zero_rows};
use super::super::vector::Vector;
use super::Operand;
use crate::backend::window::{Position, Window};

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

pub struct PackRhs<'a> {
    pub b: &'a Operand<Rhs>,
    pub depths: Range<usize>,
    pub columns: Range<usize>,
    /// Room for the columns, rounded up to whole panels.
    pub packed: *mut f32,
}

impl Kernel for PackRhs<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let (data, depths) = (self.b.data, self.depths.clone());
        if depths.is_empty() {
            return;
        }
        // SAFETY: the caller promises that B has this block, and each arm reads only that.
        unsafe {
            match &self.b.form {
                &Rhs::Rows(stride) => {
                    self.copy::<V>(data.add(depths.start * stride), stride, depths)
                }
                &Rhs::Columns(stride) => {
                    for panel in blocks(self.columns.clone(), width::<V>()) {
                        let transpose = Transpose {
                            from: data.add(panel.start * stride + depths.start),
                            from_stride: stride,
                            to: self.place::<V>(depths.start, panel.start),
                            to_stride: width::<V>(),
                            rows: panel.len(),
                            columns: depths.len(),
                        };
                        transpose.run::<V>();
                    }
                }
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

impl PackRhs<'_> {
    /// Where an element of the block goes.
    #[inline(always)]
    fn place<V: Vector>(&self, depth: usize, column: usize) -> *mut f32 {
        let (depth, column) = (depth - self.depths.start, column - self.columns.start);
        let row = column / width::<V>() * self.depths.len() + depth;
        self.packed.wrapping_add(row * width::<V>() + column % width::<V>())
    }

    /// Packs rows that lie `stride` apart, given column 0 of the first.
    #[inline(always)]
    unsafe fn copy<V: Vector>(&self, first: *const f32, stride: usize, depths: Range<usize>) {
        for rows in blocks(depths.clone(), ROWS_AT_ONCE) {
            for panel in blocks(self.columns.clone(), width::<V>()) {
                let to = (self.place::<V>(rows.start, panel.start), width::<V>());
                // SAFETY: these rows and columns are in the block.
                unsafe {
                    let from = first.add((rows.start - depths.start) * stride + panel.start);
                    copy_rows::<V>((from, stride), to, rows.len(), panel.len());
                }
            }
        }
    }

    /// Packs a window one line of positions at a time, so that its taps find the line in cache.
    #[inline(always)]
    unsafe fn gather<V: Vector>(&self, window: &Window) {
        let (width, stride) = (width::<V>(), window.across.step * window.pixel_stride);
        let mut at = Position::at(self.depths.start, window.grid());
        let mut depth = self.depths.start;
        while depth < self.depths.end {
            let count = (window.across.positions - at.x).min(self.depths.end - depth);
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
                    let from = self.b.data.wrapping_offset(first).wrapping_add(run.channel);
                    let to = |row: usize| (self.place::<V>(depth + row, run.column), width);
                    // SAFETY: the rows are in the block, and only taps inside the image are read.
                    unsafe {
                        zero_rows::<V>(to(0), start, run.len);
                        copy_rows::<V>((from, stride), to(start), end - start, run.len);
                        zero_rows::<V>(to(end), count - end, run.len);
                    }
                }
            }
            at.advance(count, window.grid());
            depth += count;
        }
    }
}
