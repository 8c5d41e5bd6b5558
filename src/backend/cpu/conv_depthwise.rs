//! The three passes of a convolution that filters each channel by itself.
//!
//! These are direct: a vector holds neighbouring channels of one pixel, and the weight is transposed
//! to `[tap, channel]` to match. Threads share the pixels. Loads bound the speed.

use std::ops::Range;

use super::column_sums::{BLOCK_ROWS, add_to};
use super::conv::Pass;
use super::conv_dgrad::lattice;
use super::isa::Kernel;
use super::pool::{Shared, blocks, share};
use super::product::{Output, Rows};
use super::vector::Vector;
use crate::backend::phase::Phase;
use crate::backend::window::{Position, Window};
use crate::ops::Parameters;
use crate::tensor::Float;

impl Pass<'_> {
    pub fn depthwise_forward<T: Float>(
        &mut self,
        x: &[T],
        parameters: Parameters<&[f32]>,
        y: &mut [T],
    ) {
        let (channels, kernel_width) = (self.op.groups, self.op.kernel[1]);
        let filter = Filter {
            window: Window::over_input(&self.op),
            from: x,
            weight: self.taps_first::<T>(parameters.weight),
            first_tap: 0,
            tap_strides: [kernel_width as isize, 1],
            bias: parameters.bias,
            to: Shared(y.as_mut_ptr()),
            rows: Rows::Strided(channels),
        };
        filter.apply(self);
    }

    pub fn depthwise_input_gradient<T: Float>(&mut self, dy: &[T], weight: &[f32], dx: &mut [T]) {
        let weight = self.taps_first::<T>(weight);
        for phase in Phase::all(self.op) {
            let filter = Filter {
                window: phase.window,
                from: dy,
                weight,
                first_tap: phase.first_tap,
                tap_strides: phase.tap_strides,
                bias: None,
                to: Shared(dx.as_mut_ptr().wrapping_add(phase.first_pixel * self.op.in_channels)),
                rows: lattice(&self.op, &phase),
            };
            filter.apply(self);
        }
    }

    pub fn depthwise_weight_gradient<T: Float>(
        &mut self,
        x: &[T],
        dy: &[T],
        dw: &mut [f32],
        add: bool,
    ) {
        let (engine, window) = (self.engine, Window::over_input(&self.op));
        let (channels, taps) = (window.pixel_stride, window.columns());
        let parts = engine.stream_parts(dy.len().saturating_mul(taps));
        let sums = &mut self.own[..parts * 2 * dw.len()];
        engine.pool.split(parts, parts, [&mut *sums], |part, _, [both]| {
            let (total, sums) = both.split_at_mut(taps * channels);
            total.fill(0.0);
            for pixels in blocks(share(window.rows(), 1, parts, part), BLOCK_ROWS) {
                sums.fill(0.0);
                // SAFETY: the pass checked X and dY, and `sums` is as long as the weight.
                unsafe { engine.isa.run(Correlate { window: &window, x, dy, pixels, sums }) };
                add_to(total, &*sums);
            }
        });
        engine.pool.split(1, 1, [dw], |_, _, [dw]| {
            for (index, dw) in dw.iter_mut().enumerate() {
                let first = index % taps * channels + index / taps;
                let sum: f32 = sums[first..].iter().step_by(2 * taps * channels).sum();
                *dw = if add { *dw + sum } else { sum };
            }
        });
    }

    /// Transposes the weight into the workspace, and rounds it to `T`.
    fn taps_first<T: Float>(&mut self, weight: &[f32]) -> Shared {
        let (channels, transposed) = (self.op.groups, &mut self.own[..weight.len()]);
        self.engine.transpose([channels, weight.len() / channels], weight, transposed);
        transposed.iter_mut().for_each(|weight| *weight = T::from_f32(*weight).to_f32());
        Shared(transposed.as_mut_ptr())
    }
}

/// A window's taps, weighted and summed channel by channel.
struct Filter<'a, T> {
    window: Window,
    from: &'a [T],
    weight: Shared,
    first_tap: usize,
    tap_strides: [isize; 2],
    bias: Option<&'a [f32]>,
    to: Shared<T>,
    rows: Rows,
}

impl<T: Float> Filter<'_, T> {
    fn apply(&self, pass: &Pass<'_>) {
        let (engine, window) = (pass.engine, &self.window);
        let loads = (window.rows() * window.pixel_stride).saturating_mul(window.columns());
        let parts = engine.stream_parts(loads);
        engine.pool.run(parts, &|part| {
            // SAFETY: the pass checked every length, and each thread writes its own pixels.
            unsafe { engine.isa.run((self, share(window.rows(), 1, parts, part))) };
        });
    }
}

impl<T: Float> Kernel for (&Filter<'_, T>, Range<usize>) {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let (filter, pixels) = self;
        let (window, channels) = (&filter.window, filter.window.pixel_stride);
        let output = Output { data: filter.to.get(), batch_stride: 0, rows: filter.rows };
        for pixel in pixels {
            let at = Position::at(pixel, window.grid());
            let (down, across) = (window.down.taps_inside(at.y), window.across.taps_inside(at.x));
            let to = output.row(pixel);
            for lanes in blocks(0..channels, V::LANES) {
                // SAFETY: only taps inside the image are read, and only this pixel is written.
                unsafe {
                    let load = |row: *const f32| row.add(lanes.start);
                    let mut sum = match filter.bias {
                        Some(bias) => V::load_up_to(load(bias.as_ptr()), lanes.len()),
                        None => V::splat(0.0),
                    };
                    for y in down.clone() {
                        for x in across.clone() {
                            let [down, across] = filter.tap_strides;
                            let tap =
                                filter.first_tap as isize + y as isize * down + x as isize * across;
                            let weight = load(filter.weight.get().add(tap as usize * channels));
                            let value = filter.from.as_ptr().offset(window.offset(at, [y, x]));
                            sum = V::load_up_to(value.add(lanes.start), lanes.len())
                                .mul_add(V::load_up_to(weight, lanes.len()), sum);
                        }
                    }
                    sum.store_up_to(to.add(lanes.start), lanes.len());
                }
            }
        }
    }
}

/// `sums[tap, channel] += dY[pixel, channel] · X[pixel's window, tap, channel]`.
struct Correlate<'a, T> {
    window: &'a Window,
    x: &'a [T],
    dy: &'a [T],
    pixels: Range<usize>,
    sums: &'a mut [f32],
}

impl<T: Float> Kernel for Correlate<'_, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let (window, channels) = (self.window, self.window.pixel_stride);
        for pixel in self.pixels {
            let at = Position::at(pixel, window.grid());
            let across = window.across.taps_inside(at.x);
            for y in window.down.taps_inside(at.y) {
                for x in across.clone() {
                    // SAFETY: the tap is inside the image, and `sums` has a row for every tap.
                    unsafe {
                        let dy = self.dy.as_ptr().add(pixel * channels);
                        let value = self.x.as_ptr().offset(window.offset(at, [y, x]));
                        let sums =
                            self.sums.as_mut_ptr().add((y * window.across.taps + x) * channels);
                        for lanes in blocks(0..channels, V::LANES) {
                            let (start, len) = (lanes.start, lanes.len());
                            V::load_up_to(dy.add(start), len)
                                .mul_add(
                                    V::load_up_to(value.add(start), len),
                                    V::load_up_to(sums.add(start), len),
                                )
                                .store_up_to(sums.add(start), len);
                        }
                    }
                }
            }
        }
    }
}
