//! Exchanges between the ranks' hosts, which need no transport for bulk data.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::options::while_running;
use crate::Result;
use crate::comm::{Communicator, gather};
use crate::nn::{Piece, Tensor};
use crate::tensor::Element;

/// The bytes in one call, which the control link between hosts can carry without MPI.
pub(super) const PIECE_BYTES: usize = 512 << 10;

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

/// Rank 0's value, on every rank.
pub(super) fn from_first<T: Serialize + DeserializeOwned>(
    comm: &mut Communicator,
    value: &T,
) -> Result<T> {
    let own = if comm.rank() == 0 { serde_json::to_vec(value) } else { Ok(Vec::new()) };
    let mut heard = Vec::new();
    concatenate(comm, &own.map_err(while_running)?, &mut heard)?;
    serde_json::from_slice(&heard).map_err(while_running)
}

/// Puts the pieces of tensors together on rank 0, which writes them.
#[derive(Default)]
pub(super) struct Joiner {
    slices: Vec<f32>,
    joined: Vec<f32>,
}

impl Joiner {
    /// The whole piece on rank 0, from what each rank holds of it. The ranks meet even if none has
    /// anything to send, so that they keep pace with a slow disk.
    pub fn join<'a>(
        &'a mut self,
        comm: &mut Communicator,
        tensor: &Tensor,
        piece: &Piece,
        held: &'a [f32],
    ) -> Result<&'a [f32]> {
        if tensor.is_whole() {
            return comm.barrier().map(|()| held);
        }
        concatenate(comm, held, &mut self.slices)?;
        if comm.rank() != 0 {
            return Ok(&[]);
        }
        self.joined.resize(piece.all.len(), 0.0);
        let mut rest = &self.slices[..];
        for run in (0..comm.size()).flat_map(|rank| tensor.runs(piece, rank)) {
            let (values, later) = rest.split_at(run.len());
            self.joined[run.start - piece.all.start..][..run.len()].copy_from_slice(values);
            rest = later;
        }
        Ok(&self.joined)
    }
}
