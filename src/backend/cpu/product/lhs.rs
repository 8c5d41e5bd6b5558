//! The left operand, as the micro-kernel reads it: rows that run along the depth.
//!
//! Rows are read where they lie whenever they can be. The rest are copied to a strip, a few at a time:
//! a transposed matrix, a window that reaches into the padding, and `bf16`s that must be widened or
//! do not fall into pairs.

use std::array::from_fn;
use std::ops::Range;

use super::super::isa::Isa;
use super::super::source::{Source, is_narrow};
use super::super::transpose::{Pairing, Transpose};
use super::strip::{Gather, Join, STRIP_STRIDE};
use super::tile::Segment;
use super::{Operand, TILE_ROWS};
use crate::backend::window::{Position, Window};
use crate::tensor::Float;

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
    fn tile_step(&self) -> usize {
        TILE_ROWS
            * match self {
                Self::Rows(stride) => *stride,
                Self::Columns(_) => 0,
                Self::Window(window) => window.across.step * window.pixel_stride,
            }
    }
}

/// A's columns for one block of the depth.
pub struct LhsBlock<T, const PAIRS: bool> {
    a: Operand<Lhs, T>,
    depths: Range<usize>,
    strip: *mut f32,
    strip_start: usize,
    /// A row that is all in one piece.
    whole: [Segment; 1],
    /// The pieces of a window that is clear of the padding, from its first tap.
    pieces: [Segment; MAX_SEGMENTS],
    piece_count: usize,
    /// The positions, down and across, that have those pieces.
    interior: [Range<usize>; 2],
    /// Whether the micro-kernel can read pieces where they lie.
    in_place: bool,
}

impl<T: Float, const PAIRS: bool> LhsBlock<T, PAIRS> {
    /// `strip` has room for `STRIP_LEN` elements.
    pub fn new(a: Operand<Lhs, T>, depths: Range<usize>, strip: *mut f32) -> Self {
        let mut block = Self {
            a,
            whole: [Segment { offset: 0, len: depths.len() }],
            depths,
            strip,
            strip_start: 0,
            pieces: [Segment::default(); MAX_SEGMENTS],
            piece_count: 0,
            interior: [0..0, 0..0],
            in_place: !is_narrow::<T>(),
        };
        if let Lhs::Window(window) = &a.form {
            block.find_pieces(window);
        }
        if PAIRS {
            let mut pieces = block.whole.iter().chain(&block.pieces[..block.piece_count]);
            block.in_place = pieces.all(|piece| piece.len.is_multiple_of(2));
        }
        block
    }

    /// How far ahead the micro-kernel should fetch A, or 0 if it need not.
    pub fn ahead(&self) -> usize {
        if self.in_place { self.a.form.tile_step() } else { 0 }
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
    /// A has these rows. With `PAIRS`, the instruction set has them.
    #[inline(always)]
    pub unsafe fn load_strip(&mut self, isa: Isa, rows: Range<usize>) {
        self.strip_start = rows.start;
        if let Lhs::Columns(stride) = self.a.form {
            let transpose = Transpose {
                from: Source::exact(self.a.data).add(self.depths.start * stride + rows.start),
                from_stride: stride,
                to: self.strip,
                to_stride: STRIP_STRIDE,
                rows: self.depths.len(),
                columns: rows.len(),
            };
            // SAFETY: the strip holds `STRIP_ROWS` rows of any block's depth.
            unsafe {
                if const { PAIRS } {
                    isa.run_paired(Pairing::<T, T, 2, 1>(transpose))
                } else {
                    isa.run(transpose)
                }
            }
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
        let clamped = |row: usize| row.min(rows.len() - 1);
        let in_strip = |first: usize| {
            let start = |row| self.strip.wrapping_add((first + clamped(row)) * STRIP_STRIDE);
            (from_fn(|row| start(row).cast_const()), &self.whole[..])
        };
        let (starts, pieces): ([*const T; TILE_ROWS], _) = match &self.a.form {
            &Lhs::Rows(stride) => {
                let first = self.a.data.wrapping_add(rows.start * stride + self.depths.start);
                (from_fn(|row| first.wrapping_add(clamped(row) * stride)), &self.whole[..])
            }
            Lhs::Columns(_) => return in_strip(rows.start - self.strip_start),
            Lhs::Window(window) => {
                let mut at = Position::at(rows.start, window.grid());
                let positions: [Position; TILE_ROWS] = from_fn(|row| {
                    let position = at;
                    at.advance(usize::from(row + 1 < rows.len()), window.grid());
                    position
                });
                let [down, across] = &self.interior;
                if !positions.iter().all(|at| down.contains(&at.y) && across.contains(&at.x)) {
                    let gather = Gather::<T, PAIRS> {
                        images: self.a.data,
                        window,
                        positions: &positions[..rows.len()],
                        depths: self.depths.clone(),
                        strip: self.strip,
                    };
                    // SAFETY: the positions are A's own, and fewer than the strip's rows.
                    unsafe { isa.run_either::<PAIRS, _>(gather) };
                    return in_strip(0);
                }
                let start = |at| self.a.data.wrapping_offset(window.offset(at, [0, 0]));
                (positions.map(start), &self.pieces[..self.piece_count])
            }
        };
        if const { !is_narrow::<T>() } || self.in_place {
            return (starts.map(<*const T>::cast), pieces);
        }
        let (starts, ahead) = (&starts[..rows.len()], self.a.form.tile_step());
        let join = Join::<T, PAIRS> { starts, pieces, ahead, strip: self.strip };
        // SAFETY: the pieces are A's own, and together have the block's depth.
        unsafe { isa.run_either::<PAIRS, _>(join) };
        in_strip(0)
    }
}
