//! A batch's targets on the device, and the loss that all ranks' batches add up to.

use crate::Result;
use crate::backend::Labels;
use crate::data::Batch;
use crate::nn::{Exchange, Network, Rank};
use crate::ops::{Loss, Objective, Score};

pub(super) struct Scorer<B: Exchange> {
    loss: Loss,
    outputs: usize,
    classes: B::Buffer<u32>,
    values: B::Buffer<f32>,
    /// Whether the current batch's targets are in `classes`.
    by_class: bool,
    /// The loss and the number of right answers so far.
    tally: B::Buffer<f64>,
}

impl<B: Exchange> Scorer<B> {
    pub fn new(backend: &mut B, loss: Loss, outputs: usize, capacity: usize) -> Result<Self> {
        let (classes, values) = (backend.alloc(capacity)?, backend.alloc(capacity * outputs)?);
        Ok(Self { loss, outputs, classes, values, by_class: false, tally: backend.alloc(2)? })
    }

    pub fn reset(&mut self, backend: &mut B) -> Result<()> {
        backend.upload(&[0.0; 2], B::view_mut(&mut self.tally, 0..2))
    }

    pub fn set_targets(&mut self, backend: &mut B, batch: &Batch) -> Result<()> {
        self.by_class = !batch.classes.is_empty();
        backend.upload(&batch.classes, B::view_mut(&mut self.classes, 0..batch.classes.len()))?;
        backend.upload(&batch.values, B::view_mut(&mut self.values, 0..batch.values.len()))
    }

    /// Adds the network's current batch to a mean over `total` samples.
    pub fn add(
        &mut self,
        backend: &mut B,
        network: &Network<'_, B>,
        total: usize,
        gradient: Option<B::ViewMut<'_, f32>>,
    ) -> Result<()> {
        let rows = network.rows();
        let objective = Objective::new(self.loss, rows, self.outputs)?.part_of(total)?;
        let labels = if self.by_class {
            Labels::Classes(B::view(&self.classes, 0..rows))
        } else {
            Labels::Values(B::view(&self.values, 0..rows * self.outputs))
        };
        backend.loss(
            &objective,
            network.output(),
            labels,
            gradient,
            B::view_mut(&mut self.tally, 0..2),
        )
    }

    /// Queues the sum of all ranks' tallies.
    pub fn combine(&mut self, rank: &mut Rank<'_, B>) -> Result<()> {
        rank.sum(B::view_mut(&mut self.tally, 0..2))?;
        rank.finish_exchange()
    }

    /// Waits for the tally.
    pub fn read(&self, backend: &mut B) -> Result<Score> {
        let mut tally = [0.0; 2];
        backend.download(B::view(&self.tally, 0..2), &mut tally)?;
        Ok(Score { loss: tally[0], correct: tally[1] })
    }
}
