//! Adam, AdamW and SGD, as one launch over many tensors.

use std::array;

use super::driver::Launch;
use super::params::{BLOCK_ELEMENTS, BLOCK_THREADS, MOST_TENSORS, OptimizerParams, Trained};
use super::tensor::check_sizes;
use super::{Gpu, Stream, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::ops::{Adam, Optimizer, Rule};

/// One tensor's part in an optimizer's step.
#[derive(Debug)]
pub struct Update<'a> {
    weights: ViewMut<'a, f32>,
    gradients: View<'a, f32>,
    state: ViewMut<'a, f32>,
}

impl<'a> Update<'a> {
    /// `state` has [`Optimizer::state_len`] elements, and is zeros before the first step.
    ///
    /// The step is fastest when each view starts on a multiple of 16 bytes and, for Adam, there
    /// is a multiple of 4 weights.
    pub fn new(
        weights: ViewMut<'a, f32>,
        gradients: View<'a, f32>,
        state: ViewMut<'a, f32>,
    ) -> Self {
        Self { weights, gradients, state }
    }
}

impl Gpu {
    /// Takes one step for all these tensors, with one launch for each 64 of them. If one has a
    /// wrong length, the launches before its own have been queued.
    ///
    /// `pace` holds the step's number, counted from 1, and then the learning rate. They are in
    /// device memory so that every step queues the very same work.
    pub fn update<'a>(
        &mut self,
        op: &Optimizer,
        pace: View<'_, f64>,
        tensors: impl IntoIterator<Item = Update<'a>>,
    ) -> Result<()> {
        queue(self.stream(), op, pace, tensors)
    }
}

/// [`Gpu::update`] on any stream. It takes no scratch memory, so it can run beside other kernels.
pub(super) fn queue<'a>(
    stream: &mut Stream,
    op: &Optimizer,
    pace: View<'_, f64>,
    tensors: impl IntoIterator<Item = Update<'a>>,
) -> Result<()> {
    checks::lens("update", &[("the pace", pace.len(), 2)])?;
    let (name, mut params) = settings(op);
    let mut tensors = tensors.into_iter().fuse();
    loop {
        // The caller's iterator must not run between claiming a buffer and the launch.
        let batch: [_; MOST_TENSORS as usize] = array::from_fn(|_| tensors.next());
        let (mut count, mut blocks) = (0, 0);
        for Update { weights, gradients, state } in batch.into_iter().flatten() {
            let len = weights.len();
            checks::update(op, [len, gradients.len(), state.len()])?;
            let first = stream.output(&state)?;
            let second = first + (len * size_of::<f32>()) as u64;
            params.tensors[count] = Trained {
                weights: stream.output(&weights)?,
                gradients: stream.input(gradients)?,
                first: if state.is_empty() { 0 } else { first },
                second: if state.len() > len { second } else { 0 },
                len: len as u64,
                first_block: blocks as u32,
            };
            count += 1;
            blocks += len.div_ceil(BLOCK_ELEMENTS as usize);
            check_sizes("update", &[("the number of blocks", blocks)])?;
        }
        if count == 0 {
            return Ok(());
        }
        (params.pace, params.count) = (stream.input(pace)?, count as u32);
        let launch = Launch { blocks: blocks as u32, threads: BLOCK_THREADS };
        // SAFETY: each tensor's lengths are checked, and its addresses came from this stream.
        unsafe { stream.launch(name, launch, &params) }?;
    }
}

/// The kernel, and its parameters but for the tensors.
fn settings(op: &Optimizer) -> (&'static str, OptimizerParams) {
    let none = OptimizerParams::default();
    match op.0 {
        Rule::Adam(Adam { betas, eps, weight_decay: coupled_decay }) => {
            ("optimizer_adam", OptimizerParams { betas, eps, coupled_decay, ..none })
        }
        Rule::AdamW(Adam { betas, eps, weight_decay: decoupled_decay }) => {
            ("optimizer_adam", OptimizerParams { betas, eps, decoupled_decay, ..none })
        }
        Rule::Sgd(sgd) => {
            let (betas, coupled_decay) = ([sgd.momentum, 0.0], sgd.weight_decay);
            ("optimizer_sgd", OptimizerParams { betas, coupled_decay, ..none })
        }
    }
}
