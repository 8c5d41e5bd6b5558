//! How many threads a rank takes when it is not told.

use crate::comm::{Communicator, gather};
use crate::sys::core;
use crate::{Cpu, Result};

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

fn overlap(cores: &[u64], others: &[u64]) -> bool {
    cores.iter().zip(others).any(|(word, other)| word & other != 0)
}

fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
