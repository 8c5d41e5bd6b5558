//! Copying a tile's rows of A to the strip: as `f32`s, or with `PAIRS` as `bf16`s.
//!
//! Each row is written from its start to its end, in whole vectors. What one piece writes past its
//! end, the next overwrites, and a row has a vector's room to spare.

use std::ops::Range;

use super::super::isa::Kernel;
use super::super::vector::{MAX_LANES, Vector, prefetch};
use super::tile::{Segment, depths_per_lane};
use super::{MAX_DEPTH, TILE_ROWS};
use crate::backend::window::{Position, Window};
use crate::tensor::{Float, bf16};

/// The rows that are transposed at once: whole tiles, and whole vectors.
pub const STRIP_ROWS: usize = 48;
/// An odd number of cache lines, so that the rows spread over the cache's sets.
pub const STRIP_STRIDE: usize = MAX_DEPTH + MAX_LANES;
pub const STRIP_LEN: usize = STRIP_ROWS * STRIP_STRIDE;

/// Joins the pieces of each row, for an A that the micro-kernel cannot read as it is.
pub struct Join<'a, T, const PAIRS: bool> {
    pub starts: &'a [*const T],
    pub pieces: &'a [Segment],
    /// From a row to the same row of the next tile, which is fetched meanwhile.
    pub ahead: usize,
    pub strip: *mut f32,
}

impl<T: Float, const PAIRS: bool> Kernel for Join<'_, T, PAIRS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        for (index, start) in self.starts.iter().enumerate() {
            let (row, mut depth) = (Row::<PAIRS>::new(self.strip, index), 0);
            // SAFETY: the caller promises the pieces, which together are no deeper than a block.
            unsafe {
                for piece in self.pieces {
                    row.copy::<V, T>(
                        depth,
                        start.wrapping_offset(piece.offset),
                        piece.len,
                        self.ahead,
                    );
                    depth += piece.len;
                }
                row.end(depth);
            }
        }
    }
}

/// Copies a few positions of a window, with zeros for the padding.
pub struct Gather<'a, T, const PAIRS: bool> {
    pub images: *const T,
    pub window: &'a Window,
    pub positions: &'a [Position],
    pub depths: Range<usize>,
    pub strip: *mut f32,
}

impl<T: Float, const PAIRS: bool> Kernel for Gather<'_, T, PAIRS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { images, window, positions, depths, strip } = self;
        let ahead = TILE_ROWS * window.across.step * window.pixel_stride;
        // SAFETY: the strip holds the block's depth, and only taps inside are read.
        unsafe {
            for run in window.runs(depths.clone()) {
                let depth = run.column - depths.start;
                for (index, &at) in positions.iter().enumerate() {
                    let row = Row::<PAIRS>::new(strip, index);
                    if window.down.holds(at.y, run.tap[0]) && window.across.holds(at.x, run.tap[1])
                    {
                        let from = images.offset(window.offset(at, run.tap)).add(run.channel);
                        row.copy::<V, T>(depth, from, run.len, ahead);
                    } else {
                        row.zero::<V>(depth, run.len);
                    }
                }
            }
            for index in 0..positions.len() {
                Row::<PAIRS>::new(strip, index).end(depths.len());
            }
        }
    }
}

/// One row of the strip. Each method needs a processor with `V`, and depths within a block.
pub struct Row<const PAIRS: bool>(pub *mut f32);

#[allow(unsafe_op_in_unsafe_fn)]
impl<const PAIRS: bool> Row<PAIRS> {
    #[inline(always)]
    fn new(strip: *mut f32, index: usize) -> Self {
        Self(strip.wrapping_add(index * STRIP_STRIDE))
    }

    /// A piece may start in the middle of a pair, so vectors have no alignment.
    #[inline(always)]
    unsafe fn put<V: Vector>(&self, depth: usize, vector: V) {
        let bytes = depth * (size_of::<f32>() / depths_per_lane(PAIRS));
        self.0.byte_add(bytes).cast::<V>().write_unaligned(vector);
    }

    #[inline(always)]
    unsafe fn load<V: Vector, T: Float>(from: *const T, left: usize) -> V {
        if const { PAIRS } { V::load_pairs(from, left) } else { V::load_up_to(from, left) }
    }

    #[inline(always)]
    pub unsafe fn copy<V: Vector, T: Float>(
        &self,
        depth: usize,
        from: *const T,
        len: usize,
        ahead: usize,
    ) {
        let (step, line) = (V::LANES * depths_per_lane(PAIRS), 4 * MAX_LANES / size_of::<T>());
        let mut at = 0;
        while at + line <= len {
            prefetch(from.wrapping_add(at + ahead));
            for _ in 0..line / step {
                self.put(depth + at, Self::load::<V, T>(from.add(at), step));
                at += step;
            }
        }
        while at < len {
            self.put(depth + at, Self::load::<V, T>(from.add(at), len - at));
            at += step;
        }
    }

    #[inline(always)]
    pub unsafe fn zero<V: Vector>(&self, depth: usize, len: usize) {
        for at in (0..len).step_by(V::LANES * depths_per_lane(PAIRS)) {
            self.put(depth + at, V::splat(0.0));
        }
    }

    /// Completes an odd last pair.
    #[inline(always)]
    unsafe fn end(&self, depth: usize) {
        if PAIRS {
            *self.0.cast::<bf16>().add(depth) = bf16::ZERO;
        }
    }
}
