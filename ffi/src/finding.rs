//! What slows a run, as the profiler and the trainer tell it.

use std::ffi::c_char;
use std::ptr::null;

use gradwire::Result;
use gradwire::profile::{Analysis, Cause, Finding};

use crate::call::Call;
use crate::status::{gw_bool, refusal};

/// A run's mean step, in seconds, as the mean over ranks. The first steps are set apart.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_analysis {
    /// `sizeof(gw_analysis)`, which the caller sets.
    pub size: usize,
    /// The very first step, and any slow ones right after it.
    pub first_steps: u64,
    /// The other steps.
    pub steps: u64,
    /// The whole step.
    pub step: f64,
    /// Waiting for the loader.
    pub data: f64,
    /// The forward pass, the loss and the backward pass.
    pub compute: f64,
    /// The optimizer.
    pub update: f64,
    /// Moving and summing bytes.
    pub communication: f64,
    /// Waiting for later ranks to reach a collective.
    pub waiting: f64,
    /// What no span covers.
    pub untimed: f64,
    /// The number of findings.
    pub findings: usize,
}

/// Something that slows a run. Later versions may add kinds.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_finding {
    /// `sizeof(gw_finding)`, which the caller sets.
    pub size: usize,
    /// "communication", "straggler", "data", "periodic_spike" or "replication".
    pub kind: *const c_char,
    /// What happens and what to change, for a person to read.
    pub message: *const c_char,
    /// What it takes of the mean step, from 0 to 1.
    pub share: f64,
    /// For communication, the layer that takes most, or null.
    pub layer: *const c_char,
    /// For communication, whether it goes to small collectives, which more bandwidth would not help.
    pub is_latency_bound: gw_bool,
    /// For a straggler, the late rank, or -1 if it varies.
    pub rank: i64,
    /// For a periodic spike, its period in steps.
    pub period: u64,
    /// For a periodic spike, the phase that grows, or null.
    pub phase: *const c_char,
    /// For replication, what is sent in a step.
    pub bytes: u64,
}

size_tagged!(gw_analysis, gw_finding);

pub(crate) fn analysis_of(it: &Analysis) -> gw_analysis {
    gw_analysis {
        size: size_of::<gw_analysis>(),
        first_steps: it.first_steps,
        steps: it.steps,
        step: it.step.as_secs_f64(),
        data: it.times.data.as_secs_f64(),
        compute: it.times.compute.as_secs_f64(),
        update: it.times.update.as_secs_f64(),
        communication: it.times.communication.as_secs_f64(),
        waiting: it.times.waiting.as_secs_f64(),
        untimed: it.untimed.as_secs_f64(),
        findings: it.findings.len(),
    }
}

pub(crate) fn tell(call: &Call, all: &[Finding], index: usize, to: *mut gw_finding) -> Result<()> {
    let (to, count) = (call.reply("finding", to)?, all.len());
    let missing = || refusal(format!("there is no finding {index}: the last analysis has {count}"));
    let Finding { cause, share, message, .. } = all.get(index).ok_or_else(missing)?;
    let mut it = gw_finding {
        size: size_of::<gw_finding>(),
        kind: call.lend(cause.kind()),
        message: call.lend(message),
        share: *share,
        layer: null(),
        is_latency_bound: 0,
        rank: -1,
        period: 0,
        phase: null(),
        bytes: 0,
    };
    match cause {
        Cause::Communication { layer, is_latency_bound, .. } => {
            it.layer = layer.as_ref().map_or(null(), |layer| call.lend(layer));
            it.is_latency_bound = (*is_latency_bound).into();
        }
        Cause::Straggler { rank: Some(rank), .. } => it.rank = *rank as i64,
        Cause::PeriodicSpike { period, phase, .. } => {
            it.period = *period;
            it.phase = phase.map_or(null(), |phase| call.lend(&phase.to_string()));
        }
        Cause::Replication { bytes, .. } => it.bytes = *bytes,
        _ => {}
    }
    to.set(it);
    Ok(())
}
