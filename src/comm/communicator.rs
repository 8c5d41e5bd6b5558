//! The public calls: each checks its arguments, and hands a schedule to the transport.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::buffer::Storage;
use super::call::{Call, Counts, Kind};
use super::schedule::share;
use super::shm::{self, Arrays, Lane};
use super::{Algorithm, Config, MAX_RANKS, Reduction, SharedBuffer, UniqueId};
use crate::error::ensure;
use crate::sys::memory::Pages;
use crate::tensor::{DType, Element};
use crate::{Error, Result};

/// One rank's end of a group.
///
/// Every rank makes the same collective calls in the same order. A call returns when this rank's
/// result is complete and no peer needs its memory. If a call fails on one rank, for a bad
/// argument too, the group has failed: every rank's current or next call returns an error, as do
/// all after it. The output of a failed call holds unspecified numbers.
pub struct Communicator {
    rank: usize,
    size: usize,
    algorithm: Algorithm,
    transport: Transport,
}

enum Transport {
    /// A group of one, with the error that ended it.
    Alone(Arc<OnceLock<Error>>),
    Shared(Box<Lane>),
}

impl Communicator {
    /// Joins the group called `id` as `rank` of `size`, and waits for the others. They must be
    /// processes or threads of the same user on this host.
    ///
    /// ```
    /// use gradwire::comm::{Communicator, Config, UniqueId};
    ///
    /// let (id, config) = (UniqueId::generate()?, Config::default());
    /// std::thread::scope(|scope| {
    ///     scope.spawn(|| Communicator::join(&id, 1, 2, &config)?.barrier());
    ///     Communicator::join(&id, 0, 2, &config)?.barrier()
    /// })?;
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn join(id: &UniqueId, rank: usize, size: usize, config: &Config) -> Result<Self> {
        check_group(size, config)?;
        ensure!(rank < size, "there is no rank {rank} in a group of {size}: ranks count from 0");
        if size == 1 {
            return Ok(Self::single());
        }
        Ok(Self::over(shm::join(id, rank, size, config.timeout)?, config.algorithm))
    }

    /// A group of one, whose collectives only copy.
    pub fn single() -> Self {
        let transport = Transport::Alone(Arc::default());
        Self { rank: 0, size: 1, algorithm: Algorithm::Auto, transport }
    }

    /// A whole group, in order of rank, to hand out to threads.
    pub fn local_group(size: usize, config: &Config) -> Result<Vec<Self>> {
        check_group(size, config)?;
        if size == 1 {
            return Ok(vec![Self::single()]);
        }
        let lanes = shm::local_group(size, config.timeout)?;
        Ok(lanes.into_iter().map(|lane| Self::over(lane, config.algorithm)).collect())
    }

    fn over(lane: Lane, algorithm: Algorithm) -> Self {
        let (rank, size) = (lane.rank(), lane.size());
        Self { rank, size, algorithm, transport: Transport::Shared(Box::new(lane)) }
    }

