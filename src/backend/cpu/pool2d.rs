//! Max and average pools, and their gradients.
//!
//! Vectors lie along the channels, threads share the rows, and each element of a result is written
//! once. No indices are stored: the way back finds each window's winner again. Memory bounds the
//! speed, unless windows overlap by much.

use std::ops::Range;

use super::channels::{lanewise, vectors};
use super::isa::Kernel;
use super::pool::{Shared, share};
use super::vector::{Vector, unroll};
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::{Pool2d, PoolAxis, PoolKind};
use crate::tensor::Float;

impl Cpu<'_> {
    /// Pools each window of `x`. [`Pool2d`] has an example.
    pub fn pool2d_forward<T: Float>(&mut self, op: &Pool2d, x: &[T], y: &mut [T]) -> Result<()> {
        checks::pool2d_forward(op, [x.len(), y.len()])?;
        let way = if op.kind == PoolKind::Max { Way::Max } else { Way::Mean };
        // SAFETY: the lengths are checked.
        unsafe { self.engine.pool2d(op, way, [x, &[]], y) };
        Ok(())
    }

    /// Writes the gradient of a pool's input. Only a max pool reads `x`.
    pub fn pool2d_backward<T: Float>(
        &mut self,
        op: &Pool2d,
        x: &[T],
        dy: &[T],
        dx: &mut [T],
    ) -> Result<()> {
        checks::pool2d_backward(op, [x.len(), dy.len(), dx.len()])?;
        let way = match op.kind {
            PoolKind::Max if op.overlaps() => Way::MaxBackByPairs,
            PoolKind::Max => Way::MaxBack,
            _ => Way::MeanBack,
        };
        // SAFETY: the lengths are checked.
        unsafe { self.engine.pool2d(op, way, [x, dy], dx) };
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Way {
    Max,
    Mean,
    /// For windows that do not overlap: each writes all of its cell.
    MaxBack,
    /// Each 2 × 2 pixels judge every window that touches them.
    MaxBackByPairs,
    /// Each pixel gathers from the windows that hold it.
    MeanBack,
}

impl Way {
    /// The places that it visits along an axis.
    fn places(self, axis: PoolAxis) -> usize {
        match self {
            Self::Max | Self::Mean | Self::MaxBack => axis.output,
            Self::MaxBackByPairs => axis.pairs(),
            Self::MeanBack => axis.input,
        }
    }
}

impl Engine {
    /// # Safety
    ///
    /// The tensors that this way uses have the operation's lengths.
    unsafe fn pool2d<T: Float>(&self, op: &Pool2d, way: Way, [x, dy]: [&[T]; 2], result: &mut [T]) {
        let (axes, result) = (op.axes(), Shared(result.as_mut_ptr()));
        let lines = op.batch * way.places(axes[0]);
        let parts = self.stream_parts(op.input_len().max(op.output_len()));
        self.pool.run(parts, &|part| {
            let (lines, result) = (share(lines, 1, parts, part), result.get());
            // SAFETY: the caller's promise. No two places write the same element.
            unsafe { self.isa.run(Lines { op, way, axes, lines, x, dy, result }) }
        });
    }
}

/// Rows and columns of one image.
type Area = [Range<usize>; 2];

/// Some rows of places, counted through the batch. The tensors have the operation's lengths.
///
/// Its unsafe methods also need a processor with `V`, and a place that exists.
struct Lines<'a, T> {
    op: &'a Pool2d,
    way: Way,
    axes: [PoolAxis; 2],
    lines: Range<usize>,
    x: &'a [T],
    dy: &'a [T],
    result: *mut T,
}

impl<T: Float> Kernel for Lines<'_, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let [rows, columns] = self.axes.map(|axis| self.way.places(axis));
        for line in self.lines.clone() {
            let (image, row) = (line / rows, line % rows);
            for column in 0..columns {
                // SAFETY: the kernel's conditions.
                unsafe {
                    match self.way {
                        Way::Max => self.max::<V>(image, [row, column]),
                        Way::Mean => self.mean::<V>(image, [row, column]),
                        Way::MaxBack => self.max_back::<V>(image, [row, column]),
                        Way::MaxBackByPairs => self.max_back_by_pairs::<V>(image, [row, column]),
                        Way::MeanBack => self.mean_back::<V>(image, [row, column]),
                    }
                }
            }
        }
    }
}

