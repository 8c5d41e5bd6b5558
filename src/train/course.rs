//! The course of a run: its steps, and between them its evaluations and saves.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::best::{Best, beats, checksum_of_file, keep_old};
use super::checkpoint::{Checkpoints, Record, fingerprint};
use super::gather::from_first;
use super::meter::{Lap, Meter};
use super::profiling::Profile;
use super::run::Job;
use super::step::Trainer;
use super::stop::Stop;
use super::{Evaluation, Event, Observer, Saved, Step, TrainOptions, weights};
use crate::nn::{Exchange, Model, Rank};
use crate::{Error, Result};

/// How far a run came.
#[derive(Default)]
pub(super) struct Progress {
    pub step: u64,
    pub evaluation: Option<Evaluation>,
    pub best: Option<Evaluation>,
    /// The newest that this run wrote or resumed from.
    pub checkpoint: Option<PathBuf>,
    pub is_stopped: bool,
}

pub(super) struct Course<'a, 'b, 'c, B: Exchange> {
    pub model: &'a Model,
    pub job: &'a Job,
    pub options: &'a TrainOptions,
    pub rank: &'a mut Rank<'b, B>,
    pub trainer: &'a mut Trainer<'c, B>,
    pub observe: &'a mut Observer<'a>,
    /// The record is that of the newest checkpoint, or of step 0.
    pub keeping: Option<(Checkpoints, Record)>,
    pub profile: Option<Profile>,
    pub meter: Meter,
    pub progress: Progress,
}

