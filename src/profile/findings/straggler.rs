//! Time that goes to waiting for a late rank.

use super::{Cause, Evidence, Finding};
use crate::profile::totals::RankTotals;
use crate::profile::words::{count, percent};
use crate::profile::{Digest, Phase};

/// What the others must wait of a step, for one rank and for one that varies. Equal ranks on a shared
/// machine take turns at being slow, and so wait up to a fifth.
const LEAST_SHARE: f64 = 0.2;
const LEAST_VARYING_SHARE: f64 = 0.3;
/// The part of all lateness that makes it one rank's, or that of the ranks with more samples.
const MOST_BLAME: f64 = 0.8;

/// `is_starved` says that another finding blames the data already.
pub(super) fn find(evidence: &Evidence<'_>, step: f64, is_starved: bool) -> Option<Finding> {
    let totals = evidence.totals;
    let steady = totals.held.steady_share(evidence.seconds());
    if steady < LEAST_SHARE {
        return None;
    }
    let (ranks, steps) = (&totals.ranks, totals.steps as f64);
    let share = totals.held.all / steps / step;
    let blame: f64 = ranks.iter().map(RankTotals::blame).sum();
    // Where ranks meet often, all wait for each other, and the one that waits least is hardly late.
    let is_to_blame = |own: f64| own >= MOST_BLAME * blame && own >= totals.held.all / 2.0;
    let rank = ranks.iter().position(|rank| is_to_blame(rank.blame()));
    let late = rank.map_or(&ranks[..], |rank| &ranks[rank..=rank]);
    let excess = Digest::mean(late.iter().map(|rank| &rank.excess), 1.0);
    let phase = excess.grown_from(&Digest::default());
    if rank.is_none() && is_starved && phase == Some(Phase::Data) {
        return None;
    }

    let samples = || ranks.iter().map(|rank| rank.sum.samples / steps);
    let (fewest, most) = (samples().fold(f64::MAX, f64::min), samples().fold(0.0, f64::max));
    let fuller = ranks.iter().zip(samples()).filter(|&(_, own)| own > fewest);
    let is_uneven = fewest < most * (1.0 - share / 2.0)
        && fuller.map(|(rank, _)| rank.blame()).sum::<f64>() >= MOST_BLAME * blame;

    if rank.is_none() && !is_uneven && steady < LEAST_VARYING_SHARE {
        return None;
    }

    let who = rank.map_or("The slow rank varies".to_owned(), |rank| format!("Rank {rank} is late"));
    let why = match phase {
        _ if is_uneven => format!(
            "Ranks have from {} to {} samples a step. Choose a {} that {} ranks share evenly, \
             in each part if it is accumulated.",
            count(fewest),
            count(most),
            evidence.audience.batch(),
            ranks.len()
        ),
        Some(Phase::Data) => {
            "It loses the time waiting for data. Look at its disk, at the size of \
                              its files, and at the cores that are left for loading."
                .to_owned()
        }
        None => "It loses the time between the timed parts of a step. Look at what it logs there, \
                 and at whatever reads its output."
            .to_owned(),
        Some(phase) if rank.is_some() => format!(
            "It loses the time in {phase}. Look for another program on its cores or GPU, a CPU \
             quota, or a slower or throttled device.{}",
            evidence.audience.equal_lengths()
        ),
        Some(phase) => format!(
            "It loses the time in {phase}. Give the ranks equal work, such as batches of equal \
             length, and cores or GPUs that nothing else uses.{}",
            evidence.audience.equal_lengths()
        ),
    };
    let message =
        format!("{who}, and the others wait for it {} of the step. {why}", percent(share));
    Some(Finding { cause: Cause::Straggler { rank }, share, message })
}
