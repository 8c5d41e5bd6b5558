//! Optimizers' steps.

use gradwire::Result;
use gradwire::ops::{Adam, Optimizer, Sgd};

use crate::call::Call;
use crate::device::{Backend, gw_device};
use crate::memory::{Memory, OnHost};
use crate::operand::{gw_input, gw_output};
use crate::status::{gw_status, unknown};

/// A `GW_OPTIMIZER_*`.
pub type gw_optimizer_kind = i32;
/// Adam, whose weight decay joins the gradient.
pub const GW_OPTIMIZER_ADAM: gw_optimizer_kind = 0;
/// AdamW, whose weight decay shrinks the weight directly.
pub const GW_OPTIMIZER_ADAMW: gw_optimizer_kind = 1;
/// Stochastic gradient descent.
pub const GW_OPTIMIZER_SGD: gw_optimizer_kind = 2;

/// One step of an optimizer, as PyTorch defines it. `gw_optimizer_init` makes one.
///
/// A tensor's state is in f32, and starts as zeros. It is all of Adam's first moments and then all of
/// its second, or SGD's momentum. SGD without momentum has none.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_optimizer_desc {
    /// `sizeof(gw_optimizer_desc)`.
    pub size: usize,
    /// Which.
    pub kind: gw_optimizer_kind,
    /// The step's number, counted from 1.
    pub step: u64,
    /// The learning rate.
    pub lr: f64,
    /// The decay of Adam's moments.
    pub betas: [f64; 2],
    /// Adam's epsilon.
    pub eps: f64,
    /// SGD's momentum.
    pub momentum: f64,
    /// As the kind defines it.
    pub weight_decay: f64,
}

/// One tensor of a step, in f32.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_trained {
    /// What the step moves.
    pub weights: gw_output,
    /// As long as the weights.
    pub gradients: gw_input,
    /// Optional, if the optimizer has none.
    pub state: gw_output,
}

size_tagged!(gw_optimizer_desc);

/// The rule, the step's number and its rate.
pub(crate) fn read(call: &Call, desc: *const gw_optimizer_desc) -> Result<(Optimizer, u64, f64)> {
    let it = call.read("optimizer", desc)?;
    let (mut adam, mut sgd) = (Adam::default(), Sgd::default());
    (adam.betas, adam.eps, adam.weight_decay) = (it.betas, it.eps, it.weight_decay);
    (sgd.momentum, sgd.weight_decay) = (it.momentum, it.weight_decay);
    let rule = match it.kind {
        GW_OPTIMIZER_ADAM => Optimizer::adam(adam),
        GW_OPTIMIZER_ADAMW => Optimizer::adamw(adam),
        GW_OPTIMIZER_SGD => Optimizer::sgd(sgd),
        other => Err(unknown("optimizer.kind", other, "GW_OPTIMIZER_*")),
    };
    Ok((rule?, it.step, it.lr))
}

/// A state that is left out is an empty one.
pub(super) fn state<'m, M: Memory>(
    m: &'m M,
    name: &'static str,
    state: gw_output,
) -> Result<M::Out<'m, f32>> {
    let empty = gw_output { dtype: crate::operand::GW_DTYPE_F32, ..state };
    m.output(name, if state.is_given() { state } else { empty })
}

type Operands<'m, M> =
    (<M as Memory>::Out<'m, f32>, <M as Memory>::In<'m, f32>, <M as Memory>::Out<'m, f32>);

/// Checks every tensor, so that a bad one leaves all unchanged.
fn operands<'m, M: Memory>(
    m: &'m M,
    rule: &Optimizer,
    tensors: &[gw_trained],
) -> Result<Vec<Operands<'m, M>>> {
    let each = |(at, it): (usize, &gw_trained)| {
        let weights = m.output("weights", it.weights)?;
        let (len, state_len) = (it.weights.len, rule.state_len(it.weights.len));
        ensure!(
            [it.gradients.len, it.state.len] == [len, state_len],
            "tensor {at} has {len} weights, so it needs {len} gradients and {state_len} of state, \
             but has {} and {}",
            it.gradients.len,
            it.state.len
        );
        Ok((weights, m.input("gradients", it.gradients)?, state(m, "state", it.state)?))
    };
    tensors.iter().enumerate().map(each).collect()
}

/// Takes one step for each of `count` tensors. A GPU takes 64 in one launch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_update(
    device: *mut gw_device,
    optimizer: *const gw_optimizer_desc,
    tensors: *const gw_trained,
    count: usize,
) -> gw_status {
    enter!(device, |device, call| {
        let (rule, step, lr) = read(call, optimizer)?;
        let tensors = call.list("tensors", tensors, count)?;
        match device.backend()? {
            Backend::Cpu(cpu) => operands(&OnHost(call), &rule, &tensors)?
                .into_iter()
                .try_for_each(|(w, g, state)| cpu.update(&rule, step, lr, w, g, state)),
            #[cfg(feature = "cuda")]
            Backend::Gpu(gpu) => {
                let m = crate::memory::OnGpu::new(call, gpu.kernels.device());
                let tensors = operands(&m, &rule, &tensors)?.into_iter();
                let updates = tensors.map(|(w, g, state)| gradwire::cuda::Update::new(w, g, state));
                let (gpu, pace) = gpu.paced(step, lr)?;
                gpu.update(&rule, pace, updates)
            }
        }
    })
}
