//! Time that goes to moving bytes.

use super::{Audience, Cause, Evidence, Finding};
use crate::plan::SyncMode;
use crate::profile::history::quantile;
use crate::profile::words::{self, percent};
use crate::profile::{Cost, Layer, Phase};

/// A hair under 5%, so that rounding cannot decide about exactly that.
const LEAST_SHARE: f64 = 0.05 - 1e-9;

/// Each layer that takes the least share by itself has a finding, and so have all small collectives
/// together. Where only the sum reaches it, the larger part speaks for it.
pub(super) fn find(evidence: &Evidence<'_>, step: f64) -> Vec<Finding> {
    let least = LEAST_SHARE * evidence.mean.whole;
    let replication: f64 = evidence.costs().map(|cost| cost.replication).sum();
    let all = evidence.mean[Phase::Communication] - replication;
    // A rank that stalls inside a collective lengthens it for all, but only in some steps.
    let usual = quantile(evidence.recent.iter().map(|step| step[Phase::Communication]), 0.5);
    if all < least || usual < least / 2.0 {
        return Vec::new();
    }
    let small: f64 = evidence.costs().map(|cost| cost.small).sum();
    let heavy = || evidence.layers.iter().filter(|(_, cost)| large(cost) >= least);
    let mut findings: Vec<_> =
        heavy().map(|(layer, cost)| of_layer(layer, cost, step, evidence.audience)).collect();
    let rest = all - small - heavy().map(|(_, cost)| large(cost)).sum::<f64>();
    let is_untold = findings.is_empty() && small < least && rest < least;
    if small >= least || is_untold && small >= rest {
        findings.push(of_small_calls(evidence, small, step));
    }
    if rest >= least || is_untold && small < rest {
        findings.push(of_many_layers(evidence, least, rest, step));
    }
    findings
}

/// A layer that goes by its position would read as a number.
fn called(name: &str) -> String {
    let is_position = name.starts_with(|first: char| first.is_ascii_digit());
    if is_position { format!("Layer {name}") } else { name.to_owned() }
}

/// The seconds of its large collectives. Replication has a finding of its own.
fn large(cost: &Cost) -> f64 {
    cost[Phase::Communication] - cost.small - cost.replication
}

fn of_layer(layer: &Layer, cost: &Cost, step: f64, audience: Audience) -> Finding {
    let (share, sent) = (large(cost) / step, words::bytes(cost.sent - cost.replicated));
    let fact = format!(
        "{} sends {sent} a step, which takes {} of it.",
        called(&layer.name),
        percent(share)
    );
    let cause = Cause::Communication { layer: Some(layer.name.clone()), is_latency_bound: false };
    Finding { cause, share, message: format!("{fact} {}", cure(layer, cost, audience)) }
}

fn cure(layer: &Layer, cost: &Cost, audience: Audience) -> String {
    match layer.cheaper {
        Some((sync, bytes)) if sync != layer.sync && (bytes as f64) < cost.sent => {
            format!("{} would send {}.", audience.sync(sync), words::bytes(bytes as f64))
        }
        _ if layer.sync == SyncMode::Dense => audience.larger_batch().to_owned(),
        _ => format!(
            "Under {} that grows with the batch, so it takes a faster link, fewer ranks or a \
             narrower layer.",
            layer.sync
        ),
    }
}

/// Those whose large collectives each take less than `least`, and together take `seconds`.
fn of_many_layers(evidence: &Evidence<'_>, least: f64, seconds: f64, step: f64) -> Finding {
    let light = || evidence.layers.iter().filter(|(_, cost)| (1e-12..least).contains(&large(cost)));
    let costs = light().map(|(_, cost)| cost).chain([&evidence.unnamed]);
    let (sent, audience) = (costs.map(|it| it.sent - it.replicated).sum(), evidence.audience);
    let (share, top) = (seconds / step, light().max_by(|a, b| large(&a.1).total_cmp(&large(&b.1))));
    let (sent, taken) = (words::bytes(sent), percent(share));
    let message = match top {
        Some((layer, cost)) if light().count() == 1 && large(cost) >= seconds / 2.0 => {
            return of_layer(layer, cost, step, audience);
        }
        Some((layer, cost)) => format!(
            "{} layers send {sent} a step between them, which takes {taken} of it. {} takes most, \
             with {}. {}",
            light().count(),
            called(&layer.name),
            words::bytes(cost.sent),
            cure(layer, cost, audience)
        ),
        None => {
            format!(
                "Collectives send {sent} a step, which takes {taken} of it. {}",
                audience.larger_batch()
            )
        }
    };
    let layer = top.map(|(layer, _)| layer.name.clone());
    Finding { cause: Cause::Communication { layer, is_latency_bound: false }, share, message }
}

fn of_small_calls(evidence: &Evidence<'_>, seconds: f64, step: f64) -> Finding {
    let calls: f64 = evidence.costs().map(|cost| cost.small_calls).sum();
    let layers = evidence.layers.iter().filter(|(_, cost)| cost.small > 0.0);
    let layer = layers.max_by(|a, b| a.1.small.total_cmp(&b.1.small)).map(|it| it.0.name.clone());
    let (share, count) = (seconds / step, words::count(calls));
    let subject = match count.as_str() {
        "1" => "One small collective a step takes".to_owned(),
        _ => format!("{count} small collectives a step take"),
    };
    let most =
        layer.as_ref().map(|name| format!(" {} takes most.", called(name))).unwrap_or_default();
    let message = format!(
        "{subject} {} of it. At {} a call, that is bound by latency and not by bytes.{most} A \
         larger {} would put more work between the calls, and so would fewer ranks.",
        percent(share),
        words::time(seconds / calls),
        evidence.audience.batch()
    );
    Finding { cause: Cause::Communication { layer, is_latency_bound: true }, share, message }
}
