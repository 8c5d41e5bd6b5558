//! The stride phases of a convolution's input gradient.
//!
//! With stride `s`, a pixel is under only those taps that agree with its position modulo `s`. So
//! the pixels are split into `s × s` phases. Each phase is a stride-1 convolution of dY with its own
//! few taps, written to its own lattice of dX, and no inserted zero is ever multiplied.

use super::window::{Axis, Window};
use crate::ops::Conv2d;

/// The pixels of dX that have one position modulo the stride.
#[derive(Clone, Copy)]
pub struct Phase {
    /// Over dY. It may have no taps, and then the phase's gradient is 0.
    pub window: Window,
    /// The filter's tap under the window's first, and how that moves with its others: backwards.
    pub first_tap: usize,
    pub tap_strides: [isize; 2],
    /// The lattice: its first pixel, and the pixels between its images, rows and columns.
    pub first_pixel: usize,
    pub pixel_steps: [usize; 3],
}

impl Phase {
    /// Phases that cover dX once. None has more pixels than the first.
    pub fn all(op: Conv2d) -> impl Iterator<Item = Self> + Clone {
        let along = move |axis: usize| {
            (0..op.stride[axis].min(op.input[axis]))
                .map(move |offset| AxisPhase::new(&op, axis, offset))
        };
        let [height, width] = op.input;
        along(0).flat_map(move |down| {
            along(1).map(move |across| Self {
                window: Window {
                    images: op.batch,
                    down: down.axis,
                    across: across.axis,
                    channels: op.out_channels / op.groups,
                    pixel_stride: op.out_channels,
                },
                first_tap: down.last_tap * op.kernel[1] + across.last_tap,
                tap_strides: [down.period * op.kernel[1], across.period]
                    .map(|taps| -(taps as isize)),
                first_pixel: down.offset * width + across.offset,
                pixel_steps: [
                    height * width,
                    op.stride[0].min(height) * width,
                    op.stride[1].min(width),
                ],
            })
        })
    }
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
