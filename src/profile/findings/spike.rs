//! Time that goes to one step in every so many.
//!
//! A step is slow if it stands well clear of the noise among the faster half, or failing that, of
//! its two neighbours. A period is found if nearly all steps at one place in it are slow, and they
//! account for most of all slowness. Noise has slow steps too, but they keep no place.

use super::{Audience, Cause, Evidence, Finding};
use crate::profile::history::{History, quantile};
use crate::profile::words::{ordinal, percent, time};
use crate::profile::{Digest, Phase};

const LEAST_SHARE: f64 = 0.05;
/// A slow step is beyond a usual one by this much of it, and by so many times the noise.
const LEAST_RISE: f64 = 0.2;
const NOISES: f64 = 3.0;
/// Of the steps at a period's place, those that must be slow.
const LEAST_HITS: f64 = 0.8;
/// Of all that slow steps add, what those must.
const LEAST_EXPLAINED: f64 = 0.6;
/// Three, four or five slow steps are evenly spaced by chance too often, unless the largest rise is
/// also within this factor of the smallest.
const ALIKE: [f64; 3] = [1.2, 1.5, 2.0];
/// Their smallest rise must also be this many times that of any step that is not slow. Otherwise they
/// are only the top of a wide spread.
const CLEARANCE: f64 = 2.0;
/// One step of noise in three is slower than both its neighbours, so a period needs many such.
const LEAST_PEAKS: usize = 14;

/// Steps `first`, `first + period` and so on.
#[derive(Clone, Copy)]
struct Comb {
    period: usize,
    first: usize,
}

pub(super) fn find(evidence: &Evidence<'_>, step: f64) -> Option<Finding> {
    let Comb { period, first } = comb(&Vec::from_iter(evidence.recent.iter().map(|it| it.whole)))?;
    let mean = |is_spike: bool| {
        let all = evidence.recent.iter().enumerate();
        let steps = all.filter(move |(at, _)| (at % period == first) == is_spike).map(|it| it.1);
        Digest::mean(steps.clone(), steps.count() as f64)
    };
    let (spike, usual) = (mean(true), mean(false));
    let added = (spike.whole - usual.whole) / period as f64;
    // An epoch of two steps may end with a short batch.
    if added < LEAST_SHARE * evidence.mean.whole || spike.samples > usual.samples * 1.1 {
        return None;
    }

    let (phase, share) = (spike.grown_from(&usual), (added / step).min(1.0));
    let cure = match phase {
        Some(Phase::Data) => {
            "Data grows: the loader falls behind then, as at a new epoch or file. Use a faster disk \
             or smaller files."
        }
        Some(Phase::Compute) => {
            "Compute grows: look for work that runs on that schedule, such as a gradient penalty \
             or another program, and run it less often or on less."
        }
        Some(Phase::Update) => {
            "The update grows: if gradients are accumulated between updates, that is its cost."
        }
        Some(_) => {
            "Communication grows: look for what is synchronised on that schedule, and do it less \
             often."
        }
        None => {
            "The time is outside the timed parts of the step: look for logging, evaluation or \
             saving on that schedule, and do it less often."
        }
    };
    let message = format!(
        "Every {} step takes {} where the others take {}, which costs {} of the time. {cure}",
        ordinal(period as u64),
        time(spike.whole),
        time(usual.whole),
        percent(share)
    );
    Some(Finding { cause: Cause::PeriodicSpike { period: period as u64, phase }, share, message })
}

fn comb(times: &[f64]) -> Option<Comb> {
    clear_of_noise(times).or_else(|| above_neighbours(times))
}

fn clear_of_noise(times: &[f64]) -> Option<Comb> {
    // Up to half of the steps may be spikes, so only the faster half tells what is usual.
    let [low, usual, high] = [0.05, 0.25, 0.45].map(|at| quantile(times.iter().copied(), at));
    let least = (LEAST_RISE * usual).max(NOISES * (high - low));
    let rise = |time: &f64| if time - usual > least { time - usual } else { 0.0 };
    let rises: Vec<_> = times.iter().map(rise).collect();
    let slow = rises.iter().filter(|&&rise| rise > 0.0).count();
    let others = times.iter().map(|time| time - usual).filter(|&rise| rise <= least);
    let clear = CLEARANCE * others.fold(0.0, f64::max);
    best_comb(&rises, |[count, all], [least, most]| {
        let is_alike =
            ALIKE.get(count - 3).is_none_or(|ratio| most <= ratio * least && least >= clear);
        let is_sure = match count {
            3 => all == 3 && slow == 3 && least >= usual,
            4 => all == 4,
            _ => true,
        };
        is_alike && is_sure
    })
}

