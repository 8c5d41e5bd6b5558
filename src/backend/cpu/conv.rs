//! What the three passes of a convolution share: their checks, workspace and NCHW staging.

use super::source::{is_narrow, room_for};
use super::winograd::Form;
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::{Conv2d, Layout};
use crate::tensor::Float;

impl Cpu<'_> {
    /// The workspace that any pass of this convolution needs, in elements.
    pub fn conv2d_workspace(&self, op: &Conv2d) -> usize {
        self.workspace_len(staged_len(op) + self.own_len(op))
    }

    /// Checks the lengths of X, W and Y or their gradients, and shares out the workspace.
    pub(super) fn prepare_conv<T: Float>(
        &mut self,
        name: &str,
        op: &Conv2d,
        [input, weight, output]: [usize; 3],
        bias: Option<usize>,
    ) -> Result<(Pass<'_>, Option<Tensors<'_, T>>)> {
        checks::conv2d(name, op, [input, weight, output], bias)?;
        let own_len = self.own_len(op);
        let (engine, scratch, extra) = self.prepare(staged_len(op) + own_len)?;
        let (own, staged) = extra.split_at_mut(own_len);
        let staged = (op.layout == Layout::Nchw).then(|| {
            let (inputs, rest) = staged.split_at_mut(input);
            let (outputs, weight) = rest.split_at_mut(output);
            Tensors { input: room_for(inputs, input), weight, output: room_for(outputs, output) }
        });
        Ok((Pass { op: *op, engine, scratch, own }, staged))
    }

    /// A depthwise pass keeps a transposed weight, or two sets of sums for one in each thread.
    fn own_len(&self, op: &Conv2d) -> usize {
        if op.is_depthwise() {
            self.threads() * 2 * op.weight_len()
        } else {
            self.engine.winograd_len(op)
        }
    }
}

/// One pass over channels-last tensors whose lengths have been checked.
pub struct Pass<'a> {
    pub op: Conv2d,
    pub engine: &'a Engine,
    pub scratch: &'a mut [f32],
    /// For a depthwise pass, or for Winograd's method.
    pub own: &'a mut [f32],
}

impl Pass<'_> {
    /// The form of Winograd's method that computes this pass on `T`s, if any does.
    pub fn winograd<T: Float>(&self) -> Option<Form> {
        if is_narrow::<T>() { None } else { self.engine.winograd.form(&self.op) }
    }
}

/// Room for channels-last copies of an NCHW caller's tensors.
pub struct Tensors<'a, T> {
    pub input: &'a mut [T],
    pub weight: &'a mut [f32],
    pub output: &'a mut [T],
}

fn staged_len(op: &Conv2d) -> usize {
    match op.layout {
        Layout::Nhwc => 0,
        Layout::Nchw => op.input_len() + op.weight_len() + op.output_len(),
    }
}

impl Engine {
    pub fn to_channels_last<T: Float>(&self, [_, c, h, w]: [usize; 4], from: &[T], to: &mut [T]) {
        self.transpose([c, h * w], from, to);
    }

    pub fn to_channels_first<T: Float>(&self, [_, c, h, w]: [usize; 4], from: &[T], to: &mut [T]) {
        self.transpose([h * w, c], from, to);
    }
}
