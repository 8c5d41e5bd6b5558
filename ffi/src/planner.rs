//! Choosing how each layer's replicas are kept in step.

use std::ffi::c_char;

use gradwire::Result;
use gradwire::plan::{Figures, Forecast, Layer, LayerPlan, Planner, SyncMode};

use crate::call::{Call, duration};
use crate::handle::{self, State};
use crate::kernels::batch_norm::{self, gw_batch_norm_desc};
use crate::kernels::conv::{self, gw_conv2d_desc};
use crate::kernels::optimizer::{self, gw_optimizer_desc};
use crate::status::{gw_bool, gw_status, refusal, unknown};

/// How a layer's replicas are kept in step: a `GW_SYNC_*`.
pub type gw_sync = i32;
/// No choice is made.
pub const GW_SYNC_AUTO: gw_sync = 0;
/// Its gradient is summed over the ranks.
pub const GW_SYNC_DENSE: gw_sync = 1;
/// Every rank gathers the two factors of a linear layer's gradient, and makes the update for itself.
pub const GW_SYNC_FACTORS: gw_sync = 2;
/// Each rank holds a slice of a linear layer, and runs it over every rank's samples.
pub const GW_SYNC_SHARD: gw_sync = 3;

/// Plans layers that you describe, from figures that you give. Add them in the order of the forward pass.
#[derive(Default)]
pub struct gw_planner {
    layers: Vec<Layer>,
    plan: Vec<LayerPlan>,
}

/// A step, and the machine that takes it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_plan_desc {
    /// `sizeof(gw_plan_desc)`.
    pub size: usize,
    /// The ranks.
    pub ranks: usize,
    /// The rows of a step over all ranks: its samples, times their length if they are sequences.
    pub batch: usize,
    /// The parts that a batch is cut into, with one update after the last. 0 is 1.
    pub accumulate: usize,
    /// The mode of every linear layer, or `GW_SYNC_AUTO` for the fastest for each.
    pub sync: gw_sync,
    /// Whether dense gradients are exchanged while the backward pass goes on, as on a GPU.
    pub overlaps: gw_bool,
    /// A rank's arithmetic.
    pub flops_per_second: f64,
    /// A rank's memory.
    pub memory_bytes_per_second: f64,
    /// A rank's link, one way, or 0 for one as fast as its memory.
    pub link_bytes_per_second: f64,
    /// The time for a message to reach a waiting peer, or 0 for that of shared memory.
    pub link_latency_seconds: f64,
}

/// A prediction of one step.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_forecast {
    /// `sizeof(gw_forecast)`, which the caller sets.
    pub size: usize,
    /// The whole step, under the plan.
    pub step_seconds: f64,
    /// The part that is spent on the link, and that no computation hides.
    pub communication_seconds: f64,
    /// The whole step, if every gradient were all-reduced.
    pub plain_step_seconds: f64,
    /// What the busiest rank sends.
    pub sent_bytes: u64,
    /// The tensors of the rank that holds most.
    pub memory_bytes: u64,
    /// The layers that have parameters, and so a `gw_layer_plan`.
    pub layers: usize,
}

/// One layer's part of a plan.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_layer_plan {
    /// `sizeof(gw_layer_plan)`, which the caller sets.
    pub size: usize,
    /// Its name.
    pub layer: *const c_char,
    /// Its mode.
    pub sync: gw_sync,
    /// What the busiest rank sends for it in a step.
    pub bytes: u64,
    /// Its predicted computation, exchange and update in a step, or NaN.
    pub seconds: f64,
}

size_tagged!(gw_plan_desc, gw_forecast, gw_layer_plan);

impl State for gw_planner {
    const TAG: u64 = u64::from_le_bytes(*b"gw__plan");
}

impl gw_planner {
    fn add(&mut self, layer: Layer, has_bias: gw_bool) -> Result<()> {
        self.layers.push(if has_bias != 0 { layer } else { layer.without_bias() });
        Ok(())
    }
}

/// None for `GW_SYNC_AUTO`.
pub(crate) fn sync_mode(name: &str, sync: gw_sync) -> Result<Option<SyncMode>> {
    match sync {
        GW_SYNC_AUTO => Ok(None),
        GW_SYNC_DENSE => Ok(Some(SyncMode::Dense)),
        GW_SYNC_FACTORS => Ok(Some(SyncMode::Factors)),
        GW_SYNC_SHARD => Ok(Some(SyncMode::Shard)),
        other => Err(unknown(name, other, "GW_SYNC_*")),
    }
}

pub(crate) fn forecast_of(planned: &Forecast, plain: &Forecast, layers: usize) -> gw_forecast {
    gw_forecast {
        size: size_of::<gw_forecast>(),
        step_seconds: planned.step.as_secs_f64(),
        communication_seconds: planned.communication.as_secs_f64(),
        plain_step_seconds: plain.step.as_secs_f64(),
        sent_bytes: planned.sent_bytes,
        memory_bytes: planned.memory_bytes,
        layers,
    }
}

