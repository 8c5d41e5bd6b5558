//! Time that goes to waiting for batches.

use super::{Cause, Evidence, Finding};
use crate::profile::Phase;
use crate::profile::words::{percent, time};

/// Copying a batch that is ready can take a few percent of a light model's step.
const LEAST_SHARE: f64 = 0.1;

pub(super) fn find(evidence: &Evidence<'_>, step: f64) -> Option<Finding> {
    let (totals, seconds) = (evidence.totals, evidence.mean[Phase::Data]);
    let is_steady =
        totals.steps == 1 || totals.data.steady_share(evidence.seconds()) >= LEAST_SHARE;
    if seconds < LEAST_SHARE * evidence.mean.whole || !is_steady {
        return None;
    }
    let share = seconds / step;
    let message = format!(
        "Loading holds the step back: the model waits {} for data, which is {} of the step. If \
         images are larger than the model's input, shrink them once, before training. Otherwise try \
         a local disk, less augmentation, or {}.",
        time(seconds),
        percent(share),
        evidence.audience.more_loaders()
    );
    Some(Finding { cause: Cause::Data, share, message })
}
