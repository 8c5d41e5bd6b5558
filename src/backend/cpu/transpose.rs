//! Moving rectangles of memory: transposing, copying and zeroing. All are bound by the caches.

use super::Engine;
use super::isa::Kernel;
use super::pool::{Shared, blocks, share};
use super::vector::{MAX_LANES, Vector, prefetch, unroll};

/// How many rows ahead a copy fetches. The processor cannot foresee strides of a page or more.
const COPY_AHEAD: usize = 8;

/// `to[column][row] = from[row][column]`, in squares that are transposed in registers.
pub struct Transpose {
    pub from: *const f32,
    pub from_stride: usize,
    pub to: *mut f32,
    pub to_stride: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Kernel for Transpose {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        for rows in blocks(0..self.rows, V::LANES) {
            for columns in blocks(0..self.columns, V::LANES) {
                // SAFETY: the caller promises both rectangles, and the square is inside them.
                unsafe {
                    let from = self.from.add(rows.start * self.from_stride + columns.start);
                    let to = self.to.add(columns.start * self.to_stride + rows.start);
                    if rows.len() == V::LANES && columns.len() == V::LANES {
                        self.square::<V>(from, to, V::LANES, V::LANES);
                    } else {
                        self.square::<V>(from, to, rows.len(), columns.len());
                    }
                }
            }
        }
    }
}

impl Transpose {
    #[inline(always)]
    unsafe fn square<V: Vector>(
        &self,
        from: *const f32,
        to: *mut f32,
        rows: usize,
        columns: usize,
    ) {
        // What is read a few squares from now: further along a wide rectangle, or down a narrow one.
        let ahead = if self.columns > 8 * MAX_LANES {
            4 * MAX_LANES
        } else {
            2 * MAX_LANES * self.from_stride
        };
        // SAFETY: only `rows` by `columns` elements are touched, which the caller promises.
        unsafe {
            let mut square = [V::splat(0.0); MAX_LANES];
            unroll!(row < V::LANES, 16 => if row < rows {
                let from = from.add(row * self.from_stride);
                prefetch(from.wrapping_add(ahead));
                square[row] = V::load_up_to(from, columns);
            });
            V::transpose(&mut square);
            unroll!(column < V::LANES, 16 => if column < columns {
                square[column].store_up_to(to.add(column * self.to_stride), rows);
            });
        }
    }
}

/// Copies `rows` rows of `len` elements. Each side is a first row and a stride.
///
/// # Safety
///
/// The processor has `V`, and the rectangles are valid and apart.
#[inline(always)]
pub unsafe fn copy_rows<V: Vector>(
    (from, from_stride): (*const f32, usize),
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
                    prefetch(from.wrapping_add(COPY_AHEAD * from_stride + vector * V::LANES));
                    V::load(from.add(vector * V::LANES)).store(to.add(vector * V::LANES));
                }
                continue;
            }
            for lanes in blocks(0..len, V::LANES) {
                let vector = V::load_up_to(from.add(lanes.start), lanes.len());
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
    pub fn transpose(&self, [rows, columns]: [usize; 2], from: &[f32], to: &mut [f32]) {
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
                    from: from[matrix + column..].as_ptr(),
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
