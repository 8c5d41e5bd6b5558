//! A model on a device: its weights, its activations, and the forward pass.

use std::ops::Range;

use super::factor_store::FactorStore;
use super::factored::Holding;
use super::stage::Op;
use super::{Blueprint, Capacity, Exchange, FactorLens, Piece, Rank, Rows, Tensor};
use crate::Result;
use crate::backend::Backend;
use crate::ops::Optimizer;
use crate::profile::Phase;

pub(crate) struct Network<'a, B: Backend> {
    pub blueprint: &'a Blueprint,
    /// One buffer for each bucket.
    pub(super) weights: Vec<B::Buffer<f32>>,
    /// The input, and then each stage's result.
    pub(super) activations: Vec<B::Buffer<B::Float>>,
    pub(super) factors: FactorStore<B>,
    /// The samples of the current part.
    pub(super) rows: Rows,
    inlet: B::Inlet<f32>,
    batches_tracked: Vec<i64>,
}

impl<'a, B: Exchange> Network<'a, B> {
    /// The weights start as zeros. Prediction has no optimizer. Every rank calls this.
    pub fn new(
        rank: &mut Rank<'_, B>,
        blueprint: &'a Blueprint,
        capacity: Capacity,
        optimizer: Option<Optimizer>,
    ) -> Result<Self> {
        let factors = FactorStore::new(rank, &FactorLens::new(blueprint, capacity))?;
        let Rank { backend, comm, .. } = rank;
        let workspace = Self::workspace_bytes(backend, blueprint, capacity, optimizer)?;
        backend.reserve_workspace(workspace)?;
        let weights =
            blueprint.buckets.iter().map(|it| backend.alloc(it.len)).collect::<Result<_>>()?;
        let activations = (0..=blueprint.stages.len())
            .map(|index| backend.alloc(capacity.share * blueprint.activation_len(index)))
            .collect::<Result<_>>()?;
        let inlet = backend.inlet(capacity.share * blueprint.input_len)?;
        let rows = Rows { part: 0..0, rank: comm.rank(), ranks: comm.size() };
        let batches_tracked = vec![0; blueprint.counters.len()];
        Ok(Self { blueprint, weights, activations, factors, rows, inlet, batches_tracked })
    }

    pub fn workspace_bytes(
        backend: &B,
        blueprint: &Blueprint,
        capacity: Capacity,
        optimizer: Option<Optimizer>,
    ) -> Result<usize> {
        blueprint.stages.iter().try_fold(0, |most, stage| {
            Ok(stage.workspace_bytes(backend, capacity, optimizer)?.max(most))
        })
    }

    /// The samples in this rank's share.
    pub fn rows(&self) -> usize {
        self.rows.own().len()
    }

    /// Takes this rank's share of a part of the global batch, in PyTorch's order. It may be empty.
    pub fn set_input(&mut self, backend: &mut B, part: Range<usize>, x: &[f32]) -> Result<()> {
        self.rows.part = part;
        let len = self.rows() * self.blueprint.input_len;
        backend.send_samples(&mut self.inlet, x, B::view_mut(&mut self.activations[0], 0..len))
    }

    /// Every rank calls this, if any layer is sharded.
    pub fn forward(&mut self, rank: &mut Rank<'_, B>) -> Result<()> {
        let rows = self.rows();
        for (index, stage) in self.blueprint.stages.iter().enumerate() {
            let (before, after) = self.activations.split_at_mut(index + 1);
            let x = B::view(&before[index], 0..rows * self.blueprint.activation_len(index));
            let y = B::view_mut(&mut after[0], 0..rows * stage.output_len);
            match &stage.op {
                Op::Factored(layer) if !matches!(layer.holding, Holding::Whole) => {
                    let parameters = stage.slot().parameters::<B>(&self.weights);
                    layer.forward(rank, &self.rows, self.factors.of(index), parameters, (x, y))
                }
                _ => rank.timed(Phase::Compute, |it| stage.forward(it, &self.weights, rows, x, y)),
            }?;
        }
        Ok(())
    }

    /// The last forward pass's result, in PyTorch's order.
    pub fn output(&self) -> B::View<'_, B::Float> {
        self.activation(self.blueprint.stages.len())
    }

    /// The input of stage `index`, which is the result of the one before.
    pub(super) fn activation(&self, index: usize) -> B::View<'_, B::Float> {
        B::view(&self.activations[index], 0..self.rows() * self.blueprint.activation_len(index))
    }

    /// The batches that each batch norm has trained on, in the order of [`Blueprint::counters`].
    pub fn batches_tracked(&self) -> &[i64] {
        &self.batches_tracked
    }

    /// Takes a count for each of [`Blueprint::counters`].
    pub fn set_batches_tracked(&mut self, counts: &[i64]) {
        self.batches_tracked.copy_from_slice(counts);
    }

    /// Sets what this rank holds of every tensor. `fill` gets each run of that, and the index of its
    /// start in PyTorch's order.
    pub fn write_weights(
        &mut self,
        backend: &mut B,
        mut fill: impl FnMut(&Tensor, usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let mut values = Vec::new();
        for tensor in &self.blueprint.tensors {
            for piece in tensor.pieces() {
                values.clear();
                for run in tensor.runs(&piece, self.rows.rank) {
                    let filled = values.len();
                    values.resize(filled + run.len(), 0.0);
                    fill(tensor, run.start, &mut values[filled..])?;
                }
                tensor.to_memory_order(&mut values);
                let bucket = &mut self.weights[tensor.placement.bucket];
                backend.upload(&values, B::view_mut(bucket, piece.held))?;
            }
        }
        Ok(())
    }

    /// Streams every tensor to `take`, a piece at a time: what this rank holds of that, in PyTorch's
    /// order.
    pub fn read_weights(
        &self,
        backend: &mut B,
        mut take: impl FnMut(&Tensor, &Piece, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let mut values = Vec::new();
        for tensor in &self.blueprint.tensors {
            for piece in tensor.pieces() {
                values.resize(piece.held.len(), 0.0);
                let bucket = &self.weights[tensor.placement.bucket];
                backend.download(B::view(bucket, piece.held.clone()), &mut values)?;
                tensor.to_file_order(&mut values);
                take(tensor, &piece, &values)?;
            }
        }
        Ok(())
    }
}