    /// Opens another lane between the same ranks. This is a collective.
    ///
    /// Each lane has its own order of calls, so another thread can make small calls on one while
    /// large ones run on the other. Lanes share their buffers, and fail together.
    pub fn duplicate(&mut self) -> Result<Self> {
        self.check(|| Ok(()))?;
        let transport = match &mut self.transport {
            Transport::Alone(failure) => Transport::Alone(Arc::clone(failure)),
            Transport::Shared(lane) => Transport::Shared(Box::new(lane.duplicate()?)),
        };
        Ok(Self { transport, ..*self })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The payload that peers have received or read from this rank on this lane, in bytes.
    pub fn sent_bytes(&self) -> u64 {
        match &self.transport {
            Transport::Alone(_) => 0,
            Transport::Shared(lane) => lane.sent_bytes(),
        }
    }

    /// The time that this lane has spent waiting for late ranks to enter calls. The rest of a
    /// call's time goes to moving bytes.
    pub fn waited(&self) -> Duration {
        match &self.transport {
            Transport::Alone(_) => Duration::ZERO,
            Transport::Shared(lane) => lane.waited(),
        }
    }

    /// Fails the group. Every rank's current or next call, on every lane, returns an error of the
    /// same kind, whose message is this one's after `rank N: `. The group keeps its first failure.
    pub fn abort(&self, error: &Error) {
        let error = error.clone().at(format_args!("rank {}", self.rank));
        match &self.transport {
            Transport::Alone(failure) => drop(failure.set(error)),
            Transport::Shared(lane) => lane.abort(&error),
        }
    }

    /// Allocates `len` zeros that peers can read in place. This is a collective, in which `len`
    /// may differ between ranks.
    ///
    /// ```
    /// use gradwire::comm::{Communicator, Reduction};
    ///
    /// let mut comm = Communicator::single();
    /// let mut gradients = comm.alloc::<f32>(1000)?;
    /// comm.all_reduce(&mut gradients[..600], Reduction::Average)?;
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn alloc<T: Element>(&mut self, len: usize) -> Result<SharedBuffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        self.check(|| shm::check_fits(bytes as u64))?;
        Ok(SharedBuffer(match &mut self.transport {
            Transport::Alone(_) => Storage::Private(Pages::zeroed(len)?),
            Transport::Shared(lane) => Storage::Shared(lane.alloc(T::DTYPE, bytes)?),
        }))
    }

    /// Replaces `data` with its reduction over all ranks, which has the same bits on each.
    pub fn all_reduce<T: Element>(&mut self, data: &mut [T], reduction: Reduction) -> Result<()> {
        self.check(|| check_reduction(T::DTYPE, reduction))?;
        let Transport::Shared(lane) = &mut self.transport else { return Ok(()) };
        let (len, algorithm) = (data.len(), self.algorithm);
        let call = Call { reduction, algorithm, ..Call::new(Kind::AllReduce, T::DTYPE, len) };
        lane.run(call, Counts::None, Arrays::in_place(data), |schedule, run| {
            schedule.all_reduce(algorithm, len, size_of::<T>(), run)
        })
    }

