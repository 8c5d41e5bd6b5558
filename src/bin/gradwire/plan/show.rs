//! Showing a plan and its prediction, as text and as JSON.

use gradwire::plan::{Forecast, LayerPlan, SyncMode};
use gradwire::train::Outlook;
use indicatif::{BinaryBytes, DecimalBytes};
use serde_json::{Value, json};

use super::Plan;
use crate::output::printable;
use crate::report::{count, milliseconds};

/// The part of a perfect speed-up from which nothing is worth blaming.
const GOOD_EFFICIENCY: f64 = 0.85;
/// A smaller speed-up is within the error of the prediction.
const LEAST_GAIN: f64 = 1.1;

pub fn text(args: &Plan, outlook: &Outlook) -> String {
    let Outlook { ranks, batch, figures, measured_ranks, device, kernels, .. } = outlook;
    let gpu = outlook.gpu.as_ref().map_or(String::new(), |gpu| format!("{gpu}, "));
    let mut lines = vec![
        format!("{} on {device} ({gpu}{kernels}), batch {batch}", count(*ranks as u64, "rank")),
        format!(
            "each rank: {:.1} GFLOP/s and {:.1} GB/s of memory, measured with {} running",
            figures.compute_rate() / 1e9,
            figures.memory_bandwidth() / 1e9,
            count(*measured_ranks as u64, "rank"),
        ),
    ];
    if *ranks > 1 {
        let source = |is_described| match is_described {
            true => "as described".to_owned(),
            false if *measured_ranks == 1 => "assumed".to_owned(),
            false => format!("measured over {}", outlook.route.transport),
        };
        lines.push(format!(
            "link: {:.4} Gbit/s ({}), {:.4} µs ({})",
            Figure(figures.link_bandwidth() * 8e-9),
            source(args.link_gbps.is_some()),
            Figure(figures.link_latency().as_secs_f64() * 1e6),
            source(args.link_latency_us.is_some()),
        ));
    }
    lines.extend([String::new(), table(outlook.plan.layers()), String::new()]);

    let row = |name: &str, it: &Forecast, speedup: f64| {
        let (step, link) = (milliseconds(it.step), milliseconds(it.communication));
        let (sent, memory) = (DecimalBytes(it.sent_bytes), BinaryBytes(it.memory_bytes));
        let (sent, memory) = (sent.to_string(), memory.to_string());
        format!("{name:17}{step:>11.3}{link:>11.3}{sent:>12}{memory:>13}{speedup:>9.2}×")
    };
    lines.push(format!(
        "{:17}{:>11}{:>11}{:>12}{:>13}{:>10}",
        "predicted", "step, ms", "link, ms", "sent", "memory", "speed-up"
    ));
    lines.push(row("this plan", &outlook.planned, outlook.speedup(&outlook.planned)));
    lines.push(row("plain all-reduce", &outlook.plain, outlook.speedup(&outlook.plain)));
    lines.extend((*ranks > 1).then(|| row("one rank's share", &outlook.alone, 1.0)));
    lines.extend([String::new(), verdict(outlook)]);
    if ranks > measured_ranks {
        lines.push("This takes every rank to be as fast as those that were measured.".into());
        if !args.describes_link() {
            lines.push(
                "It links them as those were. For a network, give --link-gbps and --link-latency-us."
                    .into(),
            );
        }
    }
    if outlook.was_busy {
        lines.push(
            "The machine was busy when it was measured. Use --measure once it is idle.".into(),
        );
    }
    lines.extend(args.out.as_ref().map(|path| format!("saved {}", path.display())));
    printable(&lines.join("\n"))
}

/// A number with as many significant digits as the precision asks for, and no trailing zeros.
struct Figure(f64);

impl std::fmt::Display for Figure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rounded = format!("{:.*e}", formatter.precision().unwrap_or(1) - 1, self.0);
        write!(formatter, "{}", rounded.parse().unwrap_or(self.0))
    }
}

fn table(layers: &[LayerPlan]) -> String {
    let width = layers.iter().map(|it| it.layer.chars().count()).fold("layer".len(), usize::max);
    let rows = layers.iter().map(|LayerPlan { layer, sync, bytes, time, .. }| {
        let (sent, time) = (DecimalBytes(*bytes).to_string(), time.map_or(0.0, milliseconds));
        format!("\n{layer:width$}  {sync:7}{sent:>12}{time:>11.3}")
    });
    format!("{:width$}  {:7}{:>12}{:>11}", "layer", "sync", "sent", "ms") + &String::from_iter(rows)
}

