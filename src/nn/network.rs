//! A model on a device: its weights, its activations, and the forward pass.

use super::{Blueprint, Tensor};
use crate::Result;
use crate::backend::Backend;

pub(crate) struct Network<'a, B: Backend> {
    pub blueprint: &'a Blueprint,
    /// One buffer for each bucket.
    pub(super) weights: Vec<B::Buffer<f32>>,
    /// The input, and then each stage's result.
    activations: Vec<B::Buffer<B::Float>>,
    inlet: B::Inlet<f32>,
    /// The samples in the current batch.
    rows: usize,
}

impl<'a, B: Backend> Network<'a, B> {
    /// Allocates room for batches of up to `capacity` samples. The weights start as zeros.
    pub fn new(backend: &mut B, blueprint: &'a Blueprint, capacity: usize) -> Result<Self> {
        backend.reserve_workspace(Self::workspace_bytes(backend, blueprint, capacity)?)?;
        let weights =
            blueprint.buckets.iter().map(|&len| backend.alloc(len)).collect::<Result<_>>()?;
        let activations = (0..=blueprint.stages.len())
            .map(|index| backend.alloc(capacity * blueprint.activation_len(index)))
            .collect::<Result<_>>()?;
        let inlet = backend.inlet(capacity * blueprint.input_len)?;
        Ok(Self { blueprint, weights, activations, inlet, rows: 0 })
    }

    pub fn workspace_bytes(backend: &B, blueprint: &Blueprint, capacity: usize) -> Result<usize> {
        let mut stages = blueprint.stages.iter();
        stages.try_fold(0, |most, stage| Ok(stage.workspace_bytes(backend, capacity)?.max(most)))
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Takes a batch of samples in PyTorch's order. It may be empty.
    pub fn set_input(&mut self, backend: &mut B, x: &[f32]) -> Result<()> {
        self.rows = x.len() / self.blueprint.input_len;
        backend.send_samples(&mut self.inlet, x, B::view_mut(&mut self.activations[0], 0..x.len()))
    }

    pub fn forward(&mut self, backend: &mut B) -> Result<()> {
        for (index, stage) in self.blueprint.stages.iter().enumerate() {
            let (before, after) = self.activations.split_at_mut(index + 1);
            let x = B::view(&before[index], 0..self.rows * self.blueprint.activation_len(index));
            let y = B::view_mut(&mut after[0], 0..self.rows * stage.output_len);
            stage.forward(backend, &self.weights, self.rows, x, y)?;
        }
        Ok(())
    }

    /// The last forward pass's result, in PyTorch's order.
    pub fn output(&self) -> B::View<'_, B::Float> {
        self.activation(self.blueprint.stages.len())
    }

    /// The input of stage `index`, which is the result of the one before.
    pub(super) fn activation(&self, index: usize) -> B::View<'_, B::Float> {
        B::view(&self.activations[index], 0..self.rows * self.blueprint.activation_len(index))
    }

    /// Sets every tensor. `fill` gets each piece, and the index of its start in PyTorch's order.
    pub fn write_weights(
        &mut self,
        backend: &mut B,
        mut fill: impl FnMut(&Tensor, usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let mut values = Vec::new();
        for tensor in &self.blueprint.tensors {
            for piece in tensor.pieces() {
                values.resize(piece.range.len(), 0.0);
                fill(tensor, piece.first, &mut values)?;
                tensor.to_memory_order(&mut values);
                backend
                    .upload(&values, B::view_mut(&mut self.weights[piece.bucket], piece.range))?;
            }
        }
        Ok(())
    }

    /// Streams every tensor to `take`, a piece at a time, in PyTorch's order.
    pub fn read_weights(
        &self,
        backend: &mut B,
        mut take: impl FnMut(&Tensor, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let mut values = Vec::new();
        for tensor in &self.blueprint.tensors {
            for piece in tensor.pieces() {
                values.resize(piece.range.len(), 0.0);
                backend.download(B::view(&self.weights[piece.bucket], piece.range), &mut values)?;
                tensor.to_file_order(&mut values);
                take(tensor, &values)?;
            }
        }
        Ok(())
    }
}
