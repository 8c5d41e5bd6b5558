//! The profiler, over spans that the caller has timed.

use std::ffi::c_char;
use std::time::Duration;

use gradwire::profile::{
    Audience, Finding, Label, Layer, Phase, RankStep, Recording, Report, Span, analyze,
};
use gradwire::{Error, ErrorKind, Result};

use crate::call::Call;
use crate::finding::{self, gw_analysis, gw_finding};
use crate::handle::{self, State};
use crate::planner::{gw_sync, sync_mode};
use crate::status::{gw_bool, gw_status, refusal, unknown};

/// What a span's time goes to: a `GW_PHASE_*`.
pub type gw_phase = i32;
/// Waiting for the loader, and copying its batch.
pub const GW_PHASE_DATA: gw_phase = 0;
/// The forward pass, the loss and the backward pass.
pub const GW_PHASE_COMPUTE: gw_phase = 1;
/// The optimizer.
pub const GW_PHASE_UPDATE: gw_phase = 2;
/// A whole collective. Its wait for late ranks is told apart later.
pub const GW_PHASE_COMMUNICATION: gw_phase = 3;
/// Waiting for other ranks.
pub const GW_PHASE_WAITING: gw_phase = 4;
/// Writing weights or a checkpoint.
pub const GW_PHASE_SAVE: gw_phase = 5;
/// Communication that copies weights to devices where they do not stay between steps.
pub const GW_PHASE_REPLICATION: gw_phase = 6;

/// Whom findings' cures are worded for: a `GW_AUDIENCE_*`.
pub type gw_audience = i32;
/// They name the trainer's options.
pub const GW_AUDIENCE_TRAINER: gw_audience = 0;
/// They name calls of PyTorch and of `gradwire.torch`.
pub const GW_AUDIENCE_PYTORCH: gw_audience = 1;

/// A layer or a bucket of a profile, or 0 for none.
pub type gw_label = u32;

/// Finds why a run is slow, from all its ranks' spans. It reads no clock, and its memory does not grow
/// with the steps. Start it before any other use.
#[derive(Default)]
pub struct gw_profile {
    recording: Option<Recording>,
    /// By their numbers, from 1.
    labels: Vec<Label>,
    findings: Vec<Finding>,
}

/// A layer for spans to name.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_profile_layer {
    /// `sizeof(gw_profile_layer)`.
    pub size: usize,
    /// As findings show it.
    pub name: *const c_char,
    /// Its mode. `GW_SYNC_AUTO` is dense.
    pub sync: gw_sync,
    /// A mode for findings to recommend, or `GW_SYNC_AUTO` for none.
    pub cheaper: gw_sync,
    /// What that mode would send in a step.
    pub cheaper_bytes: u64,
}

/// A stretch of one rank's time, in nanoseconds of its own clock.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_span {
    /// When it began.
    pub start: u64,
    /// When it ended.
    pub end: u64,
    /// What this rank sent in it.
    pub bytes: u64,
    /// What it was for.
    pub label: gw_label,
    /// What it did.
    pub phase: gw_phase,
    /// Whether it was on a second stream or thread, and so costs only what no other span hides.
    pub is_background: gw_bool,
}

/// One step as one rank saw it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_rank_step {
    /// When it began.
    pub start: u64,
    /// When it ended.
    pub end: u64,
    /// The samples that this rank took, or 0 if that is not known.
    pub samples: usize,
    /// In the order of their starts. Every rank lists the same collectives in the same order.
    pub spans: *const gw_span,
    /// Their number.
    pub span_count: usize,
}

size_tagged!(gw_profile_layer);

impl State for gw_profile {
    const TAG: u64 = u64::from_le_bytes(*b"gwprofil");
}

impl gw_profile {
    fn recording(&mut self) -> Result<&mut Recording> {
        let cure = "call gw_profile_start first";
        self.recording.as_mut().ok_or_else(|| refusal(format!("the profile has no ranks; {cure}")))
    }

    fn label(&self, number: gw_label) -> Result<Label> {
        let label = number.checked_sub(1).and_then(|at| self.labels.get(at as usize));
        label.copied().ok_or_else(|| refusal(format!("this profile has no label {number}")))
    }

    fn number(&mut self, label: Label) -> gw_label {
        self.labels.push(label);
        self.labels.len() as gw_label
    }

    fn span(&self, it: gw_span) -> Result<Span> {
        let during = Duration::from_nanos(it.start)..Duration::from_nanos(it.end);
        let span = match it.phase {
            GW_PHASE_DATA => Span::new(Phase::Data, during),
            GW_PHASE_COMPUTE => Span::new(Phase::Compute, during),
            GW_PHASE_UPDATE => Span::new(Phase::Update, during),
            GW_PHASE_COMMUNICATION => Span::new(Phase::Communication, during),
            GW_PHASE_WAITING => Span::new(Phase::Waiting, during),
            GW_PHASE_SAVE => Span::new(Phase::Save, during),
            GW_PHASE_REPLICATION => Span::replication(during),
            other => return Err(unknown("a span's phase", other, "GW_PHASE_*")),
        };
        let span = if it.label == 0 { span } else { span.of(self.label(it.label)?) };
        Ok(if it.is_background != 0 { span.in_background() } else { span }.sending(it.bytes))
    }

    fn spans(&self, call: &Call, step: &gw_rank_step) -> Result<Vec<Span>> {
        let spans = call.list("a rank's spans", step.spans, step.span_count)?;
        spans.into_iter().map(|span| self.span(span)).collect()
    }
}

/// Makes a handle. It is never null.
#[unsafe(no_mangle)]
pub extern "C" fn gw_profile_new() -> *mut gw_profile {
    handle::new()
}

