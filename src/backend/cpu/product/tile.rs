//! The micro-kernel: a tile of C, held in registers while a panel of B streams past.
//!
//! Each step of depth loads one row of the panel as vectors, broadcasts one value from each row of
//! A, and adds all their products. With AVX-512 that is 10 loads for 24 multiply-adds. With
//! `PAIRS` each value is two `bf16`s, so the same loop takes two steps at a time.

use std::ops::Range;

use super::super::isa::{Isa, Kernel};
use super::super::pool::blocks;
use super::super::vector::{MAX_LANES, Vector, prefetch, unroll};
use super::{Epilogue, Rectifier};

pub const TILE_ROWS: usize = 6;

pub const fn depths_per_lane(pairs: bool) -> usize {
    if pairs { 2 } else { 1 }
}

/// Consecutive elements of a row of A, at the same offset from each row's start.
#[derive(Clone, Copy, Default)]
pub struct Segment {
    pub offset: isize,
    pub len: usize,
}

/// A's elements are `f32`s, or `bf16`s where the tile is multiplied in pairs. A segment then starts
/// at any of them, and only the last can have an odd length, with a 0 after it.
pub struct Tile<'a> {
    /// The starts of A's rows. Past the target's, any valid row will do.
    pub a: [*const f32; TILE_ROWS],
    pub segments: &'a [Segment],
    /// From a row of A to the same row of the next tile, which is fetched meanwhile. At 0, nothing is.
    pub ahead: usize,
    /// A packed panel, with a row for each element or pair of the segments.
    pub b: *const f32,
    pub target: Target<'a>,
}

/// A tile's place in C, and what is done to its sums on the way there.
pub struct Target<'a> {
    /// The starts of C's rows, at column 0.
    pub c: [*mut f32; TILE_ROWS],
    pub rows: usize,
    pub columns: Range<usize>,
    pub epilogue: &'a Epilogue,
}

impl Tile<'_> {
    /// Runs the smallest micro-kernel that covers this tile.
    ///
    /// # Safety
    ///
    /// The pointers are valid as the fields say, and the tile is not empty or wider than a panel.
    /// With `PAIRS`, the instruction set has them.
    #[inline(always)]
    pub unsafe fn multiply<const PAIRS: bool>(&self, isa: Isa, lanes: usize) {
        let vectors = (self.target.columns.len() + lanes - 1) >> lanes.trailing_zeros();
        // SAFETY: as the caller promises, with the tile's own number of vectors.
        unsafe {
            match self.target.rows {
                ..=2 => self.multiply_rows::<2, PAIRS>(isa, vectors),
                3..=4 => self.multiply_rows::<4, PAIRS>(isa, vectors),
                _ => self.multiply_rows::<TILE_ROWS, PAIRS>(isa, vectors),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_rows<const ROWS: usize, const PAIRS: bool>(&self, isa: Isa, vectors: usize) {
        // SAFETY: as for `multiply`.
        unsafe {
            match vectors {
                1 => isa.run_either::<PAIRS, _>(Micro::<ROWS, 1, PAIRS>(self)),
                2 => isa.run_either::<PAIRS, _>(Micro::<ROWS, 2, PAIRS>(self)),
                3 => isa.run_either::<PAIRS, _>(Micro::<ROWS, 3, PAIRS>(self)),
                _ => isa.run_either::<PAIRS, _>(Micro::<ROWS, 4, PAIRS>(self)),
            }
        }
    }
}

struct Micro<'a, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(&'a Tile<'a>);

/// Runs the body for each vector of a tile.
macro_rules! each {
    (|$row:ident, $vector:ident| $body:expr) => {
        unroll!($row < ROWS, 6 => unroll!($vector < VECTORS, 4 => $body))
    };
}

impl<const ROWS: usize, const VECTORS: usize, const PAIRS: bool> Kernel
    for Micro<'_, ROWS, VECTORS, PAIRS>
{
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        if const { VECTORS > V::TILE_VECTORS } {
            unreachable!("a tile is never wider than a panel");
        }
        let (tile, per_lane) = (self.0, depths_per_lane(PAIRS));
        let Target { c, columns, .. } = &tile.target;
        each!(|row, vector| prefetch(c[row].wrapping_add(columns.start + vector * V::LANES)));
        // SAFETY: A is read only within its segments, and B within its panel, whose rows are whole
        // vectors. Lanes past the last column hold stale values, and are never stored.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            let (mut b, steps) = (tile.b, [1, V::TILE_VECTORS * V::LANES]);
            for segment in tile.segments {
                let (mut a, len) = (tile.a, segment.len.div_ceil(per_lane));
                let bytes = segment.offset * (size_of::<f32>() / per_lane) as isize;
                unroll!(row < ROWS, 6 => a[row] = a[row].wrapping_byte_offset(bytes));
                // One loop serves both cases. Given two, the compiler spills the tile between them.
                let stretch = if tile.ahead > 0 { MAX_LANES } else { len };
                for depths in blocks(0..len, stretch) {
                    let ahead = depths.start + tile.ahead / per_lane;
                    unroll!(row < ROWS, 6 => prefetch(a[row].wrapping_add(ahead)));
                    add_products::<V, ROWS, VECTORS, PAIRS>(&mut sums, &a, depths, &mut b, steps);
                }
            }
            finish(&tile.target, sums);
        }
    }
}

