//! What training adds to a network: gradients, the optimizer's state, and the backward pass.
//!
//! There is no "reduce" or "step" after the backward pass. A factored layer updates itself as the
//! pass reaches it, and a stage that completes a dense bucket sends it and updates it there and then.

use super::bucket::Turn;
use super::factored::{Around, Learning};
use super::rooms::{Route, Target, apart};
use super::stage::{Flow, Op};
use super::{Blueprint, Exchange, Network, Rank};
use crate::Result;
use crate::backend::Stream;
use crate::ops::{Optimizer, Slices};
use crate::plan::Reduce;
use crate::profile::Phase;

/// Where a batch stands among the parts of its step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub first: bool,
    pub last: bool,
}

pub(crate) struct Learner<B: Exchange> {
    pub(super) optimizer: Optimizer,
    /// One of each for each bucket.
    gradients: Vec<B::Buffer<f32>>,
    pub(super) states: Vec<B::Buffer<f32>>,
    /// This rank's share of a scattered bucket's turn: its gradients, and then its new weights.
    share: B::Buffer<f32>,
    /// The gradients that pass between stages.
    flows: Vec<B::Buffer<B::Float>>,
    /// The step's number and learning rate.
    pace: B::Buffer<f64>,
    pace_inlet: B::Inlet<f64>,
}

impl<B: Exchange> Learner<B> {
    /// Allocates room for shares of up to `capacity` samples. Every rank calls this.
    pub fn new(
        rank: &mut Rank<'_, B>,
        blueprint: &Blueprint,
        optimizer: Optimizer,
        capacity: usize,
    ) -> Result<Self> {
        let buckets = &blueprint.buckets;
        let gradients = buckets.iter().map(|bucket| rank.alloc_shared(bucket.gradient_len()));
        let gradients = gradients.collect::<Result<_>>()?;
        let share = rank.alloc_shared(blueprint.share_len(rank.comm.size()))?;
        let backend = &mut rank.backend;
        let states = buckets.iter().map(|it| backend.alloc(it.state_len(optimizer.state_len(1))));
        Ok(Self {
            optimizer,
            gradients,
            states: states.collect::<Result<_>>()?,
            share,
            flows: blueprint
                .flows
                .lens
                .iter()
                .map(|len| backend.alloc(capacity * len))
                .collect::<Result<_>>()?,
            pace: backend.alloc(2)?,
            pace_inlet: backend.inlet(2)?,
        })
    }

    /// Steps are counted from 1.
    pub fn begin_step(&mut self, backend: &mut B, step: u64, lr: f64) -> Result<()> {
        backend.send(&mut self.pace_inlet, &[step as f64, lr], B::view_mut(&mut self.pace, 0..2))
    }

