//! The public calls: each checks its arguments, agrees with the other hosts, and queues its work.

use std::fmt;

use super::engine::Work;
use crate::comm::call::{Call, Counts, Kind};
use crate::comm::{Communicator, Reduction, checks};
use crate::cuda::{Stream, View, ViewMut};
use crate::error::ensure;
use crate::tensor::{DType, Element};
use crate::{Error, Result};

/// A [`Communicator`]'s collectives on GPU memory, from [`Communicator::on`]. Each has the meaning
/// of its namesake there.
///
/// A call waits until every rank's host has made it, queues its work on the stream, and returns. Any
/// memory of the GPU will do. If a rank is lost before the work is done, the work ends early, and
/// every wait for this GPU returns the group's error until the communicator is dropped.
///
/// Calls may overlap on several streams, but every rank must make those of all its lanes and groups
/// in one order.
pub struct OnStream<'a> {
    pub(super) comm: &'a mut Communicator,
    pub(super) stream: &'a mut Stream,
}

impl OnStream<'_> {
    /// Queues [`Communicator::all_reduce`]: a sum or an average of a floating-point type.
    pub fn all_reduce<T: Element>(
        &mut self,
        data: ViewMut<'_, T>,
        reduction: Reduction,
    ) -> Result<()> {
        self.comm.check(|| check_reduction(T::DTYPE, reduction))?;
        let algorithm = self.comm.config.algorithm;
        let call =
            Call { reduction, algorithm, ..Call::new(Kind::AllReduce, T::DTYPE, data.len()) };
        self.run(call, Counts::None, None, data)
    }

    /// Queues [`Communicator::reduce_scatter`]: a sum or an average of a floating-point type.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: View<'_, T>,
        output: ViewMut<'_, T>,
        counts: &[usize],
        reduction: Reduction,
    ) -> Result<()> {
        self.comm.check(|| {
            check_reduction(T::DTYPE, reduction)?;
            checks::reduce_scatter(self.comm, [input.len(), output.len()], counts)
        })?;
        let call = Call { reduction, ..Call::new(Kind::ReduceScatter, T::DTYPE, input.len()) };
        self.run(call, Counts::Shares(counts), Some(input), output)
    }

    /// Queues [`Communicator::all_gather`].
    pub fn all_gather<T: Element>(
        &mut self,
        input: View<'_, T>,
        output: ViewMut<'_, T>,
        counts: &[usize],
    ) -> Result<()> {
        self.comm.check(|| checks::all_gather(self.comm, [input.len(), output.len()], counts))?;
        let call = Call::new(Kind::AllGather, T::DTYPE, output.len());
        self.run(call, Counts::Shares(counts), Some(input), output)
    }

    /// Queues [`Communicator::all_to_all`].
    pub fn all_to_all<T: Element>(
        &mut self,
        input: View<'_, T>,
        output: ViewMut<'_, T>,
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<()> {
        let (lens, send, receive) = ([input.len(), output.len()], send_counts, receive_counts);
        self.comm.check(|| checks::all_to_all(self.comm, lens, [send, receive]))?;
        let call = Call::new(Kind::AllToAll, T::DTYPE, 0);
        self.run(call, Counts::Pairs { send, receive }, Some(input), output)
    }

    /// Queues [`Communicator::broadcast`].
    pub fn broadcast<T: Element>(&mut self, data: ViewMut<'_, T>, root: usize) -> Result<()> {
        self.comm.check(|| checks::broadcast(self.comm, root))?;
        let call = Call { root, ..Call::new(Kind::Broadcast, T::DTYPE, data.len()) };
        self.run(call, Counts::None, None, data)
    }

    fn run<T: Element>(
        &mut self,
        call: Call,
        counts: Counts,
        input: Option<View<'_, T>>,
        output: ViewMut<'_, T>,
    ) -> Result<()> {
        let Self { comm, stream } = self;
        let (call, input) = (Call { on_gpu: true, ..call }, input.map(View::cast));
        let work = Work { call, counts, input, output: output.cast() };
        // The engine may need the host's collectives, so it cannot stay in the communicator.
        let Some(mut lane) = comm.gpu.0.0.take() else {
            return comm.check(|| Err(Error::input("no GPU is attached: call `attach` first")));
        };
        let attempt = || {
            comm.check(|| {
                lane.device.check_owns("stream", stream.device())?;
                let mut views = input.into_iter().chain([work.output.as_view()]);
                views.try_for_each(|view| lane.device.check_owns("buffer", view.device()))
            })?;
            let Some(engine) = &mut lane.engine else {
                return input.map_or(Ok(()), |input| stream.copy(input, work.output));
            };
            // The GPU gets on with earlier work while the hosts agree, and no graph holds a collective.
            let was_holding = stream.set_holding(false)?;
            comm.agree(call, counts)?;
            lane.sent_bytes += engine.run(comm, stream, work)?;
            // A peer's host may wait for this work while this one waits for that peer.
            stream.flush()?;
            stream.set_holding(was_holding)?;
            // A thread that frees memory waits for its kernel, and holds up the others' launches.
            if lane.has_threads { comm.barrier() } else { Ok(()) }
        };
        let outcome = { attempt }();
        comm.gpu.0.0 = Some(lane);
        outcome.inspect_err(|error| comm.abort(error))
    }
}

impl fmt::Debug for OnStream<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} on {:?}", self.comm, self.stream)
    }
}

fn check_reduction(dtype: DType, reduction: Reduction) -> Result<()> {
    ensure!(
        checks::is_float(dtype) && matches!(reduction, Reduction::Sum | Reduction::Average),
        "GPUs take the Sum or Average of f32, f64, f16 or bf16, and not the {reduction:?} of \
         {dtype}: download it, and reduce it on the host"
    );
    Ok(())
}