impl<T: Float> Lines<'_, T> {
    #[inline(always)]
    fn window(&self, [row, column]: [usize; 2]) -> Area {
        [self.axes[0].window(row), self.axes[1].window(column)]
    }

    #[inline(always)]
    fn readers(&self, [rows, columns]: Area) -> Area {
        [self.axes[0].readers(rows), self.axes[1].readers(columns)]
    }

    /// What a window's sum is divided by.
    #[inline(always)]
    fn divisor(&self, place: [usize; 2]) -> f32 {
        let own = || self.window(place).iter().map(Range::len).product();
        self.op.divisor().unwrap_or_else(own) as f32
    }

    /// A pixel's number in its image.
    #[inline(always)]
    fn pixel(&self, [row, column]: [usize; 2]) -> usize {
        row * self.op.input[1] + column
    }

    /// Where a pixel starts in the input.
    #[inline(always)]
    fn input(&self, image: usize, pixel: usize) -> usize {
        (image * self.op.input[0] * self.op.input[1] + pixel) * self.op.channels
    }

    /// Where a pixel starts in the output.
    #[inline(always)]
    fn output(&self, image: usize, [row, column]: [usize; 2]) -> usize {
        ((image * self.op.output[0] + row) * self.op.output[1] + column) * self.op.channels
    }

    /// The first of a window's largest values, or its last NaN, and the bits of that pixel's number.
    #[inline(always)]
    unsafe fn winners<V: Vector>(
        &self,
        image: usize,
        area: &Area,
        at: usize,
        lanes: usize,
    ) -> [V; 2] {
        let choose =
            |[x, best, new, old]: [f32; 4]| if (x > best) | x.is_nan() { new } else { old };
        // SAFETY: a window lies in its image.
        unsafe {
            let mut best = V::splat(f32::NEG_INFINITY);
            let mut winner = name(self.pixel([area[0].start, area[1].start]));
            for row in area[0].clone() {
                for column in area[1].clone() {
                    let pixel = self.pixel([row, column]);
                    let x =
                        V::load_up_to(self.x.as_ptr().add(self.input(image, pixel) + at), lanes);
                    winner = lanewise([x, best, name(pixel), winner], choose);
                    best = lanewise([x, best, x, best], choose);
                }
            }
            [best, winner]
        }
    }

    #[inline(always)]
    unsafe fn max<V: Vector>(&self, image: usize, place: [usize; 2]) {
        let (window, to) = (self.window(place), self.output(image, place));
        vectors::<V>(
            self.op.channels,
            #[inline(always)]
            // SAFETY: passed on to the caller.
            |at, lanes| unsafe {
                let [best, _] = self.winners::<V>(image, &window, at, lanes);
                best.store_up_to(self.result.add(to + at), lanes);
            },
        );
    }

    #[inline(always)]
    unsafe fn max_back<V: Vector>(&self, image: usize, place: [usize; 2]) {
        let (window, from) = (self.window(place), self.output(image, place));
        let [rows, columns] = [self.axes[0].cell(place[0]), self.axes[1].cell(place[1])];
        vectors::<V>(
            self.op.channels,
            #[inline(always)]
            // SAFETY: passed on to the caller. A cell lies in its image.
            |at, lanes| unsafe {
                let [_, winner] = self.winners::<V>(image, &window, at, lanes);
                let dy = V::load_up_to(self.dy.as_ptr().add(from + at), lanes);
                for row in rows.clone() {
                    for column in columns.clone() {
                        let pixel = self.pixel([row, column]);
                        let to = self.result.add(self.input(image, pixel) + at);
                        reward(winner, pixel, dy).store_up_to(to, lanes);
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn max_back_by_pairs<V: Vector>(&self, image: usize, place: [usize; 2]) {
        let own = [self.axes[0].pair(place[0]), self.axes[1].pair(place[1])];
        // A pair that has only one pixel names it twice.
        let end = |axis: usize, last: usize| [own[axis].start, own[axis].end - 1][last];
        let pixels = [0, 1, 2, 3].map(|i| self.pixel([end(0, i / 2), end(1, i % 2)]));
        let [rows, columns] = self.readers(own);
        vectors::<V>(
            self.op.channels,
            #[inline(always)]
            // SAFETY: passed on to the caller. Readers lie in the output.
            |at, lanes| unsafe {
                let mut dx = [V::splat(0.0); 4];
                for row in rows.clone() {
                    for column in columns.clone() {
                        let window = self.window([row, column]);
                        let [_, winner] = self.winners::<V>(image, &window, at, lanes);
                        let from = self.output(image, [row, column]) + at;
                        let dy = V::load_up_to(self.dy.as_ptr().add(from), lanes);
                        unroll!(i < 4, 4 => dx[i] = dx[i].add(reward(winner, pixels[i], dy)));
                    }
                }
                unroll!(i < 4, 4 => {
                    dx[i].store_up_to(self.result.add(self.input(image, pixels[i]) + at), lanes);
                });
            },
        );
    }

    #[inline(always)]
    unsafe fn mean<V: Vector>(&self, image: usize, place: [usize; 2]) {
        let ([rows, columns], to) = (self.window(place), self.output(image, place));
        let divisor = self.divisor(place);
        vectors::<V>(
            self.op.channels,
            #[inline(always)]
            // SAFETY: passed on to the caller. A window lies in its image.
            |at, lanes| unsafe {
                let mut total = V::splat(0.0);
                for row in rows.clone() {
                    // Each row is summed by itself, so that rounding grows slowly with the window.
                    let mut sum = V::splat(0.0);
                    for column in columns.clone() {
                        let from = self.input(image, self.pixel([row, column])) + at;
                        sum = sum.add(V::load_up_to(self.x.as_ptr().add(from), lanes));
                    }
                    total = total.add(sum);
                }
                total.div(V::splat(divisor)).store_up_to(self.result.add(to + at), lanes);
            },
        );
    }

    #[inline(always)]
    unsafe fn mean_back<V: Vector>(&self, image: usize, [row, column]: [usize; 2]) {
        let [rows, columns] = self.readers([row..row + 1, column..column + 1]);
        let to = self.input(image, self.pixel([row, column]));
        // Most pixels have one reader, whose share is found only once.
        let first = [rows.start, columns.start];
        let first_share = self.divisor(first).recip();
        vectors::<V>(
            self.op.channels,
            #[inline(always)]
            // SAFETY: passed on to the caller. Readers lie in the output.
            |at, lanes| unsafe {
                let mut dx = V::splat(0.0);
                for row in rows.clone() {
                    for column in columns.clone() {
                        let place = [row, column];
                        let share =
                            if place == first { first_share } else { self.divisor(place).recip() };
                        let from = self.dy.as_ptr().add(self.output(image, place) + at);
                        dx = V::load_up_to(from, lanes).mul_add(V::splat(share), dx);
                    }
                }
                dx.store_up_to(self.result.add(to + at), lanes);
            },
        );
    }
}

/// A pixel's number as the bits of every lane. They are only ever chosen and compared as bits.
#[inline(always)]
unsafe fn name<V: Vector>(pixel: usize) -> V {
    // SAFETY: passed on to the caller.
    unsafe { V::splat(f32::from_bits(pixel as u32)) }
}

/// `dy` in the lanes where this pixel has won, and 0 in the others.
#[inline(always)]
unsafe fn reward<V: Vector>(winner: V, pixel: usize, dy: V) -> V {
    let choose = |[winner, dy]: [f32; 2]| if winner.to_bits() == pixel as u32 { dy } else { 0.0 };
    // SAFETY: passed on to the caller.
    unsafe { lanewise([winner, dy], choose) }
}