impl<B: Exchange> Course<'_, '_, '_, B> {
    /// Takes up the checkpoint that the run continues, if there is one.
    pub fn resume(&mut self) -> Result<()> {
        let Some((checkpoints, record)) = &mut self.keeping else { return Ok(()) };
        checkpoints.restore(self.rank, self.trainer, self.observe)?;
        self.progress.step = record.step;
        self.progress.checkpoint = checkpoints.resumed().map(|(path, _)| path);

        let (Some(best), Some(path), Some(set)) =
            (&record.best, &self.options.save_best, &self.job.held_out)
        else {
            return Ok(());
        };
        let doubt = match self.rank.comm.rank() {
            0 if best.set != fingerprint(set)? => Some("the evaluation set is another"),
            0 if best.file != checksum_of_file(path) => {
                Some("it lacks the best weights up to there")
            }
            _ => None,
        };
        match from_first(self.rank.comm, &doubt.map(str::to_owned))? {
            None => self.progress.best = best.evaluation(),
            Some(doubt) => {
                record.best = None;
                (self.observe)(Event::Warning(&format!(
                    "{}: --save-best starts anew after step {}, since {doubt}",
                    path.display(),
                    record.step
                )))?;
            }
        }
        Ok(())
    }

    pub fn run(&mut self) -> Result<()> {
        let Job { recipe, schedule, data, held_out, .. } = self.job;
        let (steps, epoch) = (schedule.steps, recipe.steps_per_epoch(data.len()));
        let every = self.keeping.as_ref().map(|_| self.options.checkpoint_every.unwrap_or(epoch));
        let stop = Stop::new(self.rank.comm, self.options.stop.clone())?;
        let owes_evaluation = self.keeping.as_ref().is_some_and(|it| it.1.owes_evaluation);
        let done = self.progress.step;
        if owes_evaluation || done == steps {
            self.pause(&stop, true, false)?;
        }

        self.set_clock()?;
        let mut unread = VecDeque::with_capacity(B::LEAD + 1);
        while self.progress.step < steps && !self.progress.is_stopped {
            let step = self.progress.step + 1;
            let lr = recipe.rate.at(step, steps);
            unread.push_back(self.trainer.step(self.rank, step, lr)?);
            self.progress.step = step;
            self.progress.is_stopped = stop.agreed_if_watched(self.rank.comm)?;

            let ends = step == steps || self.progress.is_stopped;
            let evaluates = (step.is_multiple_of(epoch) || step == steps) && held_out.is_some();
            let saves = every.is_some_and(|every| step.is_multiple_of(every) || ends);
            let profiles = self.profile.as_ref().is_some_and(|it| it.is_due(self.meter.seconds));
            // A step is read once later ones are queued, and before anything evaluates or saves it.
            let pauses = ends || evaluates || saves || profiles;
            let lead = if pauses { 0 } else { B::LEAD };
            for lap in unread.drain(..unread.len().saturating_sub(lead)) {
                self.read(lap, pauses && lap.step == step)?;
            }
            if pauses {
                self.pause(&stop, evaluates, saves)?;
            }
            // The last step waits for the run's last save.
            if pauses && step < steps && !self.progress.is_stopped {
                self.meter.settle_if_due(self.rank.comm)?;
                profiles.then(|| self.write_profile_so_far()).transpose()?;
            }
        }
        Ok(())
    }

    /// A step that a save may follow is not settled yet.
    fn read(&mut self, lap: Lap, may_save: bool) -> Result<()> {
        let (Lap { step, samples, .. }, loss) = (lap, self.trainer.scorer.read()?.loss);
        let time = self.meter.add(self.rank, lap, loss)?;
        self.check_finite(loss, "the loss at", step)?;
        if !may_save {
            self.meter.settle_if_due(self.rank.comm)?;
        }
        let lr = self.job.recipe.rate.at(step, self.job.schedule.steps);
        (self.observe)(Event::Step(Step { step, loss, samples, time, lr }))
    }

    /// What comes between two steps, and is no part of their time.
    fn pause(&mut self, stop: &Stop, evaluates: bool, saves: bool) -> Result<()> {
        self.rank.timeline.pause();
        let (was_stopped, step) = (self.progress.is_stopped, self.progress.step);
        let mut is_best = false;
        if let Some(set) = self.job.held_out.as_ref().filter(|_| evaluates && !was_stopped) {
            match self.trainer.evaluate(self.rank, set, step, stop)? {
                Some(evaluation) => is_best = self.evaluated(evaluation)?,
                None => self.progress.is_stopped = true,
            }
        }
        // A checkpoint follows the best weights, so that no resumed run takes worse ones for better.
        let saves = saves || is_best || self.progress.is_stopped;
        let Some((checkpoints, record)) = self.keeping.as_mut().filter(|_| saves) else {
            return Ok(());
        };
        let start = Instant::now();
        if !is_best {
            weights::check_replicas(self.rank, &self.trainer.network, &self.trainer.learner)?;
        }
        (record.step, record.owes_evaluation) = (step, evaluates && self.progress.is_stopped);
        let path =
            checkpoints.save(self.rank, self.trainer, record, self.job.data.class_names())?;
        let time = self.saved(start);
        let path = self.progress.checkpoint.insert(path);
        (self.observe)(Event::Checkpoint(Saved { step, path, time }))
    }

    /// Counts a save that has just ended to the step before it, and gives its time.
    pub fn saved(&mut self, start: Instant) -> Duration {
        let origin = self.rank.timeline.origin;
        let during = start - origin..origin.elapsed();
        self.meter.add_save(during.clone());
        during.end - during.start
    }

    /// Reports an evaluation, and returns whether its weights were saved as the best.
    fn evaluated(&mut self, evaluation: Evaluation) -> Result<bool> {
        self.check_finite(evaluation.loss, "the evaluation loss after", evaluation.step)?;
        (self.observe)(Event::Evaluation(evaluation))?;
        self.progress.evaluation = Some(evaluation);
        let is_best = self.progress.best.is_none_or(|best| beats(evaluation, best));
        let Some(path) = self.options.save_best.as_ref().filter(|_| is_best) else {
            return Ok(false);
        };
        let start = Instant::now();
        // With no record to go by, the weights that are there may be the better ones.
        if self.options.resume
            && self.progress.best.is_none()
            && self.rank.comm.rank() == 0
            && let Some(old) = keep_old(path)?
        {
            let (path, old) = (path.display(), old.display());
            (self.observe)(Event::Warning(&format!("{path}: the earlier weights are now {old}")))?;
        }
        self.job.save(self.rank, self.trainer, path)?;
        self.progress.best = Some(evaluation);
        // Only rank 0's record is written.
        if let (Some((_, record)), Some(set), 0) =
            (&mut self.keeping, &self.job.held_out, self.rank.comm.rank())
        {
            record.best = Some(Best::new(evaluation, fingerprint(set)?, checksum_of_file(path)));
        }
        let saved = Saved { step: evaluation.step, path, time: self.saved(start) };
        (self.observe)(Event::Best(saved)).map(|()| true)
    }

    /// Stops the run at a loss that is not finite, and looks for the cause in the data.
    fn check_finite(&mut self, loss: f64, what: &str, step: u64) -> Result<()> {
        // The sum is kept in `f64`, but a loss is an `f32`.
        if (loss as f32).is_finite() {
            return Ok(());
        }
        // All ranks have the same loss, so the profile can have every step.
        self.meter.settle(self.rank.comm)?;
        let Job { data, held_out, .. } = self.job;
        let mut arrays = held_out.iter().chain([data]).filter(|set| set.is_array());
        let fault = arrays.find_map(|set| set.verify(0..set.len()).err());
        let has_saved = self.progress.checkpoint.is_some() || self.progress.best.is_some();
        Err(Error::runtime(format!(
            "{what} step {step} is {}, not finite, so the run stopped and nothing {}was saved; {}",
            loss as f32,
            if has_saved { "more " } else { "" },
            fault.map_or("lower --lr, or scale the data".to_owned(), |fault| fault.to_string())
        )))
    }
}
