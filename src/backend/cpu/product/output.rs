//! Where a product's result goes, and what is done to it on the way.

use std::ops::Range;

use super::super::source::is_narrow;
use super::TILE_ROWS;
use crate::backend::window::Position;
use crate::ops::Activation;
use crate::tensor::Float;

/// The matrix C. The elements of a row are consecutive.
#[derive(Clone, Copy)]
pub struct Output<U = f32> {
    pub data: *mut U,
    pub batch_stride: usize,
    pub rows: Rows,
}

/// Where the rows of C start.
#[derive(Clone, Copy)]
pub enum Rows {
    Strided(usize),
    /// At a lattice of pixels: `grid` in each image, with `strides` between images, lines and pixels.
    Pixels {
        grid: [usize; 2],
        strides: [usize; 3],
    },
}

impl Output {
    /// Room for only a rectangle of C, tightly packed from `first` on.
    pub fn tight(first: *mut f32, rows: &Range<usize>, columns: &Range<usize>) -> Self {
        let data = first.wrapping_sub(rows.start * columns.len() + columns.start);
        Self { data, batch_stride: 0, rows: Rows::Strided(columns.len()) }
    }
}

impl<U: Float> Output<U> {
    /// This same matrix, if it can hold sums as they are.
    #[inline(always)]
    pub fn wide(&self) -> Option<Output> {
        let Self { data, batch_stride, rows } = *self;
        (!is_narrow::<U>()).then_some(Output { data: data.cast(), batch_stride, rows })
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> *mut U {
        self.tile(row..row + 1)[0]
    }

    /// The starts of a tile's rows. Entries past its last row must not be used.
    #[inline(always)]
    pub fn tile(&self, rows: Range<usize>) -> [*mut U; TILE_ROWS] {
        match self.rows {
            Rows::Strided(stride) => {
                std::array::from_fn(|row| self.data.wrapping_add((rows.start + row) * stride))
            }
            Rows::Pixels { grid, strides: [image, line, pixel] } => {
                let mut at = Position::at(rows.start, grid);
                std::array::from_fn(|_| {
                    let offset = at.image * image + at.y * line + at.x * pixel;
                    at.advance(1, grid);
                    self.data.wrapping_add(offset)
                })
            }
        }
    }
}

/// Takes a block's tiles, one row of tiles after another.
pub trait Sink {
    /// Begins a row of tiles, and says where its rows start, at column 0 of the product.
    ///
    /// # Safety
    ///
    /// The rows follow the last call's, whose tiles have all been stored.
    unsafe fn start(&mut self, rows: Range<usize>) -> [*mut f32; TILE_ROWS];

    /// Does whatever is best done a little at a time, between tiles.
    #[inline(always)]
    fn after_tile(&mut self) {}
}

impl Sink for Output {
    #[inline(always)]
    unsafe fn start(&mut self, rows: Range<usize>) -> [*mut f32; TILE_ROWS] {
        self.tile(rows)
    }
}

/// `C = activation(alpha · sum + beta · C + bias)`, applied while the sum is in registers.
#[derive(Clone, Copy)]
pub struct Epilogue {
    pub alpha: f32,
    /// At 0, C is not read.
    pub beta: f32,
    /// One value for each column of each product in the batch.
    pub bias: Option<*const f32>,
    pub activation: Option<Rectifier>,
}

/// The activations that are cheap enough to fuse.
#[derive(Clone, Copy)]
pub enum Rectifier {
    /// Not a slope of 0, which would make NaN of −∞.
    Relu,
    Leaky(f32),
}

impl Rectifier {
    pub fn of(activation: Activation) -> Option<Self> {
        match activation {
            Activation::Relu => Some(Self::Relu),
            Activation::LeakyRelu(slope) => Some(Self::Leaky(slope)),
            Activation::Sigmoid => None,
        }
    }
}

impl Epilogue {
    pub fn scaling(alpha: f32, beta: f32) -> Self {
        Self { alpha, beta, bias: None, activation: None }
    }

    /// The part of this epilogue that belongs to one block of the depth.
    pub fn stage(&self, first: bool, last: bool) -> Self {
        Self {
            alpha: self.alpha,
            beta: if first { self.beta } else { 1.0 },
            bias: self.bias.filter(|_| first),
            activation: self.activation.filter(|_| last),
        }
    }

    /// Finishes one element.
    ///
    /// # Safety
    ///
    /// `c` is valid, and the bias has this column.
    #[inline(always)]
    pub unsafe fn finish(&self, sum: f32, c: *mut f32, column: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            let old = if self.beta == 0.0 { 0.0 } else { self.beta * *c };
            let value = self.alpha * sum + old + self.bias.map_or(0.0, |bias| *bias.add(column));
            *c = match self.activation {
                Some(Rectifier::Relu) if value <= 0.0 => 0.0,
                Some(Rectifier::Leaky(slope)) if value <= 0.0 => value * slope,
                _ => value,
            };
        }
    }
}