    /// Reduces `input` over all ranks, and gives each its share: rank 0 gets the first `counts[0]`
    /// elements, rank 1 the next `counts[1]`, and so on.
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        reduction: Reduction,
    ) -> Result<()> {
        self.check(|| {
            check_reduction(T::DTYPE, reduction)?;
            self.check_counts("reduce_scatter's input", input.len(), counts)?;
            self.check_share("reduce_scatter's output", output.len(), counts)
        })?;
        let Transport::Shared(lane) = &mut self.transport else {
            output.copy_from_slice(input);
            return Ok(());
        };
        let call = Call { reduction, ..Call::new(Kind::ReduceScatter, T::DTYPE, input.len()) };
        lane.run(call, Counts::Shares(counts), Arrays::new(input, output), |schedule, run| {
            schedule.reduce_scatter(counts, run)
        })
    }

    /// Lays every rank's `input` end to end in `output`. `counts` gives their lengths, by rank.
    ///
    /// ```
    /// use gradwire::comm::{Communicator, Config};
    ///
    /// let group = Communicator::local_group(2, &Config::default())?;
    /// std::thread::scope(|scope| {
    ///     for (mut comm, rows) in group.into_iter().zip([vec![1, 2], vec![3]]) {
    ///         scope.spawn(move || {
    ///             let mut all = [0i64; 3];
    ///             comm.all_gather(&rows, &mut all, &[2, 1]).unwrap();
    ///             assert_eq!(all, [1, 2, 3]);
    ///         });
    ///     }
    /// });
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn all_gather<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        self.check(|| {
            self.check_counts("all_gather's output", output.len(), counts)?;
            self.check_share("all_gather's input", input.len(), counts)
        })?;
        output[share(counts, self.rank)].copy_from_slice(input);
        let Transport::Shared(lane) = &mut self.transport else { return Ok(()) };
        let call = Call::new(Kind::AllGather, T::DTYPE, output.len());
        lane.run(call, Counts::Shares(counts), Arrays::new(input, output), |schedule, run| {
            schedule.all_gather(counts, run)
        })
    }

    /// Sends each rank `r` the next `send_counts[r]` elements of `input`, and fills `output` with
    /// `receive_counts[r]` elements from each, in order of rank.
    pub fn all_to_all<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<()> {
        let (rank, send, receive) = (self.rank, send_counts, receive_counts);
        self.check(|| {
            self.check_counts("all_to_all's input", input.len(), send)?;
            self.check_counts("all_to_all's output", output.len(), receive)?;
            let (sent, expected) = (send[rank], receive[rank]);
            ensure!(
                sent == expected,
                "all_to_all sends {sent} elements to its own rank, but expects {expected} from it"
            );
            Ok(())
        })?;
        output[share(receive, rank)].copy_from_slice(&input[share(send, rank)]);
        let Transport::Shared(lane) = &mut self.transport else { return Ok(()) };
        let (call, counts) =
            (Call::new(Kind::AllToAll, T::DTYPE, 0), Counts::Pairs { send, receive });
        lane.run(call, counts, Arrays::new(input, output), |schedule, run| {
            schedule.all_to_all(send, receive, run)
        })
    }

    /// Replaces every rank's `data` with that of rank `root`.
    pub fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        let (len, size) = (data.len(), self.size);
        self.check(|| {
            ensure!(root < size, "broadcast's root is {root}, but ranks go from 0 to {}", size - 1);
            Ok(())
        })?;
        let Transport::Shared(lane) = &mut self.transport else { return Ok(()) };
        let call = Call { root, ..Call::new(Kind::Broadcast, T::DTYPE, len) };
        lane.run(call, Counts::None, Arrays::in_place(data), |schedule, run| {
            schedule.broadcast(len, root, run)
        })
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.check(|| Ok(()))?;
        let Transport::Shared(lane) = &mut self.transport else { return Ok(()) };
        lane.barrier()
    }

    /// Opens a call. A bad argument fails the group, whose other ranks would wait in vain.
    fn check(&self, arguments: impl FnOnce() -> Result<()>) -> Result<()> {
        if let Transport::Alone(failure) = &self.transport
            && let Some(error) = failure.get()
        {
            return Err(error.clone());
        }
        arguments().inspect_err(|error| self.abort(error))
    }

    fn check_counts(&self, array: &str, len: usize, counts: &[usize]) -> Result<()> {
        let (given, size) = (counts.len(), self.size);
        ensure!(given == size, "{array} has {given} counts for {size} ranks: give one for each");
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        ensure!(
            total == len as u128,
            "{array} has {len} elements, but its counts add up to {total}"
        );
        Ok(())
    }

    fn check_share(&self, array: &str, len: usize, counts: &[usize]) -> Result<()> {
        let (rank, count) = (self.rank, counts[self.rank]);
        ensure!(len == count, "{array} has {len} elements, but counts[{rank}] is {count}");
        Ok(())
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Communicator(rank {} of {})", self.rank, self.size)
    }
}

fn check_group(size: usize, config: &Config) -> Result<()> {
    ensure!((1..=MAX_RANKS).contains(&size), "a group has 1 to {MAX_RANKS} ranks, not {size}");
    ensure!(!config.timeout.is_zero(), "the timeout must be more than zero");
    Ok(())
}

fn check_reduction(dtype: DType, reduction: Reduction) -> Result<()> {
    let float = matches!(dtype, DType::F32 | DType::F64 | DType::F16 | DType::Bf16);
    ensure!(
        float || reduction != Reduction::Average,
        "cannot average {dtype}, which is an integer type: take the sum and divide it"
    );
    Ok(())
}
