//! Steps in their order: the latest one by one, and the whole run at a coarser grain.

use std::collections::VecDeque;

use super::{Digest, Phase};

/// The steps in which periods are sought. It takes three spikes, so a period is at most a third.
const RECENT_STEPS: usize = 3072;
/// About a pixel or two each, in a plot. It is even.
const MOST_BINS: usize = 400;
const RECENT_SAVES: usize = 64;

/// A step, as the mean over ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub number: u64,
    pub mean: Digest,
}

/// Consecutive steps.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bin {
    /// The numbers of the first and the last.
    pub numbers: [u64; 2],
    pub steps: u64,
    pub sum: Digest,
    /// The sum of the losses that are finite as `f32`, and their count.
    losses: [f64; 2],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Save {
    /// The steps since the save before it, or since the start.
    pub gap: u64,
    pub seconds: f64,
}

#[derive(Clone, Debug)]
pub(super) struct History {
    pub recent: VecDeque<Point>,
    pub bins: Vec<Bin>,
    /// The steps in a full bin.
    pub grain: u64,
    pub saves: VecDeque<Save>,
    /// The steps since the last.
    pub unsaved: u64,
}

impl Bin {
    pub fn of(Point { number, mean }: Point, loss: Option<f64>) -> Self {
        let losses =
            loss.filter(|&loss| (loss as f32).is_finite()).map_or([0.0; 2], |loss| [loss, 1.0]);
        Self { numbers: [number; 2], steps: 1, sum: mean, losses }
    }

    pub fn mean(&self) -> Digest {
        Digest::mean([&self.sum], self.steps as f64)
    }

    pub fn loss(&self) -> Option<f64> {
        Some(self.losses[0] / self.losses[1]).filter(|loss| loss.is_finite())
    }

    fn extend(&mut self, later: &Self) {
        (self.numbers[1], self.steps) = (later.numbers[1], self.steps + later.steps);
        self.sum.add(&later.sum, 1.0);
        self.losses = [0, 1].map(|at| self.losses[at] + later.losses[at]);
    }
}

impl History {
    /// All its memory is taken now.
    pub fn new() -> Self {
        Self {
            recent: VecDeque::with_capacity(RECENT_STEPS),
            bins: Vec::with_capacity(MOST_BINS),
            grain: 1,
            saves: VecDeque::with_capacity(RECENT_SAVES),
            unsaved: 0,
        }
    }

    pub fn add(&mut self, point: Point, loss: Option<f64>) {
        push_within(&mut self.recent, RECENT_STEPS, point);
        self.unsaved += 1;
        if let seconds @ f64::MIN_POSITIVE.. = point.mean[Phase::Save] {
            let save = Save { gap: std::mem::take(&mut self.unsaved), seconds };
            push_within(&mut self.saves, RECENT_SAVES, save);
        }

        let bin = Bin::of(point, loss);
        if let Some(last) = self.bins.last_mut().filter(|last| last.steps < self.grain) {
            return last.extend(&bin);
        }
        if self.bins.len() == MOST_BINS {
            for at in 0..MOST_BINS / 2 {
                let (first, second) = (self.bins[2 * at], self.bins[2 * at + 1]);
                self.bins[at] = first;
                self.bins[at].extend(&second);
            }
            self.bins.truncate(MOST_BINS / 2);
            self.grain *= 2;
        }
        self.bins.push(bin);
    }
}

fn push_within<T>(queue: &mut VecDeque<T>, most: usize, item: T) {
    if queue.len() == most {
        queue.pop_front();
    }
    queue.push_back(item);
}

/// The value that `fraction` of them lie below, or 0 of none.
pub(super) fn quantile(values: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by((last as f64 * fraction) as usize, f64::total_cmp).1
}
