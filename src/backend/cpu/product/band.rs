//! The left operand as AMX reads it: bands of 32 rows, each padded with zeros to whole steps.

use std::ops::Range;

use super::super::isa::{Isa, Kernel};
use super::super::source::Source;
use super::super::transpose::{Pairing, Transpose};
use super::super::vector::{MAX_LANES, Vector};
use super::amx::{Band, SIDE};
use super::strip::Row;
use super::{Lhs, Operand};
use crate::backend::window::{Position, Window};
use crate::tensor::bf16;

/// A's columns for one block of the depth, and room for a band of them.
pub struct Bands {
    pub a: Operand<Lhs, bf16>,
    pub depths: Range<usize>,
    pub room: *mut f32,
}

/// The pairs between a band's rows: an odd number of cache lines, with at least one to spare.
pub const fn stride(depth: usize) -> usize {
    ((depth.div_ceil(SIDE) + 1) | 1) * MAX_LANES
}

impl Bands {
    /// Where the band from this row on lies in A, if A is a matrix of rows.
    pub fn in_place(&self, row: usize) -> Option<Band> {
        let Lhs::Rows(stride) = self.a.form else { return None };
        Some(Band { first: self.a.data.wrapping_add(row * stride + self.depths.start), stride })
    }

    /// Rows past the last of these hold stale values.
    ///
    /// # Safety
    ///
    /// A has these rows, the room holds a band, and the instruction set has pairs.
    pub unsafe fn load(&self, isa: Isa, rows: Range<usize>) -> Band {
        let (depth, stride) = (self.depths.len(), stride(self.depths.len()));
        // A row that starts inside a cache line takes two loads at each step.
        let is_whole = |band: &Band| {
            let sizes = [band.first.addr() / size_of::<bf16>(), band.stride, depth, rows.len()];
            sizes.iter().all(|size| size.is_multiple_of(SIDE))
        };
        if let Some(band) = self.in_place(rows.start).filter(is_whole) {
            return band;
        }
        // SAFETY: as the caller promises.
        unsafe {
            if let Lhs::Columns(from_stride) = self.a.form {
                let first = self.depths.start * from_stride + rows.start;
                isa.run_paired(Pairing::<bf16, bf16, 2, 1>(Transpose {
                    from: Source::exact(self.a.data).add(first),
                    from_stride,
                    to: self.room,
                    to_stride: stride,
                    rows: depth,
                    columns: rows.len(),
                }));
            }
            isa.run_paired(Fill(self, rows));
        }
        Band { first: self.room.cast(), stride: 2 * stride }
    }

    /// Copies what is in the image of one position's window, and returns the depth that it reached.
    #[inline(always)]
    unsafe fn gather<V: Vector>(&self, window: &Window, at: Position, row: &Row<true>) -> usize {
        let (depths, channels) = (&self.depths, window.channels);
        let (down, across) = (window.down.taps_inside(at.y), window.across.taps_inside(at.x));
        let joined = if window.taps_adjoin() { across.len() } else { 1 };
        let ahead = SIDE * window.across.step * window.pixel_stride;
        let mut reached = 0;
        for y in down {
            let mut x = across.start;
            while x < across.end {
                let first = (y * window.across.taps + x) * channels;
                let (start, end) =
                    (first.max(depths.start), depths.end.min(first + joined * channels));
                if start < end {
                    // SAFETY: these taps are in the image, and their depths in the block.
                    unsafe {
                        let from = self.a.data.offset(window.offset(at, [y, x])).add(start - first);
                        row.zero::<V>(reached, start - depths.start - reached);
                        row.copy::<V, bf16>(start - depths.start, from, end - start, ahead);
                    }
                    reached = end - depths.start;
                }
                x += joined;
            }
        }
        reached
    }
}

/// Copies a band's rows, unless they have been transposed, and pads them.
struct Fill<'a>(&'a Bands, Range<usize>);

impl Kernel for Fill<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self(bands @ Bands { a, depths, room }, rows) = self;
        let (depth, padded) = (depths.len(), depths.len().next_multiple_of(SIDE));
        let row = |index: usize| Row::<true>(room.wrapping_add(index * stride(depth)));
        // SAFETY: the caller promises the rows, and each has a vector's room to spare.
        unsafe {
            if let Lhs::Window(window) = &a.form {
                let mut at = Position::at(rows.start, window.grid());
                for index in 0..rows.len() {
                    let reached = bands.gather::<V>(window, at, &row(index));
                    row(index).zero::<V>(reached, padded - reached);
                    at.advance(1, window.grid());
                }
                return;
            }
            for index in 0..rows.len() {
                if let Some(from) = bands.in_place(rows.start + index) {
                    row(index).copy::<V, bf16>(0, from.first, depth, from.stride);
                }
                row(index).zero::<V>(depth, padded - depth);
            }
        }
    }
}
