//! The optimizer's state between host and device. A moment is one number for each parameter, and is
//! streamed as the weights are: by tensor and piece, in PyTorch's order.

use std::ops::Range;

use super::bucket::Bucket;
use super::{Blueprint, Exchange, Learner, Piece, Tensor};
use crate::Result;
use crate::plan::Reduce;

impl<B: Exchange> Learner<B> {
    /// The numbers that the optimizer keeps for each parameter.
    pub fn moments(&self) -> usize {
        self.optimizer.state_len(1)
    }

    /// Streams the optimizer's state that this rank keeps for each tensor to `take`, in no stated
    /// order.
    pub fn read_state(
        &self,
        backend: &mut B,
        blueprint: &Blueprint,
        mut take: impl FnMut(&Tensor, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let (moments, mut values) = (self.moments(), Vec::new());
        for tensor in blueprint.tensors.iter().filter(|tensor| tensor.is_trained()) {
            let index = tensor.placement.bucket;
            let pieces = tensor.pieces();
            for range in pieces.flat_map(|it| blueprint.buckets[index].state_of(it.held, moments)) {
                values.resize(range.len(), 0.0);
                backend.download(B::view(&self.states[index], range), &mut values)?;
                take(tensor, &values)?;
            }
        }
        Ok(())
    }

    /// One moment of what this rank holds of a piece. Where ranks share out the state of weights that
    /// all hold, each calls `pool` alike, which must lay what they give it end to end.
    pub fn read_moment(
        &self,
        backend: &mut B,
        blueprint: &Blueprint,
        (tensor, piece, moment): (&Tensor, &Piece, usize),
        mut pool: impl FnMut(&[f32], &mut Vec<f32>) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let index = tensor.placement.bucket;
        let (bucket, mut values) = (&blueprint.buckets[index], Vec::new());
        for Kept { state, .. } in kept(bucket, piece, moment, self.moments()) {
            let (mut own, mut all) = (vec![0.0; state.len()], Vec::new());
            if !own.is_empty() {
                backend.download(B::view(&self.states[index], state), &mut own)?;
            }
            match bucket.reduce {
                Some(Reduce::Scatter) => pool(&own, &mut all)?,
                _ => all = own,
            }
            values.append(&mut all);
        }
        tensor.to_file_order(&mut values);
        Ok(values)
    }

    /// Sets what this rank keeps of one moment of every trained tensor. `fill` is called as by
    /// [`Network::write_weights`](super::Network::write_weights).
    pub fn write_moment(
        &mut self,
        backend: &mut B,
        blueprint: &Blueprint,
        moment: usize,
        mut fill: impl FnMut(&Tensor, usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let (moments, mut values) = (self.moments(), Vec::new());
        for tensor in blueprint.tensors.iter().filter(|tensor| tensor.is_trained()) {
            let index = tensor.placement.bucket;
            for piece in tensor.pieces() {
                values.clear();
                for run in tensor.runs(&piece, tensor.placement.rank) {
                    let filled = values.len();
                    values.resize(filled + run.len(), 0.0);
                    fill(tensor, run.start, &mut values[filled..])?;
                }
                tensor.to_memory_order(&mut values);
                let kept = kept(&blueprint.buckets[index], &piece, moment, moments);
                for Kept { first, state } in kept.filter(|it| !it.state.is_empty()) {
                    let values = &values[first..][..state.len()];
                    backend.upload(values, B::view_mut(&mut self.states[index], state))?;
                }
            }
        }
        Ok(())
    }
}

/// The part of a piece's moment that this rank keeps in one turn of a bucket. It may be empty.
struct Kept {
    /// Where it starts among the piece's held elements.
    first: usize,
    /// Where it lies in the bucket's state.
    state: Range<usize>,
}

/// One for each turn that the piece reaches into.
fn kept(
    bucket: &Bucket,
    piece: &Piece,
    moment: usize,
    moments: usize,
) -> impl Iterator<Item = Kept> {
    let within =
        |part: &Range<usize>| part.start.max(piece.held.start)..part.end.min(piece.held.end);
    bucket.turns.iter().filter(move |turn| !within(&turn.all).is_empty()).map(move |turn| {
        let own = within(&turn.own);
        let first = own.start - piece.held.start;
        let state = if own.is_empty() { None } else { bucket.state_of(own, moments).nth(moment) };
        Kept { first, state: state.unwrap_or_default() }
    })
}
