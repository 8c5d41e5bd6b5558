//! Moving rectangles of memory: transposing, copying and zeroing. All are bound by the caches.

use super::Engine;
use super::isa::Kernel;
use super::pool::{Shared, blocks, share};
use super::source::Source;
use super::vector::{MAX_LANES, Vector, unroll};
use crate::tensor::Float;

/// How many rows ahead a copy fetches. The processor cannot foresee strides of a page or more.
pub const COPY_AHEAD: usize = 8;

/// `to[column][row] = from[row][column]`, in squares that are transposed in registers.
pub struct Transpose<W, T, U> {
    pub from: Source<W, T>,
    pub from_stride: usize,
    pub to: *mut U,
    pub to_stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl<W: Float, T: Float, U: Float> Kernel for Transpose<W, T, U> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // SAFETY: passed on to the caller.
        unsafe { self.squares::<V, 1, 1>() }
    }
}

/// The same for pairs of `bf16`s: from two rows if `DOWN` is 2, or two columns if `ALONG` is. Rows
/// and columns are counted singly, and an odd last one is paired with zeros.
pub struct Pairing<W, T, const DOWN: usize, const ALONG: usize>(pub Transpose<W, T, f32>);

impl<W: Float, T: Float, const DOWN: usize, const ALONG: usize> Kernel
    for Pairing<W, T, DOWN, ALONG>
{
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.squares::<V, DOWN, ALONG>() }
    }
}

impl<W: Float, T: Float, U: Float> Transpose<W, T, U> {
    #[inline(always)]
    unsafe fn squares<V: Vector, const DOWN: usize, const ALONG: usize>(&self) {
        let (height, width) = (DOWN * V::LANES, ALONG * V::LANES);
        for rows in blocks(0..self.rows, height) {
            for columns in blocks(0..self.columns, width) {
                let from = self.from.add(rows.start * self.from_stride + columns.start);
                // SAFETY: the caller promises both rectangles, and the square is inside them.
                unsafe {
                    let to =
                        self.to.add(columns.start / ALONG * self.to_stride + rows.start / DOWN);
                    if rows.len() == height && columns.len() == width {
                        self.square::<V, DOWN, ALONG>(from, to, height, width);
                    } else {
                        self.square::<V, DOWN, ALONG>(from, to, rows.len(), columns.len());
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn square<V: Vector, const DOWN: usize, const ALONG: usize>(
        &self,
        from: Source<W, T>,
        to: *mut U,
        rows: usize,
        columns: usize,
    ) {
        // What is read a few squares from now: further along a wide rectangle, or down a narrow one.
        let ahead = if self.columns > 8 * MAX_LANES {
            4 * MAX_LANES * ALONG
        } else {
            2 * MAX_LANES * DOWN * self.from_stride
        };
        // SAFETY: only `rows` by `columns` elements are touched, which the caller promises.
        unsafe {
            let mut square = [V::splat(0.0); MAX_LANES];
            unroll!(row < V::LANES, 16 => if row * DOWN < rows {
                let from = from.add(row * DOWN * self.from_stride);
                from.add(ahead).prefetch();
                square[row] = if const { ALONG == 2 } {
                    V::load_pairs(from.address(), columns)
                } else if const { DOWN == 2 } {
                    let (firsts, below) = (from.load::<V>(columns).as_first(), from.add(self.from_stride));
                    below.add(ahead).prefetch();
                    if 2 * row + 1 < rows { firsts.with_second(below.load(columns)) } else { firsts }
                } else {
                    from.load(columns)
                };
            });
            V::transpose(&mut square);
            unroll!(column < V::LANES, 16 => if column * ALONG < columns {
                square[column].store_up_to(to.add(column * self.to_stride), rows.div_ceil(DOWN));
            });
        }
    }
}

/// Copies `rows` rows of `len` elements, and widens them. Each side is a first row and a stride.
///
/// # Safety
///
/// The processor has `V`, and the rectangles are valid and apart.
#[inline(always)]
pub unsafe fn copy_rows<V: Vector>(
    (from, from_stride): (Source<impl Float, impl Float>, usize),
    (to, to_stride): (*mut f32, usize),
    rows: usize,
    len: usize,
) {
    // SAFETY: as the caller promises.
    unsafe {
        for row in 0..rows {
            let (from, to) = (from.add(row * from_stride), to.add(row * to_stride));
            // A panel's row is the usual case, and is worth having unrolled.
            if len == V::TILE_VECTORS * V::LANES {
                for vector in 0..V::TILE_VECTORS {
                    from.add(COPY_AHEAD * from_stride + vector * V::LANES).prefetch();
                    from.add(vector * V::LANES)
                        .load::<V>(V::LANES)
                        .store(to.add(vector * V::LANES));
                }
                continue;
            }
            for lanes in blocks(0..len, V::LANES) {
                let vector: V = from.add(lanes.start).load(lanes.len());
                vector.store_up_to(to.add(lanes.start), lanes.len());
            }
        }
    }
}

/// Zeroes `rows` rows of `len` elements.
///
/// # Safety
///
/// The processor has `V`, and the rectangle is valid.
#[inline(always)]
pub unsafe fn zero_rows<V: Vector>((to, stride): (*mut f32, usize), rows: usize, len: usize) {
    for row in 0..rows {
        for lanes in blocks(0..len, V::LANES) {
            // SAFETY: as the caller promises.
            unsafe { V::splat(0.0).store_up_to(to.add(row * stride + lanes.start), lanes.len()) };
        }
    }
}

impl Engine {
    /// Transposes each `[rows, columns]` matrix of a packed batch: NCHW to NHWC, or back.
    pub fn transpose<T: Float>(&self, [rows, columns]: [usize; 2], from: &[T], to: &mut [T]) {
        /// The columns that one task moves. Its rows of the result then stay in the level-1 cache.
        const BAND: usize = 64;
        let matrix_len = rows * columns;
        assert!(from.len() == to.len() && from.len().is_multiple_of(matrix_len));
        if rows == 1 || columns == 1 {
            return to.copy_from_slice(from);
        }
        let bands = columns.div_ceil(BAND);
        let tasks = from.len() / matrix_len * bands;
        let parts = self.stream_parts(from.len());
        let to = Shared(to.as_mut_ptr());
        self.pool.run(parts, &|part| {
            for task in share(tasks, 1, parts, part) {
                let (matrix, column) = (task / bands * matrix_len, task % bands * BAND);
                let band = Transpose {
                    from: Source::exact(from[matrix + column..].as_ptr()),
                    from_stride: columns,
                    to: to.get().wrapping_add(matrix + column * rows),
                    to_stride: rows,
                    rows,
                    columns: BAND.min(columns - column),
                };
                // SAFETY: the lengths were checked above, and each band has its own rows of `to`.
                unsafe { self.isa.run(band) };
            }
        });
    }
}
