//! A model on a device: its weights, its activations, and the forward pass.

use std::ops::Range;

use super::batch_norm::NormStore;
use super::factor_store::FactorStore;
use super::factored::Holding;
use super::rooms::apart;
use super::stage::{Op, Operands};
use super::{Blueprint, Capacity, Exchange, FactorLens, Mode, NormLens, Piece, Rank, Rows, Tensor};
use crate::Result;
use crate::backend::Backend;
use crate::ops::Optimizer;
use crate::profile::Phase;

pub(crate) struct Network<'a, B: Backend> {
    pub blueprint: &'a Blueprint,
    /// One buffer for each bucket.
    pub(super) weights: Vec<B::Buffer<f32>>,
    pub(super) activations: Vec<B::Buffer<B::Float>>,
    /// Which of those holds the input, and each stage's result.
    pub(super) rooms: &'a [usize],
    pub(super) factors: FactorStore<B>,
    pub(super) norms: NormStore<B>,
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
        let rooms = blueprint.rooms(optimizer.is_some());
        let activations = rooms.lens.iter().map(|len| backend.alloc(capacity.share * len));
        let activations = activations.collect::<Result<_>>()?;
        let norms = NormStore::new(backend, &NormLens::new(blueprint, comm.size()))?;
        let inlet = backend.inlet(capacity.share * blueprint.input_len)?;
        let rows = Rows { part: 0..0, rank: comm.rank(), ranks: comm.size() };
        let batches_tracked = vec![0; blueprint.counters.len()];
        Ok(Self {
            blueprint,
            weights,
            activations,
            rooms: &rooms.of,
            factors,
            norms,
            rows,
            inlet,
            batches_tracked,
        })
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
        let to = B::view_mut(&mut self.activations[self.rooms[0]], 0..len);
        backend.send_samples(&mut self.inlet, x, to)
    }

    /// Every rank calls this, unless it is evaluation and no layer is sharded.
    pub fn forward(&mut self, rank: &mut Rank<'_, B>, mode: Mode) -> Result<()> {
        let (rows, blueprint, rooms) = (self.rows(), self.blueprint, self.rooms);
        for (index, stage) in blueprint.stages.iter().enumerate() {
            rank.timeline.at_stage(index);
            let (result, other) = apart(&mut self.activations, rooms[index + 1]);
            let read =
                |it: usize| B::view(other(rooms[it]), 0..rows * blueprint.activation_len(it));
            let (x, y) = (read(stage.input), B::view_mut(result, 0..rows * stage.output_len));
            let operands = Operands::<B> { x, addend: stage.addend.map(read), y };
            match &stage.op {
                Op::Factored(layer) if !matches!(layer.holding, Holding::Whole) => {
                    let parameters = stage.slot().parameters::<B>(&self.weights);
                    let store = self.factors.of(index);
                    layer.forward(rank, &self.rows, store, parameters, (x, operands.y))
                }
                Op::BatchNorm(norm) => {
                    let weights = (stage.slot(), &mut self.weights[..]);
                    norm.forward(rank, (&self.rows, mode), &mut self.norms, weights, operands)
                }
                _ => rank
                    .timed(Phase::Compute, |it| stage.forward(it, &self.weights, rows, operands)),
            }?;
        }
        rank.timeline.at_no_layer();
        if mode == Mode::Training && !self.rows.part.is_empty() {
            self.batches_tracked.iter_mut().for_each(|count| *count = count.saturating_add(1));
        }
        Ok(())
    }

    /// The last forward pass's result, in PyTorch's order.
    pub fn output(&self) -> B::View<'_, B::Float> {
        let room = self.rooms[self.blueprint.stages.len()];
        B::view(&self.activations[room], 0..self.rows() * self.blueprint.output_len)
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
