//! `dX[pixel, in] = Σ dY[windows over that pixel, out] · W[out, tap, in]`.
//!
//! With stride `s`, a pixel is under only those taps that agree with its position modulo `s`. So
//! the pixels are split into `s × s` phases. Each phase is a stride-1 convolution of dY with its own
//! few taps, written to its own lattice of dX, and no inserted zero is ever multiplied.

use super::Cpu;
use super::conv::{Pass, is_depthwise};
use super::product::{Epilogue, Lhs, Operand, Output, Product, Rhs, Rows};
use super::window::{Axis, Window};
use crate::Result;
use crate::ops::Conv2d;

impl Cpu<'_> {
    /// Writes the gradient of a convolution's input to `dx`, given that of its output.
    ///
    /// ```
    /// use gradwire::{Cpu, ops::Conv2d};
    ///
    /// let op = Conv2d::builder([1, 1, 1, 3], 1, [1, 2]).build()?;
    /// let mut dx = [0.0; 3];
    /// Cpu::new(1)?.conv2d_input_gradient(&op, &[1.0, 1.0], &[1.0, 10.0], &mut dx)?;
    /// assert_eq!(dx, [1.0, 11.0, 10.0]);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn conv2d_input_gradient(
        &mut self,
        op: &Conv2d,
        dy: &[f32],
        weight: &[f32],
        dx: &mut [f32],
    ) -> Result<()> {
        let lens = [dx.len(), weight.len(), dy.len()];
        let (mut pass, staged) = self.prepare_conv("conv2d_input_gradient", op, lens, None)?;
        match staged {
            None => pass.input_gradient(dy, weight, dx),
            Some(staged) => {
                pass.engine.to_channels_last(op.output_shape(), dy, staged.output);
                pass.engine.to_channels_last(op.weight_shape(), weight, staged.weight);
                pass.input_gradient(staged.output, staged.weight, staged.input);
                pass.engine.to_channels_first(op.input_shape(), staged.input, dx);
            }
        }
        Ok(())
    }
}

impl Pass<'_> {
    fn input_gradient(&mut self, dy: &[f32], weight: &[f32], dx: &mut [f32]) {
        let op = self.op;
        if is_depthwise(&op) {
            return self.depthwise_input_gradient(dy, weight, dx);
        }
        let (n, outs) = (op.in_channels / op.groups, op.out_channels / op.groups);
        let filter_len = op.weight_len() / op.out_channels;
        for phase in phases(op) {
            let window = phase.window;
            let product = Product {
                batch: op.groups,
                m: window.rows(),
                n,
                k: window.columns(),
                a: Operand { data: dy.as_ptr(), batch_stride: outs, form: Lhs::Window(window) },
                b: Operand {
                    data: weight[phase.first_tap * n..].as_ptr(),
                    batch_stride: outs * filter_len,
                    form: Rhs::Taps {
                        window,
                        tap_strides: phase.tap_strides.map(|taps| taps * n as isize),
                        channel_stride: filter_len,
                    },
                },
                c: Output {
                    data: dx.as_mut_ptr().wrapping_add(phase.first_element),
                    batch_stride: n,
                    rows: phase.lattice,
                },
                epilogue: Epilogue::scaling(1.0, 0.0),
            };
            // SAFETY: the slices have the operation's lengths, a phase's taps are the filter's, and
            // its lattice is inside dX.
            unsafe { product.run(self.engine, self.scratch) };
        }
    }
}

/// The pixels of dX that have one position modulo the stride.
pub struct Phase {
    /// Over dY. It may have no taps, and then the phase's gradient is 0.
    pub window: Window,
    /// The filter's tap under the window's first, and how that moves with its others: backwards.
    pub first_tap: usize,
    pub tap_strides: [isize; 2],
    pub first_element: usize,
    pub lattice: Rows,
}

pub fn phases(op: Conv2d) -> impl Iterator<Item = Phase> {
    let along = move |axis: usize| {
        (0..op.stride[axis].min(op.input[axis]))
            .map(move |offset| AxisPhase::new(&op, axis, offset))
    };
    let [height, width] = op.input;
    along(0).flat_map(move |down| {
        along(1).map(move |across| Phase {
            window: Window {
                images: op.batch,
                down: down.axis,
                across: across.axis,
                channels: op.out_channels / op.groups,
                pixel_stride: op.out_channels,
            },
            first_tap: down.last_tap * op.kernel[1] + across.last_tap,
            tap_strides: [down.period * op.kernel[1], across.period].map(|taps| -(taps as isize)),
            first_element: (down.offset * width + across.offset) * op.in_channels,
            lattice: Rows::Pixels {
                grid: [down.axis.positions, across.axis.positions],
                strides: [
                    height * width,
                    op.stride[0].min(height) * width,
                    op.stride[1].min(width),
                ]
                .map(|pixels| pixels * op.in_channels),
            },
        })
    })
}

#[derive(Clone, Copy)]
struct AxisPhase {
    offset: usize,
    axis: Axis,
    /// The filter's last tap that reaches this phase, and the taps between those that do.
    last_tap: usize,
    period: usize,
}

impl AxisPhase {
    /// Pixel `offset + i·stride` is under `tap` of output `i + (offset + padding − tap·dilation) /
    /// stride`, wherever that divides.
    fn new(op: &Conv2d, axis: usize, offset: usize) -> Self {
        let (stride, dilation) = (op.stride[axis], op.dilation[axis]);
        let reach = |tap: usize| (offset + op.padding[axis]) as isize - (tap * dilation) as isize;
        let mut taps = (0..op.kernel[axis]).rev().filter(|&tap| reach(tap) % stride as isize == 0);
        let count = taps.clone().count();
        let last_tap = taps.next().unwrap_or(0);
        let period = taps.next().map_or(0, |tap| last_tap - tap);
        let axis = Axis {
            size: op.output[axis],
            positions: (op.input[axis] - offset).div_ceil(stride),
            step: 1,
            origin: reach(last_tap) / stride as isize,
            taps: count,
            tap_step: (period * dilation / stride).max(1),
        };
        Self { offset, axis, last_tap, period }
    }
}
