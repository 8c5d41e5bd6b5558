//! The left operand, as the micro-kernel reads it: rows that run along the depth.
//!
//! Rows are read where they lie whenever they can be. Only a transposed matrix, and a window that
//! reaches into the padding, are copied, a few rows at a time.

use std::ops::Range;

use super::super::isa::{Isa, Kernel};
use super::super::transpose::{Transpose, copy_rows, zero_rows};
use super::super::vector::{MAX_LANES, Vector};
use super::tile::Segment;
use super::{MAX_DEPTH, Operand, TILE_ROWS};
use crate::backend::window::{Position, Window};

/// The rows that are transposed at once: whole tiles, and whole vectors.
pub const STRIP_ROWS: usize = 48;
/// An odd number of cache lines, so that the rows spread over the cache's sets.
const STRIP_STRIDE: usize = MAX_DEPTH + MAX_LANES;
pub const STRIP_LEN: usize = STRIP_ROWS * STRIP_STRIDE;
/// A window in more pieces than this has such short ones that copying it costs no more.
const MAX_SEGMENTS: usize = 64;

/// Where the elements of A lie.
#[derive(Clone, Copy)]
pub enum Lhs {
    /// Rows are consecutive in memory, this far apart.
    Rows(usize),
    /// Columns are consecutive in memory, this far apart.
    Columns(usize),
    Window(Window),
}

impl Lhs {
    /// The usual distance between one tile's rows and the next one's, or 0 if those are in cache.
    pub fn tile_step(&self) -> usize {
        TILE_ROWS
            * match self {
                Self::Rows(stride) => *stride,
                Self::Columns(_) => 0,
                Self::Window(window) => window.across.step * window.pixel_stride,
            }
    }
}

/// A's columns for one block of the depth.
pub struct LhsBlock {
    a: Operand<Lhs>,
    depths: Range<usize>,
    strip: *mut f32,
    strip_start: usize,
    /// A row that is all in one piece.
    whole: [Segment; 1],
    /// The pieces of a window that is clear of the padding, from its first tap.
    pieces: [Segment; MAX_SEGMENTS],
    piece_count: usize,
    /// The positions, down and across, that can be read in place.
    interior: [Range<usize>; 2],
}

impl LhsBlock {
    /// `strip` has room for `STRIP_LEN` elements.
    pub fn new(a: Operand<Lhs>, depths: Range<usize>, strip: *mut f32) -> Self {
        let mut block = Self {
            a,
            whole: [Segment { offset: 0, len: depths.len() }],
            depths,
            strip,
            strip_start: 0,
            pieces: [Segment::default(); MAX_SEGMENTS],
            piece_count: 0,
            interior: [0..0, 0..0],
        };
        if let Lhs::Window(window) = &a.form {
            block.find_pieces(window);
        }
        block
    }

    fn find_pieces(&mut self, window: &Window) {
        let origin = Position { image: 0, y: 0, x: 0 };
        let (mut first_tap, mut last_tap) = ([usize::MAX; 2], [0; 2]);
        for run in window.runs(self.depths.clone()) {
            first_tap = [0, 1].map(|axis| first_tap[axis].min(run.tap[axis]));
            last_tap = [0, 1].map(|axis| last_tap[axis].max(run.tap[axis]));
            let offset = window.offset(origin, run.tap) - window.offset(origin, [0, 0])
                + run.channel as isize;
            match self.pieces[..self.piece_count].last_mut() {
                Some(last) if last.offset + last.len as isize == offset => last.len += run.len,
                _ if self.piece_count == MAX_SEGMENTS => return,
                _ => {
                    self.pieces[self.piece_count] = Segment { offset, len: run.len };
                    self.piece_count += 1;
                }
            }
        }
        if self.piece_count > 0 {
            self.interior = [(0, &window.down), (1, &window.across)].map(|(index, axis)| {
                axis.positions_inside(first_tap[index]).start
                    ..axis.positions_inside(last_tap[index]).end
            });
        }
    }

    /// Prepares at most `STRIP_ROWS` rows for [`Self::tile`].
    ///
    /// # Safety
    ///
    /// A has these rows.
    #[inline(always)]
    pub unsafe fn load_strip(&mut self, isa: Isa, rows: Range<usize>) {
        self.strip_start = rows.start;
        if let Lhs::Columns(stride) = self.a.form {
            let transpose = Transpose {
                from: self.a.data.wrapping_add(self.depths.start * stride + rows.start),
                from_stride: stride,
                to: self.strip,
                to_stride: STRIP_STRIDE,
                rows: self.depths.len(),
                columns: rows.len(),
            };
            // SAFETY: the strip holds `STRIP_ROWS` rows of any block's depth.
            unsafe { isa.run(transpose) };
        }
    }

    /// The starts of a tile's rows, and their pieces. The last row is repeated to fill the tile.
    ///
    /// # Safety
    ///
    /// The rows are in the current strip.
    #[inline(always)]
    pub unsafe fn tile(
        &self,
        isa: Isa,
        rows: Range<usize>,
    ) -> ([*const f32; TILE_ROWS], &[Segment]) {
        let evenly = |first: *const f32, stride: usize| {
            std::array::from_fn(|row| first.wrapping_add(row.min(rows.len() - 1) * stride))
        };
        let starts = match &self.a.form {
            &Lhs::Rows(stride) => {
                evenly(self.a.data.wrapping_add(rows.start * stride + self.depths.start), stride)
            }
            Lhs::Columns(_) => {
                let first = (rows.start - self.strip_start) * STRIP_STRIDE;
                evenly(self.strip.wrapping_add(first), STRIP_STRIDE)
            }
            Lhs::Window(window) => {
                let mut at = Position::at(rows.start, window.grid());
                let positions: [Position; TILE_ROWS] = std::array::from_fn(|row| {
                    let position = at;
                    at.advance(usize::from(row + 1 < rows.len()), window.grid());
                    position
                });
                let [down, across] = &self.interior;
                if positions.iter().all(|at| down.contains(&at.y) && across.contains(&at.x)) {
                    let start = |at| self.a.data.wrapping_offset(window.offset(at, [0, 0]));
                    return (positions.map(start), &self.pieces[..self.piece_count]);
                }
                // SAFETY: the positions are A's own, and fewer than the strip's rows.
                unsafe {
                    isa.run(Gather { block: self, window, positions: &positions[..rows.len()] })
                };
                evenly(self.strip, STRIP_STRIDE)
            }
        };
        (starts, &self.whole)
    }
}

/// Copies a few positions of a window to the strip, with zeros for the padding.
struct Gather<'a> {
    block: &'a LhsBlock,
    window: &'a Window,
    positions: &'a [Position],
}

impl Kernel for Gather<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { block, window, positions } = self;
        for run in window.runs(block.depths.clone()) {
            for (row, &at) in positions.iter().enumerate() {
                // SAFETY: the strip holds the block's depth, and only taps inside are read.
                unsafe {
                    let to = block.strip.add(row * STRIP_STRIDE + run.column - block.depths.start);
                    if window.down.holds(at.y, run.tap[0]) && window.across.holds(at.x, run.tap[1])
                    {
                        let from = block.a.data.offset(window.offset(at, run.tap)).add(run.channel);
                        copy_rows::<V>((from, 0), (to, 0), 1, run.len);
                    } else {
                        zero_rows::<V>((to, 0), 1, run.len);
                    }
                }
            }
        }
    }
}
