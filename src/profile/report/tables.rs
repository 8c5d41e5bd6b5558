//! Each rank's and each layer's part of a step, as tables with bars.

use std::cmp::Reverse;
use std::fmt::{self, Formatter};
use std::time::Duration;

use super::text::{Grouped, Text};
use crate::profile::words::{bytes, time};
use crate::profile::{LayerTimes, Phase, PhaseTimes};

/// More than ResNet-101 has. Of a model with more, those that take longest are shown.
const MOST_LAYERS: usize = 400;

const OF_RANKS: [Phase; 5] =
    [Phase::Data, Phase::Compute, Phase::Update, Phase::Communication, Phase::Waiting];
/// Whatever a rank waits for, it is not the layer that it waits at.
const OF_LAYERS: [Phase; 3] = [Phase::Compute, Phase::Update, Phase::Communication];

pub(super) fn ranks(f: &mut Formatter<'_>, ranks: &[PhaseTimes]) -> fmt::Result {
    let longest = ranks.iter().map(|times| sum(times, &OF_RANKS)).max().unwrap_or_default();
    write!(f, "<section id=ranks><h2>A step of each rank</h2><table><tr><th>rank<td>")?;
    OF_RANKS.iter().try_for_each(|phase| write!(f, "<th>{phase}"))?;
    for (rank, times) in ranks.iter().enumerate() {
        write!(f, "\n<tr><th>{rank}")?;
        cells(f, times, &OF_RANKS, longest)?;
    }
    writeln!(f, "</table></section>")
}

pub(super) fn layers(f: &mut Formatter<'_>, layers: &[LayerTimes]) -> fmt::Result {
    let mut shown = Vec::from_iter(0..layers.len());
    shown.sort_by_key(|&at| Reverse(sum(&layers[at].times, &OF_LAYERS)));
    let Some(longest) = shown.first().map(|&at| sum(&layers[at].times, &OF_LAYERS)) else {
        return Ok(());
    };
    shown.truncate(MOST_LAYERS);
    shown.sort_unstable();
    let most = layers.iter().map(|layer| layer.sent_bytes).max().unwrap_or(0);

    write!(f, "<section id=layers><h2>Each layer's time and bytes")?;
    if layers.len() > MOST_LAYERS {
        write!(f, " <small>the slowest {MOST_LAYERS} of {}</small>", Grouped(layers.len() as u64))?;
    }
    write!(f, "</h2><table><tr><th>layer<td>")?;
    OF_LAYERS.iter().try_for_each(|phase| write!(f, "<th>{phase}"))?;
    write!(f, "<th>sent<td>")?;
    for LayerTimes { layer, times, sent_bytes } in shown.into_iter().map(|at| &layers[at]) {
        write!(f, "\n<tr><th><bdi>{}</bdi>", Text(layer))?;
        cells(f, times, &OF_LAYERS, longest)?;
        let sent = if *sent_bytes == 0 { "0".to_owned() } else { bytes(*sent_bytes as f64) };
        write!(f, "<td>{sent}<td class='bar bytes'>")?;
        bar(f, Phase::Communication, *sent_bytes as f64 / most as f64)?;
    }
    writeln!(f, "</table></section>")
}

fn parts(times: &PhaseTimes, phases: &[Phase]) -> impl Iterator<Item = (Phase, Duration)> {
    times.by_phase().filter(|(phase, _)| phases.contains(phase))
}

fn sum(times: &PhaseTimes, phases: &[Phase]) -> Duration {
    parts(times, phases).fold(Duration::ZERO, |sum, (_, time)| sum.saturating_add(time))
}

/// A stacked bar, and then each part's time.
fn cells(
    f: &mut Formatter<'_>,
    times: &PhaseTimes,
    phases: &[Phase],
    longest: Duration,
) -> fmt::Result {
    write!(f, "<td class=bar>")?;
    parts(times, phases).try_for_each(|(phase, it)| bar(f, phase, it.div_duration_f64(longest)))?;
    parts(times, phases).try_for_each(|(_, it)| write!(f, "<td>{}", time(it.as_secs_f64())))
}

fn bar(f: &mut Formatter<'_>, phase: Phase, fraction: f64) -> fmt::Result {
    if fraction >= 1e-4 {
        // Rounded down, so that a full bar's parts fit on one line.
        write!(f, "<i class={phase} style='width:{:.2}%'></i>", (fraction * 1e4).floor() / 100.0)?;
    }
    Ok(())
}
