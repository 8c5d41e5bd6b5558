//! A rank on a GPU.

use super::{Precision, Work};
use crate::Result;
use crate::backend::cuda::backend::Cuda;
use crate::backend::{Backend, Stream};
use crate::comm::{Communicator, Reduction, Transport};
pub(super) use crate::cuda::Device;
use crate::nn::{Exchange, Rank};
use crate::plan::BUCKET_LEN;
use crate::tensor::{Element, Float, bf16};
use crate::train::Observer;

pub(super) fn count() -> Result<usize> {
    Device::count()
}

pub(super) fn uuid(number: usize) -> Result<u128> {
    Device::uuid_of(number)
}

pub(super) fn open(number: usize) -> Result<Device> {
    Device::open(number)
}

pub(super) fn run<W: Work>(
    device: Device,
    precision: Precision,
    comm: &mut Communicator,
    work: W,
    observe: &mut Observer<'_>,
) -> Result<W::Output> {
    match precision {
        Precision::F32 | Precision::Tf32 => {
            let backend = Cuda::<f32>::new(&device, precision == Precision::Tf32)?;
            work.run(&mut Rank::new(backend, comm)?, observe)
        }
        Precision::Bf16 => {
            work.run(&mut Rank::new(Cuda::<bf16>::new(&device, false)?, comm)?, observe)
        }
    }
}

impl<F: Float> Exchange for Cuda<F> {
    /// A lone rank has nothing to send, and updates every dense layer in one launch.
    fn bucket_len(comm: &Communicator) -> usize {
        if comm.size() == 1 { usize::MAX } else { BUCKET_LEN }
    }

    fn connect(&mut self, comm: &mut Communicator) -> Result<()> {
        // A lone rank's communicator stays free for another GPU.
        if comm.size() == 1 { Ok(()) } else { comm.attach(self.device()) }
    }

    /// NCCL runs the calls of all lanes in turn, and with MPI the host waits for each.
    fn open_lane(comm: &mut Communicator) -> Result<Option<Communicator>> {
        let overlaps = matches!(comm.route().transport, Transport::Peer | Transport::Shm);
        overlaps.then(|| comm.duplicate()).transpose()
    }

    fn alloc_shared<T: Element>(
        &mut self,
        _: &mut Communicator,
        len: usize,
    ) -> Result<Self::Buffer<T>> {
        self.alloc(len)
    }

    fn sum<T: Element>(
        &mut self,
        comm: &mut Communicator,
        data: Self::ViewMut<'_, T>,
    ) -> Result<()> {
        if comm.size() == 1 {
            return Ok(());
        }
        comm.on(self.stream(Stream::Exchange)).all_reduce(data, Reduction::Sum)
    }

    fn all_gather<T: Element>(
        &mut self,
        comm: &mut Communicator,
        input: Self::View<'_, T>,
        output: Self::ViewMut<'_, T>,
        counts: &[usize],
    ) -> Result<()> {
        comm.on(self.stream(Stream::Exchange)).all_gather(input, output, counts)
    }

    fn reduce_scatter(
        &mut self,
        comm: &mut Communicator,
        input: Self::View<'_, f32>,
        output: Self::ViewMut<'_, f32>,
        counts: &[usize],
    ) -> Result<()> {
        comm.on(self.stream(Stream::Exchange)).reduce_scatter(input, output, counts, Reduction::Sum)
    }

    fn all_to_all<T: Element>(
        &mut self,
        comm: &mut Communicator,
        input: Self::View<'_, T>,
        output: Self::ViewMut<'_, T>,
        [send, receive]: [&[usize]; 2],
    ) -> Result<()> {
        comm.on(self.stream(Stream::Exchange)).all_to_all(input, output, send, receive)
    }

    fn sum_at_once(&mut self, comm: &mut Communicator, data: Self::ViewMut<'_, f32>) -> Result<()> {
        comm.on(self.stream(Stream::Compute)).all_reduce(data, Reduction::Sum)
    }

    fn gather_at_once(
        &mut self,
        comm: &mut Communicator,
        input: Self::View<'_, f64>,
        output: Self::ViewMut<'_, f64>,
        counts: &[usize],
    ) -> Result<()> {
        comm.on(self.stream(Stream::Compute)).all_gather(input, output, counts)
    }
}
