//! Requests that are allowed but seldom meant, and one that batch norm cannot meet.

use super::TrainOptions;
use crate::data::Schedule;
use crate::nn::{Model, OptimizerKind};
use crate::ops::Loss;
use crate::{Error, Result};

/// The warnings for a run of this many steps.
pub(super) fn warnings(
    model: &Model,
    loss: Loss,
    options: &TrainOptions,
    steps: u64,
) -> Vec<String> {
    let TrainOptions { data, eval, init, settings: own, .. } = options;
    let optimizer = own.optimizer.or(model.settings().optimizer).unwrap_or(OptimizerKind::Adam);
    let sgd = optimizer == OptimizerKind::Sgd;
    let mut warnings = Vec::new();
    for (name, unused) in [
        ("momentum", own.momentum.is_some() && !sgd),
        ("betas", own.betas.is_some() && sgd),
        ("eps", own.eps.is_some() && sgd),
    ] {
        warnings.extend(
            unused.then(|| format!("{name} is ignored, because the optimizer is {optimizer}")),
        );
    }
    if let (Some(meant), Some(lr), None) = (model.settings().optimizer, model.settings().lr, own.lr)
        && sgd != (meant == OptimizerKind::Sgd)
        && steps > 0
    {
        warnings.push(format!(
            "{}: its lr of {lr} is meant for {meant}, but the optimizer is {optimizer}; give --lr",
            model.origin
        ));
    }
    if steps > 0 && data.is_none() && (init.is_some() || eval.is_some()) {
        let warning = "there is no --data, so this trains on generated samples; to only evaluate, give --steps 0";
        warnings.push(warning.to_owned());
    }
    if model.ends_in_sigmoid() && matches!(loss, Loss::BceWithLogits | Loss::CrossEntropy) {
        let origin = &model.origin;
        warnings.push(format!(
            "{origin}: the loss takes logits, but the model ends in a sigmoid; remove that layer"
        ));
    }
    warnings
}

/// Refuses a run that would come to a part of one sample, if that leaves some batch norm one value
/// for each channel. One value has no variance.
pub(super) fn check_parts(model: &Model, schedule: &Schedule, samples: usize) -> Result<()> {
    let Some((name, _)) = model.batch_norms().find(|(_, op)| op.pixels == 1) else { return Ok(()) };
    let Schedule { batch, accumulate, steps, .. } = *schedule;
    let (full, last) = (batch.min(samples), samples % batch);
    let has_single = |rows: usize| rows > 0 && rows / accumulate <= 1;
    let cause = match (full, last) {
        _ if steps == 0 => return Ok(()),
        (1, _) => "each batch has one sample; use a --batch, and data, of 2 or more".to_owned(),
        _ if has_single(full) => format!(
            "--accumulate cuts a batch of {full} into parts of one sample; use at most \
             --accumulate {}",
            full / 2
        ),
        _ if has_single(last) && steps > (samples / batch) as u64 => format!(
            "{samples} samples leave a last batch of {last}{}; choose another --batch",
            if last > 1 { ", which --accumulate cuts into parts of one" } else { "" }
        ),
        _ => return Ok(()),
    };
    Err(Error::input(format!(
        "{}: layer {name:?}: batch norm needs more than one value for each channel, but its input \
         is 1×1 and {cause}",
        model.origin
    )))
}
