//! Each collective as NCCL's operations.
//!
//! NCCL chooses its own algorithm and does not count its bytes, so those that a call returns are
//! the fewest that it could send.

use std::ops::Range;
use std::sync::Arc;

use super::op::Op;
use super::progress::Progress;
use super::sums::Sums;
use crate::Result;
use crate::comm::Communicator;
use crate::comm::call::{Counts, Kind};
use crate::comm::cuda::engine::{Engine, Watched, Work};
use crate::comm::schedule::share;
use crate::cuda::{Buffer, Stream, View, ViewMut};

/// The 16-bit numbers that are summed at once, as f32: 16 MiB, to dwarf three launches' latency.
pub(super) const PIECE: usize = 4 << 20;

pub(super) struct Collectives {
    pub progress: Arc<Progress>,
    /// [`PIECE`] partial sums.
    pub partials: Buffer<f32>,
}

impl Engine for Collectives {
    fn run(&mut self, comm: &mut Communicator, stream: &mut Stream, work: Work<'_>) -> Result<u64> {
        let Self { progress, partials } = self;
        let Work { call, counts, input, output } = work;
        let (rank, size, width) = (comm.rank(), comm.size(), call.dtype.size());
        let sent = progress.call(stream, |stream| {
            let mut run = Run { progress, stream, rank, size, width };
            let (sums, partials) = (Sums::new(&call, size), partials.view_mut());
            match (call.kind, counts, input) {
                (Kind::ReduceScatter, Counts::Shares(counts), Some(input)) => {
                    run.reduce_scatter(sums, (input, output), counts, partials)
                }
                (_, Counts::Shares(counts), Some(input)) => run.all_gather(input, output, counts),
                (_, Counts::Pairs { send, receive }, Some(input)) => {
                    run.trade(input, output, |peer| share(send, peer), receive)
                }
                (Kind::Broadcast, ..) => run.broadcast(output, call.root),
                _ => run.all_reduce(sums, output, partials),
            }
        });
        sent.map(|bytes| bytes as u64)
    }

    fn watched(&self) -> Option<Arc<dyn Watched>> {
        Some(self.progress.clone())
    }
}

impl Drop for Collectives {
    fn drop(&mut self) {
        self.progress.close();
    }
}

/// One call, whose arrays have the lengths that its counts say.
struct Run<'a> {
    progress: &'a Progress,
    stream: &'a mut Stream,
    rank: usize,
    size: usize,
    /// An element's bytes.
    width: usize,
}