    /// Where the loss writes its gradient, for [`Self::backward`] to start from.
    pub fn output_gradient(&mut self, network: &Network<'_, B>) -> B::ViewMut<'_, B::Float> {
        B::view_mut(&mut self.flows[0], 0..network.rows() * network.blueprint.output_len)
    }

    /// Runs the stages backward. In a step's last part, this also exchanges and updates.
    pub fn backward(
        &mut self,
        rank: &mut Rank<'_, B>,
        network: &mut Network<'_, B>,
        part: Part,
    ) -> Result<()> {
        let (blueprint, rows) = (network.blueprint, network.rows());
        for (index, stage) in blueprint.stages.iter().enumerate().rev() {
            let Some(route) = blueprint.flows.routes[index] else { continue };
            rank.timeline.at_stage(index);
            self.stage_backward(rank, network, (index, route), part)?;
            if let Some(slot) = stage.slot.as_ref().filter(|slot| part.last && slot.closes_bucket) {
                rank.timeline.at_bucket(slot.bucket);
                self.exchange_and_update(rank, network, slot.bucket)?;
                rank.timeline.at_stage(index);
            }
            for Target { room, len, joins } in route.targets.into_iter().flatten() {
                let Some((sum, other)) = joins.map(|it| apart(&mut self.flows, it)) else {
                    continue;
                };
                let (term, sum) =
                    (B::view(other(room), 0..rows * len), B::view_mut(sum, 0..rows * len));
                rank.timed(Phase::Compute, |backend| backend.add_to(term, sum))?;
            }
        }
        rank.timeline.at_no_layer();
        Ok(())
    }

    fn stage_backward(
        &mut self,
        rank: &mut Rank<'_, B>,
        network: &mut Network<'_, B>,
        (index, route): (usize, Route),
        part: Part,
    ) -> Result<()> {
        let Network { blueprint, activations, rooms, weights, factors, norms, rows, .. } = network;
        let (stage, own) = (&blueprint.stages[index], rows.own().len());
        let [x, y] = [stage.input, index + 1].map(|number| &activations[rooms[number]]);
        let (dy, [dx, d_addend]) = route.borrow(&mut self.flows);
        if let Op::Factored(layer) = &stage.op {
            let bucket = stage.slot().bucket;
            let learning = Learning {
                bucket: &blueprint.buckets[bucket],
                weights: &mut weights[bucket],
                state: &mut self.states[bucket],
                optimizer: self.optimizer,
                pace: part.last.then_some(&self.pace),
            };
            return layer.backward(
                rank,
                rows,
                factors.of(index),
                Around { x, y, dy, dx },
                learning,
            );
        }
        let (inward, outward) =
            (own * blueprint.activation_len(stage.input), own * stage.output_len);
        let saved = [B::view(x, 0..inward), B::view(y, 0..outward)];
        let flow = Flow {
            dy: B::view(dy, 0..outward),
            dx: dx.map(|dx| B::view_mut(dx, 0..inward)),
            d_addend: d_addend.map(|it| B::view_mut(it, 0..outward)),
            buckets: &mut self.gradients,
            accumulate: !part.first,
        };
        match &stage.op {
            Op::BatchNorm(norm) => {
                norm.backward(rank, rows, norms, (stage.slot(), weights), (saved, flow))
            }
            _ => rank.timed(Phase::Compute, |it| stage.backward(it, weights, own, saved, flow)),
        }
    }

    /// Each share's loss was divided by the global batch, so the plain sum is the mean gradient.
    fn exchange_and_update(
        &mut self,
        rank: &mut Rank<'_, B>,
        network: &mut Network<'_, B>,
        index: usize,
    ) -> Result<()> {
        let (bucket, weights) = (&network.blueprint.buckets[index], &mut network.weights[index]);
        let Self { optimizer, gradients, states, share, pace, .. } = self;
        let (gradients, state) = (&mut gradients[index], &mut states[index]);
        let mut update = |backend: &mut B, weights: &mut _, sums: &_, turn: &Turn| {
            let (weights, sums) =
                (B::view_mut(weights, turn.own.clone()), B::view(sums, 0..turn.own.len()));
            let state = B::view_mut(state, turn.state(optimizer.state_len(1)));
            backend.update(optimizer, B::view(pace, 0..2), weights, sums, state)
        };
        if let Some(Reduce::AllReduce(algorithm)) = bucket.reduce {
            rank.sum_by(algorithm, B::view_mut(gradients, 0..bucket.len))?;
            return rank.updating(|it| update(it, weights, gradients, &bucket.turns[0]));
        }
        rank.begin_exchange()?;
        for turn @ Turn { all, own, .. } in &bucket.turns {
            let slices = Slices::new(all.len(), rank.comm.size());
            let (len, mine) = (|rank| slices.of(rank).len(), 0..own.len());
            let terms = B::view(gradients, all.clone());
            rank.reduce_scatter(len, terms, B::view_mut(share, mine.clone()))?;
            rank.updating(|backend| {
                update(backend, weights, share, turn)?;
                let (from, to) = (B::view(weights, own.clone()), B::view_mut(share, mine.clone()));
                backend.copy(Stream::Exchange, from, to)
            })?;
            rank.all_gather(len, B::view(share, mine), B::view_mut(weights, all.clone()))?;
        }
        Ok(())
    }
}
