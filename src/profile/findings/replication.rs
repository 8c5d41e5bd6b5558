//! Time that goes to sending weights which could have stayed where they were.

use super::{Cause, Evidence, Finding};
use crate::profile::words::{self, percent};

/// It is all waste, and its gradients come back the same way, so any share is reported.
pub(super) fn find(evidence: &Evidence<'_>, step: f64) -> Option<Finding> {
    let bytes: f64 = evidence.costs().map(|cost| cost.replicated).sum();
    let share = evidence.costs().map(|cost| cost.replication).sum::<f64>() / step;
    let message = format!(
        "{} of weights are sent to the other devices again in every step, which takes {} of it. {}",
        words::bytes(bytes),
        percent(share),
        evidence.audience.resident_replicas()
    );
    let cause = Cause::Replication { bytes: bytes.round() as u64 };
    (bytes > 0.0).then_some(Finding { cause, share, message })
}
