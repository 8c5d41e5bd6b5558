//! Each step's learning rate. It depends on the step's number alone, so there is no state to save.

use std::f64::consts::PI;

use crate::nn::RateSchedule;

#[derive(Clone, Copy, Debug)]
pub(super) struct Rate {
    pub lr: f64,
    pub schedule: RateSchedule,
    pub warmup: u64,
}

impl Rate {
    /// The rate of `step`, counted from 1, in a run of `steps`.
    pub fn at(self, step: u64, steps: u64) -> f64 {
        let Self { lr, schedule, warmup } = self;
        let rising = if step < warmup { step as f64 / warmup as f64 } else { 1.0 };
        let done = step - 1;
        let falling = match schedule {
            RateSchedule::Constant => 1.0,
            RateSchedule::Step if done >= steps - steps / 4 => 0.01,
            RateSchedule::Step if done >= steps - steps / 2 => 0.1,
            RateSchedule::Step => 1.0,
            RateSchedule::Cosine if done <= warmup => 1.0,
            RateSchedule::Cosine => {
                (1.0 + (PI * (done - warmup) as f64 / (steps - warmup) as f64).cos()) / 2.0
            }
        };
        lr * rising * falling
    }
}
