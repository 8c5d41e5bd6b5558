//! What training adds to a network: gradients, the optimizer's state, and the backward pass.
//!
//! There is no "reduce" or "step" after the backward pass. A stage that completes a bucket sends it
//! and updates it there and then, while the pass goes on.

use super::stage::Flow;
use super::{Blueprint, Exchange, Network, Rank, Tensor};
use crate::Result;
use crate::ops::Optimizer;
use crate::profile::Phase;

/// Where a batch stands among the parts of its step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub first: bool,
    pub last: bool,
}

pub(crate) struct Learner<B: Exchange> {
    optimizer: Optimizer,
    /// One of each for each bucket.
    gradients: Vec<B::Buffer<f32>>,
    states: Vec<B::Buffer<f32>>,
    /// The gradients of a stage's result and of its input, which swap places at each stage.
    flows: [B::Buffer<B::Float>; 2],
    /// The step's number and learning rate.
    pace: B::Buffer<f64>,
    pace_inlet: B::Inlet<f64>,
}

impl<B: Exchange> Learner<B> {
    /// Allocates room for batches of up to `capacity` samples. Every rank calls this.
    pub fn new(
        rank: &mut Rank<'_, B>,
        blueprint: &Blueprint,
        optimizer: Optimizer,
        capacity: usize,
    ) -> Result<Self> {
        let Rank { backend, comm, .. } = rank;
        let (buckets, flow_len) = (&blueprint.buckets, capacity * blueprint.widest_gradient());
        Ok(Self {
            optimizer,
            gradients: buckets
                .iter()
                .map(|&len| backend.alloc_shared(comm, len))
                .collect::<Result<_>>()?,
            states: buckets
                .iter()
                .map(|&len| backend.alloc(optimizer.state_len(len)))
                .collect::<Result<_>>()?,
            flows: [backend.alloc(flow_len)?, backend.alloc(flow_len)?],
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
        let trained = blueprint.trained_stages();
        for (turn, index) in trained.clone().rev().enumerate() {
            let stage = &blueprint.stages[index];
            let [even, odd] = &mut self.flows;
            let (dy, dx) = if turn % 2 == 0 { (even, odd) } else { (odd, even) };
            let flow = Flow {
                dy: B::view(dy, 0..rows * stage.output_len),
                dx: (index > trained.start)
                    .then(|| B::view_mut(dx, 0..rows * blueprint.activation_len(index))),
                buckets: &mut self.gradients,
                accumulate: !part.first,
            };
            let saved = [network.activation(index), network.activation(index + 1)];
            rank.timed(Phase::Compute, |backend| {
                stage.backward(backend, &network.weights, rows, saved, flow)
            })?;
            if let Some(slot) = stage.slot.as_ref().filter(|slot| part.last && slot.closes_bucket) {
                self.exchange_and_update(rank, network, slot.bucket)?;
            }
        }
        Ok(())
    }

    /// Each share's loss was divided by the global batch, so the plain sum is the mean gradient.
    fn exchange_and_update(
        &mut self,
        rank: &mut Rank<'_, B>,
        network: &mut Network<'_, B>,
        bucket: usize,
    ) -> Result<()> {
        let len = network.blueprint.buckets[bucket];
        rank.sum(B::view_mut(&mut self.gradients[bucket], 0..len))?;
        let weights = B::view_mut(&mut network.weights[bucket], 0..len);
        let gradients = B::view(&self.gradients[bucket], 0..len);
        let state = B::view_mut(&mut self.states[bucket], 0..self.optimizer.state_len(len));
        let pace = B::view(&self.pace, 0..2);
        rank.timed(Phase::Update, |backend| {
            backend.update(&self.optimizer, pace, weights, gradients, state)
        })
    }

    /// Streams the optimizer's state for every tensor to `take`, in no stated order.
    pub fn read_state(
        &self,
        backend: &mut B,
        blueprint: &Blueprint,
        mut take: impl FnMut(&Tensor, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let mut values = Vec::new();
        for tensor in &blueprint.tensors {
            for piece in tensor.pieces() {
                values.resize(piece.range.len(), 0.0);
                for moment in 0..self.optimizer.state_len(1) {
                    let start = moment * blueprint.buckets[piece.bucket] + piece.range.start;
                    let view = B::view(&self.states[piece.bucket], start..start + values.len());
                    backend.download(view, &mut values)?;
                    take(tensor, &values)?;
                }
            }
        }
        Ok(())
    }
}
