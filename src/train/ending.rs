//! What a run leaves: its last save, its summary, and its profile however it ends.

use std::time::Instant;

use super::clock::common_origin;
use super::course::{Course, Progress};
use super::{AnotherRank, Event, Summary};
use crate::comm::Reduction;
use crate::nn::Exchange;
use crate::profile::{Analysis, analyze};
use crate::sys::usage;
use crate::{Error, Result};

impl<B: Exchange> Course<'_, '_, '_, B> {
    /// Every rank calls this after its last step.
    pub fn finish(&mut self) -> Result<Summary> {
        let Progress { step, evaluation, best, is_stopped, .. } = self.progress;
        let mut peak = [usage::peak_resident_bytes()];
        self.rank.comm.all_reduce(&mut peak, Reduction::Max)?;
        if let Some(path) = self.options.save.as_ref().filter(|_| !is_stopped) {
            let start = Instant::now();
            self.job.save(self.rank, self.trainer, path)?;
            self.saved(start);
        }
        self.meter.settle(self.rank.comm)?;
        if self.profile.is_some() {
            let warning = is_stopped.then(|| format!("The run was stopped after step {step}."));
            self.write_profile(0, warning.as_deref())?;
            self.rank.comm.barrier()?;
        }

        let (rates, analysis) = (self.meter.rates(), analyze(&self.meter.recording));
        Ok(Summary {
            steps: step,
            samples_per_second: rates.samples_per_second,
            sent_bytes_per_step: rates.sent_bytes_per_step,
            peak_resident_bytes: peak[0],
            evaluation,
            plan: self.job.plan.layers().to_vec(),
            times: rates.times,
            best,
            checkpoint: self.progress.checkpoint.clone(),
            is_stopped,
            another_rank: self.another_rank(&analysis)?,
            analysis,
        })
    }

    /// Ends the other ranks, and leaves the profile as far as the ranks have settled it.
    pub fn fail(&mut self, error: &Error) {
        self.rank.comm.abort(error);
        // A lone rank needs no other to settle its last step, but its group has failed too.
        if self.rank.comm.size() == 1 {
            let _ = self.meter.settle(&mut crate::comm::Communicator::single());
        }
        // Rank 0 may be the one that is lost, so the next on its host writes the same files.
        let comm = &*self.rank.comm;
        let writer = usize::from(comm.rank() == 1 && comm.host_of(1) == comm.host_of(0));
        if let Err(error) = self.write_profile(writer, Some(&format!("The run failed: {error}")))
            && writer == 0
        {
            // The run's own error is the one to return.
            let _ = (self.observe)(Event::Warning(&error.to_string()));
        }
    }

    /// Every rank calls this in a pause. A failure to write is no reason to lose the run.
    pub fn write_profile_so_far(&mut self) -> Result<()> {
        self.meter.settle(self.rank.comm)?;
        let (step, steps) = (self.progress.step, self.job.schedule.steps);
        let warning =
            format!("Written after step {step} of {steps}: the run goes on, or was killed.");
        if let Err(error) = self.write_profile(0, Some(&warning)) {
            (self.observe)(Event::Warning(&error.to_string()))?;
        }
        self.profile.iter_mut().for_each(|profile| profile.postpone(self.meter.seconds));
        // This also keeps the others from counting the write as a wait.
        self.set_clock()
    }

    /// Puts the ranks' spans on one clock, if they go to a trace. Every rank calls this in a pause.
    pub fn set_clock(&mut self) -> Result<()> {
        if self.profile.is_some() {
            self.rank.timeline.origin = common_origin(self.rank.comm, self.rank.timeline.origin)?;
        }
        Ok(())
    }

    /// If there is a profile, and this is the rank `writer`.
    fn write_profile(&self, writer: usize, warning: Option<&str>) -> Result<()> {
        let Some(profile) = self.profile.as_ref().filter(|_| self.rank.comm.rank() == writer)
        else {
            return Ok(());
        };
        let recording = &self.meter.recording;
        let verdict = self.another_rank(&analyze(recording))?.map(|it| it.verdict);
        profile.write(recording, warning, verdict.as_deref())
    }

    fn another_rank(&self, analysis: &Analysis) -> Result<Option<AnotherRank>> {
        self.job.adviser.another_rank(self.model, &self.job.plan, analysis)
    }
}
