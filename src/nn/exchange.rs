//! Collectives on a back end's buffers.

use crate::Result;
use crate::backend::Layers;
use crate::backend::cpu::Processor;
use crate::comm::{Communicator, Reduction};
use crate::plan::BUCKET_LEN;
use crate::tensor::{Element, Float};

/// A back end whose buffers a [`Communicator`] can send. Collectives are queued on the exchange
/// stream, and mean what their namesakes there do. All but `sum` need more than one rank.
pub(crate) trait Exchange: Layers {
    /// The elements at which a bucket of gradients is sent and applied.
    fn bucket_len(_comm: &Communicator) -> usize {
        BUCKET_LEN
    }

    /// Readies `comm` for this device's gradients, or refuses. Every rank calls this.
    fn connect(&mut self, comm: &mut Communicator) -> Result<()>;

    /// Another lane, if one would let small collectives overtake buckets that are on their way.
    /// Every rank calls this.
    fn open_lane(_comm: &mut Communicator) -> Result<Option<Communicator>> {
        Ok(None)
    }

    /// A buffer of zeros that other ranks can read, which saves a copy. Every rank calls this.
    fn alloc_shared<T: Element>(
        &mut self,
        comm: &mut Communicator,
        len: usize,
    ) -> Result<Self::Buffer<T>>;

    /// An all-reduce.
    fn sum<T: Element>(
        &mut self,
        comm: &mut Communicator,
        data: Self::ViewMut<'_, T>,
    ) -> Result<()>;
    fn all_gather<T: Element>(
        &mut self,
        comm: &mut Communicator,
        input: Self::View<'_, T>,
        output: Self::ViewMut<'_, T>,
        counts: &[usize],
    ) -> Result<()>;
    fn reduce_scatter(
        &mut self,
        comm: &mut Communicator,
        input: Self::View<'_, f32>,
        output: Self::ViewMut<'_, f32>,
        counts: &[usize],
    ) -> Result<()>;
    fn all_to_all<T: Element>(
        &mut self,
        comm: &mut Communicator,
        input: Self::View<'_, T>,
        output: Self::ViewMut<'_, T>,
        counts: [&[usize]; 2],
    ) -> Result<()>;

    /// [`Self::sum`], on the compute stream.
    fn sum_at_once(&mut self, comm: &mut Communicator, data: Self::ViewMut<'_, f32>) -> Result<()> {
        self.sum(comm, data)
    }

    /// [`Self::all_gather`], on the compute stream.
    fn gather_at_once(
        &mut self,
        comm: &mut Communicator,
        input: Self::View<'_, f64>,
        output: Self::ViewMut<'_, f64>,
        counts: &[usize],
    ) -> Result<()> {
        self.all_gather(comm, input, output, counts)
    }
}

impl<F: Float> Exchange for Processor<F> {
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

    fn all_gather<T: Element>(
        &mut self,
        comm: &mut Communicator,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        comm.all_gather(input, output, counts)
    }

    fn reduce_scatter(
        &mut self,
        comm: &mut Communicator,
        input: &[f32],
        output: &mut [f32],
        counts: &[usize],
    ) -> Result<()> {
        comm.reduce_scatter(input, output, counts, Reduction::Sum)
    }

    fn all_to_all<T: Element>(
        &mut self,
        comm: &mut Communicator,
        input: &[T],
        output: &mut [T],
        [send, receive]: [&[usize]; 2],
    ) -> Result<()> {
        comm.all_to_all(input, output, send, receive)
    }
}
