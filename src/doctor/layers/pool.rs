//! Jobs for the pools. The reference scatters each window's gradient, where the kernels gather.

use super::{Layer, at, expect};
use crate::doctor::job::{Job, Tensor};
use crate::doctor::maker::Maker;
use crate::ops::{Pool2d, PoolKind};

/// Of a sum with independent signs and its quotient, in ε of the summed sizes of its terms.
const ROUNDINGS: f64 = 4.0;

/// A window's rows or columns in the input, as PyTorch's documentation gives them.
fn taps(op: &Pool2d, axis: usize, place: usize) -> Vec<usize> {
    let (input, output) = (op.input[axis], op.output[axis]);
    if op.kind == PoolKind::AdaptiveAverage {
        return (place * input / output..((place + 1) * input).div_ceil(output)).collect();
    }
    let padded = (0..op.kernel[axis]).map(|tap| place * op.stride[axis] + tap);
    padded.filter_map(|tap| tap.checked_sub(op.padding[axis])).filter(|&tap| tap < input).collect()
}

impl Maker<'_> {
    /// Both ways. A max pool's input has many ties, and some infinities and NaN.
    pub fn pool(&mut self, op: Pool2d) -> Vec<Job> {
        let (mut x, dy) =
            (self.activation("x", op.input_len()), self.activation("dy", op.output_len()));
        if op.kind == PoolKind::Max {
            x = x.map(|value| match (value * 64.0).round() {
                64.0 => f32::NAN,
                63.0 => f32::INFINITY,
                ..-32.0 => f32::NEG_INFINITY,
                _ => (value * 8.0).round() + 0.5,
            });
        }
        let (mut y, mut dx) = (Vec::new(), vec![[0.0; 2]; op.input_len()]);
        let mut give = |index: usize, term: f64| {
            dx[index] = [dx[index][0] + term, dx[index][1] + ROUNDINGS * term.abs()];
        };
        let ([height, width], [rows, columns]) = (op.input, op.output);
        for place in 0..op.batch * rows * columns {
            let (image, across) = (place / (rows * columns), taps(&op, 1, place % columns));
            let starts = taps(&op, 0, place / columns % rows).into_iter().flat_map(|row| {
                across
                    .iter()
                    .map(move |column| ((image * height + row) * width + column) * op.channels)
            });
            let starts: Vec<_> = starts.collect();
            for channel in 0..op.channels {
                let (window, dy) = (starts.iter().map(|start| start + channel), at(&dy, y.len()));
                if op.kind == PoolKind::Max {
                    let winner = winner(&x, window);
                    y.push([at(&x, winner), 0.0]);
                    give(winner, dy);
                    continue;
                }
                let is_padded = op.kind == PoolKind::Average;
                let area =
                    if is_padded { op.kernel[0] * op.kernel[1] } else { starts.len() } as f64;
                let terms = window.clone().map(|index| at(&x, index) / area);
                y.push([terms.clone().sum(), ROUNDINGS * terms.map(f64::abs).sum::<f64>()]);
                window.for_each(|index| give(index, dy / area));
            }
        }
        let (y, dx) =
            ((self.result("y", y.len()), expect(y)), (self.result("dx", dx.len()), expect(dx)));
        vec![
            Layer::PoolForward(op).job(vec![x.clone()], [y]),
            Layer::PoolBackward(op).job(vec![x, dy], [dx]),
        ]
    }
}

/// The last NaN, or else the first of the largest values.
fn winner(x: &Tensor, mut window: impl Iterator<Item = usize> + Clone) -> usize {
    let largest = window.clone().map(|index| at(x, index)).fold(f64::NEG_INFINITY, f64::max);
    let last_nan = window.clone().filter(|&index| at(x, index).is_nan()).last();
    last_nan
        .or_else(|| window.find(|&index| at(x, index) == largest))
        .expect("a window has a pixel")
}