/// A value or a pair of A, at any address. `read_unaligned` would do, but its checks in a debug
/// build cost more than the products.
#[repr(C, packed)]
struct Lane(f32);

/// Adds the products at these depths of A, and moves `b` past its rows for them. `steps` are the
/// distances between depths in A and in B.
#[inline(always)]
pub unsafe fn add_products<
    V: Vector,
    const ROWS: usize,
    const VECTORS: usize,
    const PAIRS: bool,
>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: &[*const f32; TILE_ROWS],
    depths: Range<usize>,
    b: &mut *const f32,
    steps: [usize; 2],
) {
    for depth in depths {
        // SAFETY: the caller promises these depths of A, and as many rows of B.
        unsafe {
            let mut b_row = [V::splat(0.0); VECTORS];
            unroll!(vector < VECTORS, 4 => b_row[vector] = V::load(b.add(vector * V::LANES)));
            unroll!(row < ROWS, 6 => {
                let value = V::splat((*a[row].wrapping_add(depth * steps[0]).cast::<Lane>()).0);
                unroll!(vector < VECTORS, 4 => {
                    sums[row][vector] = if const { PAIRS } {
                        b_row[vector].mul_add_pairs(value, sums[row][vector])
                    } else {
                        value.mul_add(b_row[vector], sums[row][vector])
                    };
                });
            });
            *b = b.wrapping_add(steps[1]);
        }
    }
}

/// Applies the epilogue and stores the tile. Only its last row can be missing, and only a row's last
/// vector can be partial.
#[inline(always)]
pub unsafe fn finish<V: Vector, const ROWS: usize, const VECTORS: usize>(
    tile: &Target<'_>,
    mut sums: [[V; VECTORS]; ROWS],
) {
    let Epilogue { alpha, beta, bias, activation } = *tile.epilogue;
    let (c, start, whole) = (tile.c, tile.columns.start, tile.rows == ROWS);
    let mut lanes = [V::LANES; VECTORS];
    lanes[VECTORS - 1] = tile.columns.len() - (VECTORS - 1) * V::LANES;

    // SAFETY: C and the bias are touched only in the tile's own rows and columns.
    unsafe {
        if alpha != 1.0 {
            each!(|row, vector| sums[row][vector] = sums[row][vector].mul(V::splat(alpha)));
        }
        if beta != 0.0 {
            each!(|row, vector| if row + 1 < ROWS || whole {
                let old = V::load_up_to(c[row].add(start + vector * V::LANES), lanes[vector]);
                sums[row][vector] = old.mul_add(V::splat(beta), sums[row][vector]);
            });
        }
        if let Some(bias) = bias {
            unroll!(vector < VECTORS, 4 => {
                let bias = V::load_up_to(bias.add(start + vector * V::LANES), lanes[vector]);
                unroll!(row < ROWS, 6 => sums[row][vector] = sums[row][vector].add(bias));
            });
        }
        match activation {
            None => {}
            Some(Rectifier::Relu) => each!(|row, vector| {
                sums[row][vector] = sums[row][vector].positive_or(V::splat(0.0));
            }),
            Some(Rectifier::Leaky(slope)) => each!(|row, vector| {
                let sum = sums[row][vector];
                sums[row][vector] = sum.positive_or(sum.mul(V::splat(slope)));
            }),
        }
        each!(|row, vector| if row + 1 < ROWS || whole {
            sums[row][vector].store_up_to(c[row].add(start + vector * V::LANES), lanes[vector]);
        });
    }
}
