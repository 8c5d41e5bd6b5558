//! Adding up steps' times and bytes for the summary.

use std::time::{Duration, Instant};

use super::PhaseTimes;
use crate::Result;
use crate::comm::{Communicator, Reduction};
use crate::nn::{Exchange, Rank};
use crate::profile::Phase;

/// The counters at the start of a step.
pub(super) struct Lap {
    start: Instant,
    sent: u64,
    waited: Duration,
}

impl Lap {
    pub fn start(comm: &Communicator) -> Self {
        Self { start: Instant::now(), sent: comm.sent_bytes(), waited: comm.waited() }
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
    /// Counts a finished step, and returns its time.
    pub fn add<B: Exchange>(
        &mut self,
        rank: &mut Rank<'_, B>,
        lap: Lap,
        samples: usize,
    ) -> Result<Duration> {
        let time = lap.start.elapsed();
        self.steps += 1;
        self.samples += samples as u64;
        self.sent += rank.comm.sent_bytes() - lap.sent;
        self.time += time;
        self.waited += rank.comm.waited() - lap.waited;
        for (total, time) in self.phases.iter_mut().zip(rank.timeline.take(&mut rank.backend)?) {
            *total += time;
        }
        Ok(time)
    }

    /// Every rank calls this, and gets the same answer. With no steps, everything is 0.
    pub fn rates(&self, comm: &mut Communicator) -> Result<Rates> {
        let steps = self.steps.max(1);
        let phase = |phase: Phase| self.phases[phase as usize];
        let moving = phase(Phase::Communication).saturating_sub(self.waited);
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
