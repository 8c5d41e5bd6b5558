//! The training step, and evaluation.

use super::Evaluation;
use super::meter::Lap;
use super::options::one_pass;
use super::scorer::Scorer;
use super::stop::Stop;
use crate::Result;
use crate::data::{Dataset, Loader};
use crate::nn::{Exchange, Learner, Mode, Network, Part, Rank};
use crate::profile::Phase;

pub(super) struct Trainer<'a, B: Exchange> {
    pub network: Network<'a, B>,
    pub learner: Learner<B>,
    pub scorer: Scorer<B>,
    pub loader: Loader,
    /// The parts of each global batch.
    pub parts: usize,
    /// The most samples that the network holds.
    pub capacity: usize,
}

impl<B: Exchange> Trainer<'_, B> {
    /// Queues one step. It does not wait for the device, and allocates only to capture a graph that
    /// it has not met. A rank whose share is empty does all the same, over no rows.
    pub fn step(&mut self, rank: &mut Rank<'_, B>, step: u64, lr: f64) -> Result<Lap> {
        let Self { network, learner, scorer, loader, parts, .. } = self;
        rank.timeline.begin_step(&mut rank.backend)?;
        rank.timed(Phase::Data, |backend| {
            learner.begin_step(backend, step, lr)?;
            scorer.reset(backend)
        })?;
        let (mut samples, mut own_samples) = (0, 0);
        for part in 0..*parts {
            samples = rank.timed(Phase::Data, |backend| load(backend, loader, network, scorer))?;
            own_samples += network.rows();
            rank.backend.set_recurring(true)?;
            network.forward(rank, Mode::Training)?;
            rank.timed(Phase::Compute, |backend| {
                scorer.add(backend, network, samples, Some(learner.output_gradient(network)))
            })?;
            learner.backward(rank, network, Part { first: part == 0, last: part + 1 == *parts })?;
            rank.backend.set_recurring(false)?;
        }
        scorer.combine(rank)?;
        rank.timeline.end_step(&mut rank.backend)?;
        Ok(Lap { step, samples, own_samples })
    }

    /// Every step's loss must have been read. None if the run was stopped meanwhile.
    pub fn evaluate(
        &mut self,
        rank: &mut Rank<'_, B>,
        data: &Dataset,
        step: u64,
        stop: &Stop,
    ) -> Result<Option<Evaluation>> {
        let Self { network, scorer, capacity, .. } = self;
        rank.timeline.pause();
        let schedule = one_pass(data.len(), *capacity * rank.comm.size(), rank.comm);
        let mut loader = Loader::start(data.clone(), schedule)?;
        scorer.reset(&mut rank.backend)?;
        for _ in 0..schedule.steps {
            load(&mut rank.backend, &mut loader, network, scorer)?;
            network.forward(rank, Mode::Evaluation)?;
            scorer.add(&mut rank.backend, network, data.len(), None)?;
            // Ranks keep pace with each other, so that a lost one is noticed within a batch.
            if stop.agreed(rank.comm)? {
                return Ok(None);
            }
        }
        scorer.combine(rank)?;
        let score = scorer.read()?;
        Ok(Some(Evaluation {
            step,
            loss: score.loss,
            accuracy: data.has_classes().then_some(score.correct / data.len() as f64),
        }))
    }
}

/// Moves the next batch to the device, and returns the size of its global batch.
fn load<B: Exchange>(
    backend: &mut B,
    loader: &mut Loader,
    network: &mut Network<'_, B>,
    scorer: &mut Scorer<B>,
) -> Result<usize> {
    let batch = loader.next()?;
    network.set_input(backend, batch.part.clone(), &batch.x)?;
    scorer.set_targets(backend, batch)?;
    Ok(batch.step_rows)
}
