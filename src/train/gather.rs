//! An exchange between the ranks' hosts, which needs no transport for bulk data.

use crate::Result;
use crate::comm::{Communicator, gather};
use crate::tensor::Element;

/// The bytes in one call, which the control link between hosts can carry without MPI.
const PIECE_BYTES: usize = 512 << 10;

/// Lays every rank's `own`, of any length, end to end in `all`.
pub(super) fn concatenate<T: Element>(
    comm: &mut Communicator,
    mut own: &[T],
    all: &mut Vec<T>,
) -> Result<()> {
    let mut left: Vec<_> =
        gather(comm, own.len() as u64)?.iter().map(|&len| len as usize).collect();
    all.resize(left.iter().sum(), T::zeroed());
    let mut counts = vec![0; comm.size()];
    for piece in all.chunks_mut(PIECE_BYTES / size_of::<T>()) {
        let mut room = piece.len();
        for (count, left) in counts.iter_mut().zip(&mut left) {
            *count = room.min(*left);
            (room, *left) = (room - *count, *left - *count);
        }
        let (now, later) = own.split_at(counts[comm.rank()]);
        comm.all_gather(now, piece, &counts)?;
        own = later;
    }
    Ok(())
}
