//! Sums in the GPUs' memory, timed with events.

use std::time::Duration;

use gradwire::Result;
use gradwire::comm::{Communicator, Reduction};
use gradwire::cuda::{self, Device, Stream};
use gradwire::tensor::Float;

use super::{Buffer, Place};
use crate::bench::gpu::{PIECE, by_events};
use crate::trial::Pattern;

struct OnGpu<T: Float> {
    data: cuda::Buffer<T>,
    stream: Stream,
}

impl Place for Device {
    fn gpu(&self) -> Option<&str> {
        Some(self.name())
    }

    fn room(&self, _: &Communicator) -> Result<u64> {
        Ok(self.memory()?.free)
    }

    fn buffers<T: Float>(&self, _: &mut Communicator, len: usize) -> Result<Vec<Box<dyn Buffer>>> {
        Ok(vec![Box::new(OnGpu::<T> { data: self.zeros(len)?, stream: self.stream()? })])
    }
}

impl<T: Float> Buffer for OnGpu<T> {
    fn time(&mut self, comm: &mut Communicator, len: usize, runs: usize) -> Result<Vec<Duration>> {
        let Self { data, stream } = self;
        by_events(
            stream,
            runs,
            |stream| stream,
            |stream| comm.on(stream).all_reduce(data.view_mut().slice(..len)?, Reduction::Sum),
        )
    }

    fn wrong(
        &mut self,
        comm: &mut Communicator,
        len: usize,
        terms: &Pattern,
        sums: &Pattern,
    ) -> Result<u64> {
        let Self { data, stream } = self;
        let pieces = (0..len).step_by(PIECE).map(|start| start..len.min(start + PIECE));
        for range in pieces.clone() {
            let piece: Vec<T> = terms.values(range.start).take(range.len()).collect();
            stream.upload(&piece, data.view_mut().slice(range)?)?;
        }
        comm.on(stream).all_reduce(data.view_mut().slice(..len)?, Reduction::Sum)?;
        let mut wrong = 0;
        for range in pieces {
            let mut piece = vec![T::zeroed(); range.len()];
            stream.download(data.view().slice(range.clone())?, &mut piece)?;
            wrong += sums.wrong(range.start, &piece);
        }
        stream.zero(data.view_mut().slice(..len)?)?;
        Ok(wrong)
    }
}