/// One line for the start of a run: the layers that are not dense, and a count of the rest.
pub fn brief(layers: &[LayerPlan]) -> String {
    const NAMES_SHOWN: usize = 4;
    let modes =
        [SyncMode::Shard, SyncMode::Factors, SyncMode::Dense].into_iter().filter_map(|mode| {
            let names: Vec<_> =
                layers.iter().filter(|it| it.sync == mode).map(|it| &*it.layer).collect();
            match names.len() {
                0 => None,
                1..=NAMES_SHOWN => Some(format!("{mode} for {}", names.join(", "))),
                many => Some(format!("{mode} for {many} layers")),
            }
        });
    printable(&format!("plan: {}", modes.collect::<Vec<_>>().join("; ")))
}

/// Each layer as JSON, with its predicted time if it has one.
pub fn entries(layers: &[LayerPlan]) -> Value {
    let entry = |LayerPlan { layer, sync, bytes, time, .. }: &LayerPlan| {
        let mut entry = json!({ "layer": layer, "sync": sync.to_string(), "bytes": bytes });
        if let Some(time) = time {
            entry["ms"] = milliseconds(*time).into();
        }
        entry
    };
    layers.iter().map(entry).collect()
}

pub fn summary(outlook: &Outlook) -> Value {
    let forecast = |it: &Forecast| {
        json!({
            "step_ms": milliseconds(it.step), "speedup": outlook.speedup(it),
            "communication_ms": milliseconds(it.communication), "sent_bytes_per_step": it.sent_bytes,
            "memory_mib": it.memory_bytes.div_ceil(1 << 20),
        })
    };
    let figures = &outlook.figures;
    let rest = json!({
        "all_reduce": forecast(&outlook.plain), "one_rank_ms": milliseconds(outlook.alone.step),
        "verdict": verdict(outlook), "ranks": outlook.ranks, "batch": outlook.batch,
        "device": outlook.device, "kernels": outlook.kernels,
        "figures": {
            "measured_ranks": outlook.measured_ranks, "busy": outlook.was_busy,
            "gflops": figures.compute_rate() / 1e9,
            "memory_gb_per_s": figures.memory_bandwidth() / 1e9,
            "link_gbps": figures.link_bandwidth() * 8e-9,
            "link_latency_us": figures.link_latency().as_secs_f64() * 1e6,
        },
    });
    let first = json!({ "event": "summary", "plan": entries(outlook.plan.layers()) });
    let parts = [first, forecast(&outlook.planned), rest];
    parts.iter().filter_map(Value::as_object).flatten().map(|(key, it)| (key, it.clone())).collect()
}

/// Whether more devices help, and the largest cause of what they lack of a perfect speed-up.
fn verdict(outlook: &Outlook) -> String {
    let Outlook { ranks, batch, largest_share, planned, alone, plan, .. } = outlook;
    if *ranks == 1 {
        return "One rank sends nothing. Give --ranks N to see whether more would help.".into();
    }
    let speedup = outlook.speedup(planned);
    let answer = if speedup >= LEAST_GAIN { "help" } else { "do not help" };
    let gain = format!(
        "More devices {answer}: {ranks} ranks give {speedup:.2}× the samples a second of one"
    );
    if speedup >= GOOD_EFFICIENCY * *ranks as f64 {
        return format!("{gain}.");
    }
    // Each cause as the factor by which it slows the group.
    let [step, link, alone] = [planned.step, planned.communication, alone.step].map(milliseconds);
    let (share, even) = (*largest_share as f64, batch.div_ceil(*ranks) as f64);
    let (idle, waiting) = (share * *ranks as f64 / *batch as f64, step / (step - link));
    let slowed = (step - link) / (alone * share / even);
    let cause = if idle >= waiting.max(slowed) {
        let what = if share > even { "each part that --accumulate cuts" } else { "it" };
        format!("a batch of {batch} leaves ranks idle; make {what} a multiple of {ranks}")
    } else if waiting >= slowed || link >= step / 2.0 {
        let most = plan.layers().iter().max_by_key(|layer| layer.bytes).map_or("", |it| &it.layer);
        format!(
            "the link takes {:.0}% of a step, and layer {most:?} sends most; use a faster link or a \
             larger batch",
            100.0 * link / step
        )
    } else {
        format!(
            "each rank computes {slowed:.1}× as long as one alone would, since they share memory or \
             cores, or repeat each other's updates; use a larger batch, or more hosts"
        )
    };
    format!("{gain}, and not {ranks}×, because {cause}.")
}
