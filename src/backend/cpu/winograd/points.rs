//! Matrices at each of a tile's points, and their products.
//!
//! Every matrix is [`WIDTH`] wide and has room for whole vectors and an even number of rows. So the
//! micro-kernel has constant strides and no edges: it sums stale values where nothing reads them.

use super::super::isa::Kernel;
use super::super::vector::{MAX_LANES, Vector, prefetch, prefetch_to_level_2, unroll};

/// The channels of one matrix: a tile of C with AVX-512, and a quarter of the level-1 cache squared.
pub const WIDTH: usize = 64;

/// A matrix for each point. Wider ones go on in further such stacks.
#[derive(Clone, Copy)]
pub struct Stack {
    first: *mut f32,
    points: usize,
    /// An odd number of cache lines, so that a tile's points spread over the cache's sets.
    stride: usize,
}

impl Stack {
    pub const fn new(first: *mut f32, points: usize, rows: usize) -> Self {
        Self { first, points, stride: rows.next_multiple_of(2) * WIDTH + MAX_LANES }
    }

    /// The elements that the stacks for this many channels take.
    pub const fn len(points: usize, rows: usize, channels: usize) -> usize {
        points * Self::new(std::ptr::null_mut(), points, rows).stride * channels.div_ceil(WIDTH)
    }

    /// The stack that is so many further on.
    #[inline(always)]
    pub fn nth(self, index: usize) -> Self {
        Self { first: self.first.wrapping_add(index * self.points * self.stride), ..self }
    }

    /// The same from this row and channel on.
    #[inline(always)]
    pub fn at(self, row: usize, channel: usize) -> Self {
        let first = self.nth(channel / WIDTH).first.wrapping_add(row * WIDTH + channel % WIDTH);
        Self { first, ..self }
    }

    #[inline(always)]
    pub fn point(self, point: usize) -> *mut f32 {
        self.first.wrapping_add(point * self.stride)
    }
}

/// Runs of [`WIDTH`] elements that a transform will soon touch, and a product fetches meanwhile.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub first: *const f32,
    pub stride: usize,
    pub runs: usize,
}

impl Wanted {
    /// Takes one of `parts` equal shares off the front.
    #[inline(always)]
    pub fn take(&mut self, parts: usize) -> Self {
        let taken = Self { runs: self.runs.div_ceil(parts), ..*self };
        self.first = self.first.wrapping_add(taken.runs * self.stride);
        self.runs -= taken.runs;
        taken
    }

    #[inline(always)]
    fn fetch(&mut self, most: usize) {
        for _ in 0..most.min(self.runs) {
            unroll!(line < WIDTH / MAX_LANES, 4 => {
                prefetch_to_level_2(self.first.wrapping_add(line * MAX_LANES));
            });
            (self.first, self.runs) = (self.first.wrapping_add(self.stride), self.runs - 1);
        }
    }
}

/// `C = A·B` at each point, or `Aᵀ·B`.
pub struct Multiply<const TRANSPOSED: bool> {
    pub a: Stack,
    pub b: Stack,
    pub c: Stack,
    /// `[m, n, k]`. Each is at most `WIDTH`, unless it counts the rows of a stack.
    pub sizes: [usize; 3],
    /// Whether to add to C.
    pub add: bool,
    pub wanted: [Wanted; 2],
}

impl<const TRANSPOSED: bool> Kernel for Multiply<TRANSPOSED> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(mut self) {
        let [m, n, depth] = self.sizes;
        let (m, panel) = (m.next_multiple_of(2), V::TILE_VECTORS * V::LANES);
        let tiles = self.c.points * n.div_ceil(panel) * m.div_ceil(6);
        let shares = self.wanted.map(|it| it.runs.div_ceil(tiles));
        for point in 0..self.c.points {
            let mut ahead = self.b.point(point + 1).cast_const();
            for column in (0..n).step_by(panel) {
                let mut row = 0;
                while row < m {
                    self.wanted[0].fetch(shares[0]);
                    self.wanted[1].fetch(shares[1]);
                    let first = if TRANSPOSED { row } else { row * WIDTH };
                    let tile = Tile::<TRANSPOSED> {
                        a: self.a.point(point).wrapping_add(first),
                        b: self.b.point(point).wrapping_add(column),
                        c: self.c.point(point).wrapping_add(row * WIDTH + column),
                        ahead,
                        depth,
                        add: self.add,
                    };
                    // SAFETY: the caller promises the stacks, which have room for whole tiles.
                    row += unsafe {
                        if const { V::TILE_VECTORS == 4 } && n - column > 2 * V::LANES {
                            tile.rows::<V, 4>(m - row)
                        } else {
                            tile.rows::<V, 2>(m - row)
                        }
                    };
                    // Once all of the next B is on its way, its last lines are asked for again.
                    if ahead < self.b.point(point + 1).wrapping_add(depth * (WIDTH - MAX_LANES)) {
                        ahead = ahead.wrapping_add(depth * MAX_LANES);
                    }
                }
            }
        }
    }
}

struct Tile<const TRANSPOSED: bool> {
    a: *const f32,
    b: *const f32,
    c: *mut f32,
    /// A cache line from here on is fetched for each step of depth.
    ahead: *const f32,
    depth: usize,
    add: bool,
}

impl<const TRANSPOSED: bool> Tile<TRANSPOSED> {
    /// Computes some of the rows that are `left`, and says how many. Two alone would be slow.
    #[inline(always)]
    unsafe fn rows<V: Vector, const VECTORS: usize>(&self, left: usize) -> usize {
        // SAFETY: passed on to the caller.
        unsafe {
            match left {
                2 => self.sum::<V, 2, VECTORS>(),
                4 | 8 => self.sum::<V, 4, VECTORS>(),
                _ => self.sum::<V, 6, VECTORS>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn sum<V: Vector, const ROWS: usize, const VECTORS: usize>(&self) -> usize {
        let [row_step, depth_step] = if TRANSPOSED { [1, WIDTH] } else { [WIDTH, 1] };
        let Self { mut a, mut b, c, mut ahead, .. } = *self;
        let place = |row: usize, vector: usize| c.wrapping_add(row * WIDTH + vector * V::LANES);
        let mut next_a = a.wrapping_add(ROWS * WIDTH);
        // SAFETY: the caller promises these rows of A and C, and `depth` rows of B.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            unroll!(row < ROWS, 6 => unroll!(vector < VECTORS, 4 => prefetch(place(row, vector))));
            for _ in 0..self.depth {
                prefetch_to_level_2(ahead);
                if !TRANSPOSED {
                    prefetch(next_a);
                }
                let mut b_row = [V::splat(0.0); VECTORS];
                unroll!(vector < VECTORS, 4 => b_row[vector] = V::load(b.add(vector * V::LANES)));
                unroll!(row < ROWS, 6 => {
                    let value = V::splat(*a.add(row * row_step));
                    unroll!(vector < VECTORS, 4 => {
                        sums[row][vector] = value.mul_add(b_row[vector], sums[row][vector]);
                    });
                });
                (a, b) = (a.wrapping_add(depth_step), b.wrapping_add(WIDTH));
                (ahead, next_a) = (ahead.wrapping_add(MAX_LANES), next_a.wrapping_add(6));
            }
            if self.add {
                unroll!(row < ROWS, 6 => unroll!(vector < VECTORS, 4 => {
                    sums[row][vector] = sums[row][vector].add(V::load(place(row, vector)));
                }));
            }
            unroll!(row < ROWS, 6 => unroll!(vector < VECTORS, 4 => {
                sums[row][vector].store(place(row, vector));
            }));
        }
        ROWS
    }
}
