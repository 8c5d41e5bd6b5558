//! Channels-last images cut into tiles, on their way to the points and back.

use std::marker::PhantomData;
use std::ops::Range;

use super::super::isa::Kernel;
use super::super::pool::blocks;
use super::super::vector::Vector;
use super::lines::{Line, Output, square};
use super::points::{Stack, WIDTH, Wanted};
use crate::backend::window::Position;

/// Images under a grid of tiles.
#[derive(Clone, Copy)]
pub struct Images {
    pub data: *const f32,
    pub size: [usize; 2],
    pub channels: usize,
    /// The first tile's corner, which is negative in the padding.
    pub origin: [isize; 2],
    /// The tiles down and across each image, and the pixels between them.
    pub grid: [usize; 2],
    pub step: usize,
}

/// The square of pixels at one tile.
struct Square {
    /// Its corner's first channel, which need not be in the image.
    corner: *const f32,
    /// Between its rows and its columns.
    strides: [usize; 2],
    /// A byte for each row, with a bit for each column that is in the image.
    inside: u64,
}

impl Square {
    #[inline(always)]
    fn pixel(&self, row: usize, column: usize) -> Option<*const f32> {
        let pixel = self.corner.wrapping_add(row * self.strides[0] + column * self.strides[1]);
        (self.inside >> (8 * row + column) & 1 == 1).then_some(pixel)
    }
}

impl Images {
    #[inline(always)]
    fn square(&self, tile: Position, side: usize) -> Square {
        let top = self.origin[0] + (tile.y * self.step) as isize;
        let left = self.origin[1] + (tile.x * self.step) as isize;
        let (mut rows, mut columns) = (0, 0);
        for at in 0..side {
            rows |= u64::from(((top + at as isize) as usize) < self.size[0]) << (8 * at);
            columns |= u64::from(((left + at as isize) as usize) < self.size[1]) << at;
        }
        let pixel = ((tile.image * self.size[0]) as isize + top) * self.size[1] as isize + left;
        Square {
            corner: self.data.wrapping_offset(pixel * self.channels as isize),
            strides: [self.size[1] * self.channels, self.channels],
            inside: rows * columns,
        }
    }

    /// The pixels before a tile, as if tiles took whole lines in turn.
    fn pixels_before(&self, tile: usize) -> usize {
        let Position { image, y, x } = Position::at(tile, self.grid);
        let (top, [height, width]) = ((y * self.step).min(self.size[0]), self.size);
        (image * height + top) * width + (x * self.step).min(width) * self.step.min(height - top)
    }

    /// About what these tiles touch of one stack's channels, from `channel` on.
    pub fn wanted(&self, tiles: &Range<usize>, channel: usize) -> Wanted {
        let [start, end] = [tiles.start, tiles.end].map(|tile| self.pixels_before(tile));
        let first = self.data.wrapping_add(start * self.channels + channel);
        Wanted { first, stride: self.channels, runs: end.saturating_sub(start) }
    }

    /// The same for every channel.
    pub fn all_wanted(&self, tiles: &Range<usize>) -> Wanted {
        let Wanted { first, runs, .. } = self.wanted(tiles, 0);
        Wanted { first, stride: WIDTH, runs: runs * self.channels / WIDTH }
    }
}

/// Transforms some channels of some tiles into stacks that have a row for each tile.
pub struct Spread<'a, L> {
    images: &'a Images,
    tiles: Range<usize>,
    channels: Range<usize>,
    to: Stack,
    line: PhantomData<L>,
}

impl<'a, L> Spread<'a, L> {
    pub fn new(images: &'a Images, tiles: Range<usize>, channels: Range<usize>, to: Stack) -> Self {
        Self { images, tiles, channels, to, line: PhantomData }
    }
}

impl<L: Line> Kernel for Spread<'_, L> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let mut tile = Position::at(self.tiles.start, self.images.grid);
        for row in 0..self.tiles.len() {
            let pixels = self.images.square(tile, L::FROM);
            for lanes in blocks(self.channels.clone(), V::LANES) {
                let to = self.to.at(row, lanes.start - self.channels.start);
                // SAFETY: only pixels in the image are read, and the caller promises the stacks.
                unsafe {
                    square::<V, L>(
                        #[inline(always)]
                        |y, x| match pixels.pixel(y, x) {
                            Some(from) => V::load_up_to(from.add(lanes.start), lanes.len()),
                            None => V::splat(0.0),
                        },
                        #[inline(always)]
                        |y, x, value| value.store(to.point(y * L::TO + x)),
                    );
                }
            }
            tile.advance(1, self.images.grid);
        }
    }
}

/// Transforms one stack into some channels of some tiles, and adds any bias.
pub struct Collect<'a, const N: usize> {
    pub from: Stack,
    /// Their data came from a mutable slice.
    pub images: &'a Images,
    pub tiles: Range<usize>,
    pub channels: Range<usize>,
    pub bias: Option<&'a [f32]>,
}

impl<const N: usize> Kernel for Collect<'_, N> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let mut tile = Position::at(self.tiles.start, self.images.grid);
        for row in 0..self.tiles.len() {
            let pixels = self.images.square(tile, N - 2);
            for lanes in blocks(self.channels.clone(), V::LANES) {
                let from = self.from.at(row, lanes.start - self.channels.start);
                // SAFETY: only pixels in the image are written, and the caller promises the stack.
                unsafe {
                    let bias = match self.bias {
                        Some(bias) => V::load_up_to(bias[lanes.clone()].as_ptr(), lanes.len()),
                        None => V::splat(0.0),
                    };
                    square::<V, Output<N>>(
                        #[inline(always)]
                        |y, x| V::load(from.point(y * N + x)),
                        #[inline(always)]
                        |y, x, value| {
                            if let Some(to) = pixels.pixel(y, x) {
                                let to = to.add(lanes.start).cast_mut();
                                value.add(bias).store_up_to(to, lanes.len());
                            }
                        },
                    );
                }
            }
            tile.advance(1, self.images.grid);
        }
    }
}
