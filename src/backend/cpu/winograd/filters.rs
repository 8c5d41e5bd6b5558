//! Blocks of 3×3 filters, on their way to the points and back.

use std::ops::Range;

use super::super::isa::Kernel;
use super::super::pool::blocks;
use super::super::vector::{MAX_LANES, Vector, unroll};
use super::lines::{Filter, FilterGradient, square};
use super::points::{Stack, Wanted};

const TAPS: usize = 9;

/// At most a stack's channels on each side, of a weight or its gradient, `[out, 3, 3, in]`.
#[derive(Clone)]
pub struct Filters {
    pub data: *const f32,
    pub in_channels: usize,
    pub outs: Range<usize>,
    pub ins: Range<usize>,
}

impl Filters {
    #[inline(always)]
    fn at(&self, out: usize, tap: usize, input: usize) -> *const f32 {
        self.data.wrapping_add((out * TAPS + tap) * self.in_channels + input)
    }

    pub fn wanted(&self) -> Wanted {
        let first = self.at(self.outs.start, 0, self.ins.start);
        Wanted { first, stride: self.in_channels, runs: self.outs.len() * TAPS }
    }
}

/// Transforms filters into a stack with a row for each input channel, as the forward pass needs.
pub struct Forward<const N: usize>(pub Filters, pub Stack);

impl<const N: usize> Kernel for Forward<N> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self(filters, stack) = self;
        // SAFETY: the caller promises the filters, and a stack with a row for each input.
        unsafe {
            let mut taps = [[V::splat(0.0); MAX_LANES]; TAPS];
            for outs in blocks(filters.outs.clone(), V::LANES) {
                for ins in blocks(filters.ins.clone(), V::LANES) {
                    for (tap, transposed) in taps.iter_mut().enumerate() {
                        let mut rows = [V::splat(0.0); MAX_LANES];
                        unroll!(row < V::LANES, 16 => if row < outs.len() {
                            let from = filters.at(outs.start + row, tap, ins.start);
                            rows[row] = V::load_up_to(from, ins.len());
                        });
                        V::transpose(&mut rows);
                        unroll!(row < V::LANES, 16 => transposed[row] = rows[row]);
                    }
                    for (lane, input) in ins.enumerate() {
                        let to =
                            stack.at(input - filters.ins.start, outs.start - filters.outs.start);
                        square::<V, Filter<N>>(
                            #[inline(always)]
                            |y, x| taps[3 * y + x][lane % MAX_LANES],
                            #[inline(always)]
                            |y, x, value| value.store(to.point(y * N + x)),
                        );
                    }
                }
            }
        }
    }
}

/// The same with a row for each output channel and the taps reversed, as the input gradient needs.
pub struct Backward<const N: usize>(pub Filters, pub Stack);

impl<const N: usize> Kernel for Backward<N> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self(filters, stack) = self;
        for (row, out) in filters.outs.clone().enumerate() {
            for ins in blocks(filters.ins.clone(), V::LANES) {
                let to = stack.at(row, ins.start - filters.ins.start);
                // SAFETY: the caller promises the filters, and a stack with a row for each output.
                unsafe {
                    square::<V, Filter<N>>(
                        #[inline(always)]
                        |y, x| V::load_up_to(filters.at(out, 8 - 3 * y - x, ins.start), ins.len()),
                        #[inline(always)]
                        |y, x, value| value.store(to.point(y * N + x)),
                    );
                }
            }
        }
    }
}

/// Transforms a stack with a row for each output channel into the filters' gradient.
pub struct Gradient<const N: usize> {
    pub from: Stack,
    /// Their data came from a mutable slice.
    pub filters: Filters,
    pub add: bool,
}

impl<const N: usize> Kernel for Gradient<N> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { from, filters, add } = self;
        for (row, out) in filters.outs.clone().enumerate() {
            for ins in blocks(filters.ins.clone(), V::LANES) {
                let from = from.at(row, ins.start - filters.ins.start);
                // SAFETY: the caller promises the stack, and that the filters are this thread's.
                unsafe {
                    square::<V, FilterGradient<N>>(
                        #[inline(always)]
                        |y, x| V::load(from.point(y * N + x)),
                        #[inline(always)]
                        |y, x, mut sum| {
                            let to = filters.at(out, 3 * y + x, ins.start).cast_mut();
                            if add {
                                sum = sum.add(V::load_up_to(to, ins.len()));
                            }
                            sum.store_up_to(to, ins.len());
                        },
                    );
                }
            }
        }
    }
}
