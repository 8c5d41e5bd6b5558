//! Requests that are allowed, but seldom meant.

use super::TrainOptions;
use crate::nn::{Model, OptimizerKind};
use crate::ops::Loss;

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
