//! How many threads a rank takes when it is not told.

use crate::comm::{Communicator, gather};
use crate::data::Loading;
use crate::nn::{Exchange, Model, Rank};
use crate::sys::core;
use crate::{Cpu, Result};

/// The most threads that load a GPU's data. Each holds a batch, and more would seldom be busy.
const MAX_LOADING_THREADS: usize = 16;

/// Each rank's fair share of the cores that this process may use, and at least 1.
pub fn default_threads(ranks: usize) -> usize {
    (usable_cores() / ranks.max(1)).clamp(1, Cpu::MAX_THREADS)
}

/// [`default_threads`] among the ranks that compete for this one's cores: those of its host, but
/// for any that a launcher has bound to other cores. Every rank calls this.
pub fn fair_threads(comm: &mut Communicator) -> Result<usize> {
    let own = core::allowed();
    let all = gather(comm, own)?;
    // A container's quota is lower than the cores, and holds for all of the host's ranks together.
    if own.iter().map(|word| word.count_ones() as usize).sum::<usize>() != usable_cores() {
        return Ok(default_threads(comm.local_size()));
    }
    let host = comm.host_of(comm.rank());
    let neighbours = all.iter().enumerate().filter(|&(rank, _)| comm.host_of(rank) == host);
    Ok(default_threads(neighbours.filter(|(_, cores)| overlap(&own, *cores)).count()))
}

/// The CPU's kernels take all of a rank's `threads`, so one more loads the data. A GPU takes only
/// the one that drives it, and leaves the others to load. Every rank calls this.
pub(super) fn loading<B: Exchange>(
    rank: &mut Rank<'_, B>,
    model: &Model,
    threads: Option<usize>,
) -> Result<Loading> {
    let threads = threads.unwrap_or(fair_threads(rank.comm)?);
    let idle = if rank.backend.describe().gpu.is_some() { threads.saturating_sub(1) } else { 0 };
    Ok(Loading { augment: model.augment.clone(), threads: idle.clamp(1, MAX_LOADING_THREADS) })
}

fn overlap(cores: &[u64], others: &[u64]) -> bool {
    cores.iter().zip(others).any(|(word, other)| word & other != 0)
}

fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