/// Frees a handle, or does nothing for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_free(profile: *mut gw_profile) -> gw_status {
    // SAFETY: the header's rules.
    unsafe { handle::free(profile) }
}

/// Why the handle's last call failed, or "" if it did not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_error(profile: *const gw_profile) -> *const c_char {
    // SAFETY: the header's rules.
    unsafe { handle::message(profile) }
}

/// Starts a recording of this many ranks, in place of any before it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_start(
    profile: *mut gw_profile,
    ranks: usize,
    audience: gw_audience,
) -> gw_status {
    enter!(profile, |profile, _| {
        let audience = match audience {
            GW_AUDIENCE_TRAINER => Audience::Trainer,
            GW_AUDIENCE_PYTORCH => Audience::PyTorch,
            other => return Err(unknown("audience", other, "GW_AUDIENCE_*")),
        };
        let recording = Some(Recording::new(ranks)?.with_trace().with_audience(audience));
        *profile = gw_profile { recording, ..gw_profile::default() };
        Ok(())
    })
}

/// Adds a layer, and sets `label`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_add_layer(
    profile: *mut gw_profile,
    layer: *const gw_profile_layer,
    label: *mut gw_label,
) -> gw_status {
    enter!(profile, |profile, call| {
        let (it, label) = (call.read("layer", layer)?, call.out("label", label)?);
        let mut layer = Layer::new(call.text("layer.name", it.name)?);
        if let Some(sync) = sync_mode("layer.sync", it.sync)? {
            layer = layer.with_sync(sync);
        }
        if let Some(cheaper) = sync_mode("layer.cheaper", it.cheaper)? {
            layer = layer.with_cheaper(cheaper, it.cheaper_bytes);
        }
        let added = profile.recording()?.add_layer(layer);
        label.set(profile.number(added));
        Ok(())
    })
}

/// Adds a bucket, and sets `label`. Its `count` layers are sent or updated together, and share its costs
/// by their `sizes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_add_bucket(
    profile: *mut gw_profile,
    layers: *const gw_label,
    sizes: *const u64,
    count: usize,
    label: *mut gw_label,
) -> gw_status {
    enter!(profile, |profile, call| {
        let (layers, sizes) =
            (call.list("layers", layers, count)?, call.list("sizes", sizes, count)?);
        let each = |(layer, size)| Ok((profile.label(layer)?, size));
        let layers: Vec<_> = layers.into_iter().zip(sizes).map(each).collect::<Result<_>>()?;
        let (label, added) = (call.out("label", label)?, profile.recording()?.add_bucket(&layers)?);
        label.set(profile.number(added));
        Ok(())
    })
}

/// Adds the next step, as each of the `count` ranks saw it. `number` is only shown, and `loss` may be NaN
/// for none. An error changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_add_step(
    profile: *mut gw_profile,
    number: u64,
    loss: f64,
    ranks: *const gw_rank_step,
    count: usize,
) -> gw_status {
    enter!(profile, |profile, call| {
        let ranks = call.list("ranks", ranks, count)?;
        let spans = ranks.iter().map(|it| profile.spans(call, it)).collect::<Result<Vec<_>>>()?;
        let steps = ranks.iter().zip(&spans).map(|(it, spans)| {
            let during = Duration::from_nanos(it.start)..Duration::from_nanos(it.end);
            RankStep::new(during, spans).with_samples(it.samples)
        });
        let loss = Some(loss).filter(|loss| !loss.is_nan());
        profile.recording()?.add_step(number, loss, &steps.collect::<Vec<_>>())
    })
}

/// Analyses the steps so far, and fills in `analysis`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_analyze(
    profile: *mut gw_profile,
    analysis: *mut gw_analysis,
) -> gw_status {
    enter!(profile, |profile, call| {
        let (to, analysis) = (call.reply("analysis", analysis)?, analyze(profile.recording()?));
        to.set(finding::analysis_of(&analysis));
        profile.findings = analysis.findings;
        Ok(())
    })
}

/// Fills in one finding of the last analysis, counted from 0, which is the largest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_finding(
    profile: *mut gw_profile,
    index: usize,
    finding: *mut gw_finding,
) -> gw_status {
    enter!(profile, |profile, call| finding::tell(call, &profile.findings, index, finding))
}

/// Sets `html` to a page with the findings and plots. `subtitle` and `warning` may be null. All words are
/// shown as text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_report(
    profile: *mut gw_profile,
    title: *const c_char,
    subtitle: *const c_char,
    warning: *const c_char,
    html: *mut *const c_char,
) -> gw_status {
    enter!(profile, |profile, call| {
        let (title, html) = (call.text("title", title)?, call.out("html", html)?);
        let subtitle = call.optional_text("subtitle", subtitle)?.unwrap_or_default();
        let warning = call.optional_text("warning", warning)?;
        let report = Report::new(profile.recording()?, &title, &subtitle);
        let report = warning.iter().fold(report, |report, warning| report.with_warning(warning));
        html.set(call.lend(&report.to_string()));
        Ok(())
    })
}

/// Sets `json` to the first and the last steps' spans in the Trace Event format, which Perfetto opens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_profile_trace(
    profile: *mut gw_profile,
    json: *mut *const c_char,
) -> gw_status {
    enter!(profile, |profile, call| {
        let (json, mut bytes) = (call.out("json", json)?, Vec::new());
        let written = profile.recording()?.write_trace(&mut bytes);
        written.map_err(|error| Error::new(ErrorKind::Runtime, error.to_string()))?;
        json.set(call.lend(&String::from_utf8_lossy(&bytes)));
        Ok(())
    })
}
