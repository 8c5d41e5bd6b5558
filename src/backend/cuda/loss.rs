//! Each loss with its gradient and accuracy. The score stays on the device, so nothing waits.

use super::params::{self, BLOCK_ELEMENTS, BLOCK_THREADS, LossParams, LossTotalParams, Tally};
use super::tensor::{WARP, check_sizes};
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::ops::{Loss, Objective};
use crate::tensor::Float;

/// The blocks that a multiprocessor runs at once. Past that, each takes more.
const RESIDENT: usize = 4;

/// What a batch's outputs should be, on a GPU.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Targets<'a> {
    /// One class number for each sample. Only [`Loss::CrossEntropy`] takes these. The host cannot
    /// see them, so one that names no output makes the loss and that sample's gradient NaN.
    Classes(View<'a, u32>),
    /// One value for each output.
    Values(View<'a, f32>),
}

impl Gpu {
    /// Scores `outputs` against `targets`, and writes the loss's gradient if one is wanted.
    ///
    /// `tally` has two elements, to which the two fields of a [`Score`](crate::ops::Score) are added.
    pub fn loss<T: Float>(
        &mut self,
        op: &Objective,
        outputs: View<'_, T>,
        targets: Targets<'_>,
        gradient: Option<ViewMut<'_, T>>,
        tally: ViewMut<'_, f64>,
    ) -> Result<()> {
        checks::loss(op, outputs.len(), gradient.as_ref().map(ViewMut::len))?;
        checks::lens("loss", &[("the tally", tally.len(), 2)])?;
        check_sizes("loss", &[("the number of outputs", op.outputs)])?;
        match targets {
            Targets::Classes(classes) => checks::target_classes(op, classes.len()),
            Targets::Values(values) => checks::target_values(op, values.len()),
        }?;

        let mut call = self.call::<T>(0)?;
        let mut params = LossParams {
            samples: op.samples as u64,
            width: op.outputs as u32,
            outputs: call.input(outputs)?.param(&[]),
            scale: op.terms().recip() as f32,
            partials: call.partials.address,
            tally: Tally { address: call.stream.output(&tally)?, terms: [op.terms(), 1.0] },
            ..LossParams::default()
        };
        match targets {
            Targets::Classes(classes) => params.classes = call.stream.input(classes)?,
            Targets::Values(values) => params.values = call.input(values)?.param(&[]),
        }
        if let Some(gradient) = &gradient {
            params.gradient = call.output(gradient)?.param(&[]);
        }
        let (name, blocks) = match elementwise_kind(op.loss) {
            Some(kind) => {
                (params.kind, params.tally.terms[1]) = (kind, op.outputs as f64);
                ("loss_elementwise", outputs.len().div_ceil(BLOCK_ELEMENTS as usize))
            }
            None => ("loss_cross_entropy", op.samples.div_ceil(BLOCK_THREADS as usize / WARP)),
        };
        let blocks = blocks.min(call.multiprocessors() * RESIDENT);
        let total = LossTotalParams {
            partials: params.partials,
            count: blocks as u32,
            tally: params.tally,
        };
        // SAFETY: the lengths are checked, and the partials have far more than 16 bytes for a block.
        unsafe {
            call.launch(name, blocks, &params)?;
            call.launch("loss_total", usize::from(blocks > 1), &total)
        }
    }
}

fn elementwise_kind(loss: Loss) -> Option<u32> {
    match loss {
        Loss::BceWithLogits => Some(params::LOSS_BCE_WITH_LOGITS),
        Loss::Bce => Some(params::LOSS_BCE),
        Loss::Mse => Some(params::LOSS_MSE),
        Loss::CrossEntropy => None,
    }
}
