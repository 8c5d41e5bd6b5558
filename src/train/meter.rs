//! Adding up steps' times and bytes for the summary.

use std::time::Duration;

use super::PhaseTimes;
use crate::Result;
use crate::comm::{Communicator, Reduction};
use crate::nn::{Exchange, Rank};
use crate::profile::{Phase, StepTimes};

/// What the host knows of a step once it is queued.
pub(super) struct Lap {
    pub step: u64,
    pub samples: usize,
    sent: u64,
    waited: Duration,
}

impl Lap {
    /// Calls `queue`, which gives the step's number of samples, and notes what it cost the link.
    pub fn run<B: Exchange>(
        rank: &mut Rank<'_, B>,
        step: u64,
        queue: impl FnOnce(&mut Rank<'_, B>) -> Result<usize>,
    ) -> Result<Self> {
        let (sent, waited) = (rank.comm.sent_bytes(), rank.comm.waited());
        let samples = queue(rank)?;
        let (sent, waited) = (rank.comm.sent_bytes() - sent, rank.comm.waited() - waited);
        Ok(Self { step, samples, sent, waited })
    }
}

#[derive(Default)]
pub(super) struct Meter {
    steps: u64,
    samples: u64,
    sent: u64,
    time: Duration,
    waited: Duration,
    phases: [Duration; Phase::COUNT],
}

pub(super) struct Rates {
    pub samples_per_second: f64,
    pub sent_bytes_per_step: u64,
    pub times: PhaseTimes,
}

impl Meter {
    /// Counts a finished step.
    pub fn add(&mut self, lap: &Lap, times: &StepTimes) {
        // The first step touches every page for the first time, so it is not typical.
        if lap.step == 2 {
            *self = Self::default();
        }
        self.steps += 1;
        self.samples += lap.samples as u64;
        self.sent += lap.sent;
        // The host may wait for another rank while its own device is still busy, at no cost.
        self.waited += lap.waited.min(times.phases[Phase::Communication as usize]);
        self.time += times.whole;
        for (total, time) in self.phases.iter_mut().zip(times.phases) {
            *total += time;
        }
    }

    /// Every rank calls this, and gets the same answer. With no steps, everything is 0.
    pub fn rates(&self, comm: &mut Communicator) -> Result<Rates> {
        let steps = self.steps.max(1);
        let phase = |phase: Phase| self.phases[phase as usize];
        let moving = phase(Phase::Communication) - self.waited;
        let mut seconds = [
            phase(Phase::Data),
            phase(Phase::Compute),
            phase(Phase::Update),
            moving,
            self.waited,
            self.time,
        ]
        .map(|time| time.as_secs_f64());
        comm.all_reduce(&mut seconds, Reduction::Average)?;
        let mut sent = [self.sent / steps];
        comm.all_reduce(&mut sent, Reduction::Max)?;

        let [parts @ .., whole] = seconds;
        let [data, compute, update, communication, waiting] =
            parts.map(|seconds| Duration::from_secs_f64(seconds / steps as f64));
        Ok(Rates {
            samples_per_second: if whole > 0.0 { self.samples as f64 / whole } else { 0.0 },
            sent_bytes_per_step: sent[0],
            times: PhaseTimes { data, compute, update, communication, waiting },
        })
    }
}
