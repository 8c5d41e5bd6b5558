//! The checks of a collective's arguments, wherever its data lies. `lens` are the lengths of the
//! input and the output.

use super::{Communicator, Reduction};
use crate::Result;
use crate::error::ensure;
use crate::tensor::DType;

pub(super) fn reduction(dtype: DType, reduction: Reduction) -> Result<()> {
    ensure!(
        is_float(dtype) || reduction != Reduction::Average,
        "cannot average {dtype}, which is an integer type: take the sum and divide it"
    );
    Ok(())
}

pub(super) fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64 | DType::F16 | DType::Bf16)
}

pub(super) fn reduce_scatter(
    comm: &Communicator,
    lens: [usize; 2],
    counts: &[usize],
) -> Result<()> {
    whole(comm, "reduce_scatter's input", lens[0], counts)?;
    own_share(comm, "reduce_scatter's output", lens[1], counts)
}

pub(super) fn all_gather(comm: &Communicator, lens: [usize; 2], counts: &[usize]) -> Result<()> {
    whole(comm, "all_gather's output", lens[1], counts)?;
    own_share(comm, "all_gather's input", lens[0], counts)
}

pub(super) fn all_to_all(
    comm: &Communicator,
    lens: [usize; 2],
    [send, receive]: [&[usize]; 2],
) -> Result<()> {
    whole(comm, "all_to_all's input", lens[0], send)?;
    whole(comm, "all_to_all's output", lens[1], receive)?;
    let (sent, expected) = (send[comm.rank()], receive[comm.rank()]);
    ensure!(
        sent == expected,
        "all_to_all sends {sent} elements to its own rank, but expects {expected} from it"
    );
    Ok(())
}

pub(super) fn broadcast(comm: &Communicator, root: usize) -> Result<()> {
    let size = comm.size();
    ensure!(root < size, "broadcast's root is {root}, but ranks go from 0 to {}", size - 1);
    Ok(())
}

fn whole(comm: &Communicator, array: &str, len: usize, counts: &[usize]) -> Result<()> {
    let (given, size) = (counts.len(), comm.size());
    ensure!(given == size, "{array} has {given} counts for {size} ranks: give one for each");
    let total: u128 = counts.iter().map(|&count| count as u128).sum();
    ensure!(total == len as u128, "{array} has {len} elements, but its counts add up to {total}");
    Ok(())
}

fn own_share(comm: &Communicator, array: &str, len: usize, counts: &[usize]) -> Result<()> {
    let (rank, count) = (comm.rank(), counts[comm.rank()]);
    ensure!(len == count, "{array} has {len} elements, but counts[{rank}] is {count}");
    Ok(())
}