pub(crate) fn tell_layer(
    call: &Call,
    plan: &[LayerPlan],
    index: usize,
    to: *mut gw_layer_plan,
) -> Result<()> {
    let (to, layers) = (call.reply("layer", to)?, plan.len());
    let missing = || refusal(format!("there is no layer {index}: the last plan has {layers}"));
    let it = plan.get(index).ok_or_else(missing)?;
    let sync = match it.sync {
        SyncMode::Factors => GW_SYNC_FACTORS,
        SyncMode::Shard => GW_SYNC_SHARD,
        _ => GW_SYNC_DENSE,
    };
    to.set(gw_layer_plan {
        size: size_of::<gw_layer_plan>(),
        layer: call.lend(&it.layer),
        sync,
        bytes: it.bytes,
        seconds: it.time.map_or(f64::NAN, |time| time.as_secs_f64()),
    });
    Ok(())
}

fn figures(it: &gw_plan_desc) -> Result<Figures> {
    let mut figures = Figures::new(it.flops_per_second, it.memory_bytes_per_second)?;
    if it.link_bytes_per_second != 0.0 {
        figures = figures.with_link_bandwidth(it.link_bytes_per_second)?;
    }
    if it.link_latency_seconds != 0.0 {
        let latency = duration("desc.link_latency_seconds", it.link_latency_seconds)?;
        figures = figures.with_link_latency(latency);
    }
    Ok(figures.with_overlap(it.overlaps != 0))
}

/// Makes a handle, with no layers. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn gw_planner_new() -> *mut gw_planner {
    handle::new()
}

/// Frees a handle, or does nothing for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_planner_free(planner: *mut gw_planner) -> gw_status {
    // SAFETY: the header's rules.
    unsafe { handle::free(planner) }
}

/// Why the handle's last call failed, or "" if it did not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_planner_error(planner: *const gw_planner) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { handle::message(planner) }
}

/// Adds a linear layer, which is the only kind that has a choice of mode.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_planner_add_linear(
    planner: *mut gw_planner,
    name: *const c_char,
    in_features: usize,
    out_features: usize,
    has_bias: gw_bool,
) -> gw_status {
    enter!(planner, |planner, call| {
        planner.add(Layer::linear(&call.text("name", name)?, in_features, out_features)?, has_bias)
    })
}

/// Adds a convolution. The batch of `desc` does not matter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_planner_add_conv2d(
    planner: *mut gw_planner,
    name: *const c_char,
    desc: *const gw_conv2d_desc,
    has_bias: gw_bool,
) -> gw_status {
    enter!(planner, |planner, call| {
        planner.add(Layer::conv2d(&call.text("name", name)?, &conv::read(call, desc)?), has_bias)
    })
}

/// Adds a batch norm whose statistics span all ranks. The pixels of `desc` are those of one sample.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_planner_add_batch_norm(
    planner: *mut gw_planner,
    name: *const c_char,
    desc: *const gw_batch_norm_desc,
) -> gw_status {
    enter!(planner, |planner, call| {
        planner.add(Layer::batch_norm(&call.text("name", name)?, &batch_norm::read(call, desc)?), 1)
    })
}

/// Adds any layer whose work is a pass each way over the `len` elements of a row's result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_planner_add_elementwise(
    planner: *mut gw_planner,
    name: *const c_char,
    parameters: usize,
    len: usize,
) -> gw_status {
    enter!(planner, |planner, call| {
        planner.add(Layer::elementwise(&call.text("name", name)?, parameters, len), 1)
    })
}

/// Makes the plan with the shortest predicted step, and fills in `forecast`. It measures nothing, and the
/// optimizer's step and rate do not matter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_planner_plan(
    planner: *mut gw_planner,
    desc: *const gw_plan_desc,
    optimizer: *const gw_optimizer_desc,
    forecast: *mut gw_forecast,
) -> gw_status {
    enter!(planner, |state, call| {
        let (it, forecast) = (call.read("desc", desc)?, call.reply("forecast", forecast)?);
        let (rule, figures) = (optimizer::read(call, optimizer)?.0, figures(&it)?);
        let planner = Planner::new(state.layers.iter().cloned(), it.ranks, it.batch, rule)?;
        let planner = planner.with_accumulate(it.accumulate.max(1))?;
        let planner =
            sync_mode("desc.sync", it.sync)?.into_iter().fold(planner, Planner::with_sync);
        let (plan, plain) = (planner.plan(&figures)?, planner.plain(&figures)?);
        let [planned, plain] =
            [planner.forecast(&plan, &figures)?, planner.forecast(&plain, &figures)?];
        state.plan = plan.layers().to_vec();
        forecast.set(forecast_of(&planned, &plain, state.plan.len()));
        Ok(())
    })
}

/// Fills in one layer of the last plan, counted from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_planner_layer(
    planner: *mut gw_planner,
    index: usize,
    layer: *mut gw_layer_plan,
) -> gw_status {
    enter!(planner, |planner, call| tell_layer(call, &planner.plan, index, layer))
}
