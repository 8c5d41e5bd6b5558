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
        let (sent, waited) = (rank.sent_bytes(), rank.waited());
        let samples = queue(rank)?;
        let (sent, waited) = (rank.sent_bytes() - sent, rank.waited() - waited);
        Ok(Self { step, samples, sent, waited })
    }
}

/// The steps whose exchanges the ranks compare in one call.
const COMPARED_AT_ONCE: usize = 32;

#[derive(Default)]
pub(super) struct Meter {
    /// Whether the first step has been dropped.
    is_warm: bool,
    steps: u64,
    samples: u64,
    sent: u64,
    time: Duration,
    phases: [Duration; Phase::COUNT],
    /// The part of the communication that was not a wait for a late rank.
    moving: Duration,
    /// The seconds of communication in each step that `moving` does not count yet, and then zeros.
    uncompared: [f64; COMPARED_AT_ONCE],
}

pub(super) struct Rates {
    pub samples_per_second: f64,
    pub sent_bytes_per_step: u64,
    pub times: PhaseTimes,
}

impl Meter {
    /// Counts a finished step. Every rank calls this.
    pub fn add<B: Exchange>(
        &mut self,
        rank: &mut Rank<'_, B>,
        lap: &Lap,
        times: &StepTimes,
    ) -> Result<()> {
        // The first step touches every page for the first time, so it is not typical.
        if self.steps == 1 && !self.is_warm {
            *self = Self { is_warm: true, ..Self::default() };
        }
        let (slot, exchange) =
            (self.steps as usize % COMPARED_AT_ONCE, times.phases[Phase::Communication as usize]);
        self.steps += 1;
        self.samples += lap.samples as u64;
        self.sent += lap.sent;
        self.time += times.whole;
        for (total, time) in self.phases.iter_mut().zip(times.phases) {
            *total += time;
        }
        if B::LEAD == 0 {
            self.moving += exchange.saturating_sub(lap.waited);
            return Ok(());
        }
        self.uncompared[slot] = exchange.as_secs_f64();
        if slot + 1 == COMPARED_AT_ONCE { self.compare(rank.comm) } else { Ok(()) }
    }

    /// A host that runs ahead cannot see its device wait. But a step's latest rank waits for none,
    /// so the shortest of the ranks' exchanges is the time that moving the bytes takes.
    fn compare(&mut self, comm: &mut Communicator) -> Result<()> {
        let mut shortest = std::mem::take(&mut self.uncompared);
        comm.all_reduce(&mut shortest, Reduction::Min)?;
        self.moving += shortest.into_iter().map(Duration::from_secs_f64).sum();
        Ok(())
    }

    /// Every rank calls this, and gets the same answer. With no steps, everything is 0.
    pub fn rates(mut self, comm: &mut Communicator) -> Result<Rates> {
        self.compare(comm)?;
        let steps = self.steps.max(1);
        let phase = |phase: Phase| self.phases[phase as usize];
        let mut seconds = [
            phase(Phase::Data),
            phase(Phase::Compute),
            phase(Phase::Update) + phase(Phase::FusedUpdate),
            self.moving,
            phase(Phase::Communication).saturating_sub(self.moving),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::comm::Config;

    #[test]
    fn an_exchange_that_is_longer_than_anothers_was_a_wait() {
        // Each rank is the late one in one of two steps.
        let group = Communicator::local_group(2, &Config::default()).unwrap();
        std::thread::scope(|scope| {
            for (mut comm, seconds) in group.into_iter().zip([[2.0, 12.0], [6.0, 4.0]]) {
                let mut meter = Meter { steps: 2, ..Meter::default() };
                meter.uncompared[..2].copy_from_slice(&seconds);
                meter.phases[Phase::Communication as usize] =
                    Duration::from_secs_f64(seconds.iter().sum());
                scope.spawn(move || {
                    let PhaseTimes { communication, waiting, .. } =
                        meter.rates(&mut comm).unwrap().times;
                    assert_eq!([communication, waiting], [Duration::from_secs(3); 2]);
                });
            }
        });
    }
}