impl Run<'_> {
    fn all_reduce(
        &mut self,
        sums: Sums,
        data: ViewMut<'_, u8>,
        partials: ViewMut<'_, f32>,
    ) -> Result<usize> {
        let len = data.len() / self.width;
        let (start, partials) = (self.stream.output(&data)?, self.stream.output(&partials)?);
        for piece in pieces(sums, len) {
            let (at, count) = (offset(start, piece.start, self.width), piece.len());
            let data = if sums.widens() { partials } else { at };
            let op = Op::AllReduce { data, count, datatype: sums.datatype() };
            // SAFETY: the piece lies in the array, and fits among the partial sums.
            unsafe {
                sums.start(self.stream, at, data, count)?;
                self.progress.run(self.stream, [op])?;
                sums.finish(self.stream, data, at, count)?;
            }
        }
        Ok(2 * (self.size - 1) * len * sums.bytes() / self.size)
    }

    fn reduce_scatter(
        &mut self,
        sums: Sums,
        (input, output): (View<'_, u8>, ViewMut<'_, u8>),
        counts: &[usize],
        partials: ViewMut<'_, f32>,
    ) -> Result<usize> {
        let (len, own) = (input.len() / self.width, share(counts, self.rank));
        let (input, output) = (self.stream.input(input)?, self.stream.output(&output)?);
        let (partials, datatype, rank) =
            (self.stream.output(&partials)?, sums.datatype(), self.rank);
        for piece in pieces(sums, len) {
            let elements = offset(input, piece.start, self.width);
            let terms = if sums.widens() { partials } else { elements };
            // Where a rank's part of this piece starts among the terms, and its length.
            let part = |rank: usize| {
                let Range { start, end } = share(counts, rank);
                let [start, end] = [start, end].map(|at| at.clamp(piece.start, piece.end));
                (offset(terms, start - piece.start, sums.bytes()), end - start)
            };
            let (own_terms, count) = part(rank);
            let results = offset(output, piece.start.saturating_sub(own.start), self.width);
            let to = if sums.widens() { own_terms } else { results };
            // NCCL's own takes one count for all ranks. It writes nothing but the root's result.
            let even = (0..self.size).all(|other| part(other).1 == count);
            let whole = even.then_some(Op::ReduceScatter { from: terms, to, count, datatype });
            let parts = (0..self.size).filter(|_| !even).map(|root| {
                let (from, count) = part(root);
                Op::Reduce { from, to: if root == rank { to } else { from }, count, datatype, root }
            });
            // SAFETY: the piece lies in the input and fits among the partial sums, and this rank's
            // part of it lies in the output.
            unsafe {
                sums.start(self.stream, elements, terms, piece.len())?;
                self.progress.run(self.stream, whole.into_iter().chain(parts))?;
                sums.finish(self.stream, to, results, count)?;
            }
        }
        Ok((len - own.len()) * sums.bytes())
    }

    fn all_gather(
        &mut self,
        input: View<'_, u8>,
        output: ViewMut<'_, u8>,
        counts: &[usize],
    ) -> Result<usize> {
        let own = counts[self.rank];
        if counts.iter().any(|&count| count != own) {
            return self.trade(input, output, |_| 0..own, counts);
        }
        let (from, to) = (self.stream.input(input)?, self.stream.output(&output)?);
        // SAFETY: the output is as long as every rank's input together.
        unsafe {
            self.progress.run(self.stream, [Op::AllGather { from, to, count: input.len() }])
        }?;
        Ok((self.size - 1) * input.len())
    }

    /// Sends each rank a range of the input, and fills the output from each in turn.
    fn trade(
        &mut self,
        input: View<'_, u8>,
        mut output: ViewMut<'_, u8>,
        sends: impl Fn(usize) -> Range<usize>,
        receives: &[usize],
    ) -> Result<usize> {
        let Self { rank, size, width, .. } = *self;
        let bytes = |range: Range<usize>| range.start * width..range.end * width;
        let (sent, received) = (|peer| bytes(sends(peer)), |peer| bytes(share(receives, peer)));
        self.stream.copy(input.slice(sent(rank))?, output.reborrow().slice(received(rank))?)?;
        let (from, to) = (self.stream.input(input)?, self.stream.output(&output)?);
        let peers = || (0..size).filter(|&peer| peer != rank);
        let ops = peers().flat_map(|peer| {
            let (sent, received) = (sent(peer), received(peer));
            [
                Op::Send { from: from + sent.start as u64, count: sent.len(), peer },
                Op::Receive { to: to + received.start as u64, count: received.len(), peer },
            ]
        });
        // SAFETY: each range lies in its array.
        unsafe { self.progress.run(self.stream, ops) }?;
        Ok(peers().map(|peer| sent(peer).len()).sum())
    }

    fn broadcast(&mut self, data: ViewMut<'_, u8>, root: usize) -> Result<usize> {
        let (count, data) = (data.len(), self.stream.output(&data)?);
        // SAFETY: the array has this length.
        unsafe { self.progress.run(self.stream, [Op::Broadcast { data, count, root }]) }?;
        Ok(if root == self.rank { count } else { 0 })
    }
}

/// The runs of `0..len` that are summed at once.
fn pieces(sums: Sums, len: usize) -> impl Iterator<Item = Range<usize>> {
    let step = if sums.widens() { PIECE } else { len.max(1) };
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

fn offset(address: u64, elements: usize, width: usize) -> u64 {
    address + (elements * width) as u64
}
