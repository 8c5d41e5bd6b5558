//! Collectives on a back end's buffers, and the rank that queues them.

use super::Blueprint;
use crate::backend::{Backend, Stream};
use crate::comm::{Communicator, Reduction};
use crate::profile::{Phase, Timeline};
use crate::tensor::Element;
use crate::{Cpu, Result};

/// A back end whose buffers a [`Communicator`] can send.
pub(crate) trait Exchange: Backend {
    /// The elements at which a bucket of gradients is sent and applied.
    fn bucket_len(_comm: &Communicator) -> usize {
        Blueprint::BUCKET_LEN
    }

    /// Readies `comm` for this device's gradients, or refuses. Every rank calls this.
    fn connect(&mut self, comm: &mut Communicator) -> Result<()>;

    /// A buffer of zeros that other ranks can read, which saves a copy. Every rank calls this.
    fn alloc_shared<T: Element>(
        &mut self,
        comm: &mut Communicator,
        len: usize,
    ) -> Result<Self::Buffer<T>>;

    /// Queues a sum over all ranks on the exchange stream.
    fn sum<T: Element>(
        &mut self,
        comm: &mut Communicator,
        data: Self::ViewMut<'_, T>,
    ) -> Result<()>;
}

impl Exchange for Cpu<'static> {
    fn connect(&mut self, comm: &mut Communicator) -> Result<()> {
        comm.check_bulk()
    }

    fn alloc_shared<T: Element>(
        &mut self,
        comm: &mut Communicator,
        len: usize,
    ) -> Result<Self::Buffer<T>> {
        Ok(Box::new(comm.alloc(len)?))
    }

    fn sum<T: Element>(&mut self, comm: &mut Communicator, data: &mut [T]) -> Result<()> {
        comm.all_reduce(data, Reduction::Sum)
    }
}

/// One rank's device, its link to the others, and the record of its time.
pub(crate) struct Rank<'a, B: Backend> {
    pub backend: B,
    pub comm: &'a mut Communicator,
    pub timeline: Timeline<B>,
    fence: B::Event,
}

impl<'a, B: Exchange> Rank<'a, B> {
    pub fn new(mut backend: B, comm: &'a mut Communicator) -> Result<Self> {
        Ok(Self { fence: backend.event()?, timeline: Timeline::new(&mut backend)?, backend, comm })
    }

    pub fn timed<T>(&mut self, phase: Phase, queue: impl FnOnce(&mut B) -> Result<T>) -> Result<T> {
        self.timeline.span(&mut self.backend, phase, queue)
    }

    /// Sums over all ranks what the compute stream has written so far.
    pub fn sum<T: Element>(&mut self, data: B::ViewMut<'_, T>) -> Result<()> {
        self.order(Stream::Compute, Stream::Exchange)?;
        let comm = &mut *self.comm;
        self.timeline
            .span(&mut self.backend, Phase::Communication, |backend| backend.sum(comm, data))
    }

    /// Holds the compute stream until every sum and update queued so far is done.
    pub fn finish_exchange(&mut self) -> Result<()> {
        self.order(Stream::Exchange, Stream::Compute)
    }

    fn order(&mut self, first: Stream, then: Stream) -> Result<()> {
        self.backend.record(first, &mut self.fence)?;
        self.backend.wait(then, &self.fence)
    }
}
