//! Showing why a run was slow.

use gradwire::profile::{Cause, Finding, LayerTimes, PhaseTimes};
use gradwire::train::{Summary, TrainOptions};
use serde_json::{Value, json};

use crate::output::printable;
use crate::report::milliseconds;

pub fn by_phase(times: PhaseTimes) -> Value {
    times.by_phase().map(|(phase, time)| (phase.to_string(), milliseconds(time))).collect()
}

/// Adds the analysis to a summary.
pub fn add_fields(line: &mut Value, summary: &Summary) {
    let analysis = &summary.analysis;
    line["findings"] = entries(summary);
    line["first_steps"] =
        json!({ "steps": analysis.first_steps, "ms": milliseconds(analysis.first_time) });
    if let Some(it) = &summary.another_rank {
        line["another_rank"] = json!({
            "helps": it.helps, "speedup": it.speedup,
            "speedup_at_same_batch": it.speedup_at_same_batch, "verdict": it.verdict,
        });
    }
    if analysis.steps > 0 {
        let layer = |LayerTimes { layer, times, sent_bytes, .. }: &LayerTimes| json!({ "layer": layer, "time_ms": by_phase(*times), "bytes": sent_bytes });
        line["by_rank"] =
            analysis.ranks.iter().map(|&it| json!({ "time_ms": by_phase(it) })).collect();
        line["by_layer"] = analysis.layers.iter().map(layer).collect();
    }
}

pub fn entries(summary: &Summary) -> Value {
    let entry = |Finding { cause, share, message, .. }: &Finding| {
        let mut entry = json!({ "kind": cause.kind() });
        match cause {
            Cause::Communication { layer, is_latency_bound, .. } => {
                entry["layer"] = layer.clone().into();
                entry["bound"] = if *is_latency_bound { "latency" } else { "bandwidth" }.into();
            }
            Cause::Straggler { rank, .. } => entry["rank"] = (*rank).into(),
            Cause::PeriodicSpike { period, phase, .. } => {
                entry["period"] = (*period).into();
                entry["phase"] = phase.map(|phase| phase.to_string()).into();
            }
            _ => {}
        }
        (entry["share"], entry["message"]) = ((*share).into(), message.as_str().into());
        entry
    };
    summary.analysis.findings.iter().map(entry).collect()
}

/// The last lines of a run's text.
pub fn lines(summary: &Summary, options: &TrainOptions) -> Vec<String> {
    let (analysis, mut lines) = (&summary.analysis, Vec::new());
    let report = options.profile.iter().map(|folder| folder.join("report.html"));
    lines.extend(report.map(|path| format!("wrote {}, and trace.json beside it", path.display())));
    if analysis.steps > 0 {
        let ms = milliseconds(analysis.first_time);
        lines.push(match analysis.first_steps {
            1 => format!("the first step took {ms:.2} ms, and is set apart"),
            steps => format!("the first {steps} steps took {ms:.2} ms together, and are set apart"),
        });
        lines.push(match analysis.findings.is_empty() {
            true => "no findings".to_owned(),
            false => "findings, largest first:".to_owned(),
        });
    }
    lines.extend(analysis.findings.iter().map(|Finding { cause, share, message, .. }| {
        format!("{:4.0}% {}: {message}", 100.0 * share, cause.kind().replace('_', " "))
    }));
    lines.extend(analysis.caveat());
    lines.extend(summary.another_rank.iter().map(|it| it.verdict.clone()));
    // A name's own line break must not pass for a line of ours.
    lines.iter().map(|line| printable(line).replace('\n', "\\n")).collect()
}
