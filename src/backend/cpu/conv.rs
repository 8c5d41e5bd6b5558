//! What the three passes of a convolution share: their checks, workspace and NCHW staging.

use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::{Conv2d, Layout};

impl Cpu<'_> {
    /// The workspace that any pass of this convolution needs, in elements.
    pub fn conv2d_workspace(&self, op: &Conv2d) -> usize {
        self.workspace_len(Tensors::staged_len(op) + self.depthwise_len(op))
    }

    /// Checks the lengths of X, W and Y or their gradients, and shares out the workspace.
    pub(super) fn prepare_conv(
        &mut self,
        name: &str,
        op: &Conv2d,
        [input, weight, output]: [usize; 3],
        bias: Option<usize>,
    ) -> Result<(Pass<'_>, Option<Tensors<'_>>)> {
        checks::conv2d(name, op, [input, weight, output], bias)?;
        let depthwise_len = self.depthwise_len(op);
        let (engine, scratch, extra) = self.prepare(Tensors::staged_len(op) + depthwise_len)?;
        let (depthwise, staged) = extra.split_at_mut(depthwise_len);
        let staged = (op.layout == Layout::Nchw).then(|| {
            let (input, rest) = staged.split_at_mut(input);
            let (output, weight) = rest.split_at_mut(output);
            Tensors { input, weight, output }
        });
        Ok((Pass { op: *op, engine, scratch, depthwise }, staged))
    }

    /// A depthwise pass keeps a transposed weight, or two sets of sums for one in each thread.
    fn depthwise_len(&self, op: &Conv2d) -> usize {
        if op.is_depthwise() { self.threads() * 2 * op.weight_len() } else { 0 }
    }
}

/// One pass over channels-last tensors whose lengths have been checked.
pub struct Pass<'a> {
    pub op: Conv2d,
    pub engine: &'a Engine,
    pub scratch: &'a mut [f32],
    pub depthwise: &'a mut [f32],
}

/// Room for channels-last copies of an NCHW caller's tensors.
pub struct Tensors<'a> {
    pub input: &'a mut [f32],
    pub weight: &'a mut [f32],
    pub output: &'a mut [f32],
}

impl Tensors<'_> {
    fn staged_len(op: &Conv2d) -> usize {
        match op.layout {
            Layout::Nhwc => 0,
            Layout::Nchw => op.input_len() + op.weight_len() + op.output_len(),
        }
    }
}

impl Engine {
    pub fn to_channels_last(&self, [_, c, h, w]: [usize; 4], from: &[f32], to: &mut [f32]) {
        self.transpose([c, h * w], from, to);
    }

    pub fn to_channels_first(&self, [_, c, h, w]: [usize; 4], from: &[f32], to: &mut [f32]) {
        self.transpose([h * w, c], from, to);
    }
}
