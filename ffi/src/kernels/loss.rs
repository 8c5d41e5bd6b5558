//! Losses and their gradients.

use gradwire::Result;
use gradwire::ops::{Loss, Objective, Targets};

use crate::call::Call;
use crate::device::{Backend, gw_device};
use crate::memory::{Memory, OnHost};
use crate::operand::{GW_DTYPE_U32, dtype_of, gw_input, gw_output};
use crate::status::{gw_status, unknown};

/// A `GW_LOSS_*`.
pub type gw_loss_kind = i32;
/// Binary cross-entropy of logits.
pub const GW_LOSS_BCE_WITH_LOGITS: gw_loss_kind = 0;
/// Binary cross-entropy of probabilities. Each log is clamped at -100.
pub const GW_LOSS_BCE: gw_loss_kind = 1;
/// Cross-entropy of logits, against class numbers or class probabilities.
pub const GW_LOSS_CROSS_ENTROPY: gw_loss_kind = 2;
/// Squared error.
pub const GW_LOSS_MSE: gw_loss_kind = 3;

/// A loss's mean over a batch, or a part of that mean.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_loss_desc {
    /// `sizeof(gw_loss_desc)`.
    pub size: usize,
    /// Which.
    pub kind: gw_loss_kind,
    /// The rows of the outputs.
    pub samples: usize,
    /// The outputs of each sample.
    pub outputs: usize,
    /// The samples of the whole batch over all ranks, or 0 if these are all of it.
    pub total_samples: usize,
}

size_tagged!(gw_loss_desc);

fn read(call: &Call, desc: *const gw_loss_desc) -> Result<Objective> {
    let it = call.read("desc", desc)?;
    let loss = match it.kind {
        GW_LOSS_BCE_WITH_LOGITS => Loss::BceWithLogits,
        GW_LOSS_BCE => Loss::Bce,
        GW_LOSS_CROSS_ENTROPY => Loss::CrossEntropy,
        GW_LOSS_MSE => Loss::Mse,
        other => return Err(unknown("desc.kind", other, "GW_LOSS_*")),
    };
    let op = Objective::new(loss, it.samples, it.outputs)?;
    if it.total_samples == 0 { Ok(op) } else { op.part_of(it.total_samples) }
}

/// Scores `outputs` against `targets`: an f32 for each output, or for cross-entropy a u32 class for each
/// sample. `gradient` is optional. `tally` is two f64s in the device's memory, to which the call adds
/// the loss and the number of samples that were classed rightly.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_loss(
    device: *mut gw_device,
    desc: *const gw_loss_desc,
    outputs: gw_input,
    targets: gw_input,
    gradient: gw_output,
    tally: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let (op, dtype) = (read(call, desc)?, dtype_of("outputs", outputs.dtype)?);
        ensure!(tally.len == 2, "tally has {} elements, but needs 2", tally.len);
        match device.backend()? {
            Backend::Cpu(cpu) => {
                let m = OnHost(call);
                let targets = match targets.dtype {
                    GW_DTYPE_U32 => Targets::Classes(m.input("targets", targets)?),
                    _ => Targets::Values(m.input("targets", targets)?),
                };
                let tally = m.output::<f64>("tally", tally)?;
                let score = on_cpu!(cpu, dtype, |T| loss
                    | loss_bf16(
                        &op,
                        m.input::<T>("outputs", outputs)?,
                        targets,
                        m.optional_output::<T>("gradient", gradient)?,
                    ))?;
                (tally[0], tally[1]) = (tally[0] + score.loss, tally[1] + score.correct);
                Ok(())
            }
            #[cfg(feature = "cuda")]
            Backend::Gpu(gpu) => {
                use gradwire::cuda::Targets;
                let m = crate::memory::OnGpu::new(call, gpu.kernels.device());
                let targets = match targets.dtype {
                    GW_DTYPE_U32 => Targets::Classes(m.input("targets", targets)?),
                    _ => Targets::Values(m.input("targets", targets)?),
                };
                let tally = m.output("tally", tally)?;
                with_type!(dtype, floats, |T| {
                    let gradient = m.optional_output::<T>("gradient", gradient)?;
                    gpu.kernels.loss(&op, m.input("outputs", outputs)?, targets, gradient, tally)
                })
            }
        }
    })
}
