//! One collective on values from the host, in its memory or by way of a GPU's.

use gradwire::Result;
use gradwire::comm::{Communicator, Reduction::Sum};
use gradwire::tensor::Float;

#[derive(Clone, Copy)]
pub enum Call<'a> {
    /// One call for each run of this many elements, with no wait between them.
    AllReduce(usize),
    ReduceScatter(&'a [usize]),
    AllGather(&'a [usize]),
    AllToAll(&'a [usize]),
    Broadcast(usize),
}

pub trait Place {
    /// A call that works in place has no input.
    fn run<T: Float>(
        &mut self,
        comm: &mut Communicator,
        call: Call,
        input: &[T],
        output: &mut [T],
    ) -> Result<()>;
}

pub struct Host;

impl Place for Host {
    fn run<T: Float>(
        &mut self,
        comm: &mut Communicator,
        call: Call,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        match call {
            Call::AllReduce(len) => {
                output.chunks_mut(len).try_for_each(|run| comm.all_reduce(run, Sum))
            }
            Call::ReduceScatter(counts) => comm.reduce_scatter(input, output, counts, Sum),
            Call::AllGather(counts) => comm.all_gather(input, output, counts),
            Call::AllToAll(counts) => comm.all_to_all(input, output, counts, counts),
            Call::Broadcast(root) => comm.broadcast(output, root),
        }
    }
}

#[cfg(feature = "cuda")]
impl Place for gradwire::cuda::Stream {
    fn run<T: Float>(
        &mut self,
        comm: &mut Communicator,
        call: Call,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let mut upload = |values: &[T]| {
            let mut buffer = self.device().zeros(values.len())?;
            self.upload(values, buffer.view_mut()).map(|()| buffer)
        };
        let (given, mut made) = (upload(input)?, upload(output)?);
        let (from, mut to) = (given.view(), made.view_mut());
        match call {
            Call::AllReduce(len) => (0..to.len()).step_by(len).try_for_each(|start| {
                comm.on(self).all_reduce(to.reborrow().slice(start..start + len)?, Sum)
            }),
            Call::ReduceScatter(counts) => comm.on(self).reduce_scatter(from, to, counts, Sum),
            Call::AllGather(counts) => comm.on(self).all_gather(from, to, counts),
            Call::AllToAll(counts) => comm.on(self).all_to_all(from, to, counts, counts),
            Call::Broadcast(root) => comm.on(self).broadcast(to, root),
        }?;
        self.download(made.view(), output)
    }
}
