//! The last resort: copies to the host, the host's own collective, and copies back. It needs nothing
//! of the GPUs, but the host waits for the stream in every call.

use std::sync::Arc;

use super::engine::{Engine, Watched, Work};
use crate::Result;
use crate::comm::Communicator;
use crate::comm::call::{Call, Counts, Kind};
use crate::cuda::{Device, Pinned, Stream, View, ViewMut};
use crate::tensor::{DType, Element, bf16, f16};

/// The bytes that visit the host at once: enough to hide a copy's latency.
const PIECE_BYTES: usize = 2 << 20;
/// One piece comes down and one goes up, while the host works on a third.
const PIECES: usize = 3;

pub(super) struct Relay {
    /// The driver aligns them for any element.
    pieces: Vec<Pinned<u8>>,
    /// The whole input and output of a call that has both, in words that are aligned likewise.
    arrays: [Vec<u64>; 2],
}

impl Relay {
    pub fn new(device: &Device) -> Result<Self> {
        let pieces = (0..PIECES).map(|_| device.pinned(PIECE_BYTES)).collect::<Result<_>>()?;
        Ok(Self { pieces, arrays: Default::default() })
    }

    fn in_place<T: Element>(
        &mut self,
        comm: &mut Communicator,
        stream: &mut Stream,
        call: Call,
        mut data: ViewMut<'_, u8>,
    ) -> Result<()> {
        let (len, count) = (data.len(), data.len().div_ceil(PIECE_BYTES));
        let range = |index: usize| index * PIECE_BYTES..len.min((index + 1) * PIECE_BYTES);
        for turn in 0..=count {
            if turn < count {
                let from = data.as_view().slice(range(turn))?;
                stream.download_pinned(from, &mut self.pieces[turn % PIECES], ..from.len())?;
                stream.flush()?;
            }
            let Some(index) = turn.checked_sub(1) else { continue };
            let (piece, bytes) = (&mut self.pieces[index % PIECES], range(index).len());
            let values: &mut [T] = bytemuck::cast_slice_mut(&mut piece.as_mut_slice()?[..bytes]);
            match call.kind {
                Kind::Broadcast => comm.broadcast(values, call.root),
                _ => comm.all_reduce(values, call.reduction),
            }?;
            stream.upload_pinned(piece, ..bytes, data.reborrow().slice(range(index))?)?;
        }
        Ok(())
    }

    fn apart<T: Element>(
        &mut self,
        comm: &mut Communicator,
        stream: &mut Stream,
        (call, counts): (Call, Counts),
        (input, output): (View<'_, T>, ViewMut<'_, T>),
    ) -> Result<()> {
        let [from, to] = &mut self.arrays;
        let (from, to) = (room::<T>(from, input.len()), room::<T>(to, output.len()));
        stream.download(input, from)?;
        match (call.kind, counts) {
            (Kind::ReduceScatter, Counts::Shares(counts)) => {
                comm.reduce_scatter(from, to, counts, call.reduction)
            }
            (_, Counts::Shares(counts)) => comm.all_gather(from, to, counts),
            (_, Counts::Pairs { send, receive }) => comm.all_to_all(from, to, send, receive),
            (_, Counts::None | Counts::Own(_)) => {
                unreachable!("only calls with counts have an input")
            }
        }?;
        stream.upload(to, output)
    }

    fn run_as<T: Element>(
        &mut self,
        comm: &mut Communicator,
        stream: &mut Stream,
        Work { call, counts, input, output }: Work<'_>,
    ) -> Result<()> {
        match input {
            None => self.in_place::<T>(comm, stream, call, output),
            Some(input) => {
                self.apart::<T>(comm, stream, (call, counts), (input.cast(), output.cast()))
            }
        }
    }
}

fn room<T: Element>(words: &mut Vec<u64>, len: usize) -> &mut [T] {
    words.resize(words.len().max((len * size_of::<T>()).div_ceil(size_of::<u64>())), 0);
    &mut bytemuck::cast_slice_mut(words)[..len]
}

impl Engine for Relay {
    /// The host's collectives count their own bytes.
    fn run(&mut self, comm: &mut Communicator, stream: &mut Stream, work: Work<'_>) -> Result<u64> {
        // Integers are only ever moved, so any type of their width will do.
        let run = match work.call.dtype {
            DType::F32 | DType::I32 | DType::U32 => Self::run_as::<f32>,
            DType::F64 | DType::I64 | DType::U64 => Self::run_as::<f64>,
            DType::F16 | DType::I16 => Self::run_as::<f16>,
            DType::Bf16 => Self::run_as::<bf16>,
            DType::I8 | DType::U8 => Self::run_as::<u8>,
        };
        run(self, comm, stream, work).map(|()| 0)
    }

    fn watched(&self) -> Option<Arc<dyn Watched>> {
        None
    }
}
