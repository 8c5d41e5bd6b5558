//! A batch's targets on the device, and the loss that all ranks' batches add up to.

use crate::Result;
use crate::backend::Labels;
use crate::data::Batch;
use crate::nn::{Exchange, Network, Rank};
use crate::ops::{Loss, Objective, Score};
use crate::profile::Phase;

pub(super) struct Scorer<B: Exchange> {
    loss: Loss,
    outputs: usize,
    classes: B::Buffer<u32>,
    values: B::Buffer<f32>,
    inlets: (B::Inlet<u32>, B::Inlet<f32>),
    /// Whether the current batch's targets are in `classes`.
    by_class: bool,
    /// The loss and the number of right answers so far.
    tally: B::Buffer<f64>,
    outlet: B::Outlet<f64>,
}

impl<B: Exchange> Scorer<B> {
    pub fn new(backend: &mut B, loss: Loss, outputs: usize, capacity: usize) -> Result<Self> {
        let (classes, values) = (backend.alloc(capacity)?, backend.alloc(capacity * outputs)?);
        let inlets = (backend.inlet(capacity)?, backend.inlet(capacity * outputs)?);
        let (tally, outlet) = (backend.alloc(2)?, backend.outlet(2)?);
        Ok(Self { loss, outputs, classes, values, inlets, by_class: false, tally, outlet })
    }

    pub fn reset(&mut self, backend: &mut B) -> Result<()> {
        backend.zero(B::view_mut(&mut self.tally, 0..2))
    }

    pub fn set_targets(&mut self, backend: &mut B, batch: &Batch) -> Result<()> {
        let Batch { classes, values, .. } = batch;
        self.by_class = !classes.is_empty();
        if self.by_class {
            let to = B::view_mut(&mut self.classes, 0..classes.len());
            backend.send(&mut self.inlets.0, classes, to)
        } else {
            backend.send(&mut self.inlets.1, values, B::view_mut(&mut self.values, 0..values.len()))
        }
    }

    /// Adds the network's current batch to a mean over `total` samples.
    pub fn add(
        &mut self,
        backend: &mut B,
        network: &Network<'_, B>,
        total: usize,
        gradient: Option<B::ViewMut<'_, B::Float>>,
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

    /// Queues the sum of all ranks' tallies, and its copy to the host.
    pub fn combine(&mut self, rank: &mut Rank<'_, B>) -> Result<()> {
        rank.sum(B::view_mut(&mut self.tally, 0..2))?;
        rank.finish_exchange()?;
        rank.timed(Phase::Compute, |it| it.request(&mut self.outlet, B::view(&self.tally, 0..2)))
    }

    /// Waits for the oldest combined tally that has not been read.
    pub fn read(&mut self) -> Result<Score> {
        let tally = B::receive(&mut self.outlet)?;
        Ok(Score { loss: tally[0], correct: tally[1] })
    }
}