/// A machine whose speed wanders hides spikes from the whole run's noise, but not from their neighbours.
fn above_neighbours(times: &[f64]) -> Option<Comb> {
    let rise = |at: usize| {
        let beside = [at.wrapping_sub(1), at + 1].into_iter().filter_map(|at| times.get(at));
        let level = beside.copied().fold(0.0, f64::max);
        if times[at] > (1.0 + LEAST_RISE) * level { times[at] - level } else { 0.0 }
    };
    best_comb(&Vec::from_iter((0..times.len()).map(rise)), |[count, _], _| count >= LEAST_PEAKS)
}

/// The one that explains most, and of equals the one with the shortest period. `is_enough` judges its
/// slow steps among all of its steps, and their least and largest rise.
fn best_comb(rises: &[f64], is_enough: impl Fn([usize; 2], [f64; 2]) -> bool) -> Option<Comb> {
    let slow: Vec<_> = rises.iter().copied().filter(|&rise| rise > 0.0).collect();
    let explained = |Comb { period, first }| {
        let teeth = rises[first..].iter().copied().step_by(period);
        let (all, hits) = (teeth.len(), teeth.filter(|&rise| rise > 0.0));
        let count = hits.clone().count();
        if count < 3 || (count as f64) < LEAST_HITS * all as f64 {
            return None;
        }
        let [least, middle, most] = [0.0, 0.5, 1.0].map(|at| quantile(hits.clone(), at));
        // No stall weighs more than a spike, so that one long one can neither make nor hide a period.
        let weight = |rise: f64| rise.min(middle);
        let own: f64 = hits.clone().map(weight).sum();
        let is_most = || own >= LEAST_EXPLAINED * slow.iter().copied().map(weight).sum::<f64>();
        (is_enough([count, all], [least, most]) && is_most()).then(|| hits.sum::<f64>())
    };
    let periods = (2..=rises.len() / 2).rev().filter(|_| slow.len() >= 3);
    let combs = periods.flat_map(|period| (0..period).map(move |first| Comb { period, first }));
    let found = combs.filter_map(|comb| Some((explained(comb)?, comb)));
    found.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, comb)| comb)
}

/// Saves that recur. Their steps are known, so they need no search and may be any way apart.
#[derive(Clone, Copy)]
pub(super) struct Saving {
    period: u64,
    seconds: f64,
    pub per_step: f64,
}

impl Saving {
    /// The period is the gap that most steps lie in. Others are those that a run's end cuts short, or
    /// that best weights leave once they seldom improve.
    pub fn of(History { saves, unsaved, .. }: &History) -> Option<Self> {
        let count = |gap| saves.iter().filter(|save| save.gap == gap).count() as u64;
        let (covered, period) =
            saves.iter().map(|save| (count(save.gap) * save.gap, save.gap)).max()?;
        let steps = saves.iter().map(|save| save.gap).sum::<u64>() + unsaved;
        let seconds = quantile(saves.iter().map(|save| save.seconds), 0.5);
        let per_step = seconds * count(period) as f64 / steps as f64;
        (count(period) >= 2 && 2 * covered >= steps).then_some(Self { period, seconds, per_step })
    }

    pub fn finding(self, step: f64, audience: Audience) -> Option<Finding> {
        let Self { period, seconds, per_step } = self;
        let share = Some(per_step / step).filter(|&share| share >= LEAST_SHARE)?;
        let which = if period == 1 { String::new() } else { format!("{} ", ordinal(period)) };
        // Two digits will do, and half of the least share leaves room for noise.
        let enough = seconds / (step - per_step) / (LEAST_SHARE / 2.0);
        let unit = 10f64.powf((enough.log10().floor() - 1.0).max(0.0));
        let message = format!(
            "Every {which}step ends with a save of {}, which takes {} of the time. Save to a faster \
             disk, or less often: for checkpoints, {}.",
            time(seconds),
            percent(share),
            audience.checkpoint_every((enough / unit).ceil() * unit)
        );
        Some(Finding {
            cause: Cause::PeriodicSpike { period, phase: Some(Phase::Save) },
            share,
            message,
        })
    }
}
